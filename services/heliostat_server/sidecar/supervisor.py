"""Keeps one child process running, and does the duties of PID 1.

On x86-64 it is 39 MiB resident, of which 17 MiB is not shared.
"""

import contextlib
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from heliostat.observability import out_of_memory
from heliostat_server.sidecar.output import SidecarOutput

TICK_S = 0.25
_ENDING = (signal.SIGTERM, signal.SIGINT)
_PASSED_ON = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True, slots=True)
class Pace:
    first_pause_s: float = 0.5
    longest_pause_s: float = 30.0
    steady_s: float = 60.0
    """A child that ran this long starts the pauses afresh."""
    probe_interval_s: float = 10.0
    missed_probes: int = 6
    stop_grace_s: float = 20.0


class SidecarSupervisor:
    """Takes over the process's signals and children, so there can be only one."""

    def __init__(self, output: SidecarOutput, pace: Pace | None = None) -> None:
        self._output = output
        self._pace = pace or Pace()
        self._child: subprocess.Popen[bytes] | None = None
        self._ending_at: float | None = None
        # Unlike a lock or an event, this queue is safe to use from a signal handler.
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()
        for number in (*_ENDING, *_PASSED_ON, signal.SIGCHLD):
            signal.signal(number, lambda number, _: self._signals.put(number))

    def idle(self, for_s: float = float("inf")) -> None:
        until = time.monotonic() + for_s
        while self._ending_at is None and (left_s := until - time.monotonic()) > 0:
            self._turn(min(left_s, TICK_S))

    def keep_running(self, command: Sequence[str], is_alive: Callable[[], bool]) -> None:
        """Return only after SIGTERM or SIGINT."""
        pause_s = self._pace.first_pause_s
        while self._ending_at is None:
            began = time.monotonic()
            try:
                cause = self._run_once(command, is_alive)
            except (OSError, RuntimeError) as error:
                cause = f"it could not be started: {error}"
            if time.monotonic() - began >= self._pace.steady_s:
                pause_s = self._pace.first_pause_s
            if self._ending_at is None:
                self._output.log("error", "sidecar_restarting", cause=cause, pause_s=pause_s)
            self.idle(pause_s)
            pause_s = min(2 * pause_s, self._pace.longest_pause_s)

    def _run_once(self, command: Sequence[str], is_alive: Callable[[], bool]) -> str:
        """Returns why the child ended."""
        child = self._child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        self._output.log("info", "sidecar_started", pid=child.pid)
        over, hung = threading.Event(), threading.Event()
        relay = threading.Thread(target=self._output.relay, args=(child.stdout,), daemon=True)
        verdict = None
        try:
            relay.start()
            threading.Thread(target=self._probe, args=(is_alive, over, hung), daemon=True).start()
            while child.returncode is None and verdict is None:
                verdict = self._verdict(hung.is_set())
                if verdict is None:
                    self._turn(TICK_S)
        finally:
            over.set()
            child.kill()
            child.wait()
            self._child = None
        # A grandchild may be holding the pipe open.
        relay.join(1)
        return verdict or _describe(child.returncode)

    def _verdict(self, hung: bool) -> str | None:
        """Why the child must be killed now, if it must."""
        if self._ending_at is not None and time.monotonic() > self._ending_at:
            return "it did not stop when asked"
        if hung:
            return f"it failed {self._pace.missed_probes} liveness checks in a row"
        return None

    def _probe(
        self, is_alive: Callable[[], bool], over: threading.Event, hung: threading.Event
    ) -> None:
        missed = 0
        while missed < self._pace.missed_probes:
            if over.wait(self._pace.probe_interval_s):
                return
            missed = 0 if is_alive() else missed + 1
        hung.set()

    def _turn(self, at_most_s: float) -> None:
        with contextlib.suppress(queue.Empty):
            number = self._signals.get(timeout=at_most_s)
            if number in _ENDING and self._ending_at is None:
                self._ending_at = time.monotonic() + self._pace.stop_grace_s
            if number != signal.SIGCHLD and self._child is not None:
                self._child.send_signal(number)
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if self._child is not None and ended[0] == self._child.pid:
                    self._child.returncode = os.waitstatus_to_exitcode(ended[1])


def _describe(code: int) -> str:
    if code == out_of_memory.EXIT_STATUS:
        return "it ran out of memory; raise the memory limit in autoscalerOptions.resources"
    if code >= 0:
        return f"it exited with status {code}"
    # The kernel's OOM kill is the first. C and C++ code meets a failed allocation with the others.
    is_like_oom = -code in (signal.SIGKILL, signal.SIGABRT, signal.SIGSEGV)
    hint = ", perhaps for lack of memory" if is_like_oom else ""
    return f"it was ended by signal {-code}{hint}"
