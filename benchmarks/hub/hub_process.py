"""A real `heliostat hub`, with TLS, a token, budgets and metrics."""

import contextlib
import os
import secrets
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.rig.programs import events, free_ports, running_module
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
    ca_file: Path
    start_s: float
    """From the start of the process until it listened."""

    @property
    def env(self) -> dict[str, str]:
        """With which a command reaches it."""
        return {
            "HELIOSTAT_HUB": self.address,
            "HELIOSTAT_HUB_TOKEN": self.security.token or "",
            "HELIOSTAT_HUB_CA_FILE": str(self.ca_file),
        }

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
    env = os.environ | {"HELIOSTAT_TOKEN": token, "XDG_STATE_HOME": str(folder)}
    words = ["hub", *flags, f"--budgets={budgets}"]
    with running_module("the hub", log, env, "heliostat_cli", *words) as program:
        while not events(log, "listening"):
            program.check_alive()
            pause(0.02)
        ca_file, url = folder / "tls" / "ca.crt", f"http://{metrics}/metrics"
        security = Security(token, Tls.load(None, None, ca_file))
        start_s = time.monotonic() - began_s
        yield Hub(program.process.pid, address, url, security, ca_file, start_s)
