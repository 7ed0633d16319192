"""Makes one cluster's reports, one at a time, and keeps track of what the hub has confirmed."""

import copy
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from importlib import metadata
from typing import NamedTuple

import structlog
from google.protobuf.message import Message

from heliostat.api.hub.v1.report_pb2 import (
    CostStep,
    PackedExplanations,
    Progress,
    ReportRequest,
    ReportResponse,
)
from heliostat.errors import InvalidInputError, LimitExceededError, UnavailableError
from heliostat.wire.times import seconds, timestamp
from heliostat_telemetry.hub_sender.backlog import EVENTS, STEPS, Backlog, Part
from heliostat_telemetry.hub_sender.event_reader import gap_event
from heliostat_telemetry.hub_sender.reported_clusters import ReportedCluster, ReportedClusters

log = structlog.get_logger()

# How long a part that the hub refuses is left out. It doubles with each refusal.
FIRST_HOLD_S = 600.0
LONGEST_HOLD_S = 86_400.0
NOT_STORED = 0
"""The number of a cluster that could not be written to the ledger."""

Call = Callable[[ReportRequest], Awaitable[ReportResponse]]
_EXPLANATIONS = "explanations"
_VERSION = metadata.version("heliostat")


class _Hold(NamedTuple):
    until_s: float
    length_s: float
    problem: str


