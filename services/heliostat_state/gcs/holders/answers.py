"""Answers `ListHolders` and `GetUsageByOwner`."""

import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from heliostat.api.state.v1 import holders_pb2
from heliostat.model.holders import Holder, HolderKind, Job
from heliostat.model.resources import MAX_AMOUNT, UNIT
from heliostat.pacing import Pacer
from heliostat.wire.holders import write_holder, write_job
from heliostat.wire.times import timestamp
from heliostat_state.gcs.holders.lookups import CALLER_TIMEOUT_S, Lookups
from heliostat_state.gcs.holders.reader import Reader
from heliostat_state.gcs.holders.reading import Reading, Row
from heliostat_state.gcs.holders.usage import Usage, sum_usage, write_usage
from heliostat_state.gcs.holders.work import Traits, clip
from heliostat_state.gcs.poller import Poller
from heliostat_state.gcs.tables import Tables

T = TypeVar("T")

MAX_HOLDERS = 10_000
MAX_WARNINGS = 20

_MAX_UNITS = int(MAX_AMOUNT) * UNIT


class Holders:
    def __init__(self, tables: Callable[[], Tables], poller: Poller) -> None:
        """`tables` gives other tables once the cluster has been replaced."""
        self._tables = tables
        self._reader = Reader(tables, poller)
        self._lookups: WeakKeyDictionary[Tables, Lookups] = WeakKeyDictionary()
        self._usage: WeakKeyDictionary[Reading, dict[str, Usage]] = WeakKeyDictionary()
        """For each team key."""

    async def run(self) -> None:
        await self._reader.run()

    async def usage_by_owner(
        self, request: holders_pb2.GetUsageByOwnerRequest
    ) -> holders_pb2.GetUsageByOwnerResponse:
        reading, warnings = await self._reader.current(request.team_key)
        by_key, pacer = self._usage.setdefault(reading, {}), Pacer(unhurried=True)
        if request.team_key not in by_key:
            by_key[request.team_key] = await sum_usage(reading, request.team_key, pacer)
        usage = by_key[request.team_key]
        response = holders_pb2.GetUsageByOwnerResponse(
            version=usage.version,
            read_time=timestamp(reading.time_s),
            warnings=warnings[:MAX_WARNINGS],
        )
        if request.known_version != usage.version:
            await write_usage(usage, response, pacer)
        return response

    async def list_holders(
        self, request: holders_pb2.ListHoldersRequest
    ) -> holders_pb2.ListHoldersResponse:
        reading, warnings = await self._reader.current()
        tables = self._tables()
        lookups = self._lookups.setdefault(tables, Lookups(tables.client))
        return await _Search(request, reading, lookups, warnings).answer()


class _Search:
    """One call of `ListHolders`."""

    def __init__(
        self,
        request: holders_pb2.ListHoldersRequest,
        reading: Reading,
        lookups: Lookups,
        warnings: list[str],
    ) -> None:
        self._request, self._name = request, clip(request.name)
        self._reading, self._lookups, self._warnings = reading, lookups, warnings
        self._until_s = time.monotonic() + CALLER_TIMEOUT_S

    async def answer(self) -> holders_pb2.ListHoldersResponse:
        request, jobs = self._request, await self._named_jobs()
        rows = [x async for x in Pacer().each(self._candidates()) if self._matches(x[1].traits)]
        if self._name and not request.node_ids:
            waiting = [row for row in self._reading.rows.get("", ()) if self._matches(row.traits)]
            rows[:0] = [("", row) for row in await self._with_waiting_work(waiting, jobs)]
        omitted = max(len(rows) - MAX_HOLDERS, 0)
        del rows[MAX_HOLDERS:]
        await self._look_up_last_calls([row for _, row in rows if row.traits.left_over])
        response = holders_pb2.ListHoldersResponse(
            omitted=omitted,
            jobs=map(write_job, jobs),
            read_time=timestamp(self._reading.time_s),
            warnings=self._warnings[:MAX_WARNINGS],
        )
        async for node_id, row in Pacer().each(rows):
            response.holders.append(write_holder(self._holder(node_id, row)))
        return response

    def _candidates(self) -> Iterator[tuple[str, Row]]:
        rows = self._reading.rows
        for node_id in dict.fromkeys(map(str.lower, self._request.node_ids)) or filter(None, rows):
            for row in rows.get(node_id, ()):
                yield node_id, row

    def _matches(self, traits: Traits) -> bool:
        if self._request.left_over and not traits.left_over:
            return False
        if not self._name or self._name in (traits.name, traits.app):
            return True
        known = self._reading.job_of(traits)
        return known is not None and self._name in (known.job.name, known.job.id)

    async def _named_jobs(self) -> list[Job]:
        if not self._name:
            return []
        known = (*self._reading.jobs.values(), *self._reading.submitted.values())
        jobs = {x.job.id: x.job for x in known if self._name in (x.job.name, x.job.id)}
        found = list(jobs.values()) or await self._look_up(
            "the past jobs", lambda: self._lookups.jobs_named(self._request.name)
        )
        return sorted(found or (), key=lambda job: (job.start_s or 0, job.id))

    async def _with_waiting_work(self, rows: list[Row], jobs: list[Job]) -> list[Row]:
        """Adds the jobs' waiting tasks, and since when the actors have waited."""
        lookups = self._lookups
        tasks: list[Row] = []
        since_s: dict[bytes, float] = {}
        running = [bytes.fromhex(job.id) for job in jobs if job.end_s is None]
        if running and not self._request.left_over:
            read_tasks = partial(lookups.waiting_tasks, running, self._warnings)
            tasks = await self._look_up("the waiting tasks", read_tasks) or []
        if of_actors := [row.traits.job_id for row in rows if row.actor_ids]:
            read_times = partial(lookups.actors_waiting_since_s, of_actors)
            since_s = await self._look_up("the times of the waiting actors", read_times) or {}
        dated = [
            replace(row, since_s=min(filter(None, map(since_s.get, row.actor_ids)), default=None))
            if row.actor_ids
            else row
            for row in rows
        ]
        return dated + tasks

    async def _look_up_last_calls(self, rows: list[Row]) -> None:
        """Detached actors come first, since those are what a user would end."""
        rows.sort(key=lambda row: (not row.traits.detached, not row.traits.shape))
        if actor_ids := [each for row in rows for each in row.actor_ids or ()]:
            what = "the last calls of some left-over actors"
            await self._look_up(what, partial(self._lookups.update_last_calls, actor_ids))

    async def _look_up(self, what: str, read: Callable[[], Awaitable[T]]) -> T | None:
        return await self._lookups.attempt(read, what, self._until_s, self._warnings)

    def _holder(self, node_id: str, row: Row) -> Holder:
        traits, known = row.traits, self._reading.job_of(row.traits)
        job, calls = known.job if known else None, []
        if traits.left_over and traits.kind is HolderKind.ACTOR:
            calls = [self._lookups.last_calls.get(each) for each in row.actor_ids or ()]
        return Holder(
            kind=traits.kind,
            node_id=node_id,
            job=job,
            app=traits.app,
            name=traits.name,
            class_name=traits.class_name,
            ray_namespace=traits.ray_namespace,
            id=traits.id,
            count=row.count,
            resources={name: min(units * row.count, _MAX_UNITS) for name, units in traits.shape},
            placement_group_id=traits.group_id,
            detached=traits.detached,
            left_over=traits.left_over,
            since_s=row.since_s,
            last_call_s=max((x.time_s for x in calls if x and x.time_s), default=None),
            internal=traits.internal,
            last_call_unknown=any(each is None or each.may_still_run(job) for each in calls),
        )
