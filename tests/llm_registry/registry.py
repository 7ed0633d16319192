"""A model registry and a state service in the test's event loop."""

import contextlib

from heliostat.api.state.v1 import state_pb2, state_pb2_grpc
from heliostat.api.telemetry.v1 import models_pb2, models_pb2_grpc
from heliostat_state.service import StateService
from heliostat_telemetry.llm_registry.live import LiveSource
from heliostat_telemetry.llm_registry.service import open_registry
from tests.support.hosting import hosted
from tests.support.waiting import eventually


class Registry:
    def __init__(self, peer):
        self.peer = peer
        self.stub = models_pb2_grpc.ModelRegistryServiceStub(peer.channel)

    async def record(self, deployment="LLMServer:m", application="app", **fields):
        return await self.record_all(
            [dict(application=application, deployment=deployment, **fields)]
        )

    async def record_all(self, models, **fields):
        request = models_pb2.RecordModelsRequest(models=models, **fields)
        return (await self.peer.call(self.stub.RecordModels, request)).added

    async def remove(self, application, deployment=None):
        request = models_pb2.RemoveModelsRequest(application=application, deployment=deployment)
        return (await self.peer.call(self.stub.RemoveModels, request)).removed

    async def page(self, **fields):
        return await self.peer.call(self.stub.ListModels, models_pb2.ListModelsRequest(**fields))

    async def records(self):
        """By `application/deployment`, in their order."""
        page = await self.page(page_size=1000)
        return {f"{each.model.application}/{each.model.deployment}": each for each in page.records}

    async def only(self):
        (record,) = (await self.records()).values()
        return record

    async def usage(self):
        return await self.peer.call(self.stub.GetUsageTags, models_pb2.GetUsageTagsRequest())

    async def tag(self, name):
        return (await self.usage()).tags[f"LLM_SERVE_{name}"]

    async def until(self, holds, what, timeout_s=30):
        async def probe():
            return holds(records := await self.records()) and [records]

        return (await eventually(probe, what, timeout_s))[0]

    async def until_problem(self, words):
        async def probe():
            return [each for each in (await self.usage()).problems if words in each]

        return (await eventually(probe, f"a problem with {words!r}"))[0]

    async def beat(self, node_id, resources, **fields):
        request = state_pb2.HeartbeatRequest(node_id=node_id, total_resources=resources, **fields)
        await self.peer.call(state_pb2_grpc.StateServiceStub(self.peer.channel).Heartbeat, request)


@contextlib.asynccontextmanager
async def registry_in(
    folder, *, dashboard=None, token=None, gcs=None, shadow=False, write_tags=False, **hosting
):
    with contextlib.ExitStack() as files:

        def services(peer):
            live = dashboard and LiveSource(dashboard, lambda: token)
            opened = open_registry(folder / "state", peer, live, write_tags=write_tags)
            return [StateService(gcs, 600, read_only=shadow), files.enter_context(opened)]

        async with hosted(services, **hosting) as peer:
            yield Registry(peer)


def bundles_of(record):
    return [dict(run.resources) for run in record.model.bundles for _ in range(run.count or 1)]


def need_of(record):
    return (record.gpus_at_min, record.gpus_at_max) if record.HasField("gpus_at_max") else None


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in (folder / "state").rglob("*") if path.is_file())
