"""Works out the jobs, nodes and explanations for a hub, as many as there is room and time for.

The list of jobs comes first, then why they wait, then the list of nodes. The costliest jobs and the
nodes that waste most then take turns. All of it is of one round.
"""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, MutableSequence, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from google.protobuf.message import Message

from heliostat.api.autoscaler.v1.autoscaler_pb2 import ExplainResponse
from heliostat.api.autoscaler.v1.listings_pb2 import (
    JobSummary,
    ListJobsRequest,
    ListJobsResponse,
    ListNodesRequest,
    ListNodesResponse,
    NodeSummary,
)
from heliostat.api.hub.v1.report_pb2 import Explanations, PackedExplanations
from heliostat.api.telemetry.v1.telemetry_pb2 import ListEventsRequest, ListEventsResponse
from heliostat.errors import InvalidInputError, NotFoundError
from heliostat.explain.clock_marks import fingerprint, pack
from heliostat.explain.history import EventReader, ListEvents, events_of
from heliostat.pacing import Pacer
from heliostat.planner.explain.holders import MarkingTime
from heliostat.rpc.channel import Peer
from heliostat.savings.lasting_use import LastingUse
from heliostat.wire.report_limits import MAX_EXPLANATIONS_BYTES
from heliostat_autoscaler.explain.by_target import explain_listed
from heliostat_autoscaler.explain.state_reader import StateReader
from heliostat_autoscaler.latest_round import LatestRound

MAX_NODES = 300
MAX_HOLDERS = 20
# Many jobs share this many holders, so that more of them have room to say why they wait.
ALL_JOBS_HOLDERS, LEAST_JOB_HOLDERS = 100, 3
MAX_WAITING = 10
# Explaining stops after this long. It asks the GCS, from an allowance that people's queries share.
EXPLAINING_S = 2.5
# What a row or an entry takes beyond its own bytes.
_FRAME_BYTES = 12
# Explaining stops too when only this is left, or after this many that did not fit.
_LEAST_BYTES, _MAX_MISFITS = 1024, 3

RowT = TypeVar("RowT", bound=Message)


class HubExplanations:
    def __init__(
        self,
        rounds: LatestRound,
        state: Peer,
        telemetry: Peer,
        *,
        jobs: Callable[[ListJobsRequest, None], Awaitable[ListJobsResponse]],
        nodes: Callable[[ListNodesRequest, None], Awaitable[ListNodesResponse]],
        use: Callable[[], LastingUse],
        clock: Callable[[], float],
    ) -> None:
        self._rounds, self._state, self._telemetry = rounds, state, telemetry
        self._jobs, self._nodes, self._use = jobs, nodes, use
        self._clock = clock
        self._mark = secrets.token_hex(8)
        self._fingerprint, self._packed = b"", PackedExplanations()

    async def find(self) -> PackedExplanations:
        """The content stays the same, byte for byte, for as long as only time passes."""
        found = await self._work_out()
        if (new := fingerprint(found)) != self._fingerprint:
            self._fingerprint, self._packed = new, pack(found)
        content, digest = self._packed.content, self._packed.digest
        return PackedExplanations(content=content, digest=digest, check_time=found.time)

    async def _work_out(self) -> Explanations:
        jobs = await self._jobs(ListJobsRequest(), None)
        nodes = await self._nodes(ListNodesRequest(page_size=MAX_NODES), None)
        now_s = MarkingTime(self._clock())
        now_s.mark = self._mark
        rounds = await asyncio.to_thread(_held_still, replace(self._rounds), nodes.nodes)
        events = _asked_once(events_of(self._telemetry))

        async def explain(row: JobSummary | NodeSummary) -> ExplainResponse:
            is_job, ray = isinstance(row, JobSummary), StateReader(self._state)
            # A hub has a node's events, and adds them itself.
            history = EventReader(events if is_job else _no_events)
            answer = await explain_listed(row, rounds, self._use(), ray, history, now_s)
            return _in_brief(answer, len(jobs.jobs))

        part = _Part(explain, now_s)
        found = part.found
        found.jobs.unavailable = jobs.unavailable
        found.jobs.warnings.extend(jobs.warnings)
        found.nodes.total = nodes.total
        found.nodes.warnings.extend(nodes.warnings)
        listed = part.list(jobs.jobs, found.jobs.jobs, share=0.25)
        found.jobs.omitted = jobs.omitted + len(jobs.jobs) - len(listed)
        await part.explain((x for x in listed if x.pending), share=0.75)
        listed_nodes = part.list(nodes.nodes, found.nodes.nodes, share=0.4)
        in_turns = itertools.zip_longest((x for x in listed if not x.pending), listed_nodes)
        await part.explain((x for pair in in_turns for x in pair if x is not None), share=1)
        return found


