"""A sidecar in a session of its own, and what it prints."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.programs import ROOT
from tests.support.waiting import wait_until

PATH = f"{ROOT / 'deploy' / 'image'}{os.pathsep}{Path(sys.executable).parent}"


class Running:
    def __init__(self, process, output):
        self.process, self._output = process, output

    def text(self):
        return self._output.read_text()

    def events(self, name):
        lines = [line for line in self.text().split("\n")[:-1] if line.startswith("{")]
        return [event for event in map(json.loads, lines) if event["event"] == name]

    def await_events(self, name, count=1):
        wait_until(lambda: len(self.events(name)) >= count, f"{count} of {name}")
        return self.events(name)

    def await_text(self, text):
        wait_until(lambda: text in self.text(), repr(text))

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)


@contextlib.contextmanager
def running(folder, command, env=None):
    with (
        (folder / "output").open("wb") as output,
        subprocess.Popen(
            command, stdout=output, stderr=output, cwd=folder, env=env, start_new_session=True
        ) as process,
    ):
        try:
            yield Running(process, folder / "output")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
