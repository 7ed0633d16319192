"""Child processes, and the JSON lines that they write."""

import contextlib
import json
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heliostat.errors import UnavailableError
from heliostat_instances.providers.process import children
from heliostat_instances.providers.process.head import HOST, LocalHead

STOP_TIMEOUT_S = 15.0


@dataclass(frozen=True)
class Program:
    name: str
    process: subprocess.Popen[bytes]
    log: Path

    def check_alive(self) -> None:
        if (code := self.process.poll()) is not None:
            with self.log.open("rb") as log:
                cause = children.last_complaint(log.fileno())
            raise UnavailableError(f"{self.name} {children.describe_exit(code)}: {cause}")


def python_program(
    name: str, head: LocalHead, module: str, *arguments: str, **env: str
) -> contextlib.AbstractContextManager[Program]:
    return running_module(name, head.folder / f"{name}.log", head.env | env, module, *arguments)


@contextlib.contextmanager
def running_module(
    name: str, path: Path, env: Mapping[str, str], module: str, *arguments: str
) -> Iterator[Program]:
    """Its output goes to `path`."""
    with path.open("wb") as log:
        # Its own session keeps Ctrl-C from it, so that things end in our order.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments],
            env=env,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            bufsize=0,
            start_new_session=True,
        )
    with process:
        try:
            yield Program(name, process, path)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(STOP_TIMEOUT_S)
            process.kill()


def events(log: Path, name: str) -> list[dict[str, Any]]:
    """The log's complete JSON lines whose `event` is `name`."""
    *lines, _unfinished = log.read_text(errors="replace").split("\n")
    records = (json.loads(line) for line in lines if line.startswith('{"'))
    return [record for record in records if record.get("event") == name]


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]
