"""Planning round after round, with what has to be remembered in between."""

from dataclasses import dataclass, field, replace

from heliostat.model.fleet import Fleet
from heliostat.model.plan import Plan
from heliostat.model.snapshot import Snapshot
from heliostat.model.spec import ClusterSpec
from heliostat.planner.doubts import Beliefs, after_plan, before_plan, given_up
from heliostat.planner.lag import Lag, note_load
from heliostat.planner.plan import make_plan


@dataclass(frozen=True, slots=True)
class Memory:
    """Losing it costs a short wait, and never a wrong launch."""

    lag: Lag = field(default_factory=Lag)
    beliefs: Beliefs = field(default_factory=Beliefs)


def plan_round(
    memory: Memory, spec: ClusterSpec, fleet: Fleet, snapshot: Snapshot, now_s: float
) -> tuple[Plan, Memory]:
    lag = note_load(memory.lag, snapshot, now_s, now_s + spec.policy.load_lag_s)
    beliefs = before_plan(memory.beliefs, snapshot, now_s)
    plan = make_plan(spec, fleet, snapshot, now_s, lag.free(), beliefs.avoided())
    beliefs = after_plan(beliefs, snapshot, plan, now_s + spec.policy.fit_patience_s)
    deadlines = [each for each in (plan.due_s, lag.due_s, beliefs.due_s) if each is not None]
    unmet = (*plan.unmet, *given_up(beliefs, snapshot.demand))
    return replace(plan, unmet=unmet, due_s=min(deadlines, default=None)), Memory(lag, beliefs)
