"""What the loop knows after its latest round. The RPCs and the metrics read only this."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from heliostat.api.autoscaler.v1 import plan_pb2
from heliostat.errors import NotFoundError
from heliostat.feeds.fleet import FleetReading
from heliostat.feeds.snapshot import SnapshotReading
from heliostat.model.cluster_view import ClusterView
from heliostat.model.demand import Bundle, Demand, DemandKey, PlacementGroup
from heliostat.model.plan import DemandKind, Plan
from heliostat.planner.disruption.moves import Move
from heliostat.planner.history.history import History
from heliostat.shadow.compare import Comparison, Totals
from heliostat.wire.plan import write_plan

# With no good round for this long, the health check fails.
STALLED_AFTER_S = 60.0

PendingKey = tuple[DemandKind, DemandKey]


@dataclass(frozen=True, slots=True)
class Decision:
    plan: Plan
    time_s: float
    cpu_s: float
    demand: Demand = field(default_factory=Demand)
    """What the plan's indexes refer to."""
    id: str = ""
    """Set once the plan has been applied."""
    history: History = field(default_factory=History)
    moves: Mapping[str, Move] = field(default_factory=dict)
    """By instance: the busy nodes that consolidation means to close."""

    def message(self, **changes: Any) -> plan_pb2.Plan:
        """The plan as a message, with `changes` to its fields."""
        message = write_plan(replace(self.plan, **changes), self.time_s, self.cpu_s)
        message.decision_id = self.id
        return message


@dataclass(slots=True)
class LatestRound:
    start_time_s: float
    view: FleetReading | None = None
    view_time_s: float = 0.0
    reading: SnapshotReading | None = None
    cluster: ClusterView | None = None
    """The join of the two. It has no nodes while there is no snapshot."""
    decision: Decision | None = None
    comparison: Comparison = field(default_factory=Comparison)
    """With Ray's autoscaler, in shadow mode."""
    compared_here: Totals = field(default_factory=Totals)
    """This process's part of the totals. Prometheus would take a restored total for a burst."""
    nothing_scales: str | None = None
    """In shadow mode, what to tell the user while no other autoscaler scales the cluster."""
    pending_since_s: Mapping[PendingKey, float] = field(default_factory=dict)
    count: int = 0
    failed: int = 0
    last_good_s: float | None = None
    problem: str | None = "no round has finished yet"

    def latest(self) -> Decision:
        if self.decision is None:
            raise NotFoundError(f"there is no plan yet: {self.problem}")
        return self.decision

    def pending(self) -> Iterator[tuple[PendingKey, Bundle | PlacementGroup | str, int]]:
        """Ray's demand, and Heliostat's own that is unmet: a lasting key, what it is, how many."""
        demand = (
            self.reading.snapshot.demand if self.reading and self.reading.snapshot else Demand()
        )
        for kind, asked in (
            (DemandKind.REQUEST, demand.requests),
            (DemandKind.FLOOR, demand.floor),
        ):
            yield from (((kind, bundle), bundle, copies) for bundle, copies in asked if copies)
        yield from (((DemandKind.GANG, gang.id), gang, 1) for gang in demand.gangs if gang.bundles)
        for each in self.decision.plan.unmet if self.decision else ():
            if each.copies and each.kind in (DemandKind.SPARE, DemandKind.REPLACEMENT):
                yield (each.kind, each.description), each.description, each.copies

    def note_pending(self, now_s: float) -> None:
        known = self.pending_since_s
        self.pending_since_s = {key: known.get(key, now_s) for key, _, _ in self.pending()}

    def since_good_s(self, now_s: float) -> float:
        return now_s - (self.start_time_s if self.last_good_s is None else self.last_good_s)

    def is_cluster_stopped(self, now_s: float) -> bool:
        """Suspended or gone. Old news of that does not count, since it may have started again."""
        is_recent = now_s - self.view_time_s < STALLED_AFTER_S
        return is_recent and self.view is not None and self.view.message.cluster_stopped

    def is_stalled(self, now_s: float) -> bool:
        return self.since_good_s(now_s) > STALLED_AFTER_S
