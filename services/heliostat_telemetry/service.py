"""The telemetry service's RPCs and its one background job."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import grpc

from heliostat.api.telemetry.v1 import (
    cost_pb2,
    cost_pb2_grpc,
    telemetry_pb2,
    telemetry_pb2_grpc,
    timeline_pb2,
)
from heliostat.errors import InvalidInputError, UnavailableError
from heliostat.rpc.server import Service
from heliostat_telemetry.cluster_files import ClusterFiles, open_files
from heliostat_telemetry.cost_servicer import CostServicer
from heliostat_telemetry.cost_store import CostStore
from heliostat_telemetry.database_thread import DatabaseThread
from heliostat_telemetry.event_store import (
    EventStore,
    Retention,
    check_events,
    checked_page_size,
)
from heliostat_telemetry.timeline_store import TimelineStore, read_samples, read_timeline_query

PRUNE_INTERVAL_S = 600.0


@contextlib.contextmanager
def open_service(
    state_dir: Path, retention: Retention, on_cluster: Callable[[str], None] = lambda name: None
) -> Iterator["TelemetryService"]:
    """`on_cluster` gets the name of the cluster's subfolder, each time that a caller gives it."""
    with open_files(state_dir) as files:
        yield TelemetryService(files, retention, on_cluster)


class TelemetryService(telemetry_pb2_grpc.TelemetryServiceServicer, Service):
    """Always healthy: in `heliostat run`, a failed probe would restart the control loop too."""

    def __init__(
        self, files: ClusterFiles, retention: Retention, on_cluster: Callable[[str], None]
    ) -> None:
        self.files = files
        self._on_cluster = on_cluster
        self._history = EventStore(files.history, retention)
        self._timeline = TimelineStore(files.history)
        self._max_age_s = retention.max_age_s
        self._disk = DatabaseThread("history", files.thread)
        self._costs = CostServicer(CostStore(files.ledger), DatabaseThread("ledger", files.thread))

    def register(self, server: grpc.aio.Server) -> Sequence[str]:
        telemetry_pb2_grpc.add_TelemetryServiceServicer_to_server(self, server)
        cost_pb2_grpc.add_CostServiceServicer_to_server(self._costs, server)
        return [
            telemetry_pb2.DESCRIPTOR.services_by_name["TelemetryService"].full_name,
            cost_pb2.DESCRIPTOR.services_by_name["CostService"].full_name,
        ]

    async def run(self) -> None:
        while True:
            with contextlib.suppress(UnavailableError):
                await self._disk.run(lambda: self._history.prune(time.time()))
                await self._disk.run(lambda: self._timeline.prune(time.time() - self._max_age_s))
            with contextlib.suppress(UnavailableError):
                await self._costs.compact(time.time())
            await asyncio.sleep(PRUNE_INTERVAL_S)

    async def RecordEvents(
        self, request: telemetry_pb2.RecordEventsRequest, context: object
    ) -> telemetry_pb2.RecordEventsResponse:
        check_events(request.events)
        if request.cluster_folder:
            self._on_cluster(request.cluster_folder)
        if not request.events:
            return telemetry_pb2.RecordEventsResponse()
        stored = await self._disk.run(lambda: self._history.add(request.events, time.time()))
        return telemetry_pb2.RecordEventsResponse(stored=stored)

    async def ListEvents(
        self, request: telemetry_pb2.ListEventsRequest, context: object
    ) -> telemetry_pb2.ListEventsResponse:
        size = checked_page_size(request)
        _check_not_for_a_hub(request, "events")
        return await self._disk.run(lambda: self._history.page(request, size))

    async def RecordTimeline(
        self, request: timeline_pb2.RecordTimelineRequest, context: object
    ) -> timeline_pb2.RecordTimelineResponse:
        samples = read_samples(request, time.time())
        await self._disk.run(lambda: self._timeline.add(samples))
        return timeline_pb2.RecordTimelineResponse()

    async def GetTimeline(
        self, request: timeline_pb2.GetTimelineRequest, context: object
    ) -> timeline_pb2.GetTimelineResponse:
        query = read_timeline_query(request, time.time())
        _check_not_for_a_hub(request, "timeline")
        return await self._disk.run(lambda: self._timeline.answer(query))


def _check_not_for_a_hub(
    request: telemetry_pb2.ListEventsRequest | timeline_pb2.GetTimelineRequest, what: str
) -> None:
    if request.namespace or request.cluster:
        raise InvalidInputError(
            f"namespace and cluster are for a hub; this server has only one cluster's {what}"
        )
