"""Decides when the holders are read, and which reading a caller gets.

The GCS is read only when a reading is asked for, and after each comes a pause that grows with what
the reading cost. In a small cluster a caller waits for the new reading. In a large one it gets the
last, while the next is made in the background.

With 100,000 actors, a reading took 1.8 s of CPU, held the event loop for at most 89 ms, and added
93 MB at its peak (`benchmarks.scale` with `--actors`). Such a cluster is read about every two
minutes.
"""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import Callable

import structlog

from heliostat.errors import HeliostatError, UnavailableError
from heliostat.notify import Version
from heliostat.pacing import LONG_WORK_S, Pacer
from heliostat_state.gcs.holders.reading import ClusterReader, Reading
from heliostat_state.gcs.holders.usage import Usage, sum_usage
from heliostat_state.gcs.poller import Poller
from heliostat_state.gcs.tables import Tables

log = structlog.get_logger()

MIN_PAUSE_S = 1.0
# Reading then takes at most a fiftieth of our time, and a twentieth of the GCS's.
PAUSE_PER_WORK = 50
PAUSE_PER_WAIT = 20
# How long a caller waits for a newer reading, and for one without which it gets an error.
SHORT_WAIT_S, LONG_WAIT_S = 1.5, 6.0
# A reading is served for this long, or in a large cluster until three more should have been made.
MAX_AGE_S = 60.0
# Ray's records follow a change of the nodes within the first time. If the nodes stay as they are
# after that and no task runs, who holds how much is read again only after the second.
SETTLED_AFTER_S, QUIET_PAUSE_S = 5.0, 15.0
MAX_TEAM_KEYS = 4


class Reader:
    def __init__(self, tables: Callable[[], Tables], poller: Poller) -> None:
        self._tables = tables
        self._poller = poller
        self._cluster = ClusterReader(tables(), poller.mirror)
        self._team_keys: deque[str] = deque(maxlen=MAX_TEAM_KEYS)
        self._last: Reading | None = None
        self.usage: dict[str, Usage] = {}
        """Of the last reading, by team key. Summing it up can take longer than a caller waits."""
        self._problem = ""
        self._wanted = asyncio.Event()
        self._attempts = Version()
        self._waits_s: deque[float] = deque(maxlen=3)
        self._is_quick = True
        # These are on the monotonic clock.
        self._due_s = self._expires_s = self._quiet_until_s = self._nodes_changed_s = -math.inf
        self._nodes_version = ""

    async def run(self) -> None:
        while True:
            await self._wanted.wait()
            await asyncio.sleep(self._due_s - time.monotonic())
            await self._attempt()
            self._wanted.clear()
            self._attempts.advance()

    async def current(
        self, team_key: str | None = None, *, only_usage: bool = False
    ) -> tuple[Reading, list[str]]:
        """Returns a reading and its warnings. With a `team_key` it has the teams and the usage."""
        if team_key is not None and team_key not in self._team_keys:
            self._team_keys.append(team_key)
        if self._usable(team_key) is None:
            await self._wait(team_key, LONG_WAIT_S)
        elif time.monotonic() >= self._due_s and not (only_usage and self._is_quiet()):
            await self._wait(team_key, SHORT_WAIT_S if self._is_quick else 0)
        if (reading := self._usable(team_key)) is None:
            raise UnavailableError(
                f"Ray's jobs and actors could not be read: {self._problem}"
                if self._problem
                else "Ray's jobs and actors are still being read, which is slow in a large cluster"
            )
        if not self._problem:
            return reading, list(reading.warnings)
        when = time.strftime("%H:%M:%S UTC", time.gmtime(reading.time_s))
        old = f"jobs and actors are as they were at {when}: {self._problem}"
        return reading, [old, *reading.warnings]

    async def _wait(self, team_key: str | None, at_most_s: float) -> None:
        self._wanted.set()
        if self._due_s >= time.monotonic() + at_most_s:
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(at_most_s):
                before = str(self._attempts)
                async for _ in self._attempts.follow():
                    if str(self._attempts) != before and (self._problem or self._usable(team_key)):
                        return
                    self._wanted.set()

    def _usable(self, team_key: str | None) -> Reading | None:
        if (tables := self._tables()) is not self._cluster.tables:
            self._cluster = ClusterReader(tables, self._poller.mirror)
            self._last, self.usage, self._problem, self._due_s = None, {}, "", -math.inf
        if time.monotonic() > self._expires_s:
            self._last = None
        if self._last is None or (team_key is not None and team_key not in self.usage):
            return None
        return self._last

    def _is_quiet(self) -> bool:
        is_same = self._nodes_version == str(self._poller.version)
        return is_same and time.monotonic() < self._quiet_until_s

    async def _attempt(self) -> None:
        began_s, problem, reading = time.monotonic(), "", None
        if self._nodes_version != str(self._poller.version):
            self._nodes_version, self._nodes_changed_s = str(self._poller.version), began_s
        cluster, pacer = self._cluster, Pacer(unhurried=True)
        try:
            if not self._poller.is_in_touch:
                await pacer.wait_for(self._poller.poll())
            self._usable(None)
            cluster = self._cluster
            team_keys = tuple(self._team_keys)
            read = await cluster.read([key for key in team_keys if key], pacer)
            usage = {key: await sum_usage(read, key, pacer) for key in team_keys}
            reading = read
        except HeliostatError as error:
            problem = str(error)
        except Exception as error:
            # Its text could quote one of Ray's records.
            problem = f"Heliostat failed with an unexpected {type(error).__name__}"
        if cluster.tables is not self._tables():
            return
        if problem and not self._problem:
            log.warning("holders_not_read", problem=problem)
        now_s = time.monotonic()
        # A large cluster makes the GCS slow every time. A busy moment does so only once.
        self._waits_s.append(pacer.wait_s)
        wait_s = min(self._waits_s)
        pause_s = max(MIN_PAUSE_S, pacer.work_s * PAUSE_PER_WORK, wait_s * PAUSE_PER_WAIT)
        self._problem, self._quiet_until_s = problem, -math.inf
        if reading is None:
            # A GCS that did not answer has done no work for us, and may be back soon.
            self._due_s = now_s + (pause_s if self._poller.is_in_touch else MIN_PAUSE_S)
            return
        self._last, self.usage, self._due_s = reading, usage, now_s + pause_s
        took_s = now_s - began_s
        self._is_quick = took_s < SHORT_WAIT_S and pacer.work_s < LONG_WORK_S
        self._expires_s = began_s + max(MAX_AGE_S, 3 * (took_s + pause_s))
        if not reading.has_tasks and began_s >= self._nodes_changed_s + SETTLED_AFTER_S:
            self._quiet_until_s = began_s + QUIET_PAUSE_S