class Delivery:
    """A report is refused whole, so a part at fault is found by halving the parts."""

    def __init__(self, clusters: ReportedClusters, cluster: ReportedCluster, call: Call) -> None:
        self.cluster = cluster
        self.answer: ReportResponse | None = None
        self._clusters = clusters
        self._backlog = Backlog(clusters, cluster)
        self._call = call
        self._progress: Progress | None = None
        self._confirmed: dict[str, Message] = {}
        self._is_hub_away = False
        self._suspects = 0
        self._substitute: Part | None = None
        self._holds: dict[str, _Hold] = {}
        self._is_step_skipped = False

    def problems(self) -> list[str]:
        return [each.problem for each in self._holds.values() if time.monotonic() < each.until_s]

    async def send(
        self, latest: Mapping[str, Message], *, is_last: bool = False, is_stopped: bool = False
    ) -> bool:
        """Make one report, and return whether another should follow soon.

        `latest` has the status and the like. Each is sent if it has changed.
        A RayCluster that `is_stopped` has ended for the hub, but its ledger can still grow.
        """
        parts, more = await self._next_parts(latest)
        if self._suspects:
            size = max(self._suspects // 2, 1)
            parts, more = parts[:size], more | {each.field for each in parts[size:]}
        # Costs that fall short must not look final. Those of an earlier cluster will still come.
        is_final = self.cluster.has_stopped or (is_last and STEPS not in more)
        goodbye = is_final or is_stopped
        try:
            answer = await self._report(parts, goodbye)
        except LimitExceededError:
            # A cluster that has used up its share of the hub's disk must not also seem silent.
            if "status" in latest and any(each.field in (EVENTS, STEPS) for each in parts):
                await self._report([Part("status", latest["status"])], goodbye=False)
            raise
        except InvalidInputError as error:
            if not parts:
                raise
            if len(parts) > 1:
                self._suspects = len(parts)
                return True
            # This raises too if the fault is in what every report has.
            await self._report((), goodbye)
            self._suspects = 0
            await self._set_aside(parts[0], error)
            return True
        self._suspects = max(self._suspects - len(parts), 0) if parts else 0
        return await self._confirm(parts, answer, latest, is_final, bool(more))

    async def _next_parts(self, latest: Mapping[str, Message]) -> tuple[list[Part], set[str]]:
        """Those that change most often come last, so that halving gets to an end."""
        if self._substitute is not None:
            return [self._substitute], {STEPS}
        parts: list[Part] = []
        more: set[str] = set()
        if self.cluster.number == NOT_STORED:
            pass
        # No batch is read, or sent, until the hub is known to be there.
        elif self._progress is None or self._is_hub_away:
            more = {STEPS}
        else:
            if self._is_step_skipped and not self._is_held(STEPS):
                self._is_step_skipped = False
                self._backlog.look_for_late_hours()
            fields = [STEPS] if self._is_held(EVENTS) else [EVENTS, STEPS]
            parts, more = await self._clusters.disk.run(lambda: self._backlog.read(fields))
        parts += [
            Part(field, message)
            for field, message in self._without_known_content(latest).items()
            if message != self._confirmed.get(field) and not self._is_held(field)
        ]
        return parts, more

    def _without_known_content(self, latest: Mapping[str, Message]) -> Mapping[str, Message]:
        packed, held = latest.get(_EXPLANATIONS), self.answer and self.answer.explanations_digest
        if not isinstance(packed, PackedExplanations) or packed.digest != held:
            return latest
        check = PackedExplanations(digest=packed.digest, check_time=packed.check_time)
        return {**latest, _EXPLANATIONS: check}

    async def _report(self, parts: Sequence[Part], goodbye: bool) -> ReportResponse:
        costs = self._clusters.costs
        ledger_id, (_, currency) = await self._clusters.disk.run(
            lambda: (self._backlog.ledger_id(), costs.cluster())
        )
        request = ReportRequest(
            cluster=self.cluster.info,
            ledger_id=ledger_id,
            version=_VERSION,
            send_time=timestamp(time.time()),
            currency=currency,
            goodbye=goodbye,
            continues_from=self._progress,
        )
        for field, message, *_ in parts:
            if field in (EVENTS, STEPS):
                getattr(request, field).append(message)
            else:
                getattr(request, field).CopyFrom(message)
        self._is_hub_away = False
        try:
            return await self._call(request)
        except UnavailableError:
            self._is_hub_away = True
            raise

    async def _confirm(
        self,
        parts: Sequence[Part],
        answer: ReportResponse,
        latest: Mapping[str, Message],
        is_final: bool,
        has_more: bool,
    ) -> bool:
        backlog, disk, before = self._backlog, self._clusters.disk, self._progress
        self._substitute = None
        if before is not None and not _continues(before, parts, answer.progress):
            log.info("hub_progress_differs", detail="reports go on from what the hub has")
            self._confirmed.clear()
            before = None
        else:
            if answer.wants_everything:
                self._confirmed.clear()
            self._confirmed |= {x.field: x.message for x in parts if x.field in latest}
        if answer.explanations_refusal:
            self._confirmed.pop(_EXPLANATIONS, None)
            self._hold(_EXPLANATIONS, answer.explanations_refusal)
        if before is None:
            await disk.run(lambda: backlog.start_from(answer))
            has_more = True
        else:
            is_short = any(self._is_held(x) for x in self._holds if x != _EXPLANATIONS)
            is_all = is_final and not has_more and not is_short
            has_all = await disk.run(lambda: backlog.confirm(parts, answer, is_all=is_all))
            has_more |= is_all and not has_all
        self._progress, self.answer = answer.progress, answer
        return has_more

    async def _set_aside(self, part: Part, error: InvalidInputError) -> None:
        """An event gives way to a gap, and a step to its sums without their owners."""
        log.warning("hub_refuses_part", part=part.field, error=str(error))
        message, self._substitute = part.message, None
        if part.field == EVENTS and not part.is_substitute:
            cause = f"the hub refused an event: {error}"[:500]
            gap = gap_event(part.bookmark.id, time.time(), 1, cause)
            self._substitute = part._replace(message=gap, is_substitute=True)
            return
        if isinstance(message, CostStep):
            if message.charges:
                sums = copy.deepcopy(message)
                del sums.charges[:]
                self._substitute = part._replace(message=sums, is_substitute=True)
                return
            await self._clusters.disk.run(lambda: self._backlog.skip(message))
            self._is_step_skipped = True
        self._hold(part.field, str(error))

    def _hold(self, field: str, cause: str) -> None:
        if not self._is_held(field):
            earlier = self._holds.get(field)
            length_s = min(2 * earlier.length_s, LONGEST_HOLD_S) if earlier else FIRST_HOLD_S
            problem = f"the hub refuses a report's {field}, so it gets only the rest: {cause}"
            self._holds[field] = _Hold(time.monotonic() + length_s, length_s, problem)

    def _is_held(self, field: str) -> bool:
        return field in self._holds and time.monotonic() < self._holds[field].until_s


def _continues(before: Progress, parts: Sequence[Part], after: Progress) -> bool:
    """Whether the hub had what it last confirmed, and so has stored the parts."""
    ids = [before.last_event_id, *(x.bookmark.id for x in parts if x.field == EVENTS)]
    has_costs = seconds(after.cost_end_time) >= seconds(before.cost_end_time)
    return has_costs and after.last_event_id == ids[-1]