class _Part:
    """Each step may take a `share` of the room that is left, and of the time."""

    def __init__(
        self,
        explain: Callable[[JobSummary | NodeSummary], Awaitable[ExplainResponse]],
        now_s: MarkingTime,
    ) -> None:
        self.found = Explanations(mark=now_s.mark)
        self.found.time.FromMicroseconds(round(now_s * 1e6))
        self._explain = explain
        self._left_s = EXPLAINING_S

    def list(self, rows: Iterable[RowT], into: Any, share: float) -> Sequence[RowT]:
        room = self._room() * share
        for row in rows:
            if (room := room - row.ByteSize() - _FRAME_BYTES) < 0:
                break
            into.append(row)
        return tuple(into)

    async def explain(self, rows: Iterable[JobSummary | NodeSummary], share: float) -> None:
        room, misfits, began_s = self._room() * share, 0, time.monotonic()
        async for row in Pacer().each(rows):
            is_late = time.monotonic() - began_s > self._left_s * share
            if is_late or room < _LEAST_BYTES or misfits == _MAX_MISFITS:
                break
            is_job = isinstance(row, JobSummary)
            name = row.name if isinstance(row, JobSummary) else row.id
            # It may have gone since it was listed.
            with contextlib.suppress(NotFoundError, InvalidInputError):
                answer = await self._explain(row)
                if (size := answer.ByteSize() + len(name.encode()) + _FRAME_BYTES) > room:
                    misfits += 1
                    continue
                room -= size
                (self.found.of_jobs if is_job else self.found.of_nodes)[name].CopyFrom(answer)
        self._left_s -= min(time.monotonic() - began_s, self._left_s * share)

    def _room(self) -> int:
        return MAX_EXPLANATIONS_BYTES - self.found.ByteSize() - _LEAST_BYTES


def _held_still(rounds: LatestRound, nodes: Iterable[NodeSummary]) -> LatestRound:
    """Works out once, for all of these nodes, what would take a look at every node each time."""
    decision, cluster = rounds.latest(), rounds.cluster
    assert cluster is not None
    by_id = cluster.snapshot.nodes.by_id
    ids = [by_id[each.id].instance_id if each.id in by_id else each.id for each in nodes]
    kept = {each.instance_id: each for each in decision.plan.kept_among(ids)}
    plan = replace(
        decision.plan,
        kept_among=lambda some: [kept[each] for each in some if each in kept],
        kept_in_brief=tuple(decision.plan.kept_in_brief),
        kept_totals=(),
    )
    return replace(rounds, decision=replace(decision, plan=plan))


def _asked_once(list_events: ListEvents) -> ListEvents:
    known: dict[bytes, ListEventsResponse] = {}

    async def ask(request: ListEventsRequest) -> ListEventsResponse:
        if (key := request.SerializeToString()) not in known:
            known[key] = await list_events(request)
        return known[key]

    return ask


async def _no_events(request: ListEventsRequest) -> ListEventsResponse:
    return ListEventsResponse()


def _in_brief(answer: ExplainResponse, jobs: int) -> ExplainResponse:
    """Also drops what the plan says of the whole cluster, which changes with every round."""
    answer.ClearField("node")
    for field, _ in answer.plan.ListFields():
        if field.name not in ("kept", "removals"):
            answer.plan.ClearField(field.name)  # type: ignore[arg-type]
    answer.holders_omitted += _cut(answer.holders, MAX_HOLDERS)
    for work in answer.work:
        most = min(max(ALL_JOBS_HOLDERS // jobs, LEAST_JOB_HOLDERS), MAX_HOLDERS)
        work.holders_omitted += _cut(work.holders, most)
        work.waiting_omitted += _cut(work.waiting, MAX_WAITING)
    return answer


def _cut(rows: MutableSequence[RowT], most: int) -> int:
    if beyond := len(rows[most:]):
        del rows[most:]
    return beyond
