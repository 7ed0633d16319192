"""Every service in one event loop, and a client that is not one of the services."""

import contextlib
from importlib import resources

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc

from heliostat.rpc.auth import Security
from heliostat.rpc.channel import Peer
from heliostat_instances.clusters.service import ClusterService
from heliostat_telemetry.llm_registry.service import open_registry
from tests.services.stack import Stack
from tests.support.hosting import hosted
from tests.support.waiting import eventually


def _methods():
    pool = descriptor_pool.DescriptorPool()
    compiled = resources.files("heliostat.api").joinpath("descriptors.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        for service in pool.AddSerializedFile(file.SerializeToString()).services_by_name.values():
            yield from ((f"{service.name}.{each.name}", each) for each in service.methods)


# Services of the GCS that we call but do not serve, and those that `tests/hub` covers.
_NOT_SERVED = (
    "HubRelayService.",
    "HubService.",
    "ActorInfoGcsService.",
    "JobInfoGcsService.",
    "PlacementGroupInfoGcsService.",
    "TaskInfoGcsService.",
    "WorkerInfoGcsService.",
)
METHODS = {name: each for name, each in sorted(_methods()) if not name.startswith(_NOT_SERVED)}


def request_of(name, fields=()):
    kind = message_factory.GetMessageClass(METHODS[name].input_type)
    return json_format.ParseDict(dict(fields), kind())


class Server:
    def __init__(self, stack, client, beside):
        self.stack, self.client, self._beside = stack, client, beside

    def start(self, name, request, timeout_s=30):
        """`request` is a message, a mapping or bytes. Replies stay bytes."""
        method = METHODS[name]
        service = method.containing_service
        is_beside = service.name in ("ClusterService", "ModelRegistryService")
        channel = (self._beside if is_beside else self.client).channel
        make = channel.unary_stream if method.server_streaming else channel.unary_unary
        request = request_of(name, request) if isinstance(request, dict) else request
        raw = request if isinstance(request, bytes) else request.SerializeToString()
        return make(f"/{service.full_name}/{method.name}")(raw, timeout=timeout_s)

    async def outcome(self, name, request):
        """The name of the status and its message. A watch is left after its first update."""
        call = self.start(name, request)
        try:
            await (call.read() if METHODS[name].server_streaming else call)
        except grpc.aio.AioRpcError as error:
            return error.code().name, error.details()
        finally:
            call.cancel()
        return "OK", ""

    async def scales_up(self):
        """Whether it is healthy once it has launched a node for new work."""
        await self.stack.resume_instances()
        await self.stack.beat("head", waiting=[(1, {"GPU": 1})])

        async def launched():
            return any(each.node_type == "gpu" for each in (await self.stack.fleet()).instances)

        await eventually(launched, "a launch")
        check = health_pb2_grpc.HealthStub(self.client.channel).Check
        answer = await self.client.call(check, health_pb2.HealthCheckRequest())
        return answer.status == answer.SERVING


@contextlib.asynccontextmanager
async def serving(folder):
    async with contextlib.AsyncExitStack() as parts:
        stack = Stack(folder)
        # Whatever other work a test makes up, there is room left for the GPU node of `scales_up`.
        stack.config["max_workers"] = 100
        stack.config["upscaling_speed"] = 1000
        stack.config["available_node_types"]["cpu"]["max_workers"] = 5
        stack.write_config()
        await parts.enter_async_context(stack.running())
        models = parts.enter_context(open_registry(folder / "state", stack.peer))
        beside = await parts.enter_async_context(
            hosted(lambda _: [models, ClusterService(folder / "clusters")])
        )
        client = await parts.enter_async_context(Peer("Heliostat", stack.peer.address, Security()))
        await stack.beat("head")
        await stack.fleet()
        server = Server(stack, client, beside)

        async def has_planned():
            return (await server.outcome("AutoscalerService.WhatIf", {}))[0] == "OK"

        await eventually(has_planned, "the first round")
        yield server
