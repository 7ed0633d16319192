"""Waits, which are the only places where a signal ends a benchmark.

A signal that raised at once could land between the start of a process and the note to end it, or
in the middle of the clean-up.
"""

import signal
import time
from collections.abc import Callable

from heliostat.errors import TimedOutError

POLL_S = 0.05
TIMEOUT_S = 120.0

_received: list[int] = []


def defer_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: _received.append(number))


def pause(duration_s: float) -> None:
    end_s = time.monotonic() + duration_s
    while not _received:
        left_s = end_s - time.monotonic()
        if left_s <= 0:
            return
        time.sleep(min(left_s, POLL_S))
    raise KeyboardInterrupt


def wait_for(what: str, probe: Callable[[], object], interval_s: float = POLL_S) -> None:
    deadline_s = time.monotonic() + TIMEOUT_S
    while not probe():
        if time.monotonic() > deadline_s:
            raise TimedOutError(f"waited {TIMEOUT_S:g} s for {what}")
        pause(interval_s)
