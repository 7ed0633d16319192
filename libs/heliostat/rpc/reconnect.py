"""A gRPC channel that can be replaced while its stubs stay in use.

A deadline ends a call but not its connection, so after a machine dies, gRPC would go on sending
calls into the dead one. A new channel connects again, looks the name up again and loads renewed
certificates.
"""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

_FAILED = grpc.ChannelConnectivity.TRANSIENT_FAILURE


class ReplaceableChannel:
    """Stubs take it in place of a channel."""

    def __init__(self, open_channel: Callable[[], grpc.aio.Channel]) -> None:
        self._open = open_channel
        self._channel = open_channel()
        self._calls: Counter[grpc.aio.Channel] = Counter()
        self._is_closed = False

    def unary_unary(self, *method: Any, **coding: Any) -> Callable[..., Any]:
        return lambda *call, **how: self._current().unary_unary(*method, **coding)(*call, **how)

    def unary_stream(self, *method: Any, **coding: Any) -> Callable[..., Any]:
        return lambda *call, **how: self._current().unary_stream(*method, **coding)(*call, **how)

    async def channel_ready(self) -> None:
        async with self.in_use():
            await self._channel.channel_ready()

    async def close(self) -> None:
        self._is_closed = True
        for channel in {self._channel, *self._calls}:
            await channel.close()

    @contextlib.asynccontextmanager
    async def in_use(self) -> AsyncIterator[Callable[[], None]]:
        """Make a call inside it. It yields a function that replaces the channel of that call.

        A channel that has failed to connect is replaced anyway. A replaced channel is closed after
        its last call, since closing it would cancel the callers.
        """
        channel = self._channel

        def replace() -> None:
            if channel is self._channel and not self._is_closed:
                self._channel = self._open()

        self._calls[channel] += 1
        try:
            yield replace
        finally:
            if not self._is_closed and channel.get_state() is _FAILED:
                replace()
            self._calls[channel] -= 1
            if not self._calls[channel]:
                del self._calls[channel]
                if channel is not self._channel:
                    await channel.close()

    def _current(self) -> grpc.aio.Channel:
        # Looking up a method on a closed channel can make gRPC abort the whole process.
        if self._is_closed:
            raise grpc.aio.UsageError("the channel is closed")
        return self._channel
