"""Lets many callers poll an answer that is costly to make."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")

# Making it takes at most a thirtieth of the time, unless that would leave it older than this.
PAUSE_PER_WORK = 30
MAX_PAUSE_S = 15.0
# A caller waits this long for a new answer, and then takes the last one if that is recent enough.
PATIENCE_S = 0.1
MAX_AGE_S = 30.0
MAX_QUESTIONS = 64


class SharedAnswer(Generic[T]):
    """It is made only when someone asks. In a small cluster, it is kept for under a second."""

    def __init__(self, make: Callable[[], Awaitable[T]]) -> None:
        self._make = make
        self._making: asyncio.Future[T] | None = None
        self._last: T | None = None
        self._made_s = self._due_s = -math.inf

    async def get(self) -> T:
        clock = asyncio.get_running_loop().time
        if self._last is not None and clock() < self._due_s:
            return self._last
        if self._making is None or self._making.done():
            self._making = asyncio.ensure_future(self._renew(clock))
            # The error is for the callers, and they may all have gone.
            self._making.add_done_callback(lambda done: done.cancelled() or done.exception())
        making = self._making
        if self._last is not None and clock() < self._made_s + MAX_AGE_S:
            await asyncio.wait([making], timeout=PATIENCE_S)
            if not making.done():
                return self._last
        return await asyncio.shield(making)

    async def _renew(self, clock: Callable[[], float]) -> T:
        began_s = clock()
        self._last = answer = await self._make()
        self._made_s = clock()
        self._due_s = self._made_s + min((self._made_s - began_s) * PAUSE_PER_WORK, MAX_PAUSE_S)
        return answer


class SharedAnswers(Generic[T]):
    """One for each question, kept only while `is_costly` holds for its answer."""

    def __init__(self, is_costly: Callable[[T], bool]) -> None:
        self._is_costly = is_costly
        self._kept: dict[str, SharedAnswer[T]] = {}

    async def get(self, question: str, make: Callable[[], Awaitable[T]]) -> T:
        shared = self._kept.get(question) or SharedAnswer(make)
        answer = await shared.get()
        self._kept.pop(question, None)
        if self._is_costly(answer):
            self._kept[question] = shared
        if len(self._kept) > MAX_QUESTIONS:
            del self._kept[next(iter(self._kept))]
        return answer
