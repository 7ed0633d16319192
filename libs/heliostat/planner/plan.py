"""Makes one plan: serves the demand tier by tier, removes what is not needed, and says why."""

import math
from collections.abc import Sequence
from dataclasses import replace

from heliostat.model.cluster_view import ClusterView
from heliostat.model.demand import Demand
from heliostat.model.fleet import CLOSED_NODE_PATIENCE_S, Fleet
from heliostat.model.plan import DemandKind, Lazy, Plan
from heliostat.model.snapshot import Snapshot
from heliostat.model.spec import ClusterSpec
from heliostat.model.write_status import Mode
from heliostat.planner.demand import backlog, short_backlog
from heliostat.planner.demand.tiers import reserve_tiers, schedule_changes_s, work_tiers
from heliostat.planner.disruption.budget import Removals
from heliostat.planner.disruption.consolidation import consolidate
from heliostat.planner.disruption.idle import idle_nodes
from heliostat.planner.disruption.outdated import outdated_nodes
from heliostat.planner.disruption.over_maximum import evictions, over_maximum
from heliostat.planner.disruption.safe_to_drain_busy import note_tasks
from heliostat.planner.disruption.undersized import undersized_nodes
from heliostat.planner.disruption.unhealthy import unhealthy_nodes
from heliostat.planner.disruption.unneeded_launch import (
    released_launches,
    stalled_launches,
    start_grace,
    unneeded_launches,
)
from heliostat.planner.disruption.unused_accelerators import unused_accelerators
from heliostat.planner.explain import sentences, warnings
from heliostat.planner.explain.kept import kept_nodes, kept_totals
from heliostat.planner.explain.unmet import unmet
from heliostat.planner.history import history
from heliostat.planner.history.history import History
from heliostat.planner.inputs import PlanInputs
from heliostat.planner.memory import Memory
from heliostat.planner.scale_up import placement_group_deadline as group_deadline
from heliostat.planner.scale_up.allocate import (
    Served,
    idle_nodes_limit_launches,
    keep_launches_for_lagging_work,
    serve,
    serve_minimums,
    serve_without_launches,
)
from heliostat.planner.scale_up.allocation import Allocation
from heliostat.planner.scale_up.prelaunch import prelaunch
from heliostat.planner.scale_up.purchase import count_of
from heliostat.planner.scale_up.queue_places import KEEPS_ITS_PLACE, changed_group_sizes, note_gated
from heliostat.planner.scale_up.resize import resizes
from heliostat.planner.scale_up.staged_launch import next_stage
from heliostat.planner.supply import unschedulable
from heliostat.planner.supply.load_lag import note_load

# A round runs at least this often, which is what shows that the loop and its peers are alive.
QUIET_ROUND_S = 5.0
NEED_SETTLES_S = 1.0

# The disruption methods, in three steps. `allocate.py` runs `make_room_at_maximum.py` and
# `too_expensive.py`, since those remove a node only for a launch that takes its place.
BEFORE_WORK = (over_maximum, evictions, unhealthy_nodes, unused_accelerators)
UNLESS_WORK_NEEDS_THEM = (outdated_nodes, undersized_nodes)
UNLESS_ANY_TIER_NEEDS_THEM = (stalled_launches, released_launches, unneeded_launches, idle_nodes)


def make_plan(
    spec: ClusterSpec,
    fleet: Fleet,
    snapshot: Snapshot,
    now_s: float,
    mode: Mode = Mode.ACTIVE,
    learnt: History | None = None,
) -> Plan:
    """One plan by itself, as `heliostat plan` and `WhatIf` make it. `snapshot` must be fresh."""
    view = ClusterView(spec, fleet, snapshot)
    return _plan(
        PlanInputs(view, now_s, mode, Memory(history=learnt or History()), is_one_shot=True)
    )[0]


