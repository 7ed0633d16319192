"""One Heliostat process beside one simulated cluster."""

import contextlib
import itertools
import json
import math
import os
import queue
import random
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.rig.gcs import serving
from benchmarks.rig.programs import free_ports
from benchmarks.rig.waiting import pause
from benchmarks.scale.cluster import PROBES, BusyGcs, config_of
from heliostat.errors import HeliostatError, TimedOutError

LOAD_REPORT_S = 1.0
CALL_TIMEOUT_S = 120.0
# A start adopts every machine, and records that.
WARM_UP_S = 10.0


def percentile(times: Sequence[float], share: float) -> float:
    return sorted(times)[math.ceil(share * len(times)) - 1]


class Stage:
    def __init__(
        self, gcs: BusyGcs, process: "subprocess.Popen[str]", folder: Path, address: str, token: str
    ) -> None:
        self.gcs, self.process, self.folder = gcs, process, folder
        self.address, self.token = address, token
        self._launches: queue.Queue[tuple[float, dict[str, str]]] = queue.Queue()
        self._probes = itertools.cycle(PROBES)
        threading.Thread(target=self._read_calls, daemon=True).start()

    def buy(self, nodes: int) -> float:
        """Ask for work that needs this many more nodes. Returns the time to the provider's call."""
        asked_s, first_s = time.monotonic(), None
        self.gcs.ask(probe := next(self._probes), nodes)
        while nodes > 0:
            try:
                called_s, made = self._launches.get(timeout=CALL_TIMEOUT_S)
            except queue.Empty:
                log = (self.folder / "log").read_text()[-2000:]
                raise TimedOutError(f"the provider was not called; the log ends: {log}") from None
            if set(made.values()) != {probe} or len(made) > nodes:
                raise HeliostatError(f"nodes were bought that nothing had asked for: {made}")
            first_s = first_s or called_s
            self.gcs.run_on(made)
            nodes -= len(made)
        return (first_s or asked_s) - asked_s

    def reactions_ms(
        self, samples: int, pauses_s: tuple[float, float], seed: int, busy: int = 5
    ) -> list[float]:
        """Buy one node at a time, each after a pause between these two. The last `busy` stay so."""
        chance, times_ms = random.Random(seed), []
        for _ in range(samples):
            pause(chance.uniform(*pauses_s))
            times_ms.append(1000 * self.buy(1))
            self.gcs.free_oldest(keep=busy)
        return times_ms

    def journal_bytes(self) -> int:
        return sum(each.stat().st_size for each in self.folder.glob("state/*/journal.sqlite*"))

    def _read_calls(self) -> None:
        assert self.process.stdout is not None
        for call in map(json.loads, self.process.stdout):
            if call["made"]:
                self._launches.put((call["called_s"], call["made"]))


@contextlib.contextmanager
def staged(
    nodes: int, seed: int, actors: int = 0, *, holders: bool = True, actor_list: bool = False
) -> Iterator[Stage]:
    """Without `holders`, Heliostat does not read who holds the nodes.

    With `actor_list`, every round wants the list of nodes with actors. That is so in a cluster that
    learns its idle timeouts and always has a node to remove.
    """
    switches = json.dumps({"holders": holders, "actor_list": actor_list})
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        gcs = stack.enter_context(serving(BusyGcs(nodes, seed, actors)))
        (folder / "cluster.yaml").write_text(config_of(nodes))
        (folder / "machines.json").write_text(json.dumps(gcs.machines))
        address, token = f"127.0.0.1:{free_ports(1)[0]}", secrets.token_hex(16)
        command = [
            *(sys.executable, "-m", "benchmarks.scale.heliostat_main"),
            *(f"{folder}/machines.json", switches, "run", f"--listen={address}"),
            f"--gcs-address=127.0.0.1:{gcs.port}",
            *(f"--config={folder}/cluster.yaml", f"--state-dir={folder}/state"),
        ]
        log = stack.enter_context((folder / "log").open("w"))
        env = os.environ | {"HELIOSTAT_TOKEN": token}
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=env)
        stack.callback(process.wait)
        stack.callback(process.terminate)
        done = threading.Event()

        def keep_reporting() -> None:
            while not done.wait(LOAD_REPORT_S):
                gcs.report_load()

        threading.Thread(target=keep_reporting, daemon=True).start()
        stack.callback(done.set)
        yield Stage(gcs, process, folder, address, token)
