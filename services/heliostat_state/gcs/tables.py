"""Reads the GCS's tables of jobs and actors.

The live actors of a large cluster are too many for one reply, and are then read job by job. The GCS
goes through its whole table for each such call, and never forgets a job. So we remember the ended
jobs that have no live actor: nothing is left that could create one.
"""

from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import TypeAlias

from heliostat.api.ray.v1 import gcs_pb2
from heliostat.errors import UnavailableError
from heliostat.pacing import Pacer
from heliostat_state.gcs import listing
from heliostat_state.gcs.client import GcsClient
from heliostat_state.gcs.listing import ACTORS, JOBS, ListSize, Reply, read_bounded_list, read_list

SPLIT_FROM_BYTES = 8 * 2**20
# No more ended jobs are searched in one read. With more jobs, one long reply is tried first.
MANY_JOBS = 250
JOB_ID_BYTES = 4

_Actor = gcs_pb2.ActorTableData
_State: TypeAlias = gcs_pb2.ActorTableData.ActorState.ValueType
# We ask state by state, because a GCS also keeps up to 100,000 dead actors. ALIVE comes last, so
# that an actor which starts between two calls is still seen.
_STATES = (_Actor.DEPENDENCIES_UNREADY, _Actor.PENDING_CREATION, _Actor.RESTARTING, _Actor.ALIVE)


class TooManyJobsError(UnavailableError):
    """It lasts, since a GCS never forgets a job."""


def is_job_id(job_id: bytes) -> bool:
    """A GCS aborts on an id of another length. All ones is Ray's id for no job."""
    return len(job_id) == JOB_ID_BYTES and job_id != b"\xff" * JOB_ID_BYTES


def jobs_request() -> gcs_pb2.GetAllJobInfoRequest:
    return gcs_pb2.GetAllJobInfoRequest(
        skip_submission_job_info_field=True, skip_is_running_tasks_field=True
    )


@dataclass
class _Read:
    """One pass over the live actors."""

    pacer: Pacer
    must_be_whole: bool
    covered: set[bytes]
    """The ended jobs of which it has missed no actor."""
    gaps: list[str] = field(default_factory=list)


