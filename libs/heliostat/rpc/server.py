"""A gRPC server that hosts one or more services, with health and reflection."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Sequence
from importlib import resources
from typing import Any, Protocol, Self

import grpc
import structlog
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from heliostat.errors import InvalidInputError
from heliostat.rpc.address import Address
from heliostat.rpc.auth import Security
from heliostat.rpc.channel import Peer
from heliostat.rpc.health import Health
from heliostat.rpc.interceptor import MAX_HEALTH_REQUEST_BYTES, Interceptor
from heliostat.rpc.listener import IDLE_TIMEOUT_S, MAX_CONNECTIONS, MAX_HEALTH_CONNECTIONS, Listener
from heliostat.rpc.permissions import Access
from heliostat.rpc.request_size import MAX_REQUEST_BYTES

log = structlog.get_logger()

HEALTH_INTERVAL_S = 1.0
LIVENESS = "liveness"
# Long enough for a unary call to finish. Watches never finish, and are cut off then.
SHUTDOWN_GRACE_S = 0.5
# How long a call that was cut off may take to tidy up.
CALLS_END_S = 1.0


class Service(Protocol):
    """A class that inherits from it has no RPCs and is always healthy, unless it says otherwise."""

    def register(self, server: grpc.aio.Server) -> Sequence[str]:
        """Add the servicers, and return the full names of their gRPC services."""
        return ()

    async def run(self) -> None:
        """Do the background work until cancelled. An exception ends the process."""

    def is_healthy(self) -> bool:
        return True

    def is_alive(self) -> bool:
        """False only when a restart would help, and so not because something else is down."""
        return True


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


class Server:
    """Binds when it is made, so that services can be given its address before it serves."""

    def __init__(
        self,
        listen: Address,
        security: Security,
        *,
        health_listen: Address | None = None,
        access: Access | None = None,
        max_connections: int = MAX_CONNECTIONS,
        max_request_bytes: int = MAX_REQUEST_BYTES,
        idle_timeout_s: int = IDLE_TIMEOUT_S,
    ) -> None:
        is_mutual = security.tls is not None and security.tls.is_mutual
        is_chosen = is_mutual or (security.token and not security.is_default)
        if not listen.is_loopback and not is_chosen:
            raise InvalidInputError(
                f"listening on {listen} needs a token (HELIOSTAT_TOKEN or --token-file) or mutual "
                "TLS (--tls-cert, --tls-key, --tls-ca); the default token is for loopback only"
            )
        self._cleanup = contextlib.AsyncExitStack()
        self._calls = _Calls()
        self._health = Health()
        self.access = access or Access(security)
        public = Listener(
            listen,
            security.tls,
            [self._calls, Interceptor(self.access)],
            max_connections=max_connections,
            max_request_bytes=max_request_bytes,
            idle_timeout_s=idle_timeout_s,
        )
        self.address = public.address
        self._with_services = [public]
        self._health_only: list[Listener] = []
        if health_listen is not None:
            probes = Listener(
                health_listen,
                None,
                [self._calls, Interceptor(Access(Security()))],
                max_connections=MAX_HEALTH_CONNECTIONS,
                max_request_bytes=MAX_HEALTH_REQUEST_BYTES,
            )
            self._health_only.append(probes)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stop(None)
        await self._calls.ended()
        await self._cleanup.aclose()

    def own_peer(self) -> Peer:
        """A connection for the services in this process to call each other. Call it before `serve`.

        It has a port of its own, so that they go on scaling when callers have filled the public
        one. That port takes only a token that never leaves the process.
        """
        security = Security(secrets.token_hex(32))
        private = Listener(
            Address("127.0.0.1", 0),
            None,
            [self._calls, Interceptor(Access(security))],
            max_connections=MAX_HEALTH_CONNECTIONS,
            max_request_bytes=MAX_REQUEST_BYTES,
            idle_timeout_s=None,
        )
        self._with_services.append(private)
        peer = Peer("Heliostat", str(private.address), security, of_service=True)
        self._cleanup.push_async_exit(peer)
        return peer

    async def serve(self, services: Sequence[Service], stop: asyncio.Event) -> None:
        """Serve until `stop` is set or a service fails."""
        public, *private = (each.server for each in self._with_services)
        named = {name: service for service in services for name in service.register(public)}
        for server in private:
            for service in services:
                service.register(server)
        listed = [*named, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(listed, public, _descriptors())
        for server in (public, *(each.server for each in self._health_only)):
            health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        await self._report_health(named)
        for each in (*self._with_services, *self._health_only):
            await each.server.start()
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
        await self._stop(SHUTDOWN_GRACE_S)
        log.info("stopped")

    async def _report_health(self, named: dict[str, Service]) -> None:
        verdicts = {name: service.is_healthy() for name, service in named.items()}
        alive = all(service.is_alive() for service in named.values())
        for name, healthy in (verdicts | {"": all(verdicts.values()), LIVENESS: alive}).items():
            answer = health_pb2.HealthCheckResponse
            await self._health.set(name, answer.SERVING if healthy else answer.NOT_SERVING)

    async def _stop(self, grace_s: float | None) -> None:
        listeners = (*self._with_services, *self._health_only)
        await asyncio.gather(*(each.server.stop(grace_s) for each in listeners))


def _descriptors() -> descriptor_pool.DescriptorPool:
    """A private pool, since Ray's service names would clash with Ray's own in the default one."""
    pool = descriptor_pool.DescriptorPool()
    compiled = resources.files("heliostat.api").joinpath("descriptors.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        pool.AddSerializedFile(file.SerializeToString())
    for module in (health_pb2, reflection_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    return pool