def plan_round(
    memory: Memory, view: ClusterView, now_s: float, mode: Mode = Mode.ACTIVE
) -> tuple[Plan, Memory]:
    """One plan of a series. Pass the memory that it returns to the next."""
    policy, snapshot, demand = view.spec.policy, view.snapshot, view.snapshot.demand
    lag = note_load(memory.lag, snapshot, policy.load_lag_s, may_grow=view.can_resize)
    memory = replace(
        memory,
        lag=lag,
        gated_types=note_gated(memory.gated_types, view),
        failures={**memory.failures, **view.fleet.backoffs},
        # A node that is seen for the first time also counts as lagging.
        tasks=note_tasks(memory.tasks, view, bool(lag.free), now_s),
        history=history.before_plan(memory.history, view, bool(lag.free), now_s),
        unschedulable=unschedulable.before_plan(memory.unschedulable, snapshot, now_s),
        backlogs=backlog.before_plan(memory.backlogs, demand, policy, now_s),
        group_attempts=group_deadline.before_plan(memory.group_attempts, view, now_s),
    )
    inputs = PlanInputs(view, now_s, mode, memory, is_one_shot=False)
    plan, memory = _plan(inputs)
    asks_first = plan.needs_actor_list and not memory.asked_for_actors
    wants_list_now = asks_first or plan.needs_newer_actor_list
    patience_s = now_s + policy.fit_patience_s
    growing = {x.instance_id for x in plan.resizes}
    growing.update(key for key, each in view.fleet.resizes.items() if each.target)
    memory = replace(
        memory,
        unschedulable=unschedulable.after_plan(
            memory.unschedulable, snapshot, plan, patience_s, growing
        ),
        backlogs=backlog.after_plan(memory.backlogs, inputs.capacity, plan, now_s),
        queued=short_backlog.after_plan(
            memory.queued, inputs.capacity, memory.history, plan, now_s
        ),
        history=history.after_plan(memory.history, view, plan, now_s),
        assignment=(demand, plan.placements),
        asked_for_actors=plan.needs_actor_list,
    )
    deadlines_s = [
        now_s if wants_list_now else plan.due_s,
        # The plan was made with the need that the last one found.
        now_s + NEED_SETTLES_S if history.has_fallen(memory.history, now_s) else None,
        memory.lag.next_look_s(snapshot, now_s),
        memory.unschedulable.due_s,
        backlog.due_s(memory.backlogs, policy),
        *group_deadline.deadlines_s(memory.group_attempts, policy),
        *(each for ends_s in memory.grace_ends.values() for each in ends_s if each > now_s),
    ]
    waiting = (
        *plan.unmet,
        *unschedulable.given_up(memory.unschedulable, demand),
        *group_deadline.shelved_gangs(demand, memory.group_attempts, now_s),
    )
    return replace(plan, unmet=waiting, due_s=_earliest(deadlines_s)), memory


def _plan(inputs: PlanInputs) -> tuple[Plan, Memory]:
    now_s, memory, policy = inputs.now_s, inputs.memory, inputs.spec.policy
    demand = group_deadline.without_shelved(inputs.view.snapshot.demand, memory.group_attempts)
    allocation, tiers = _best_allocation(inputs, demand)
    removals = allocation.removals
    partial = list(group_deadline.find_partial(demand, allocation.gang_nodes, inputs.stalls, now_s))
    waits_for_group = {x: reason for gang, reason in partial if reason for x in gang.idle_ids}
    removals.claims |= waits_for_group
    removals.claims |= dict.fromkeys(group_deadline.queued(memory.group_attempts), KEEPS_ITS_PLACE)
    prelaunch(allocation)
    consolidation = consolidate(allocation, any(each.waits for each in tiers))
    for method in UNLESS_ANY_TIER_NEEDS_THEM:
        removals.run(method)
    attempts = group_deadline.after_plan(
        memory.group_attempts, (x for x, _ in partial), inputs.spec, now_s
    )
    memory = replace(
        memory,
        grace_ends=start_grace(removals),
        group_attempts=attempts,
        consolidation=consolidation,
    )

    launches, removed = tuple(allocation.launches), tuple(removals.removed.values())
    resized = tuple(resizes(allocation))
    waiting, kept = tuple(unmet(removals, tiers)), Lazy(lambda: kept_nodes(removals))
    gone = removals.removed.keys() | (inputs.stalls.causes.keys() - inputs.stalls.gated)
    coming = sum(each.id not in gone for each in inputs.capacity.coming)
    unsettled = inputs.view.fleet.instances.unsettled.values()
    closed_s = (each.state_time_s + CLOSED_NODE_PATIENCE_S for each in unsettled if each.is_closed)
    deadlines_s = [
        removals.due_s,
        inputs.stalls.due_s,
        *schedule_changes_s(policy, now_s),
        *(each.retry_time_s for each in inputs.capacity.undersized.values()),
        *(each for each in closed_s if each > now_s),
    ]
    plan = Plan(
        summary=sentences.summary(launches, resized, removed, waiting, coming),
        launches=launches,
        resizes=resized,
        group_sizes=changed_group_sizes(allocation),
        removals=removed,
        kept=kept,
        unmet=waiting,
        placements=tuple(allocation.placements()),
        price_per_hour=round(allocation.price_per_hour, 6),
        prices_estimated=bool(inputs.view.prices.estimated),
        notes=(
            *warnings.notes(removals),
            *dict.fromkeys(filter(None, (reason for _, reason in partial))),
        ),
        kept_totals=Lazy(lambda: kept_totals(removals)),
        kept_in_brief=Lazy(lambda: kept_nodes(removals, (x for x, *_ in inputs.view.machines()))),
        kept_among=lambda ids: kept_nodes(removals, ids),
        needs_actor_list=removals.needs_actor_list,
        needs_newer_actor_list=removals.needs_newer_actor_list,
        due_s=_earliest(deadlines_s),
    )
    return plan, memory


