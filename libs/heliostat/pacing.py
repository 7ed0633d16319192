"""Cuts long work into short slices, since all four services may share one event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Iterable
from typing import TypeVar

T = TypeVar("T")

SLICE_S = 0.001
# Unhurried work takes a tenth of the loop's time, once it has turned out to be long.
REST_PER_WORK = 9
LONG_WORK_S = 0.05
MAX_REST_S = 0.1


class Pacer:
    """Paces one piece of work, and adds up what it costs us and the GCS."""

    def __init__(self, *, unhurried: bool = False) -> None:
        self.work_s = 0.0
        self.wait_s = 0.0
        """For the GCS's answers."""
        self._unhurried = unhurried
        self._slice_began_s = time.monotonic()

    async def each(self, items: Iterable[T]) -> AsyncIterator[T]:
        """Let other tasks run whenever the caller has spent a slice on the items."""
        for item in items:
            yield item
            if time.monotonic() - self._slice_began_s >= SLICE_S:
                await self._rest()

    async def wait_for(self, answer: Awaitable[T]) -> T:
        self._end_slice()
        try:
            return await answer
        finally:
            asked_s, self._slice_began_s = self._slice_began_s, time.monotonic()
            self.wait_s += self._slice_began_s - asked_s

    def _end_slice(self) -> float:
        began_s, self._slice_began_s = self._slice_began_s, time.monotonic()
        self.work_s += self._slice_began_s - began_s
        return self._slice_began_s - began_s

    async def _rest(self) -> None:
        worked_s = self._end_slice()
        is_long = self._unhurried and self.work_s > LONG_WORK_S
        await asyncio.sleep(min(worked_s * REST_PER_WORK, MAX_REST_S) if is_long else 0)
        self._slice_began_s = time.monotonic()
