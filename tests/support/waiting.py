"""Wait for a condition instead of for a length of time."""

import asyncio
import inspect
import time

POLL_S = 0.02


def wait_until(probe, what, timeout_s=60, poll_s=POLL_S):
    """Return the first true result of `probe()`."""
    deadline = time.monotonic() + timeout_s
    while not (result := probe()):
        assert time.monotonic() < deadline, f"timed out after {timeout_s} s waiting for {what}"
        time.sleep(poll_s)
    return result


async def eventually(probe, what, timeout_s=30):
    """Return the first true result of `probe()`, which may be a coroutine function."""
    deadline = time.monotonic() + timeout_s
    while True:
        result = probe()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        assert time.monotonic() < deadline, f"timed out after {timeout_s} s waiting for {what}"
        await asyncio.sleep(POLL_S)
