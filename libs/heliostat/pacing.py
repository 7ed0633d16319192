"""Spreads a long loop over time, so that it does not delay the control loop.

A thread would not do. It would take half of the interpreter from a plan that is being made.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

ItemT = TypeVar("ItemT")

SLICE_S = 0.002
PAUSE_PER_WORK = 30


async def paced(items: Iterable[ItemT]) -> AsyncIterator[ItemT]:
    """Making the items and working on them then takes about 3% of the time."""
    began_s = time.thread_time()
    for item in items:
        yield item
        if (worked_s := time.thread_time() - began_s) > SLICE_S:
            await asyncio.sleep(worked_s * PAUSE_PER_WORK)
            began_s = time.thread_time()
