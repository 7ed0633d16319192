"""What Ray's updater is given in place of `subprocess`: it keeps the output, and can be stopped."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO

TAIL_CHARS = 400
_READ_BYTES = 8192
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_NOISE = re.compile(
    r"Warning: Permanently added|(Shared c|C)onnection to \S+ closed\.|bash: no job control"
    r"|bash: cannot set terminal process group|logout$"
)


class Stopped(BaseException):
    """No `except Exception` of Ray's may catch it, and then write tags or try again."""


class Commands:
    DEVNULL = subprocess.DEVNULL

    def __init__(self, log: Path, before_each: Callable[[], None]) -> None:
        """`before_each` can wait, or raise to prevent a command."""
        self.log = log
        self.failure = ""
        """How the last command failed, with the end of its output. Empty if it did not."""
        self._before_each = before_each
        self._last_began = 0
        """Where in the log."""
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

    def last_output(self) -> str:
        """The end of what the latest command has written, on one line."""
        with contextlib.suppress(OSError), self.log.open("rb") as log:
            log.seek(max(self._last_began, log.seek(0, os.SEEK_END) - _READ_BYTES))
            return _tail(log.read())
        return _tail(b"")

    def _run(self, command: list[str], output: IO[bytes] | None) -> None:
        self._before_each()
        with self.log.open("ab") as log:
            self._last_began = log.tell()
            with self._lock:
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
            self.failure = ""
            if status:
                self.failure = f"a command exited with {status}: {self.last_output()}"
                # The command itself may hold a secret.
                raise subprocess.CalledProcessError(status, command[0])


def _tail(output: bytes) -> str:
    lines = (
        line.strip() for line in _ESCAPES.sub("", output.decode(errors="replace")).splitlines()
    )
    text = " | ".join(line for line in lines if line and not _NOISE.match(line))
    return f"...{text[-TAIL_CHARS:]}" if len(text) > TAIL_CHARS else text or "it gave no output"
