"""A public client's connection to one service, opened by its first call."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncGenerator, Callable
from typing import TYPE_CHECKING, Protocol, TypeVar

import grpc

from heliostat.errors import HeliostatError, InvalidInputError, UnavailableError
from heliostat.rpc.auth import Security
from heliostat.rpc.channel import Peer, RequestT, ResponseT

if TYPE_CHECKING:
    from grpc.aio import UnaryStreamMultiCallable as _Stream

# Long enough for a restart of the server.
OUTAGE_S = 120.0


class _Versioned(Protocol):
    version: str


_ValueT = TypeVar("_ValueT", bound=_Versioned)


class ServiceConnection:
    def __init__(
        self, name: str, target: str, security: Security, timeout_s: float, kind: type[Peer] = Peer
    ) -> None:
        self._connect = functools.partial(kind, name, target, security)
        self._timeout_s = timeout_s
        self._peer: Peer | None = None

    @property
    def channel(self) -> grpc.aio.Channel:
        return self._open().channel

    async def close(self) -> None:
        peer, self._peer = self._peer, None
        if peer is not None:
            await peer.channel.close()

    async def call(
        self, method: "grpc.aio.UnaryUnaryMultiCallable[RequestT, ResponseT]", request: RequestT
    ) -> ResponseT:
        """The method must be safe to repeat."""
        return await self._open().call_idempotent(method, request, timeout_s=self._timeout_s)

    async def watch(
        self,
        method: Callable[[grpc.aio.Channel], "_Stream[RequestT, ResponseT]"],
        request: RequestT,
        value_of: Callable[[ResponseT], _ValueT],
        outage_s: float,
        on_break: Callable[[HeliostatError], object] | None,
    ) -> AsyncGenerator[_ValueT, None]:
        """A stream is renewed every minute and then repeats its latest value, which is dropped."""
        if not outage_s >= 0:
            raise InvalidInputError(f"outage_s is {outage_s}; it must be zero or more")
        peer, version, broken_s = self._open(), None, None
        async with contextlib.aclosing(peer.watch(method(peer.channel), request)) as stream:
            while (item := await self._next(stream, peer)) is not None:
                if isinstance(item, UnavailableError):
                    if broken_s is None:
                        broken_s = time.monotonic()
                        if on_break is not None:
                            on_break(item)
                    if time.monotonic() - broken_s >= outage_s:
                        raise item
                elif isinstance(item, HeliostatError):
                    raise item
                elif (value := value_of(item)).version != version or broken_s is not None:
                    # After a break even the same version is news: it ends the outage.
                    version, broken_s = value.version, None
                    yield value

    async def _next(self, stream: AsyncGenerator[ResponseT, None], peer: Peer) -> ResponseT | None:
        """None once the link is closed, which gRPC tells as if the reader had been cancelled."""
        try:
            return await anext(stream) if self._peer is peer else None
        except (asyncio.CancelledError, grpc.aio.UsageError):
            task = asyncio.current_task()
            if self._peer is peer or task is None or task.cancelling():
                raise
            return None

    def _open(self) -> Peer:
        # A channel belongs to the loop on which it is made.
        if self._peer is None:
            self._peer = self._connect()
        return self._peer
