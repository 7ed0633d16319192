"""Asks the GCS for what only some callers need: old jobs, waiting tasks and an actor's last call.

All callers and the background share one allowance of time, so that they cannot keep the GCS busy.
"""

import asyncio
import heapq
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Sequence
from functools import partial
from typing import TypeVar

from heliostat.api.ray.v1 import gcs_pb2
from heliostat.api.ray.v1.gcs_pb2 import TaskStateUpdate
from heliostat.errors import HeliostatError, LimitExceededError
from heliostat.model.holders import HolderKind, Job
from heliostat.pacing import Pacer
from heliostat_state.gcs.client import GcsClient
from heliostat_state.gcs.holders.jobs import read_job, read_submitted_job
from heliostat_state.gcs.holders.last_calls import FRESH_S, LastCalls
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
# Lookups in the background leave this much of the allowance to callers.
RESERVED_S = CALLER_TIMEOUT_S
MAX_JOBS = 100
MAX_JOBS_WITH_WAITING_WORK = 10
MAX_WAITING_BYTES = 8 * 2**20
MAX_LONG_QUEUES = 3
MAX_ACTORS = 200


class Lookups:
    """Of one cluster."""

    def __init__(self, client: GcsClient) -> None:
        self.last_calls = LastCalls(client)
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
        found = [read_job(x) async for x in await read_list(self._client, JOBS, request, Pacer())]
        return found or list(filter(None, [await read_submitted_job(self._client, name)]))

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

    async def waiting_work(
        self, job_ids: Collection[bytes], warnings: list[str]
    ) -> tuple[list[Row], dict[bytes, float]]:
        """`waiting_tasks` of these jobs and `actors_waiting_since_s` of all, in one query.

        If the reply is cut off, it asks again without the job that filled most of it, so that one
        job's long queue does not hide the others.
        """
        rows: dict[Traits, Row] = {}
        since_s: dict[bytes, float] = {}
        request = gcs_pb2.GetTaskEventsRequest()
        request.filters.state_filters.add(state="PENDING_NODE_ASSIGNMENT")
        for turn in range(MAX_LONG_QUEUES + 1):
            self._check_allowance(RESERVED_S)
            reply = await read_bounded_list(
                self._client, TASKS, request, Pacer(), ListSize(), MAX_WAITING_BYTES
            )
            found: dict[Traits, Row] = {}
            by_job: Counter[bytes] = Counter()
            async for event in reply:
                info = event.task_info
                by_job[info.job_id] += 1
                if info.type == gcs_pb2.ACTOR_CREATION_TASK and (began_s := _waits_since_s(event)):
                    since_s[info.actor_id] = began_s
                elif info.type == gcs_pb2.NORMAL_TASK and info.job_id in job_ids:
                    traits = task_traits(info, is_placed=False)
                    found.setdefault(traits, Row(traits)).add(_waits_since_s(event))
            rows |= found
            longest = [job_id for job_id, _ in by_job.most_common(1) if is_job_id(job_id)]
            if reply.is_cut_off and not turn:
                warnings.append(
                    f"more tasks wait than the {reply.count:,} that were read, so some jobs' "
                    "counts are too low"
                )
            if not (reply.is_cut_off and longest):
                break
            request.filters.job_filters.add(predicate=gcs_pb2.NOT_EQUAL, job_id=longest[0])
        return list(rows.values()), since_s

    async def update_last_calls(
        self, rows: Sequence[Row], until_s: float, warnings: list[str], reserved_s: float = 0.0
    ) -> None:
        """The actors that have gone longest without come first, so that all get their turn."""
        calls, fresh_s = self.last_calls, time.time() - FRESH_S
        due = [
            # Of equals, detached actors come first, since those are what a user would end.
            (looked_up_s, not row.traits.detached, not row.traits.shape, actor_id, row.traits)
            async for row in Pacer().each(rows)
            for actor_id in row.actor_ids or ()
            if len(actor_id) == ACTOR_ID_BYTES
            and (looked_up_s := calls.looked_up_s(actor_id)) <= fresh_s
            # While its job runs, one look shows whether Ray records an actor's tasks.
            and (row.traits.left_over or looked_up_s == -math.inf)
        ]
        steps: list[Callable[[], Awaitable[None]]] = [calls.count_records] if rows else []
        if any(row.traits.kind is HolderKind.PLACEMENT_GROUP for row in rows):
            steps.append(calls.look_up_groups)
        first = heapq.nsmallest(MAX_ACTORS, due, key=lambda each: each[:3])
        steps += [partial(calls.look_up_actor, actor_id, traits) for *_, actor_id, traits in first]

        async def take(step: Callable[[], Awaitable[None]]) -> bool:
            self._check_allowance(reserved_s)
            await step()
            return True

        what = "the last calls of some left-over actors and placement groups"
        for step in steps:
            if not await self.attempt(partial(take, step), what, until_s, warnings):
                return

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

    def _check_allowance(self, reserved_s: float = 0.0) -> None:
        if time.monotonic() - self._counted_s >= self._allowance_s - reserved_s:
            raise LimitExceededError("the GCS was asked too much just now; try again in a minute")


def _waits_since_s(event: gcs_pb2.TaskEvents) -> float | None:
    return (
        event.state_updates.state_ts_ns.get(TaskStateUpdate.PENDING_NODE_ASSIGNMENT, 0) / 1e9
        or None
    )
