"""Settings of the interpreter and the allocator that suit a large cluster."""

import contextlib
import ctypes
import gc
import resource
import sys

GC_AFTER_OBJECTS = 30_000
SWITCH_AFTER_S = 0.001
OPEN_FILES = 65_536
_M_ARENA_MAX = -8


def share_one_heap() -> None:
    """Call it before threads start. With glibc, each would keep a freed snapshot's memory."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def allow_many_files() -> None:
    """Each connection is an open file, and many systems start a process with a limit of 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))


def settle() -> None:
    """Call it once the services are built."""
    # With the default, a large cluster's records are searched for cycles many times a round.
    gc.freeze()
    gc.set_threshold(GC_AFTER_OBJECTS)
    # A plan is made in a thread, and each step of a call would wait 5 ms for it to let go.
    sys.setswitchinterval(SWITCH_AFTER_S)
