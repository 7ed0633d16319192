"""Find and end a tree of processes.

Signals go through `psutil.Process`, which knows a process by its id and its start time, so a
reused id is never hit.
"""

import contextlib
import ctypes
import os
import sys
import time
from collections.abc import Callable, Iterable

import psutil

POLL_S = 0.02
KILL_TIMEOUT_S = 10.0
_PR_SET_CHILD_SUBREAPER = 36


def is_alive(process: psutil.Process) -> bool:
    try:
        if not process.is_running():
            return False
        # A process shows as a zombie once its first thread has ended, while others may run on.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def with_descendants(roots: Iterable[psutil.Process]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for root in roots:
        if root not in found and is_alive(root):
            found.add(root)
            with contextlib.suppress(psutil.Error):
                found.update(root.children(recursive=True))
    return found


def session_members(session_id: int) -> set[psutil.Process]:
    """The caller must know that the session's leader has not been reaped, or its id may be new."""
    found = set()
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if pid and os.getsid(pid) == session_id:
                found.add(psutil.Process(pid))
    return found


def terminate(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.terminate()


def wait_for_end(processes: Iterable[psutil.Process], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    left = list(processes)
    while (left := [p for p in left if is_alive(p)]) and time.monotonic() < deadline:
        time.sleep(POLL_S)


def kill_all(find: Callable[[], Iterable[psutil.Process]]) -> None:
    """Kill until `find` comes back empty, since a process may fork just before it is hit."""
    deadline = time.monotonic() + KILL_TIMEOUT_S
    while (left := [p for p in find() if is_alive(p)]) and time.monotonic() < deadline:
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        wait_for_end(left, deadline - time.monotonic())


def adopt_orphans() -> None:
    """On Linux, keep descendants in this process's tree even when they detach themselves."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_own_tree() -> None:
    """Kill and reap all that this process started. It must be the leader of its session."""
    me = psutil.Process()
    kill_all(lambda: (with_descendants([me]) | session_members(me.pid)) - {me})
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
