"""Removes nodes that nothing needs, once they have been idle for their type's timeout."""

from collections import Counter
from collections.abc import Iterator

from heliostat.model.reason import Code, Reason, duration
from heliostat.planner.disruption.budget import Candidate, Removals, is_unused, order_of_leaving
from heliostat.planner.scale_up.placement_group_deadline import released
from heliostat.planner.supply.capacity import Replica

_GANG_DEADLINE = Reason(Code.GANG_DEADLINE, "its placement group did not get all its nodes in time")


def idle_nodes(removals: Removals) -> Iterator[Candidate]:
    inputs, claims = removals.inputs, removals.claims
    spec, now_s, capacity = inputs.spec, inputs.now_s, inputs.capacity
    # These were held for a placement group that has missed its deadline, and need not wait.
    given_up = released(inputs.memory.group_attempts)
    timeouts_s = {name: spec.idle_timeout_of(name) for name in removals.count.workers}
    expired, due_s = [], removals.due_s
    for node in capacity.idle:
        if node.is_worker and (node.id not in claims or spec.traits.removes_by_count):
            end_s = (node.idle_since_s or 0) + timeouts_s[node.node_type]
            if now_s > end_s or node.id in given_up:
                expired.append(node)
            elif end_s < due_s:
                due_s = end_s
    removals.wake_at(due_s)
    # A minimum keeps a warm node, even if one that has never run anything fell idle later.
    unused = Counter(
        node.node_type
        for node in ([*capacity.idle, *capacity.coming] if expired else ())
        if node.is_serving and is_unused(node) and node.id not in claims
        if node.id not in removals.removed and node.id not in inputs.stalls.causes
    )
    for hosts in sorted(removals.unclaimed(expired), key=order_of_leaving):
        name, since_s = hosts[0].node_type, idle_since_s(hosts)
        is_given_up = any(host.id in given_up for host in hosts)
        if since_s is None or not (is_given_up or now_s > since_s + timeouts_s[name]):
            continue
        if all(map(removals.can_go, hosts)):
            idle, timeout = duration(now_s - since_s), duration(timeouts_s[name])
            reason = Reason(Code.IDLE_TIMEOUT, f"idle for {idle}, past the timeout of {timeout}")
            cold = sum(map(is_unused, hosts))
            unused[name] -= cold
            leaving_first = 0 if cold else max(unused[name], 0)
            yield Candidate(
                hosts, _GANG_DEADLINE if is_given_up else reason, leaving_first=leaving_first
            )


def idle_since_s(hosts: Replica) -> float | None:
    """A replica that only partly came up is idle when the hosts that did come up are."""
    times_s = [host.idle_since_s for host in hosts if host.idle_since_s is not None]
    waiting = sum(host.can_be_cancelled for host in hosts)
    return max(times_s) if times_s and len(times_s) + waiting == len(hosts) else None
