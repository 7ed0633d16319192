"""Cancels launches that have stalled, or that nothing has needed for a while."""

from collections import Counter
from collections.abc import Iterator

from heliostat.model.fleet import InstanceState
from heliostat.model.reason import Code, Reason, duration
from heliostat.planner.disruption.budget import Candidate, Removals, order_of_leaving
from heliostat.planner.supply.capacity import Replica


def stalled_launches(removals: Removals) -> Iterator[Candidate]:
    stalls = removals.inputs.stalls
    for hosts in removals.unclaimed(
        x for x in removals.inputs.capacity.coming if x.id in stalls.movable
    ):
        yield Candidate(
            hosts, Reason(Code.STALLED, f"it is withdrawn: {stalls.causes[hosts[0].id]}")
        )


def unneeded_launches(removals: Removals) -> Iterator[Candidate]:
    inputs = removals.inputs
    grace_s = inputs.spec.policy.unneeded_launch_grace_s
    due = Counter(
        {k: sum(t <= inputs.now_s for t in ends) for k, ends in inputs.memory.grace_ends.items()}
    )
    due.subtract(removals.cancelled)
    reason = Reason(Code.NOT_NEEDED, f"nothing has needed it for {duration(grace_s)}")
    unsent = Reason(Code.NOT_NEEDED, "nothing needs it, and the provider has not taken it yet")
    queued = {
        each.id
        for each in inputs.capacity.coming
        if each.instance and each.instance.state is InstanceState.QUEUED
    }
    for hosts in _cancellable(removals) if +due or queued or not grace_s else ():
        if due[hosts[0].node_type] > 0 or not grace_s:
            due[hosts[0].node_type] -= 1
            yield Candidate(hosts, reason)
        elif hosts[0].id in queued:
            yield Candidate(hosts, unsent)


def start_grace(removals: Removals) -> dict[str, tuple[float, ...]]:
    """Say why the other launches that nothing needs stay, and return the new `grace_ends`."""
    inputs, waiting = removals.inputs, Counter[str]()
    grace_s = inputs.spec.policy.unneeded_launch_grace_s
    message = f"nothing needs it, and it is cancelled if that lasts {duration(grace_s)}"
    for hosts in _cancellable(removals):
        minimum = removals.minimum(hosts, waiting[hosts[0].node_type] * len(hosts))
        waiting[hosts[0].node_type] += minimum is None
        removals.stays |= {h.id: minimum or Reason(Code.WITHIN_GRACE, message) for h in hosts}
    ends_s = {}
    for name, replicas in (+waiting).items():
        running = inputs.memory.grace_ends.get(name, ())[removals.cancelled[name] :][:replicas]
        ends_s[name] = running + (inputs.now_s + grace_s,) * (replicas - len(running))
    return ends_s


def _cancellable(removals: Removals) -> list[Replica]:
    coming = (each for each in removals.inputs.capacity.coming if each.id not in removals.uncounted)
    replicas = removals.unclaimed(each for each in coming if each.can_be_cancelled)
    waiting = (r for r in replicas if all(h.node is None and removals.can_go(h) for h in r))
    return sorted(waiting, key=order_of_leaving)
