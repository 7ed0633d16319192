"""Find and end a cluster's processes: those that carry its mark, and their descendants."""

import contextlib
import os
import time
from collections import defaultdict

import psutil

from heliostat_instances.providers.process import process_tree

# Ray's nodes are not given variables that begin with HELIOSTAT_.
MARK_VARIABLE = "RAY_HELIOSTAT_CLUSTER"
HUB_VARIABLE = "HELIOSTAT_HUB"
_SECOND_LOOK_S = 0.05
_GOODBYE_S = 20.0


def find(mark: str) -> list[psutil.Process]:
    """Never the calling process, nor another cluster that one of this cluster's tasks created."""
    found = []
    unmarked_children = defaultdict(list)
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            carried = _mark_of(process)
            if carried is None:
                unmarked_children[process.ppid()].append(process)
            elif carried == mark:
                found.append(process)
    # The list grows as it is read, down to the last descendant.
    for process in found:
        found.extend(unmarked_children.pop(process.pid, ()))
    return [
        process
        for process in found
        if process.pid != os.getpid() and process_tree.is_alive(process)
    ]


def end(mark: str) -> list[psutil.Process]:
    """Kill them, and return those that are still there after a while."""
    _let_heliostat_say_goodbye(mark)
    deadline = time.monotonic() + process_tree.KILL_TIMEOUT_S
    held: dict[psutil.Process, None] = {}
    # All are stopped first. One that forked as its parent died could leave a child with no mark.
    while new := [process for process in _find_with_care(mark) if process not in held]:
        for process in new:
            held[process] = None
            with contextlib.suppress(psutil.Error):
                process.suspend()
        if time.monotonic() > deadline:
            break
    # Descendants go first, so that they can still be found if this is interrupted.
    process_tree.kill_all(lambda: reversed(held))
    return [process for process in held if process_tree.is_alive(process)] or _find_with_care(mark)


def _let_heliostat_say_goodbye(mark: str) -> None:
    """Without SIGTERM, its hub would lack the last costs and show the cluster as silent."""
    processes = find(mark)
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            if "heliostat_cli" not in process.cmdline() or HUB_VARIABLE not in process.environ():
                continue
            # The supervisor would start it again.
            if (parent := process.parent()) in processes and parent:
                parent.suspend()
            process.terminate()
            process_tree.wait_for_end([process], _GOODBYE_S)


def _find_with_care(mark: str) -> list[psutil.Process]:
    if found := find(mark):
        return found
    # For a moment after exec, the kernel shows an empty environment.
    time.sleep(_SECOND_LOOK_S)
    return find(mark)


def _mark_of(process: psutil.Process) -> str | None:
    try:
        return process.environ().get(MARK_VARIABLE)
    except (psutil.Error, OSError):
        return None
