"""Knows the jobs that run or hold something, among all that the GCS has ever had.

A GCS lists either all of its jobs or one, and goes through them all in both cases. So a long list
is read only when a job is new to us, or when enough time has passed to pay for it. If the list is
too long for one reply, a few jobs are read by id each time.
"""

import math
import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

import msgspec

from heliostat.api.ray.v1.gcs_pb2 import JobTableData
from heliostat.model.holders import Job
from heliostat.pacing import Pacer
from heliostat_state import keys
from heliostat_state.gcs import listing
from heliostat_state.gcs.client import GcsClient
from heliostat_state.gcs.holders.work import clip, seconds_from_ms
from heliostat_state.gcs.internal_names import is_dashboards
from heliostat_state.gcs.listing import JOBS, ListSize, read_bounded_list, read_list
from heliostat_state.gcs.tables import Tables, is_job_id, jobs_request

SHORT_LIST_BYTES = 256 * 1024
PAUSE_PER_COST = 100
MAX_LOOKUPS = 10

_SUBMISSION_ID = "job_submission_id"
_MAX_TIME_MS = 10**13


class KnownJob(NamedTuple):
    job: Job
    teams: Mapping[str, str]
    """Its metadata under the keys that callers have asked for."""
    driver_node_id: str = ""
    is_internal: bool = False


class _Submission(msgspec.Struct):
    """The fields that we read of the dashboard's record of a submitted job."""

    metadata: dict[str, object] | None = None
    start_time: object = None
    end_time: object = None


async def read_submitted_job(client: GcsClient, submission_id: str) -> Job | None:
    """The dashboard keeps a record of it even if it never had a driver."""
    if (record := _submission(await client.get(keys.submitted_job_key(submission_id)))) is None:
        return None
    start_s, end_s = (_seconds(each) for each in (record.start_time, record.end_time))
    return Job("", clip(submission_id), start_s, end_s)


def _seconds(time_ms: object) -> float | None:
    return seconds_from_ms(time_ms) if isinstance(time_ms, int) and time_ms < _MAX_TIME_MS else None


def _submission(stored: bytes | None) -> _Submission | None:
    try:
        return msgspec.json.decode(stored or b"", type=_Submission)
    except ValueError:
        return None


def read_job(record: JobTableData) -> Job:
    job_id = record.job_id.hex()
    name = clip(record.config.metadata.get(_SUBMISSION_ID) or job_id)
    end_s = record.end_time / 1000 if record.is_dead else None
    return Job(job_id, name, seconds_from_ms(record.start_time), end_s)


class Jobs:
    def __init__(self, tables: Tables, team_keys: Collection[str]) -> None:
        self.team_keys = frozenset(team_keys)
        self.by_id: dict[bytes, KnownJob] = {}
        self.only_id = b""
        """Set if the GCS has had just one job, and that is a user's."""
        self._tables = tables
        self._asked_s: dict[bytes, float] = {}
        """When the GCS was last asked about each job that is in use."""
        self._size = ListSize()
        self._is_too_long = False
        self._due_s = -math.inf
        self._driverless: dict[str, KnownJob] = {}

    async def refresh(self, pacer: Pacer, in_use: Collection[bytes]) -> None:
        """Learn which jobs have begun and ended, if the time for that has come."""
        if time.monotonic() < self._due_s:
            return
        began_s, cost_s = time.monotonic(), pacer.work_s + pacer.wait_s
        wanted = {*filter(is_job_id, in_use), *self._asked_s}
        if not self._is_too_long:
            await self._read_all(pacer, wanted)
        if self._is_too_long:
            wanted.update(self.by_id)
            may_run = (x for x in wanted if x not in self.by_id or self.by_id[x].job.end_s is None)
            await self._read_some(pacer, may_run=list(may_run))
        if self._size.bytes > SHORT_LIST_BYTES:
            self._due_s = began_s + (pacer.work_s + pacer.wait_s - cost_s) * PAUSE_PER_COST

    async def keep(self, pacer: Pacer, in_use: Collection[bytes], warnings: list[str]) -> None:
        """Learn of those of these jobs that are new, and forget the ended jobs that are not."""
        wanted = set(filter(is_job_id, in_use))
        if new := wanted - self.by_id.keys() - self._asked_s.keys():
            await (
                self._read_some(pacer, list(new))
                if self._is_too_long
                else self._read_all(pacer, wanted)
            )
        self.by_id = {x: y for x, y in self.by_id.items() if x in wanted or y.job.end_s is None}
        self._asked_s = {x: s for x, s in self._asked_s.items() if x in wanted or x in self.by_id}
        if unread := wanted - self.by_id.keys() - self._asked_s.keys():
            warnings.append(
                f"the GCS has too many past jobs to list, and {len(unread):,} of the jobs that "
                "hold something have not been read yet"
            )

    async def submitted(self, pacer: Pacer, ids: Collection[str]) -> dict[str, KnownJob]:
        """The jobs with these submission ids, all of which run, whether or not a driver does."""
        drivers = {x.job.name: x for x in self.by_id.values() if x.job.end_s is None}
        self._driverless = {x: job for x, job in self._driverless.items() if x in ids}
        for name in [x for x in ids if x not in drivers and x not in self._driverless][:100]:
            teams = await self._teams_of_submission(pacer, name) if self.team_keys else {}
            self._driverless[name] = KnownJob(Job("", name), teams)
        known = self._driverless | drivers
        return {name: known.get(name) or KnownJob(Job("", name), {}) for name in ids}

    async def _read_all(self, pacer: Pacer, wanted: set[bytes]) -> None:
        client, max_bytes = self._tables.client, listing.MAX_REPLY_BYTES
        reply = await read_bounded_list(client, JOBS, jobs_request(), pacer, self._size, max_bytes)
        self.only_id = b""
        async for record in reply:
            self._tables.note_job(record)
            if reply.count == 1 and not reply.is_cut_off and not is_dashboards(record):
                self.only_id = record.job_id
            if not record.is_dead or record.job_id in wanted or record.job_id in self.by_id:
                self.by_id[record.job_id] = self._read(record)
        self._is_too_long = reply.is_cut_off
        if not reply.is_cut_off:
            self._asked_s = dict.fromkeys(wanted, time.monotonic())

    async def _read_some(self, pacer: Pacer, may_run: list[bytes]) -> None:
        may_run.sort(key=lambda job_id: (self._asked_s.get(job_id, -math.inf), job_id))
        for job_id in may_run[:MAX_LOOKUPS]:
            request = jobs_request()
            request.job_or_submission_id, request.limit = job_id.hex(), MAX_LOOKUPS
            async for record in await read_list(self._tables.client, JOBS, request, pacer):
                self._tables.note_job(record)
                self.by_id[record.job_id] = self._read(record)
            self._asked_s[job_id] = time.monotonic()

    def _read(self, record: JobTableData) -> KnownJob:
        teams, node_id = self._teams(record.config.metadata), record.driver_address.node_id.hex()
        return KnownJob(read_job(record), teams, node_id, is_dashboards(record))

    async def _teams_of_submission(self, pacer: Pacer, submission_id: str) -> dict[str, str]:
        key = keys.submitted_job_key(submission_id)
        record = _submission(await pacer.wait_for(self._tables.client.get(key)))
        return self._teams(record.metadata or {}) if record else {}

    def _teams(self, metadata: Mapping[str, object]) -> dict[str, str]:
        values = ((key, metadata.get(key)) for key in self.team_keys)
        return {key: clip(value) for key, value in values if isinstance(value, str)}
