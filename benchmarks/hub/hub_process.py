"""A real `heliostat hub`, with TLS, a token, budgets and metrics."""

import contextlib
import os
import secrets
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.rig.programs import STOP_TIMEOUT_S, Program, events, free_ports
from benchmarks.rig.waiting import pause
from heliostat.rpc.auth import Security, Tls
from heliostat.rpc.channel import Peer


class _Sender(Peer):
    """Like a cluster's own connection to a hub, it sends no pings."""

    keepalive = ()


@dataclass(frozen=True)
class Hub:
    pid: int
    address: str
    metrics_url: str
    security: Security
    start_s: float
    """From the start of the process until it listened."""

    def connect(self) -> Peer:
        return _Sender("the hub", self.address, self.security)

    def scrape(self) -> int:
        """Returns the number of series."""
        header = {"Authorization": f"Bearer {self.security.token}"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(self.metrics_url, headers=header)) as answer:
            return sum(not line.startswith(b"#") for line in answer)


@contextlib.contextmanager
def running_hub(folder: Path) -> Iterator[Hub]:
    address, metrics = (f"127.0.0.1:{port}" for port in free_ports(2))
    token, log, budgets = secrets.token_hex(), folder / "hub.log", folder / "budgets.yaml"
    budgets.write_text("monthly:\n" + "".join(f"  team-{n}: 100000\n" for n in range(40)))
    flags = [f"--listen={address}", f"--metrics-listen={metrics}", f"--state-dir={folder}"]
    began_s = time.monotonic()
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "heliostat_cli", "hub", *flags, f"--budgets={budgets}"],
            env=os.environ | {"HELIOSTAT_TOKEN": token, "XDG_STATE_HOME": str(folder)},
            stderr=output,
            start_new_session=True,
        )
    with process:
        try:
            while not events(log, "listening"):
                Program("the hub", process, log).check_alive()
                pause(0.02)
            security = Security(token, Tls.load(None, None, folder / "tls" / "ca.crt"))
            url = f"http://{metrics}/metrics"
            yield Hub(process.pid, address, url, security, time.monotonic() - began_s)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(STOP_TIMEOUT_S)
            process.kill()
