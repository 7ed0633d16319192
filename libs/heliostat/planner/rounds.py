"""Planning round after round, with what has to be remembered in between."""

from dataclasses import dataclass, field, replace

from heliostat.model.fleet import Fleet
from heliostat.model.plan import Plan
from heliostat.model.snapshot import Snapshot
from heliostat.model.spec import ClusterSpec
from heliostat.planner import doubts, partial_gangs, unneeded
from heliostat.planner.hindsight import Hindsight
from heliostat.planner.lag import Lag, note_load
from heliostat.planner.plan import make_plan


@dataclass(frozen=True, slots=True)
class Memory:
    """Losing it begins some waits again, and never causes a wrong launch or removal."""

    lag: Lag = field(default_factory=Lag)
    beliefs: doubts.Beliefs = field(default_factory=doubts.Beliefs)
    grace_ends: unneeded.Deadlines = field(default_factory=dict)
    attempts: partial_gangs.Attempts = field(default_factory=dict)


def plan_round(
    memory: Memory, spec: ClusterSpec, fleet: Fleet, snapshot: Snapshot, now_s: float
) -> tuple[Plan, Memory]:
    policy, demand = spec.policy, snapshot.demand
    lag = note_load(memory.lag, snapshot, policy.load_lag_s)
    beliefs = doubts.before_plan(memory.beliefs, snapshot, now_s)
    attempts = partial_gangs.before_plan(memory.attempts, demand, policy, now_s)
    hindsight = Hindsight(
        lag.free(),
        beliefs.avoided(),
        unneeded.overdue(memory.grace_ends, now_s),
        partial_gangs.released(attempts),
    )
    wanted = replace(snapshot, demand=partial_gangs.without_shelved(demand, attempts))
    plan = make_plan(spec, fleet, wanted, now_s, hindsight)
    beliefs = doubts.after_plan(beliefs, snapshot, plan, now_s + policy.fit_patience_s)
    grace_ends = unneeded.after_plan(memory.grace_ends, spec, plan, now_s)
    attempts = partial_gangs.after_plan(attempts, plan.partial_gangs, policy, now_s)
    deadlines = [plan.due_s, lag.next_look_s(snapshot, now_s), beliefs.due_s]
    deadlines += (each.due_s for each in attempts.values())
    deadlines += (min((t for t in ends if t > now_s), default=None) for ends in grace_ends.values())
    unmet = (
        *plan.unmet,
        *doubts.given_up(beliefs, demand),
        *partial_gangs.shelved_gangs(demand, attempts, now_s),
    )
    due_s = min((each for each in deadlines if each is not None), default=None)
    return replace(plan, unmet=unmet, due_s=due_s), Memory(lag, beliefs, grace_ends, attempts)
