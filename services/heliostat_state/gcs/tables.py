"""Reads the GCS's tables of jobs and actors.

The live actors of a large cluster are too many for one reply, and are then read job by job. The GCS
goes through its whole table for each such call, and never forgets a job. So we remember the ended
jobs that have no live actor: nothing is left that could create one.
"""

from collections import defaultdict
from collections.abc import AsyncIterator
from typing import TypeAlias

from heliostat.api.ray.v1 import gcs_pb2
from heliostat.errors import UnavailableError
from heliostat_state.gcs import listing
from heliostat_state.gcs.client import GcsClient
from heliostat_state.gcs.listing import ACTORS, JOBS, ListSize, Reply, read_bounded_list, read_list
from heliostat_state.gcs.pacing import Pacer

SPLIT_FROM_BYTES = 8 * 2**20
MAX_JOBS_PER_READ = 250

_Actor = gcs_pb2.ActorTableData
_State: TypeAlias = gcs_pb2.ActorTableData.ActorState.ValueType
# We ask state by state, because a GCS also keeps up to 100,000 dead actors. ALIVE comes last, so
# that an actor which starts between two calls is still seen.
_STATES = (_Actor.DEPENDENCIES_UNREADY, _Actor.PENDING_CREATION, _Actor.RESTARTING, _Actor.ALIVE)


def is_job_id(job_id: bytes) -> bool:
    """A GCS aborts on an id of another length. All ones is Ray's id for no job."""
    return len(job_id) == 4 and job_id != b"\xff" * 4


def jobs_request() -> gcs_pb2.GetAllJobInfoRequest:
    return gcs_pb2.GetAllJobInfoRequest(
        skip_submission_job_info_field=True, skip_is_running_tasks_field=True
    )


class Tables:
    """Of one cluster. Several tasks may read at once."""

    def __init__(self, client: GcsClient) -> None:
        self.client = client
        self._sizes: defaultdict[tuple[_State, bytes], ListSize] = defaultdict(ListSize)
        """By state and job. The list of all jobs' actors has an empty id."""
        self._split: set[_State] = set()
        self._running: set[bytes] = set()
        self._ended: dict[bytes, bool] = {}
        """The ended jobs that may have live actors, and whether the last read found none."""
        self._emptied: set[bytes] = set()
        self._with_actors: set[bytes] = set()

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
        """However many there are, since a GCS cannot list only those that run."""
        async for job in await read_list(self.client, JOBS, jobs_request(), pacer):
            self.note_job(job)
            yield job

    async def live_actors(
        self, pacer: Pacer, warnings: list[str] | None = None
    ) -> AsyncIterator[_Actor]:
        """Those that are starting or restarting count. One that starts meanwhile may come twice.

        With `warnings`, the cost is bounded, and what is left out for that is told there. Without,
        the list is complete whatever that costs, or else a `HeliostatError` is raised.
        """
        seen: set[bytes] = set()
        covered = set(self._ended)
        for state in _STATES:
            async for reply in self._replies(state, pacer, warnings, covered):
                async for actor in reply:
                    seen.add(actor.job_id)
                    yield actor
        self._with_actors = seen
        # One read is no proof, since it misses an actor that begins to restart between two calls.
        async for job_id in pacer.each(covered):
            if job_id in seen or not self._ended.get(job_id, True):
                self._ended[job_id] = job_id not in seen
            else:
                self._ended.pop(job_id, None)
                self._emptied.add(job_id)
                for state in _STATES:
                    self._sizes.pop((state, job_id), None)

    async def starting_actors(self, pacer: Pacer) -> AsyncIterator[_Actor]:
        """All that Ray is placing or starting. They are usually few, unlike the live ones."""
        for state in (_Actor.RESTARTING, _Actor.PENDING_CREATION):
            async for reply in self._replies(state, pacer, None, set()):
                async for actor in reply:
                    yield actor

    async def _replies(
        self, state: _State, pacer: Pacer, warnings: list[str] | None, covered: set[bytes]
    ) -> AsyncIterator[Reply[_Actor]]:
        """It takes the jobs whose actors it does not read out of `covered`."""
        # While ended jobs wait for their turn, a sample shows which of them have many actors.
        if state not in self._split or (warnings is not None and self._has_too_many_jobs()):
            reply = await self._read(state, b"", pacer, SPLIT_FROM_BYTES)
            if not reply.is_cut_off:
                self._split.discard(state)
                yield reply
                return
            self._split.add(state)
            self._with_actors |= {actor.job_id async for actor in reply}
        if warnings is None:
            async for _ in self.all_jobs(pacer):
                pass
            if self._has_too_many_jobs():
                self._split.discard(state)
                yield await self._read(state, b"", pacer, None)
                return
        job_ids = self._jobs_in_order()
        if warnings is not None and (skipped := job_ids[MAX_JOBS_PER_READ:]):
            del job_ids[MAX_JOBS_PER_READ:]
            warnings.append(
                f"the cluster has too many actors to list at once, and {len(skipped):,} jobs have "
                "not been searched for theirs"
            )
        covered.intersection_update(job_ids)
        max_bytes = None if warnings is None else listing.MAX_REPLY_BYTES
        for job_id in job_ids:
            reply = await self._read(state, job_id, pacer, max_bytes)
            if warnings is not None and reply.is_cut_off:
                warnings.append(
                    f"job {job_id.hex()} has too many actors to list, so only {reply.count:,} "
                    "of them are counted"
                )
            yield reply
        if sum(self._sizes[state, each].bytes for each in job_ids) < SPLIT_FROM_BYTES / 2:
            self._split.discard(state)

    def _has_too_many_jobs(self) -> bool:
        return len(self._running) + len(self._ended) > MAX_JOBS_PER_READ

    def _jobs_in_order(self) -> list[bytes]:
        """Those that are most likely to have live actors come first."""
        likely = [*sorted(filter(is_job_id, self._with_actors)), *sorted(self._running)]
        return list(dict.fromkeys([*likely, *self._ended]))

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
