"""Keeps the jobs, nodes and explanations that each cluster last reported, in `details`.

A job leaves its cluster's reports when it ends, and a link to it is often opened only then. So the
last explanation of each such job is kept too, of as many of the latest as there is room for.
The jobs' names are also kept by themselves, so that a search of all clusters unpacks nothing.
"""

import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from heliostat.api.hub.v1.hub_pb2 import HubCluster
from heliostat.api.hub.v1.report_pb2 import Explanations, PackedExplanations, PastJobs
from heliostat.explain.clock_marks import bring_to
from heliostat.explain.list_queries import MAX_JOBS
from heliostat.storage import Database
from heliostat.wire.cost import MAX_NAME_CHARS
from heliostat.wire.report_limits import MAX_EXPLANATIONS_BYTES
from heliostat.wire.times import seconds
from heliostat_telemetry.hub.slices import IN_KEYS

MAX_PAST_JOBS_BYTES = MAX_EXPLANATIONS_BYTES
# What a report's explanations can add to the file, with room to spare.
MAX_GROWTH_BYTES = 2 * (MAX_EXPLANATIONS_BYTES + MAX_PAST_JOBS_BYTES)
# A later time could be rounded up to one that a `Timestamp` cannot have.
_LAST_TIME_S = 253_402_300_799
# The check is a row of its own, so that confirming the content does not write it again.
_CONTENT, _CHECK, _PAST_JOBS = "explanations", "explanations check", "past jobs"
# A `HubCluster` whose `matching_jobs` are all that a search can match.
_JOB_NAMES = "job names"


class Reported(NamedTuple):
    explanations: Explanations
    time_s: float
    """When they last held, by the cluster's clock."""


class ExplanationStore:
    """Not safe for use from two threads at once."""

    def __init__(self, database: Database) -> None:
        self._run = database.execute

    def take(
        self, key: int, packed: PackedExplanations, unpacked: Explanations | None, now_s: float
    ) -> None:
        """Within the caller's transaction. `unpacked` is None if `packed` has no content."""
        if not packed.digest or packed.digest != self.digest(key):
            if unpacked is None:
                return
            self._keep_past_jobs(key, unpacked, now_s)
            self._write(key, _CONTENT, packed.content, now_s)
            self._keep_job_names(key, unpacked, now_s)
        check = PackedExplanations(digest=packed.digest, check_time=packed.check_time)
        self._write(key, _CHECK, check.SerializeToString(), now_s)

    def digest(self, key: int) -> bytes:
        return self._check(key).digest

    def latest(self, key: int) -> Reported | None:
        if not (content := self._read(key, _CONTENT)):
            return None
        found = Explanations.FromString(zlib.decompress(content))
        time_s = max(seconds(self._check(key).check_time), seconds(found.time))
        return Reported(found, min(time_s, _LAST_TIME_S))

    def past_jobs(self, key: int) -> PastJobs:
        body = self._read(key, _PAST_JOBS)
        return PastJobs.FromString(body and zlib.decompress(body))

    def jobs_named(self, keys: Sequence[int], text: str) -> Iterator[tuple[int, list[str]]]:
        """Each of these clusters that has any, and its names with the casefolded `text` in them."""
        query = f"SELECT cluster, body FROM details WHERE cluster {IN_KEYS} AND part = :part"
        for key, body in self._run(query, {"keys": str(list(keys)), "part": _JOB_NAMES}):
            if found := [
                x for x in HubCluster.FromString(body).matching_jobs if text in x.casefold()
            ]:
                yield key, found

    def _keep_job_names(self, key: int, new: Explanations, now_s: float) -> None:
        # A job and a Serve application can share a name, and then share a page.
        names = dict.fromkeys(each.name for each in new.jobs.jobs[:MAX_JOBS])
        kept = HubCluster(matching_jobs=[x for x in names if len(x) <= MAX_NAME_CHARS])
        self._write(key, _JOB_NAMES, kept.SerializeToString(), now_s)

    def _keep_past_jobs(self, key: int, new: Explanations, now_s: float) -> None:
        if (before := self.latest(key)) is None:
            return
        old, time_s = before
        if not (names := [name for name in old.of_jobs if name not in new.of_jobs]):
            return
        past, room = PastJobs(), MAX_PAST_JOBS_BYTES
        for name in names:
            job = past.jobs.add(name=name, explanation=old.of_jobs[name])
            job.time.FromMicroseconds(int(time_s * 1e6))
            bring_to(time_s, job.explanation, old)
            room -= job.ByteSize()
        for job in self.past_jobs(key).jobs:
            if job.name not in old.of_jobs and (room := room - job.ByteSize()) >= 0:
                past.jobs.append(job)
        self._write(key, _PAST_JOBS, zlib.compress(past.SerializeToString(), 1), now_s)

    def _check(self, key: int) -> PackedExplanations:
        return PackedExplanations.FromString(self._read(key, _CHECK))

    def _read(self, key: int, part: str) -> bytes:
        query = "SELECT body FROM details WHERE cluster = ? AND part = ?"
        row = self._run(query, (key, part)).fetchone()
        return bytes(row[0]) if row else b""

    def _write(self, key: int, part: str, body: bytes, now_s: float) -> None:
        self._run(
            """
            INSERT INTO details VALUES (?1, ?2, ?3, 0, 0, 0, FALSE, ?4)
            ON CONFLICT DO UPDATE SET (received_s, body) = (?3, ?4)
            """,
            (key, part, now_s, body),
        )
