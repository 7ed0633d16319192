"""The registry's RPCs, and the two jobs that flags turn on."""

import asyncio
import contextlib
import math
import re
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from heliostat.api.state.v1 import state_pb2, state_pb2_grpc
from heliostat.api.telemetry.v1 import models_pb2, models_pb2_grpc
from heliostat.errors import HeliostatError, InvalidInputError
from heliostat.notify import Alarm
from heliostat.observability.conditions import Conditions
from heliostat.rpc.channel import Peer
from heliostat.rpc.paging import page_size
from heliostat.rpc.server import Service
from heliostat.storage import open_database
from heliostat_llm.messages import MAX_TEXT_CHARS, checked_model, read_model
from heliostat_llm.tags import usage_tags
from heliostat_telemetry.database_thread import DatabaseThread
from heliostat_telemetry.llm_registry.hardware import Hardware
from heliostat_telemetry.llm_registry.merging import record_of
from heliostat_telemetry.llm_registry.store import (
    FILE_NAME,
    MAX_RECORDS,
    MIGRATIONS,
    ModelStore,
    Row,
)

if TYPE_CHECKING:
    from heliostat_telemetry.llm_registry.live import LiveSource

POLL_INTERVAL_S = 5.0
# Tags are checked this often even when no record changes, since a GCS that restarts loses them,
# and Ray's own agent writes the same keys.
TAG_INTERVAL_S = 5.0


@contextlib.contextmanager
def open_registry(
    state_dir: Path, state: Peer, live: "LiveSource | None" = None, *, write_tags: bool = False
) -> Iterator["ModelRegistry"]:
    with (
        open_database(state_dir / FILE_NAME, MIGRATIONS) as database,
        ThreadPoolExecutor(max_workers=1, thread_name_prefix="models") as thread,
    ):
        disk = DatabaseThread("model registry", thread)
        yield ModelRegistry(ModelStore(database), disk, state, live, write_tags=write_tags)


class ModelRegistry(models_pb2_grpc.ModelRegistryServiceServicer, Service):
    def __init__(
        self,
        store: ModelStore,
        disk: DatabaseThread,
        state: Peer,
        live: "LiveSource | None",
        *,
        write_tags: bool,
    ) -> None:
        self._store = store
        self._disk = disk
        self._state = state
        self._live = live
        self._write_tags = write_tags
        self._conditions = Conditions()
        self._hardware = Hardware(state, self._conditions)
        self._changed = Alarm()
        self._live_applications: dict[str, Collection[str] | None] = {}

    def register(self, server: grpc.aio.Server) -> Sequence[str]:
        models_pb2_grpc.add_ModelRegistryServiceServicer_to_server(self, server)
        return [models_pb2.DESCRIPTOR.services_by_name["ModelRegistryService"].full_name]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            if self._live is not None:
                group.create_task(self._follow(self._live))
            if self._write_tags:
                group.create_task(self._keep_tags_written())

    async def RecordModels(
        self, request: models_pb2.RecordModelsRequest, context: object
    ) -> models_pb2.RecordModelsResponse:
        whole, listed = set(request.whole_applications), set(request.listed_applications)
        if max(len(request.models), len(request.whole_applications), len(listed)) > MAX_RECORDS:
            raise InvalidInputError(
                f"one call can name at most {MAX_RECORDS:,} models and as many applications"
            )
        models = [checked_model(each, f"models[{n}]") for n, each in enumerate(request.models)]
        added = await self._disk.run(lambda: self._store.record(models, whole, listed))
        self._changed.ring()
        return models_pb2.RecordModelsResponse(added=added)

    async def ListModels(
        self, request: models_pb2.ListModelsRequest, context: object
    ) -> models_pb2.ListModelsResponse:
        size = page_size(request.page_size)
        if not re.fullmatch(r"[0-9]{0,18}", request.page_token):
            raise InvalidInputError("page_token is not one that ListModels returned")
        after = int(request.page_token or 0)
        rows = await self._disk.run(lambda: self._store.rows(after, size + 1))
        return models_pb2.ListModelsResponse(
            records=await self._records(rows[:size]),
            next_page_token=str(rows[size - 1].serial) if len(rows) > size else "",
        )

    async def RemoveModels(
        self, request: models_pb2.RemoveModelsRequest, context: object
    ) -> models_pb2.RemoveModelsResponse:
        if not request.application:
            raise InvalidInputError("application is required")
        deployment = request.deployment if request.HasField("deployment") else None
        removed = await self._disk.run(lambda: self._store.remove(request.application, deployment))
        self._changed.ring()
        return models_pb2.RemoveModelsResponse(removed=removed)

    async def GetUsageTags(
        self, request: models_pb2.GetUsageTagsRequest, context: object
    ) -> models_pb2.GetUsageTagsResponse:
        return await self._usage()

    async def records(self) -> list[models_pb2.ModelRecord]:
        return await self._records(await self._disk.run(self._store.rows))

    async def _usage(self) -> models_pb2.GetUsageTagsResponse:
        records = await self.records()
        if all(each.model.gpu_type and "gpu_type" not in each.inferred for each in records):
            self._hardware.unneeded()
        recorded = {each.model.application for each in records}
        apps = recorded.union(self._live_applications)
        unbuilt = {name for name, listed in self._live_applications.items() if listed is None}
        deployments = (read_model(each.model) for each in records)
        return models_pb2.GetUsageTagsResponse(
            tags=await self._disk.run(lambda: usage_tags(deployments, len(apps))),
            gpus_at_min=round(math.fsum(each.gpus_at_min for each in records), 4),
            gpus_at_max=round(math.fsum(each.gpus_at_max for each in records), 4),
            models_of_unknown_need=sum(not each.HasField("gpus_at_max") for each in records),
            problems=self._conditions.messages(),
            applications_of_unknown_need=sorted(map(_printable, unbuilt - recorded)),
        )

    async def _records(self, rows: Sequence[Row]) -> list[models_pb2.ModelRecord]:
        named = all(any(m and m.gpu_type for m in (row.reported, row.live)) for row in rows)
        hardware = () if named else await self._hardware.names()
        # Off the event loop, which the control loop may share.
        return await self._disk.run(
            lambda: [record_of(row.reported, row.live, hardware) for row in rows]
        )

    async def _follow(self, live: "LiveSource") -> None:
        async with live:
            while True:
                try:
                    problems = await self._poll(live)
                except HeliostatError as error:
                    problems = [str(error)]
                message = f"Ray's dashboard at {live.address}: {'; '.join(problems)}"
                self._conditions.report("dashboard", message if problems else None)
                await asyncio.sleep(POLL_INTERVAL_S)

    async def _poll(self, live: "LiveSource") -> list[str]:
        survey, problems = await live.poll()
        if left_out := await self._disk.run(lambda: self._store.follow(survey)):
            problems.append(f"the registry is full, so {left_out:,} of its models are left out")
        if survey.whole:
            self._live_applications.clear()
        self._live_applications.update(survey.applications)
        self._changed.ring()
        return problems

    async def _keep_tags_written(self) -> None:
        method = state_pb2_grpc.StateServiceStub(self._state.channel).WriteUsageTags
        while True:
            problem = None
            try:
                tags = (await self._usage()).tags
                await self._state.call(method, state_pb2.WriteUsageTagsRequest(tags=tags))
            except HeliostatError as error:
                problem = f"usage tags are not being written: {error}"
            self._conditions.report("usage tags", problem)
            await self._changed.wait(TAG_INTERVAL_S)


def _printable(name: str) -> str:
    """An application may be unreadable because of its very name."""
    return name[:MAX_TEXT_CHARS].encode(errors="replace").decode()
