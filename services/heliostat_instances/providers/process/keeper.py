"""The small parent process of one node: it waits for the raylet, then clears up after it.

It needs nothing from Heliostat once started. If it is killed, the raylet and its work carry on
and only the exit code is lost. SIGTERM asks it to end the node.
"""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from heliostat_instances.providers.process import children, node_files
from heliostat_instances.providers.process.process_tag import MARKER_VARIABLE, ProcessTag

GRACE_S = 5.0
"""How long a raylet has between SIGTERM and SIGKILL."""
_CAUSES = {
    children.NO_GCS: "it cannot reach the GCS",
    children.TOKEN_REFUSED: "it has no token that the GCS accepts",
}


class Keeper:
    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._stopping = False
        signal.signal(signal.SIGTERM, self._stop)
        signal.signal(signal.SIGALRM, lambda *_: self._send(signal.SIGKILL))

    def run(self, marker: ProcessTag, settings: str) -> None:
        report_fd, launcher_fd = os.pipe()
        self._child = subprocess.Popen(
            children.command("launcher", settings, str(launcher_fd)), pass_fds=[launcher_fd]
        )
        os.close(launcher_fd)
        if self._stopping:
            self._send(signal.SIGTERM)
        # Loaded only now, so that the launcher does not wait for psutil.
        from heliostat_instances.providers.process import process_tree

        process_tree.adopt_orphans()
        with os.fdopen(report_fd) as report:
            session_dir = report.read()
        returncode = self._reap_until(self._child)
        process_tree.kill_own_tree()
        node_files.write_exit(marker, _explain(marker, returncode, bool(session_dir)))
        if session_dir:
            _delete_session_files(Path(session_dir), marker)

    def _stop(self, *_: object) -> None:
        if not self._stopping:
            self._stopping = True
            signal.setitimer(signal.ITIMER_REAL, GRACE_S)
            self._send(signal.SIGTERM)

    def _send(self, number: int) -> None:
        # Not through `Popen`, which might reap the child under the wait that this interrupts.
        if self._child and self._child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._child.pid, number)

    @staticmethod
    def _reap_until(child: subprocess.Popen[bytes]) -> int:
        """Wait for `child`. Orphans that end meanwhile are this process's to reap as well."""
        with contextlib.suppress(ChildProcessError):
            while child.returncode is None:
                pid, status = os.wait()
                if pid == child.pid:
                    child.returncode = os.waitstatus_to_exitcode(status)
        return child.wait()


def _explain(marker: ProcessTag, returncode: int, reached_raylet: bool) -> str:
    """It never quotes the log, where a raylet may have written a job's environment."""
    subject = "the raylet" if reached_raylet else "Ray did not start: its launcher"
    outcome = f"{subject} {children.describe_exit(returncode)}"
    # What a log says just before an outside signal is not the cause.
    if returncode in (0, -signal.SIGKILL, -signal.SIGTERM):
        return outcome
    if not reached_raylet and returncode in _CAUSES:
        outcome += f", since {_CAUSES[returncode]}"
    return f"{outcome}; see {node_files.log_path(marker)}"


def _delete_session_files(session_dir: Path, marker: ProcessTag) -> None:
    """Delete this node's sockets and system logs from the folder that it shares with the head."""
    tag = marker.instance_id.removeprefix("node-")
    for pattern in (f"sockets/?{tag}", f"logs/*.{tag}.*", f"*_{tag}*", f"logs/*_{tag}*"):
        for path in session_dir.glob(pattern):
            with contextlib.suppress(OSError):
                path.unlink()


def main() -> None:
    settings, lock_fd = sys.argv[1:]
    # This copy held the provider's lock until now, when the marker can be seen from outside.
    os.close(int(lock_fd))
    marker = ProcessTag.decode(os.environ[MARKER_VARIABLE])
    assert marker is not None
    Keeper().run(marker, settings)


if __name__ == "__main__":
    main()
