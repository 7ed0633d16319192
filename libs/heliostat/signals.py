"""Waking tasks when something changes, without a queue that a slow reader could fill."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator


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

    def ring(self) -> None:
        self._rung.set()

    async def wait(self, at_most_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(max(at_most_s, 0)):
                await self._rung.wait()
        self._rung.clear()
