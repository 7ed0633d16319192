"""`--record`: follows Ray's state and the fleet beside the loop, and shares nothing with it."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import msgspec
import structlog

from heliostat.errors import InvalidInputError, LimitExceededError
from heliostat.feeds.fleet import FleetFeed
from heliostat.feeds.snapshot import SnapshotFeed, SnapshotReading
from heliostat.model.fleet import Fleet
from heliostat.observability.conditions import Conditions
from heliostat.rpc.channel import Peer
from heliostat.rpc.server import Service
from heliostat_sim.recording.boots import BootWatch
from heliostat_sim.recording.file import Writer
from heliostat_sim.recording.records import Sample, line_of
from heliostat_sim.recording.sampler import Sampler

log = structlog.get_logger()

# Ray reports its queues once a second.
SAMPLE_INTERVAL_S = 1.0
# Samples are written together, since they then compress well. A SIGKILL loses this much.
WRITE_INTERVAL_S = 5.0
QUIET_INTERVAL_S = 60.0
# Recording a large cluster then takes at most a tenth of the time.
PAUSE_PER_COST = 9
MAX_PAUSE_S = 10.0


@contextlib.contextmanager
def open_recorder(path: Path, max_bytes: int, state: Peer, instances: Peer) -> Iterator["Recorder"]:
    with contextlib.closing(Writer(path, max_bytes)) as writer:
        yield Recorder(writer, SnapshotFeed(state, time.time), FleetFeed(instances))


class Recorder(Service):
    """Whatever goes wrong in the recorder is logged, and fails nothing else."""

    def __init__(self, writer: Writer, snapshots: SnapshotFeed, fleets: FleetFeed) -> None:
        self._writer = writer
        self._snapshots = snapshots
        self._fleets = fleets
        self._fleet: Fleet | None = None
        self._boots = BootWatch(time.time())
        self._conditions = Conditions()
        self._sampler = Sampler()
        self._version: str | None = None
        self._lines: list[bytes] = []
        self._sampled_s = 0.0
        self._noted_s = self._written_s = -math.inf
        self._stopped = False

    async def run(self) -> None:
        # One thread, so that samples and writes keep their order even when this is cancelled.
        thread = ThreadPoolExecutor(1, "recorder")
        in_thread = partial(asyncio.get_running_loop().run_in_executor, thread)
        try:
            async with asyncio.TaskGroup() as tasks:
                following = tasks.create_task(self._follow_fleet())
                while not self._stopped:
                    began = time.monotonic()
                    await in_thread(self._note, await self._fetch())
                    pause_s = PAUSE_PER_COST * (time.monotonic() - began)
                    if time.monotonic() >= self._written_s + WRITE_INTERVAL_S:
                        await in_thread(self._write)
                    await asyncio.sleep(min(max(pause_s, SAMPLE_INTERVAL_S), MAX_PAUSE_S))
                following.cancel()
        finally:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(in_thread(self._finish), WRITE_INTERVAL_S)
            thread.shutdown(wait=False)

    async def _follow_fleet(self) -> None:
        """Apart from the samples, which must not wait for an instances service that is away."""
        while True:
            try:
                self._fleet = (await self._fleets.fetch()).fleet
            except Exception as error:
                log.debug("fleet_unavailable", error=str(error))
            await asyncio.sleep(SAMPLE_INTERVAL_S)

    async def _fetch(self) -> SnapshotReading | None:
        try:
            return await self._snapshots.fetch()
        except Exception as error:
            # The loop already says so when the state service is away.
            log.debug("snapshot_unavailable", error=str(error))
            return None

    def _note(self, reading: SnapshotReading | None) -> None:
        if reading is None or reading.snapshot is None or reading.snapshot.stale:
            self._interrupt()
            return
        self._sampled_s = now_s = time.time()
        sample = nothing = Sample(round(now_s, 2))
        try:
            if reading.header.version != self._version:
                sample = self._sampler.sample(reading.snapshot, now_s)
                self._version = reading.header.version
            if self._fleet is not None and (boots := self._boots.news(self._fleet)):
                sample = msgspec.structs.replace(sample, boots=boots)
            if sample != nothing or time.monotonic() >= self._noted_s + QUIET_INTERVAL_S:
                self._lines.append(line_of(sample))
                self._noted_s = time.monotonic()
        except Exception as error:
            self._interrupt()
            self._conditions.report("record", f"a snapshot cannot be recorded: {error!r}")

    def _finish(self) -> None:
        if self._version is not None:
            self._lines.append(line_of(Sample(round(self._sampled_s, 2))))
        self._write()

    def _write(self) -> None:
        lines, self._lines = b"".join(self._lines), []
        if not lines or self._stopped:
            return
        self._written_s = time.monotonic()
        try:
            self._writer.append(lines)
        except (LimitExceededError, InvalidInputError) as error:
            self._stopped = True
            log.warning("recording_stopped", detail=f"{error}; scaling goes on")
        except Exception as error:
            self._interrupt()
            self._conditions.report("record", f"the recording cannot be written: {error}")
        else:
            self._conditions.report("record", None)

    def _interrupt(self) -> None:
        """Samples build on each other, so after one is missed the next begins a session."""
        self._sampler, self._version = Sampler(), None
