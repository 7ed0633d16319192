"""A gRPC server that hosts one or more services, with health and reflection."""

import asyncio
import contextlib
import socket
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from importlib import resources
from typing import Any, Protocol, Self

import grpc
import structlog
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from heliostat.errors import InvalidInputError, RefusedError
from heliostat.rpc.address import Address
from heliostat.rpc.gate import Gate
from heliostat.rpc.health import Health
from heliostat.rpc.peer import MAX_MESSAGE_BYTES, Peer
from heliostat.rpc.requests import MAX_REQUEST_BYTES
from heliostat.rpc.security import Security

log = structlog.get_logger()

HEALTH_INTERVAL_S = 1.0
LIVENESS = "liveness"
# Long enough for a unary call to finish. Watches never finish, and are cut off then.
SHUTDOWN_GRACE_S = 0.5
# How long a call that was cut off may take to tidy up.
CALLS_END_S = 1.0

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # Otherwise a second Heliostat on the same port would silently take half of the calls.
    ("grpc.so_reuseport", 0),
)


class Service(Protocol):
    def register(self, server: grpc.aio.Server) -> Sequence[str]:
        """Add the servicers, and return the full names of their gRPC services."""

    async def run(self) -> None:
        """Do the background work until cancelled. An exception ends the process."""

    def is_healthy(self) -> bool: ...

    def is_alive(self) -> bool:
        """False only when a restart would help, and so not because something else is down."""


class _Calls(grpc.aio.ServerInterceptor):
    """The calls in progress, since gRPC's `stop` returns without waiting for their handlers.

    A handler left behind could meet closed files, and gRPC prints a traceback for it at exit.
    """

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[object]] = set()

    async def intercept_service(
        self,
        continuation: "Callable[[grpc.HandlerCallDetails], Awaitable[Any]]",
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if task := asyncio.current_task():
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return await continuation(handler_call_details)

    async def ended(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=CALLS_END_S)


class Host:
    """Binds when it is made, so that services can be given its address before it serves."""

    def __init__(self, listen: Address, security: Security) -> None:
        if not listen.is_loopback and security.token is None and security.tls is None:
            raise InvalidInputError(
                f"listening on {listen} needs a token (HELIOSTAT_TOKEN or --token-file) or mutual "
                "TLS (--tls-cert, --tls-key, --tls-ca); only loopback may be left open"
            )
        self._security = security
        self._cleanup = contextlib.AsyncExitStack()
        self._calls = _Calls()
        self._server = grpc.aio.server(interceptors=[self._calls, Gate(security)], options=_OPTIONS)
        self._health = Health()
        self.address = Address(listen.host, self._bind(listen))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._server.stop(None)
        await self._calls.ended()
        await self._cleanup.aclose()

    def own_peer(self) -> Peer:
        """A connection to this server, for the services in it to call each other."""
        if self._security.tls is None:
            wildcards = {"0.0.0.0": "127.0.0.1", "::": "127.0.0.1"}
            host = wildcards.get(self.address.host, self.address.host)
            target = str(Address(host, self.address.port))
        else:
            # The certificate need not name loopback, so use a socket that only this user can open.
            folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="heliostat-"))
            target = f"unix:{folder}/rpc"
            self._server.add_insecure_port(target)
        peer = Peer("Heliostat", target, Security(self._security.token), of_service=True)
        self._cleanup.push_async_exit(peer)
        return peer

    async def serve(self, services: Sequence[Service], stop: asyncio.Event) -> None:
        """Serve until `stop` is set or a service fails."""
        named = {name: service for service in services for name in service.register(self._server)}
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        listed = [*named, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(listed, self._server, _descriptors())
        await self._report_health(named)
        await self._server.start()
        log.info("listening", address=str(self.address), services=sorted(named))
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(service.run()) for service in services]
            while not stop.is_set():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), HEALTH_INTERVAL_S)
                await self._report_health(named)
            await self._health.enter_graceful_shutdown()
            # Last first, and one at a time: each may still need those before it as it ends.
            for task in reversed(tasks):
                task.cancel()
                await asyncio.wait([task])
        await self._server.stop(SHUTDOWN_GRACE_S)
        log.info("stopped")

    async def _report_health(self, named: dict[str, Service]) -> None:
        verdicts = {name: service.is_healthy() for name, service in named.items()}
        alive = all(service.is_alive() for service in named.values())
        for name, healthy in (verdicts | {"": all(verdicts.values()), LIVENESS: alive}).items():
            answer = health_pb2.HealthCheckResponse
            await self._health.set(name, answer.SERVING if healthy else answer.NOT_SERVING)

    def _bind(self, listen: Address) -> int:
        try:
            # gRPC does not say why it cannot bind, so ask the system first.
            family, *_, where = socket.getaddrinfo(*listen, type=socket.SOCK_STREAM)[0]
            socket.create_server(where, family=family).close()
            if self._security.tls is None:
                return self._server.add_insecure_port(str(listen))
            credentials = self._security.tls.server_credentials()
            return self._server.add_secure_port(str(listen), credentials)
        except (OSError, RuntimeError) as error:
            cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
            raise RefusedError(f"cannot listen on {listen}: {cause}") from error


def _descriptors() -> descriptor_pool.DescriptorPool:
    """A private pool, since Ray's service names would clash with Ray's own in the default one."""
    pool = descriptor_pool.DescriptorPool()
    compiled = resources.files("heliostat.api").joinpath("descriptors.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        pool.AddSerializedFile(file.SerializeToString())
    for module in (health_pb2, reflection_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    return pool
