"""Planning round after round, with what has to be remembered in between."""

from dataclasses import dataclass, field, replace

from heliostat.model.fleet import Fleet
from heliostat.model.plan import Plan
from heliostat.model.snapshot import Snapshot
from heliostat.model.spec import ClusterSpec
from heliostat.planner.disruption import unneeded_launch
from heliostat.planner.hindsight import Hindsight
from heliostat.planner.plan import make_plan
from heliostat.planner.scale_up import placement_group_deadline
from heliostat.planner.supply import unschedulable
from heliostat.planner.supply.load_lag import LoadLag, note_load


@dataclass(frozen=True, slots=True)
class Memory:
    """Losing it begins some waits again, and never causes a wrong launch or removal."""

    lag: LoadLag = field(default_factory=LoadLag)
    beliefs: unschedulable.Unschedulable = field(default_factory=unschedulable.Unschedulable)
    grace_ends: unneeded_launch.Deadlines = field(default_factory=dict)
    attempts: placement_group_deadline.Attempts = field(default_factory=dict)


def plan_round(
    memory: Memory, spec: ClusterSpec, fleet: Fleet, snapshot: Snapshot, now_s: float
) -> tuple[Plan, Memory]:
    policy, demand = spec.policy, snapshot.demand
    lag = note_load(memory.lag, snapshot, policy.load_lag_s)
    beliefs = unschedulable.before_plan(memory.beliefs, snapshot, now_s)
    attempts = placement_group_deadline.before_plan(memory.attempts, demand, policy, now_s)
    hindsight = Hindsight(
        lag.free(),
        beliefs.avoided(),
        unneeded_launch.overdue(memory.grace_ends, now_s),
        placement_group_deadline.released(attempts),
    )
    wanted = replace(snapshot, demand=placement_group_deadline.without_shelved(demand, attempts))
    plan = make_plan(spec, fleet, wanted, now_s, hindsight)
    beliefs = unschedulable.after_plan(beliefs, snapshot, plan, now_s + policy.fit_patience_s)
    grace_ends = unneeded_launch.after_plan(memory.grace_ends, spec, plan, now_s)
    attempts = placement_group_deadline.after_plan(attempts, plan.partial_gangs, policy, now_s)
    deadlines = [plan.due_s, lag.next_look_s(snapshot, now_s), beliefs.due_s]
    deadlines += (each.due_s for each in attempts.values())
    deadlines += (min((t for t in ends if t > now_s), default=None) for ends in grace_ends.values())
    unmet = (
        *plan.unmet,
        *unschedulable.given_up(beliefs, demand),
        *placement_group_deadline.shelved_gangs(demand, attempts, now_s),
    )
    due_s = min((each for each in deadlines if each is not None), default=None)
    return replace(plan, unmet=unmet, due_s=due_s), Memory(lag, beliefs, grace_ends, attempts)
