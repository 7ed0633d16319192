"""The detached process that runs one cluster's Ray head and its Heliostat.

It holds the folder's lock for as long as it lives. Heliostat is started again whenever it ends,
and the workers carry on meanwhile. The head holds Ray's state in memory, so its end is the
cluster's: the cause is recorded, and every process is ended.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NoReturn

import msgspec
import structlog

from heliostat.errors import HeliostatError, TimedOutError, UnavailableError
from heliostat.files import open_private_log
from heliostat.observability.logs import LogOptions, configure_logging
from heliostat.rpc.auth import read_token
from heliostat_instances.providers.process import children
from heliostat_instances.providers.process.head import HOST, LocalHead, claim_port
from heliostat_instances.providers.process.local_cluster import cluster_processes, probe
from heliostat_instances.providers.process.local_cluster.folder import ClusterFolder
from heliostat_instances.providers.process.local_cluster.record import ClusterPhase
from heliostat_instances.providers.process.spawn import device_lists

log = structlog.get_logger()

TICK_S = 0.25
START_ATTEMPTS = 3
START_TIMEOUT_S = 120.0
FIRST_PAUSE_S = 0.5
LONGEST_PAUSE_S = 30.0
STEADY_S = 60.0
"""A Heliostat that ran this long starts the pauses afresh."""
LOG_BYTES = 32 * 2**20


class ClusterSupervisor:
    def __init__(self, folder: ClusterFolder) -> None:
        self._folder = folder
        self._mark = os.environ[cluster_processes.MARK_VARIABLE]
        self._record = folder.read_record()
        self._token = read_token(folder.token)
        self._errors = folder.logs / "heliostat.err"
        self._signal: int | None = None
        head = self._record.head
        self._head = LocalHead(
            node_type=head.node_type,
            resources=head.resources,
            labels=head.labels,
            token=self._token,
            folder=folder.ray_link.readlink(),
            log=folder.logs / "head.log",
            env=device_lists(os.environ, head.resources)
            | {cluster_processes.MARK_VARIABLE: self._mark},
        )

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda number, _: setattr(self, "_signal", number))
        try:
            self._head.start()
            self._note(phase=ClusterPhase.STARTING_HELIOSTAT, gcs_address=self._head.address)
            self._keep_running(asyncio.run(self._first_start()))
        except HeliostatError as error:
            self._note(phase=ClusterPhase.FAILED, detail=str(error))
        except Exception:
            log.exception("crashed")
            failed = f"the cluster's supervisor failed; see {self._folder.logs / 'supervisor.log'}"
            self._note(phase=ClusterPhase.FAILED, detail=failed)
        finally:
            cluster_processes.end(self._mark)
            self._head.stop()

    async def _first_start(self) -> subprocess.Popen[bytes]:
        for _ in range(START_ATTEMPTS):
            # A port that is free now may be taken before Heliostat binds it.
            address = f"{HOST}:{claim_port(0)}"
            heliostat = self._spawn(address)
            deadline = time.monotonic() + START_TIMEOUT_S
            while heliostat.poll() is None:
                awaited = await probe.awaited_for_start(address, self._token)
                if awaited is None:
                    self._note(phase=ClusterPhase.RUNNING, heliostat_address=address)
                    return heliostat
                if time.monotonic() > deadline:
                    raise TimedOutError(
                        f"Heliostat was not ready within {START_TIMEOUT_S:g} s: {awaited}"
                    )
                self._watch(TICK_S)
        raise UnavailableError(f"Heliostat did not start: it {self._explain(heliostat)}")

    def _keep_running(self, heliostat: subprocess.Popen[bytes]) -> NoReturn:
        pause_s = FIRST_PAUSE_S
        while True:
            began = time.monotonic()
            while heliostat.poll() is None:
                self._watch(TICK_S)
            if time.monotonic() - began >= STEADY_S:
                pause_s = FIRST_PAUSE_S
            cause = self._explain(heliostat)
            while True:
                self._note(detail=f"Heliostat {cause}; nothing scales until it has restarted")
                self._watch(pause_s)
                pause_s = min(2 * pause_s, LONGEST_PAUSE_S)
                try:
                    heliostat = self._spawn(self._record.heliostat_address)
                    break
                except OSError as error:
                    cause = f"could not be started: {error}"
            asyncio.run(self._note_recovery(heliostat))

    async def _note_recovery(self, heliostat: subprocess.Popen[bytes]) -> None:
        while heliostat.poll() is None:
            # Something else may have taken the port, and then Heliostat soon ends.
            with contextlib.suppress(HeliostatError):
                if not await probe.awaited_for_start(self._record.heliostat_address, self._token):
                    self._note(detail="")
                    return
            self._watch(TICK_S)

    def _watch(self, for_s: float) -> None:
        """Let time pass. Raises if the cluster must end."""
        until = time.monotonic() + for_s
        while time.monotonic() < until:
            cause = self._head.wait_for_failure(TICK_S)
            if self._signal is not None:
                raise HeliostatError(f"the cluster was stopped by signal {self._signal}")
            if cause is not None:
                raise UnavailableError(f"the Ray head ended: {cause}")
            if self._folder.mark() != self._mark:
                # No deletion could find these processes any more.
                raise HeliostatError(f"the cluster's lock in {self._folder.path} was removed")

    def _spawn(self, address: str) -> subprocess.Popen[bytes]:
        folder = self._folder
        flags = {
            "--gcs-address": self._head.address,
            "--config": folder.config,
            "--state-dir": folder.state,
            "--listen": address,
            "--token-file": folder.token,
            "--logs-dir": folder.logs,
            "--logging-filename": "heliostat.log",
            "--logging-rotate-bytes": LOG_BYTES,
        }
        command = [sys.executable, "-P", "-m", "heliostat_cli", "run", "--no-cluster-service"]
        with open_private_log(self._errors) as errors:
            return subprocess.Popen(
                [*command, *(str(word) for pair in flags.items() for word in pair)],
                env=os.environ | folder.ray_environment(self._head.address),
                stdout=errors,
                stderr=errors,
            )

    def _explain(self, ended: subprocess.Popen[bytes]) -> str:
        outcome = children.describe_exit(ended.returncode)
        return f"{outcome} (see {self._errors})" if ended.returncode > 0 else outcome

    def _note(self, **changes: str) -> None:
        """A full disk is no reason to end running jobs, but a start has to be seen."""
        self._record = msgspec.structs.replace(self._record, **changes)
        try:
            log.info("cluster_changed", **changes)
            # The folder may by now be that of a later cluster with the same name.
            if self._folder.mark() == self._mark:
                self._folder.write_record(self._record)
        except OSError:
            if changes.get("phase") is ClusterPhase.RUNNING:
                raise


def main() -> None:
    # The creator waits for this first process, and is then left with no child to reap or to kill.
    if os.fork():
        os._exit(0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    configure_logging(LogOptions())
    ClusterSupervisor(ClusterFolder(Path(sys.argv[1]))).run()


if __name__ == "__main__":
    main()
