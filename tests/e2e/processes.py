"""The programs that a user starts: Heliostat's servers and a Ray driver."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import sysconfig
import urllib.request
from pathlib import Path

from tests.support.waiting import wait_until

HELIOSTAT = str(Path(sysconfig.get_path("scripts"), "heliostat"))
EXIT_TIMEOUT_S = 20


def fetch(url, token=None):
    """The body, or nothing while the server is not ready."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.addheaders = [("Authorization", f"Bearer {token}")] if token else []
    with contextlib.suppress(OSError), direct.open(url, timeout=30) as reply:
        return reply.read().decode()
    return ""


def without_own_settings(env):
    """The developer's settings for Heliostat stay out of the tests."""
    return {name: env[name] for name in env if not name.startswith(("HELIOSTAT_", "OTEL_"))}


class Server:
    """A program that listens at `address`. It can be started again, and keeps one log."""

    def __init__(self, command, address, env, log):
        self.address, self.log = address, log
        self._command, self._env = list(map(str, command)), env
        self._process = None

    def start(self):
        with self.log.open("ab") as output:
            self._process = subprocess.Popen(
                self._command,
                env=self._env,
                cwd=self.log.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        wait_until(self._is_listening, f"{self.log.stem} to listen")

    def terminate(self):
        """Send SIGTERM and return the exit status."""
        assert self._process.poll() is None, f"{self.log.stem} had already ended"
        self._process.terminate()
        return self._process.wait(EXIT_TIMEOUT_S)

    def stop(self):
        if self._process is not None:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_TIMEOUT_S)
        self.kill()

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def _is_listening(self):
        assert self._process.poll() is None, self.log.read_text()
        host, port = self.address.split(":")
        with contextlib.suppress(OSError), socket.create_connection((host, int(port)), 1):
            return True
        return False


class Driver:
    """Calling it gives an order to a program like `ray_program.py`, and returns the answer."""

    def __init__(self, env, folder, program="ray_program.py"):
        self._log = folder / "driver.log"
        with self._log.open("wb") as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name(program), folder],
                env=env,
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )

    def __call__(self, method, **arguments):
        print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, f"the driver failed in {method}:\n{self._log.read_text()}"
        return json.loads(answer)

    def autoscaler_lines(self):
        """What it has printed as the autoscaler's, without Ray's own tip."""
        text = re.sub(r"\x1b\[\d+m", "", self._log.read_text())
        return re.findall(r"^\(autoscaler \+\w+\) (?!Tip: )(.*)", text, re.MULTILINE)

    def wait_for_line(self, pattern):
        def find():
            return [line for line in self.autoscaler_lines() if re.fullmatch(pattern, line)]

        return wait_until(find, f"the driver to print {pattern!r}")

    def kill(self):
        self._process.kill()
        self.close()

    def close(self):
        """Let it end its job, so that Ray drops its demand."""
        with self._process as process:
            process.stdin.close()
            try:
                process.wait(EXIT_TIMEOUT_S)
            finally:
                process.kill()
