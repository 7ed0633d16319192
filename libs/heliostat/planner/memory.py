"""What the planner carries from one round to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from heliostat.model.demand import Bundle, Demand
from heliostat.model.fleet import Backoff
from heliostat.model.plan import Placement
from heliostat.planner.demand.backlog import Backlogs
from heliostat.planner.demand.short_backlog import Queued
from heliostat.planner.disruption.moves import Consolidation
from heliostat.planner.disruption.safe_to_drain_busy import TaskHistory
from heliostat.planner.history.history import History
from heliostat.planner.scale_up.placement_group_deadline import Attempts
from heliostat.planner.supply.load_lag import LoadLag
from heliostat.planner.supply.unschedulable import Unschedulable


@dataclass(frozen=True, slots=True)
class Memory:
    """Losing it begins some waits again, and never causes a removal that is unsafe."""

    lag: LoadLag = field(default_factory=LoadLag)
    unschedulable: Unschedulable = field(default_factory=Unschedulable)
    backlogs: Backlogs = field(default_factory=dict)
    queued: Mapping[Bundle, Queued] = field(default_factory=dict)
    history: History = field(default_factory=History)
    consolidation: Consolidation = field(default_factory=Consolidation)
    tasks: TaskHistory = field(default_factory=TaskHistory)
    failures: Mapping[str, Backoff] = field(default_factory=dict)
    """By node type: its last failure to launch, however long ago that was."""
    gated_types: frozenset[str] = frozenset()
    """No place in a queue is given up for these, since they were gated too when last tried."""
    asked_for_actors: bool = False
    """The last plan had `needs_actor_list`, so that list has been asked for."""
    group_attempts: Attempts = field(default_factory=dict)
    grace_ends: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    """By node type: when each launch that nothing needs is cancelled, earliest first.

    It is not by instance, since a launch changes its id when it gets a machine, and any host of a
    type can stand in for another.
    """
    assignment: tuple[Demand, tuple[Placement, ...]] | None = None
    """Where the last plan put the pending work, and the demand that its indexes refer to."""
