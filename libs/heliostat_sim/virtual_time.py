"""Virtual time."""

import heapq
import math
from collections.abc import Callable
from itertools import count
from typing import Any


class Timeline:
    """Calls that are due at the same time run in the order in which they were asked for."""

    def __init__(self, start_s: float) -> None:
        self.start_s = start_s
        self.now_s = start_s
        self._calls: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._serial = count()

    @property
    def next_s(self) -> float:
        return self._calls[0][0] if self._calls else math.inf

    def at(self, time_s: float, call: Callable[..., object], *arguments: Any) -> None:
        """A time in the past means now, and an infinite one never."""
        if time_s < math.inf:
            entry = max(time_s, self.now_s), next(self._serial), call, arguments
            heapq.heappush(self._calls, entry)

    def after(self, delay_s: float, call: Callable[..., object], *arguments: Any) -> None:
        self.at(self.now_s + delay_s, call, *arguments)

    def advance(self, time_s: float) -> None:
        """Run every call that is due by `time_s`, and stop the clock there."""
        calls = self._calls
        while calls and calls[0][0] <= time_s:
            self.now_s, _, call, arguments = heapq.heappop(calls)
            call(*arguments)
        self.now_s = max(self.now_s, time_s)
