"""Waking tasks when something changes, without a queue that a slow reader could fill."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator

REST_PER_HOST_S = 1e-4
SHORTEST_REST_S, LONGEST_REST_S = 0.02, 1.0


class Version:
    """An opaque version that tasks can follow. Values are never reused, even after a restart."""

    def __init__(self) -> None:
        self._prefix = secrets.token_hex(4)
        self._count = 0
        self._changed = asyncio.Event()

    def __str__(self) -> str:
        return f"{self._prefix}-{self._count}"

    def advance(self) -> None:
        self._count += 1
        self._changed.set()
        self._changed = asyncio.Event()

    async def follow(self) -> AsyncIterator[None]:
        """Yield at once, and then after each change. Changes that the reader misses merge."""
        while True:
            changed = self._changed
            yield
            await changed.wait()


class Alarm:
    """Wakes one loop. A ring while the loop is at work is kept for its next wait."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    def ring(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._rung.set()

    def ring_unhurried(self, hosts: int) -> None:
        """A large cluster always has news, and a turn for each would hold up what is urgent."""
        if (rest_s := min(hosts * REST_PER_HOST_S, LONGEST_REST_S)) < SHORTEST_REST_S:
            self.ring()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(rest_s, self.ring)

    async def wait(self, at_most_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(max(at_most_s, 0)):
                await self._rung.wait()
        self._rung.clear()
