"""What Ray's updater is given in place of `subprocess`: it keeps the output, and can be stopped.

A command's text and its output can hold secrets, so they go only to the log file, which only its
owner can read. Everything else is told the step, the exit code and the file's path.
"""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO

from heliostat.disk import disk_is_full
from heliostat.errors import HeliostatError
from heliostat.files import open_private_log
from heliostat_instances.providers.ray_plugin.internals import whole_text

_SSH_FAILED = 255


class Stopped(BaseException):
    """No `except Exception` of Ray's may catch it, and then write tags or try again."""


class Commands:
    DEVNULL = subprocess.DEVNULL

    def __init__(self, log: Path, before_each: Callable[[], None]) -> None:
        """`before_each` can wait, or raise to prevent a command."""
        self.step = "the set-up"
        """What the commands are now doing, such as `start command 1 of 2`."""
        self.failure = ""
        """How the last command failed. Empty if it did not."""
        self.log = log
        self._is_logged = True
        self._before_each = before_each
        self._lock = threading.Lock()
        self._is_stopped = False
        self._child: subprocess.Popen[bytes] | None = None

    def check_call(self, command: list[str], **_: object) -> int:
        self._run(command, None)
        return 0

    def check_output(self, command: list[str], **_: object) -> bytes:
        # Not a pipe, which the connection that ssh keeps for later could hold open.
        with tempfile.TemporaryFile() as output:
            self._run(command, output)
            output.seek(0)
            return output.read()

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            if self._child is not None and self._child.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._child.pid, signal.SIGKILL)

    def go_on(self) -> None:
        if self._is_stopped:
            raise Stopped

    def with_log(self, outcome: str) -> str:
        if self._is_logged:
            return f"{outcome}; see {self.log}"
        return f"{outcome}; the output was not kept, since {self.log} cannot be written"

    def without_secrets(self, error: Exception) -> HeliostatError:
        """An exception from a command runner may quote the command, so only the log gets it."""
        kind = type(error).__name__
        self._open_log(f"{kind}: {whole_text(error)}").close()
        return HeliostatError(
            self.failure or self.with_log(f"Ray raised {kind} during or after {self.step}")
        )

    def _open_log(self, heading: str) -> IO[bytes]:
        """ssh hangs up on a command whose output it cannot write, so a full disk gets none."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            self.log.parent.mkdir(mode=0o700, exist_ok=True)
            if not disk_is_full(self.log.parent):
                log = stack.enter_context(open_private_log(self.log))
                log.write(f"==> {heading}\n".encode(errors="replace"))
                stack.pop_all()
                self._is_logged = True
                return log
        self._is_logged = False
        return Path(os.devnull).open("wb")

    def _run(self, command: list[str], output: IO[bytes] | None) -> None:
        self._before_each()
        with self._open_log(self.step) as log, self._lock:
            self.go_on()
            self._child = child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output or log,
                stderr=log,
                start_new_session=True,
            )
        status = child.wait()
        self.go_on()
        if not status:
            self.failure = ""
            return
        hint = ", which ssh gives when it cannot connect or log in" * (status == _SSH_FAILED)
        self.failure = self.with_log(f"{self.step} ended with exit code {status}{hint}")
        raise subprocess.CalledProcessError(status, command[0])
