"""Answers `ListHolders`, `GetUsageByOwner` and `ListJobTotals`."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from heliostat.api.state.v1 import holders_pb2
from heliostat.errors import UnavailableError
from heliostat.model.holders import Holder, HolderKind, Job
from heliostat.pacing import Pacer
from heliostat.wire.holders import write_holder, write_job
from heliostat.wire.times import timestamp
from heliostat_state.gcs.holders.job_totals import write_totals
from heliostat_state.gcs.holders.last_calls import LastCall
from heliostat_state.gcs.holders.lookups import CALLER_TIMEOUT_S, RESERVED_S, Lookups
from heliostat_state.gcs.holders.reader import Reader
from heliostat_state.gcs.holders.reading import Reading, Row
from heliostat_state.gcs.holders.usage import write_usage
from heliostat_state.gcs.holders.work import Traits, clip
from heliostat_state.gcs.poller import Poller
from heliostat_state.gcs.tables import Tables

T = TypeVar("T")

MAX_HOLDERS = 10_000
MAX_WARNINGS = 20
SAMPLE_EVERY_S = 30.0


class Holders:
    def __init__(self, tables: Callable[[], Tables], poller: Poller) -> None:
        """`tables` gives other tables once the cluster has been replaced."""
        self._tables = tables
        self._reader = Reader(tables, poller)
        self._lookups: WeakKeyDictionary[Tables, Lookups] = WeakKeyDictionary()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._reader.run())
            while True:
                await asyncio.sleep(SAMPLE_EVERY_S)
                with contextlib.suppress(UnavailableError):
                    await self._sample_last_calls()

    async def _sample_last_calls(self) -> None:
        """By the time that someone asks, the GCS may have dropped its record of a call."""
        reading, _ = await self._reader.current("", only_usage=True)
        lookups, pacer = self._current_lookups(), Pacer(unhurried=True)
        placed = (row for node_id, rows in reading.rows.items() if node_id for row in rows)
        rows = [row async for row in pacer.each(placed) if _has_last_call(row.traits)]
        live_ids = {
            each
            async for row in pacer.each(rows)
            for each in row.actor_ids or [bytes.fromhex(row.traits.id)]
        }
        lookups.last_calls.forget_all_but(live_ids)
        await lookups.update_last_calls(rows, time.monotonic() + SAMPLE_EVERY_S, [], RESERVED_S)

    def _current_lookups(self) -> Lookups:
        tables = self._tables()
        return self._lookups.setdefault(tables, Lookups(tables.client))

    async def usage_by_owner(
        self, request: holders_pb2.GetUsageByOwnerRequest
    ) -> holders_pb2.GetUsageByOwnerResponse:
        reading, warnings = await self._reader.current(request.team_key, only_usage=True)
        usage = self._reader.usage[request.team_key]
        response = holders_pb2.GetUsageByOwnerResponse(
            version=usage.version,
            read_time=timestamp(reading.time_s),
            warnings=warnings[:MAX_WARNINGS],
        )
        if request.known_version != usage.version:
            await write_usage(usage, response, Pacer(unhurried=True))
        return response

    async def job_totals(
        self, request: holders_pb2.ListJobTotalsRequest
    ) -> holders_pb2.ListJobTotalsResponse:
        reading, warnings = await self._reader.current(request.team_key)
        lookups, until_s = self._current_lookups(), time.monotonic() + CALLER_TIMEOUT_S
        running = {key for key, known in reading.jobs.items() if known.job.end_s is None}
        look_up = partial(lookups.waiting_work, running, warnings)
        found = await lookups.attempt(look_up, "the waiting tasks", until_s, warnings)
        tasks, since_s = found or ([], {})
        waiting = _dated(reading.rows.get("", []), since_s) + tasks
        response = holders_pb2.ListJobTotalsResponse(warnings=warnings[:MAX_WARNINGS])
        await write_totals(reading, waiting, request.team_key, response)
        return response

    async def list_holders(
        self, request: holders_pb2.ListHoldersRequest
    ) -> holders_pb2.ListHoldersResponse:
        reading, warnings = await self._reader.current()
        return await _Search(request, reading, self._current_lookups(), warnings).answer()


def _has_last_call(traits: Traits) -> bool:
    """Whether its use is followed. That begins before its job ends, so that none is missed."""
    if traits.of_serve or traits.internal:
        return False
    return traits.detached or (traits.left_over and traits.kind is HolderKind.ACTOR)


def _dated(waiting: list[Row], since_s: dict[bytes, float]) -> list[Row]:
    """`since_s` says by actor id when each began to wait."""
    return [
        replace(row, since_s=min(filter(None, map(since_s.get, row.actor_ids)), default=None))
        if row.actor_ids
        else row
        for row in waiting
    ]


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
        left_over = [row for _, row in rows if row.traits.left_over and _has_last_call(row.traits)]
        await self._lookups.update_last_calls(left_over, self._until_s, self._warnings)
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
        reading, name = self._reading, self._name
        node_ids: Iterable[str] = reading.rows
        if self._request.node_ids:
            node_ids = dict.fromkeys(map(str.lower, self._request.node_ids))
        elif self._request.left_over:
            node_ids = reading.left_over_node_ids
        elif name and name not in reading.names:
            node_ids = reading.node_ids_of.get(name, ())
        for node_id in filter(None, node_ids):
            for row in reading.rows.get(node_id, ()):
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
        running = [bytes.fromhex(job.id) for job in jobs if job.id and job.end_s is None]
        if running and not self._request.left_over:
            read_tasks = partial(lookups.waiting_tasks, running, self._warnings)
            tasks = await self._look_up("the waiting tasks", read_tasks) or []
        if of_actors := [row.traits.job_id for row in rows if row.actor_ids]:
            read_times = partial(lookups.actors_waiting_since_s, of_actors)
            since_s = await self._look_up("the times of the waiting actors", read_times) or {}
        return _dated(rows, since_s) + tasks

    async def _look_up(self, what: str, read: Callable[[], Awaitable[T]]) -> T | None:
        return await self._lookups.attempt(read, what, self._until_s, self._warnings)

    def _last_calls(self, row: Row, job: Job | None) -> list[LastCall]:
        traits, calls = row.traits, self._lookups.last_calls
        if not (traits.left_over and _has_last_call(traits)):
            return []
        end_s = job.end_s if job and job.end_s else 0.0
        if traits.kind is HolderKind.ACTOR:
            return [calls.of_actor(each, row.since_s, end_s) for each in row.actor_ids or ()]
        seen_running = LastCall(self._reading.group_used_s.get(traits.id))
        return [calls.of_group(traits.id, end_s), seen_running]

    def _holder(self, node_id: str, row: Row) -> Holder:
        holder = self._reading.holder(node_id, row)
        if not (calls := self._last_calls(row, holder.job)):
            return holder
        return dataclasses.replace(
            holder,
            last_call_s=max((x.time_s for x in calls if x.time_s), default=None),
            last_call_doubt=next((each.doubt for each in calls if each.doubt), ""),
        )
