"""Threads for calls that may never return, and so must hold up neither a pool nor an exit."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from heliostat.errors import HeliostatError, UnavailableError
from heliostat_instances.providers.ray_plugin.internals import words_of

ResultT = TypeVar("ResultT")


def begin(call: Callable[[], ResultT]) -> Future[ResultT]:
    """A failure is a `HeliostatError`, whose cause is the plugin's own exception."""
    future: Future[ResultT] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except HeliostatError as error:
            future.set_exception(error)
        except BaseException as error:
            # A plugin may even call `sys.exit`.
            failure = UnavailableError(words_of(error))
            failure.__cause__ = error
            future.set_exception(failure)

    threading.Thread(target=run, name="ray-plugin", daemon=True).start()
    return future


async def ends_within(future: Future[ResultT], timeout_s: float | None) -> bool:
    """The call goes on if it does not, or if the caller is cancelled."""
    waiting = asyncio.wrap_future(future)
    try:
        await asyncio.wait([waiting], timeout=timeout_s)
    finally:
        if not waiting.cancel():
            waiting.exception()
    return future.done()
