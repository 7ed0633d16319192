"""Drains a node that keeps failing the provider's readiness check. It goes when its work ends.

That drain cannot be taken back, so it is never the answer to a fault that many nodes share.

A node is only reported if it has never been ready, holds a driver or the owner of an actor
elsewhere, is part of a multi-host replica, or is busy and has no room for a replacement.
"""

from collections.abc import Iterator

from heliostat.model.fleet import Drain
from heliostat.model.provider import WaitReason
from heliostat.model.reason import Code, Reason, duration
from heliostat.planner.disruption.budget import Candidate, Removals


def unhealthy_nodes(removals: Removals) -> Iterator[Candidate]:
    """One at a time, and only if the node is idle or there is room for another."""
    inputs, count = removals.inputs, removals.count
    spec, unsettled = inputs.spec, inputs.view.fleet.instances.unsettled.values()
    unready = [i for i in unsettled if i.hindrance is WaitReason.NOT_READY and i.join_time_s]
    if any(each.leaves_slowly for each in unready) or len(unready) > max(
        count.workers.total() / 2, 1
    ):
        return
    for instance in unready:
        node, known = inputs.capacity.get(instance.id), spec.node_types.get(instance.node_type)
        if node is None or node.node is None or not node.is_worker or node.id in removals.removed:
            continue
        if inputs.now_s < (due_s := instance.unready_too_long_s(spec.policy)):
            removals.wake_at(due_s)
            continue
        has_room = known and count.of(known.name) < known.max_workers and count.slots > 0
        if (has_room or node.idle_since_s is not None) and removals.can_go(node, busy_too=True):
            waited = duration(inputs.now_s - (instance.hindrance_time_s or 0))
            message = f"the node has been unready for {waited}: {instance.provider_detail}"
            yield Candidate([node], Reason(Code.NOT_READY, message), Drain.GRACEFUL, is_faulty=True)
            if node.id in removals.removed:
                return
