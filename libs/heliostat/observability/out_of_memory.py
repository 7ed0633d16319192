"""Ends a process that has reached its memory limit, whoever catches the error.

Our loops, asyncio and gRPC all catch any exception, log it and go on. After a failed allocation
that leaves a process that looks alive and does nothing. So logging itself is what checks.
"""

import errno
import logging
import os
import sys
import threading

EXIT_STATUS = errno.ENOMEM

_is_fatal = False


def make_fatal() -> None:
    """Call it after logging is set up, and only where something will start the process again."""
    global _is_fatal
    _is_fatal = True
    for handler in logging.root.handlers:
        handler.addFilter(_check_record)
    in_thread, unraisable = threading.excepthook, sys.unraisablehook

    def on_thread_error(failure: threading.ExceptHookArgs) -> None:
        check(failure.exc_value)
        in_thread(failure)

    def on_unraisable(failure: "sys.UnraisableHookArgs") -> None:
        check(failure.exc_value)
        unraisable(failure)

    threading.excepthook, sys.unraisablehook = on_thread_error, on_unraisable


def check(error: BaseException | None = None) -> None:
    """Exit if `error`, or else the exception that is being handled, came from a lack of memory."""
    if _is_fatal and _is_lack_of_memory(error or sys.exception()):
        # A clean shutdown would need memory.
        os._exit(EXIT_STATUS)


def _check_record(record: logging.LogRecord) -> bool:
    check(record.exc_info[1] if record.exc_info else None)
    return True


def _is_lack_of_memory(error: BaseException | None) -> bool:
    while error is not None:
        match error:
            # The last means that the thread's stack could not be mapped.
            case (
                MemoryError()
                | OSError(errno=errno.ENOMEM)
                | RuntimeError(args=("can't start new thread",))
            ):
                return True
            case BaseExceptionGroup() if any(map(_is_lack_of_memory, error.exceptions)):
                return True
        error = error.__context__
    return False