class Tables:
    """Of one cluster. Several tasks may read at once."""

    def __init__(self, client: GcsClient) -> None:
        self.client = client
        self._sizes: defaultdict[tuple[_State, bytes], ListSize] = defaultdict(ListSize)
        """By state and job. The list of all jobs' actors has an empty id."""
        self._split: dict[_State, int] = {}
        """The states that are read job by job, and how long a reply to try if jobs are many."""
        self._running: set[bytes] = set()
        self._ended: dict[bytes, bool] = {}
        """The ended jobs that may have live actors, and whether the last read found none."""
        self._emptied: set[bytes] = set()
        self._with_actors: set[bytes] = set()
        self._jobs_size = ListSize()
        self._has_too_many_jobs = False

    def note_job(self, job: gcs_pb2.JobTableData) -> None:
        """Only the actors of jobs that were noted can be read job by job."""
        if (job_id := job.job_id) in self._emptied or not is_job_id(job_id):
            return
        if job.is_dead:
            self._running.discard(job_id)
            self._ended.setdefault(job_id, False)
        else:
            self._running.add(job_id)

    async def all_jobs(self, pacer: Pacer) -> AsyncIterator[gcs_pb2.JobTableData]:
        """Raises `TooManyJobsError` if they do not fit in one reply."""
        if not self._has_too_many_jobs:
            reply = await read_bounded_list(
                self.client, JOBS, jobs_request(), pacer, self._jobs_size, listing.MAX_REPLY_BYTES
            )
            async for job in reply:
                self.note_job(job)
                yield job
            if not reply.is_cut_off:
                return
        self._has_too_many_jobs = True
        raise TooManyJobsError("the GCS has too many past jobs to list")

    async def live_actors(
        self, pacer: Pacer, warnings: list[str] | None = None
    ) -> AsyncIterator[_Actor]:
        """Those that are starting or restarting count. One that starts meanwhile may come twice.

        With `warnings`, what had to be left out is told there, and the caller must have noted the
        jobs. Without, an incomplete list ends in a `HeliostatError`.
        """
        read = _Read(pacer, warnings is None, set(self._ended))
        seen: set[bytes] = set()
        for state in _STATES:
            async for reply in self._replies(state, read):
                async for actor in reply:
                    seen.add(actor.job_id)
                    yield actor
        self._with_actors = seen
        # One read is no proof, since it misses an actor that begins to restart between two calls.
        async for job_id in pacer.each(read.covered):
            if job_id in seen or not self._ended.get(job_id, True):
                self._ended[job_id] = job_id not in seen
            else:
                self._ended.pop(job_id, None)
                self._emptied.add(job_id)
                for state in _STATES:
                    self._sizes.pop((state, job_id), None)
        if warnings is not None:
            warnings += read.gaps
        elif read.gaps:
            raise UnavailableError(read.gaps[0])

    async def starting_actors(self, pacer: Pacer) -> AsyncIterator[_Actor]:
        """All that Ray is placing or starting. They are usually few, unlike the live ones."""
        read = _Read(pacer, must_be_whole=True, covered=set())
        for state in (_Actor.RESTARTING, _Actor.PENDING_CREATION):
            async for reply in self._replies(state, read):
                async for actor in reply:
                    yield actor
        if read.gaps:
            raise UnavailableError(read.gaps[0])

    async def _replies(self, state: _State, read: _Read) -> AsyncIterator[Reply[_Actor]]:
        pacer = read.pacer
        if state not in self._split:
            if reply := await self._at_once(state, pacer, SPLIT_FROM_BYTES):
                yield reply
                return
            self._split[state] = listing.MAX_REPLY_BYTES
        try:
            if read.must_be_whole:
                async for _ in self.all_jobs(pacer):
                    pass
        except TooManyJobsError:
            # Job by job, the actors of the jobs that were left out would be missed.
            if (reply := await self._at_once(state, pacer, listing.MAX_REPLY_BYTES)) is None:
                raise
            yield reply
            return
        if len(self._running) + len(self._ended) > MANY_JOBS:
            if reply := await self._at_once(state, pacer, self._split.get(state, SPLIT_FROM_BYTES)):
                yield reply
                return
            self._split[state] = SPLIT_FROM_BYTES
        likely = self._running.union(filter(is_job_id, self._with_actors))
        others = [job_id async for job_id in pacer.each(list(self._ended)) if job_id not in likely]
        if unread := others[MANY_JOBS:]:
            read.covered.difference_update(unread)
            read.gaps.append(
                f"the cluster has too many actors to list at once, and {len(unread):,} ended jobs "
                "have not been searched for theirs yet"
            )
        job_ids = [*sorted(likely), *others[:MANY_JOBS]]
        max_bytes = None if read.must_be_whole else listing.MAX_REPLY_BYTES
        for job_id in job_ids:
            reply = await self._read(state, job_id, pacer, max_bytes)
            if reply.is_cut_off:
                read.gaps.append(
                    f"job {job_id.hex()} has too many actors to list, so only {reply.count:,} "
                    "of them are counted"
                )
            yield reply
        if sum(self._sizes[state, each].bytes for each in job_ids) < SPLIT_FROM_BYTES / 2:
            self._split.pop(state, None)

    async def _at_once(self, state: _State, pacer: Pacer, max_bytes: int) -> Reply[_Actor] | None:
        """None if they are too many. What came is then a sample, which shows the large jobs."""
        reply = await self._read(state, b"", pacer, max_bytes)
        if not reply.is_cut_off:
            return reply
        self._with_actors |= {actor.job_id async for actor in reply}
        return None

    async def _read(
        self, state: _State, job_id: bytes, pacer: Pacer, max_bytes: int | None
    ) -> Reply[_Actor]:
        client, size = self.client, self._sizes[state, job_id]
        filters = gcs_pb2.GetAllActorInfoRequest.Filters(state=state, job_id=job_id or None)
        request = gcs_pb2.GetAllActorInfoRequest(filters=filters)
        if max_bytes is None:
            reply = await read_list(client, ACTORS, request, pacer, size)
        else:
            reply = await read_bounded_list(client, ACTORS, request, pacer, size, max_bytes)
        missing = reply.header.total - reply.header.num_filtered - reply.count
        if missing > 0 and not reply.is_cut_off:
            raise UnavailableError(
                f"{client.name} at {client.address} left {missing} actors out of its list"
            )
        return reply
