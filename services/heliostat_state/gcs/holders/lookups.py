"""Asks the GCS for what only some callers need: old jobs, waiting tasks and an actor's last call.

All callers share one allowance of time, so that no number of them can keep the GCS busy.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from heliostat.api.ray.v1 import gcs_pb2
from heliostat.api.ray.v1.gcs_pb2 import TaskStateUpdate
from heliostat.errors import HeliostatError, LimitExceededError
from heliostat.model.holders import Job
from heliostat.pacing import Pacer
from heliostat_state.gcs.client import GcsClient
from heliostat_state.gcs.holders.jobs import read_job
from heliostat_state.gcs.holders.reading import Row
from heliostat_state.gcs.holders.tasks import ACTOR_ID_BYTES, NO_ACTOR, task_traits
from heliostat_state.gcs.holders.work import Traits
from heliostat_state.gcs.listing import JOBS, TASKS, ListSize, Reply, read_bounded_list, read_list
from heliostat_state.gcs.tables import is_job_id, jobs_request

T = TypeVar("T")

# A caller has this long for all of its lookups, which fits a deadline of 10 s after its wait.
CALLER_TIMEOUT_S = 3.0
MAX_ALLOWANCE_S = 6.0
ALLOWANCE_PER_S = 0.05
MAX_JOBS = 100
MAX_JOBS_WITH_WAITING_WORK = 10
MAX_WAITING_BYTES = 8 * 2**20
MAX_ACTORS = 200
MAX_CALLS = 20
# An actor's last call is looked up again after the first time, and forgotten after the second.
LAST_CALL_FRESH_S, LAST_CALL_KEPT_S = 2.0, 600.0


class LastCall(NamedTuple):
    looked_up_s: float
    time_s: float | None
    failed_ms: frozenset[int]
    """When calls that had begun were marked as failed."""

    def may_still_run(self, job: Job | None) -> bool:
        """When a job ends, the GCS marks its running calls as failed, even if their actor lives."""
        return bool(job and job.end_s and round(job.end_s * 1000) in self.failed_ms)


class Lookups:
    """Of one cluster."""

    def __init__(self, client: GcsClient) -> None:
        self.last_calls: dict[bytes, LastCall] = {}
        """By actor id. An actor about which nothing could be learnt is missing."""
        self._client = client
        self._lock = asyncio.Lock()
        self._allowance_s, self._counted_s = MAX_ALLOWANCE_S, time.monotonic()

    async def attempt(
        self, look_up: Callable[[], Awaitable[T]], what: str, until_s: float, warnings: list[str]
    ) -> T | None:
        """Make every lookup through it. A failure becomes a warning."""
        try:
            async with asyncio.timeout(until_s - time.monotonic()), self._lock:
                began_s = time.monotonic()
                earned_s = (began_s - self._counted_s) * ALLOWANCE_PER_S
                self._allowance_s = min(self._allowance_s + earned_s, MAX_ALLOWANCE_S)
                self._counted_s = began_s
                try:
                    return await look_up()
                finally:
                    self._allowance_s -= time.monotonic() - began_s
        except TimeoutError:
            warnings.append(f"{what} could not be read in time")
        except HeliostatError as error:
            warnings.append(f"{what} could not be read: {error}")
        return None

    async def jobs_named(self, name: str) -> list[Job]:
        self._check_allowance()
        request = jobs_request()
        request.job_or_submission_id, request.limit = name, MAX_JOBS
        return [read_job(x) async for x in await read_list(self._client, JOBS, request, Pacer())]

    async def waiting_tasks(self, job_ids: Iterable[bytes], warnings: list[str]) -> list[Row]:
        """Those that wait for a node. A task that waits for its arguments is not among them."""
        rows: dict[Traits, Row] = {}
        async for reply in self._waiting(job_ids, gcs_pb2.EQUAL):
            if reply.is_cut_off:
                warnings.append(f"more tasks wait than the {reply.count:,} that were read")
            async for event in reply:
                traits = task_traits(event.task_info, is_placed=False)
                rows.setdefault(traits, Row(traits)).add(_waits_since_s(event))
        return list(rows.values())

    async def actors_waiting_since_s(self, job_ids: Iterable[bytes]) -> dict[bytes, float]:
        """By actor id. Only the record of the task that creates an actor has that time."""
        return {
            event.task_info.actor_id: since_s
            async for reply in self._waiting(job_ids, gcs_pb2.NOT_EQUAL)
            async for event in reply
            if event.task_info.type == gcs_pb2.ACTOR_CREATION_TASK
            and (since_s := _waits_since_s(event))
        }

    async def update_last_calls(self, actor_ids: Sequence[bytes]) -> None:
        """Those that have gone longest without come first, so that all get their turn."""
        now_s = time.monotonic()
        known = self.last_calls = {
            actor_id: call
            for actor_id, call in self.last_calls.items()
            if now_s < call.looked_up_s + LAST_CALL_KEPT_S
        }
        old = (x for x, call in known.items() if now_s >= call.looked_up_s + LAST_CALL_FRESH_S)
        wanted = set(actor_ids)
        due = [*(x for x in actor_ids if x not in known), *(x for x in old if x in wanted)]
        for actor_id in due[:MAX_ACTORS]:
            if len(actor_id) == ACTOR_ID_BYTES and (call := await self._last_call(actor_id)):
                known.pop(actor_id, None)
                known[actor_id] = call

    async def _last_call(self, actor_id: bytes) -> LastCall | None:
        request = gcs_pb2.GetTaskEventsRequest(limit=MAX_CALLS)
        request.filters.actor_filters.add(predicate=gcs_pb2.EQUAL, actor_id=actor_id)
        self._check_allowance()
        replies = [await read_list(self._client, TASKS, request, Pacer())]
        if not replies[0].header.num_total_stored:
            return None
        if replies[0].is_cut_off:
            # Finished calls come first, and may have crowded out one that runs or has failed.
            request.filters.state_filters.add(predicate=gcs_pb2.NOT_EQUAL, state="FINISHED")
            replies.append(await read_list(self._client, TASKS, request, Pacer()))
        calls = [
            dict(event.state_updates.state_ts_ns)
            for reply in replies
            async for event in reply
            if event.task_info.type == gcs_pb2.ACTOR_TASK
        ]
        failed_ns = (
            x.get(TaskStateUpdate.FAILED, 0) for x in calls if TaskStateUpdate.RUNNING in x
        )
        return LastCall(
            time.monotonic(),
            max(map(_last_ran_s, calls), default=0) or None,
            frozenset(each // 10**6 for each in failed_ns),
        )

    async def _waiting(
        self, job_ids: Iterable[bytes], to_no_actor: gcs_pb2.FilterPredicate.ValueType
    ) -> AsyncIterator[Reply[gcs_pb2.TaskEvents]]:
        for job_id in sorted(set(filter(is_job_id, job_ids)))[:MAX_JOBS_WITH_WAITING_WORK]:
            self._check_allowance()
            request = gcs_pb2.GetTaskEventsRequest()
            request.filters.job_filters.add(predicate=gcs_pb2.EQUAL, job_id=job_id)
            request.filters.actor_filters.add(predicate=to_no_actor, actor_id=NO_ACTOR)
            request.filters.state_filters.add(state="PENDING_NODE_ASSIGNMENT")
            yield await read_bounded_list(
                self._client, TASKS, request, Pacer(), ListSize(), MAX_WAITING_BYTES
            )

    def _check_allowance(self) -> None:
        if time.monotonic() - self._counted_s >= self._allowance_s:
            raise LimitExceededError("the GCS was asked too much just now; try again in a minute")


def _waits_since_s(event: gcs_pb2.TaskEvents) -> float | None:
    return (
        event.state_updates.state_ts_ns.get(TaskStateUpdate.PENDING_NODE_ASSIGNMENT, 0) / 1e9
        or None
    )


def _last_ran_s(times_ns: dict[int, int]) -> float:
    has_ended = TaskStateUpdate.FINISHED in times_ns or TaskStateUpdate.FAILED in times_ns
    if TaskStateUpdate.RUNNING in times_ns and not has_ended:
        return time.time()
    return max(times_ns.values(), default=0) / 1e9