def _best_allocation(inputs: PlanInputs, demand: Demand) -> tuple[Allocation, list[Served]]:
    outcomes = [_allocate(inputs, demand)]
    usual, _ = outcomes[0]
    if usual.bought_for >= {DemandKind.REQUEST, DemandKind.FLOOR}:
        # The nodes that `request_resources` needs anyway may hold the work too.
        outcomes.append(_allocate(inputs, demand, floor_first=True))
    if DemandKind.REQUEST in usual.bought_for and idle_nodes_limit_launches(inputs, demand):
        # Near `max_workers`, work gets large nodes where more small ones would cost less.
        outcomes.append(_allocate(inputs, demand, idle_make_way=True))
        if (making_way := outcomes[-1][0].removals).needs_actor_list:
            for each, _ in outcomes:
                each.removals.needs_actor_list = True
                each.removals.needs_newer_actor_list |= making_way.needs_newer_actor_list
            if not inputs.memory.asked_for_actors or making_way.needs_newer_actor_list:
                # The round that follows at once knows which idle nodes have no driver on them.
                usual.launches, usual.price_per_hour = [], 0.0
                return outcomes[0]
    return min(outcomes, key=_rank)


def _allocate(
    inputs: PlanInputs, demand: Demand, *, floor_first: bool = False, idle_make_way: bool = False
) -> tuple[Allocation, list[Served]]:
    removals = Removals(inputs)
    allocation = Allocation(removals, next_stage(inputs, demand))
    reserves = reserve_tiers(inputs.view, inputs.now_s)
    for method in BEFORE_WORK:
        removals.run(method)
    # What no pending work fits on goes at once, so that the work can have its replacement.
    for method in UNLESS_WORK_NEEDS_THEM:
        removals.run(method, unless_it_fits=demand.bundles())
    serve_minimums(allocation)
    if floor_first:
        serve(allocation, reserves[0])
        allocation.forget_claims()
    memory, capacity = inputs.memory, inputs.capacity
    later = short_backlog.PutOff()
    if not inputs.is_one_shot:
        later = short_backlog.put_off(capacity, memory.history, memory.queued, inputs.now_s)
    removals.wake_at(later.due_s)
    work = work_tiers(
        later.taken_from(demand), memory.backlogs, capacity, allocation.stage.plain_first
    )
    tiers = [serve(allocation, tier, idle_make_way=idle_make_way) for tier in work]
    tiers.append(serve_without_launches(allocation, later))
    keep_launches_for_lagging_work(allocation, demand)
    for method in UNLESS_WORK_NEEDS_THEM:
        removals.run(method)
    serve_minimums(allocation)
    return allocation, tiers + [serve(allocation, tier) for tier in reserves]


def _rank(outcome: tuple[Allocation, list[Served]]) -> tuple[object, ...]:
    """The less that waits in the earlier tiers the better, and then the cheaper."""
    allocation, tiers = outcome
    return *(count_of(each.tier.demand) for each in tiers), allocation.price_per_hour


def _earliest(times_s: Sequence[float | None]) -> float | None:
    return min((each for each in times_s if each is not None and each < math.inf), default=None)
