"""Cancels launches that have stalled, or that nothing has needed for a while."""

from collections import Counter
from collections.abc import Iterator

from heliostat.model.fleet import InstanceState
from heliostat.model.reason import Code, Reason, duration
from heliostat.planner.disruption.budget import Candidate, Removals, order_of_leaving
from heliostat.planner.disruption.warm_pool import WarmPool, warm_pool
from heliostat.planner.inputs import PlanInputs
from heliostat.planner.scale_up.placement_group_deadline import GIVEN_UP, released
from heliostat.planner.supply.capacity import Replica

DEFAULT_GRACE_S = 60.0


def stalled_launches(removals: Removals) -> Iterator[Candidate]:
    stalls = removals.inputs.stalls
    for hosts in removals.unclaimed(
        x for x in removals.inputs.capacity.coming if x.id in stalls.movable
    ):
        yield Candidate(
            hosts, Reason(Code.STALLED, f"the launch has stalled: {stalls.causes[hosts[0].id]}")
        )


def released_launches(removals: Removals) -> Iterator[Candidate]:
    """Those of a placement group that has been given up for now get no grace."""
    given_up = released(removals.inputs.memory.group_attempts)
    for hosts in _cancellable(removals) if given_up else ():
        if hosts[0].id in given_up:
            yield Candidate(hosts, GIVEN_UP)


def unneeded_launches(removals: Removals, *, warm_too: bool = False) -> Iterator[Candidate]:
    """With `warm_too`, those that a learnt timeout keeps as well, since other work needs room."""
    inputs = removals.inputs
    due = Counter(
        {k: sum(t <= inputs.now_s for t in ends) for k, ends in inputs.memory.grace_ends.items()}
    )
    due.subtract(removals.cancelled)
    unsent = Reason(Code.NOT_NEEDED, "no work needs the node, and its launch has not begun")
    queued = {
        each.id
        for each in inputs.capacity.coming
        if each.instance and each.instance.state is InstanceState.QUEUED
    }
    has_grace, serving = (
        inputs.spec.policy.unneeded_launch_grace_s != 0,
        removals.count.serving.copy(),
    )
    for hosts in _cancellable(removals) if +due or queued or not has_grace else ():
        name, level = hosts[0].node_type, serving[hosts[0].node_type] - len(hosts) + 1
        grace_s, pool = _grace(inputs, name)
        if pool and not warm_too and inputs.now_s <= (until_s := pool.kept_until_s(level)):
            removals.wake_at(until_s)
        elif due[name] > 0 or not has_grace:
            due[name], serving[name] = due[name] - 1, level - 1
            unneeded = duration(pool.timeout(level).seconds if pool else grace_s)
            yield Candidate(
                hosts, Reason(Code.NOT_NEEDED, f"no work has needed the node for {unneeded}")
            )
        elif hosts[0].id in queued:
            serving[name] = level - 1
            yield Candidate(hosts, unsent)


def start_grace(removals: Removals) -> dict[str, tuple[float, ...]]:
    """Say why the other launches that nothing needs stay, and return the new `grace_ends`."""
    inputs, waiting = removals.inputs, Counter[str]()
    for hosts in _cancellable(removals):
        name = hosts[0].node_type
        grace_s, pool = _grace(inputs, name)
        message = (
            f"no work needs the node, and its launch is cancelled if that lasts {duration(grace_s)}"
        )
        if pool:
            evidence = pool.timeout(removals.count.serving[name]).evidence
            message = f"no work needs the node now, but its launch goes on: {evidence}"
        minimum = removals.minimum(hosts, waiting[name] * len(hosts))
        waiting[name] += minimum is None
        removals.stays |= {h.id: minimum or Reason(Code.WITHIN_GRACE, message) for h in hosts}
    ends_s = {}
    for name, replicas in (+waiting).items():
        running = inputs.memory.grace_ends.get(name, ())[removals.cancelled[name] :][:replicas]
        ends_s[name] = running + (inputs.now_s + _grace(inputs, name)[0],) * (
            replicas - len(running)
        )
    return ends_s


def _grace(inputs: PlanInputs, node_type: str) -> tuple[float, WarmPool | None]:
    """For how long a launch must be unneeded, and the pool that may keep it for longer."""
    if (stated_s := inputs.spec.policy.unneeded_launch_grace_s) is not None:
        return stated_s, None
    pool = warm_pool(inputs, node_type)
    return pool.shortest_timeout_s if pool else DEFAULT_GRACE_S, pool


def _cancellable(removals: Removals) -> list[Replica]:
    coming = (each for each in removals.inputs.capacity.coming if each.id not in removals.uncounted)
    replicas = removals.unclaimed(each for each in coming if each.can_be_cancelled)
    waiting = (r for r in replicas if all(h.node is None and removals.can_go(h) for h in r))
    return sorted(waiting, key=order_of_leaving)
