"""Waking tasks when something changes, without a queue that a slow reader could fill."""

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import AsyncIterator, Collection

DELAY_PER_HOST_S = 1e-4
SHORTEST_DELAY_S, LONGEST_DELAY_S = 0.02, 1.0
# A reader that is further behind than this many changes gets everything anew.
CHANGES_KEPT = 128


class Version:
    """An opaque version that tasks can follow. Values are never reused, even after a restart."""

    def __init__(self) -> None:
        self._prefix = secrets.token_hex(4)
        self._count = 0
        self._log: deque[tuple[int, Collection[str]]] = deque(maxlen=CHANGES_KEPT)
        self._changed = asyncio.Event()

    def __str__(self) -> str:
        return f"{self._prefix}-{self._count}"

    def changed_since(self, version: str) -> list[str] | None:
        """The keys that `advance` has been given since `version`, or None if that is not known."""
        prefix, _, number = version.partition("-")
        count = (
            int(number)
            if prefix == self._prefix and number.isdecimal() and len(number) < 20
            else -1
        )
        oldest = self._log[0][0] if len(self._log) == CHANGES_KEPT else 0
        if not oldest <= count <= self._count:
            return None
        return list({key: None for at, keys in self._log if at > count for key in keys})

    def advance(self, changed: Collection[str] = ()) -> None:
        """`changed` is the keys of the rows that are new, different or gone."""
        self._count += 1
        if changed:
            self._log.append((self._count, changed))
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

    async def ring_on(self, version: Version) -> None:
        """Ring now and after each change, until cancelled."""
        async for _ in version.follow():
            self.ring()

    def ring_unhurried(self, hosts: int) -> None:
        """A large cluster always has news, and a turn for each would hold up what is urgent."""
        if (delay_s := min(hosts * DELAY_PER_HOST_S, LONGEST_DELAY_S)) < SHORTEST_DELAY_S:
            self.ring()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(delay_s, self.ring)

    async def wait(self, at_most_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(max(at_most_s, 0)):
                await self._rung.wait()
        self._rung.clear()
