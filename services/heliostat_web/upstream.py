"""The server that the site reads: a cluster's own Heliostat or a hub, which may start later."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import grpc
import structlog
from grpc_health.v1 import health_pb2, health_pb2_grpc

from heliostat.errors import HeliostatError, NotFoundError, UnavailableError
from heliostat.rpc import default_token
from heliostat.rpc.address import DEFAULT_ADDRESS, TELEMETRY_ADDRESS, Address
from heliostat.rpc.auth import Security
from heliostat.rpc.channel import Peer, RequestT, ResponseT
from heliostat.rpc.connection_problems import Mismatch
from heliostat.rpc.hub_connection import HubConnection

log = structlog.get_logger()

_HUB = "heliostat.api.hub.v1.HubService"
_AUTOSCALER = "heliostat.api.autoscaler.v1.AutoscalerService"
_TELEMETRY_PACKAGE = "heliostat.api.telemetry.v1"
_TELEMETRY = f"{_TELEMETRY_PACKAGE}.TelemetryService"
_PROBE_TIMEOUT_S = 5.0


@dataclass(frozen=True, slots=True)
class Target:
    """Where to look. If there is both an `address` and a `hub`, the first to answer is kept."""

    address: str | None = None
    security: Security = field(default_factory=lambda: Security(is_default=True))
    """For `address`. Its token is the site's own, and is never sent for another reader."""
    hub: HubConnection | None = None
    telemetry_address: str | None = None
    """For when the services run apart."""

    @property
    def addresses(self) -> list[str]:
        return [each for each in (self.address, self.hub and self.hub.address) if each]

    def has_token(self) -> bool:
        """Whether the site has a token of its own. On loopback there is the default one."""
        is_local = Address.parse(self.addresses[0]).is_loopback
        return bool(is_local or self.security.token or (self.hub and self.hub.token()))


@dataclass(frozen=True, slots=True)
class Found:
    peer: Peer
    """It sends no token of its own."""
    is_hub: bool


class Upstream:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._found: Found | None = None
        self._search: asyncio.Task[Found] | None = None
        self._peers = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._search:
            self._search.cancel()
            await asyncio.gather(self._search, return_exceptions=True)
        await self._peers.aclose()

    async def find(self) -> Found:
        """Requests that come while the server is being looked for share one search."""
        if self._found is None:
            if self._search is None or self._search.done():
                self._search = asyncio.create_task(self._first_to_answer())
            return await asyncio.shield(self._search)
        return self._found

    def own_token(self) -> str | None:
        """The token of the user who runs the site, as it is now."""
        target, found = self.target, self._found
        address, token = target.addresses[0], target.security.token
        if target.hub and (found.is_hub if found else target.address is None):
            address, token = target.hub.address, target.hub.token()
        if token is None and Address.parse(address).is_loopback:
            # A server that starts later takes the token that is made here.
            return default_token.find_token() or default_token.make_token()
        return token

    async def _first_to_answer(self) -> Found:
        problems: dict[str, str] = {}
        for address, connect in self._candidates():
            # A hub has TLS by default, so one address may need a second try.
            if address in problems and Mismatch.WANTS_TLS.value not in problems[address]:
                continue
            async with contextlib.AsyncExitStack() as peers:
                try:
                    found = await self._identify(await peers.enter_async_context(connect()), peers)
                except HeliostatError as error:
                    problems[address] = "; ".join(filter(None, [problems.get(address), str(error)]))
                    continue
                self._found, self._peers = found, peers.pop_all()
            log.info("server_found", address=address, is_hub=found.is_hub)
            return found
        raise UnavailableError("; ".join(problems.values()))

    def _candidates(self) -> Iterator[tuple[str, Callable[[], Peer]]]:
        target = self.target
        if address := target.address:
            yield address, lambda: Peer("Heliostat", address, Security(tls=target.security.tls))
        if target.hub:
            yield target.hub.address, replace(target.hub, sends_token=False).peer

    async def _identify(self, peer: Peer, peers: contextlib.AsyncExitStack) -> Found:
        if await _serves(peer, _HUB):
            return Found(peer, is_hub=True)
        if not await _serves(peer, _AUTOSCALER):
            raise UnavailableError(f"{peer.address} is neither a hub nor the autoscaler service")
        if await _serves(peer, _TELEMETRY):
            return Found(peer, is_hub=False)
        # Beside an autoscaler on another port, the default could be another cluster's telemetry.
        is_default = peer.address == DEFAULT_ADDRESS
        if not (address := self.target.telemetry_address or TELEMETRY_ADDRESS * is_default):
            raise UnavailableError(
                f"the autoscaler service at {peer.address} runs apart from the telemetry service; "
                "start `heliostat ui` with that one's address in HELIOSTAT_TELEMETRY_ADDRESS"
            )
        telemetry = Peer("the telemetry service", address, peer.security)
        await peers.enter_async_context(telemetry)
        both = await peers.enter_async_context(_ServicesApart(peer.address, telemetry))
        return Found(both, is_hub=False)


async def _serves(peer: Peer, service: str) -> bool:
    """The health service knows which services a server has, and needs no token."""
    method = health_pb2_grpc.HealthStub(peer.channel).Check  # type: ignore[attr-defined]
    try:
        await peer.call(
            method, health_pb2.HealthCheckRequest(service=service), timeout_s=_PROBE_TIMEOUT_S
        )
    except NotFoundError:
        return False
    return True


@dataclass(frozen=True, slots=True)
class _TelemetryMethod:
    method: Any


class _ServicesApart(Peer):
    """The autoscaler service, with the calls of the telemetry service sent on to that."""

    def __init__(self, address: str, telemetry: Peer) -> None:
        super().__init__("the autoscaler service", address, telemetry.security)
        self._telemetry = telemetry
        self.channel = cast("grpc.aio.Channel", _SplitChannel(self.channel, telemetry.channel))

    async def call(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[RequestT, ResponseT] | _TelemetryMethod",
        request: RequestT,
        **how: Any,
    ) -> ResponseT:
        if isinstance(method, _TelemetryMethod):
            answer: ResponseT = await self._telemetry.call(method.method, request, **how)
            return answer
        return await super().call(method, request, **how)


@dataclass(frozen=True, slots=True)
class _SplitChannel:
    autoscaler: grpc.aio.Channel
    telemetry: grpc.aio.Channel

    def unary_unary(self, path: str, **coding: Any) -> object:
        if path.startswith(f"/{_TELEMETRY_PACKAGE}."):
            return _TelemetryMethod(self.telemetry.unary_unary(path, **coding))
        return self.autoscaler.unary_unary(path, **coding)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.autoscaler, name)
