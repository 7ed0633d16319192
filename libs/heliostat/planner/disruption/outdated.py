"""Replaces idle nodes whose launch config has changed."""

from collections.abc import Iterator

from heliostat.model.fleet import InstanceState
from heliostat.model.reason import Code, Reason
from heliostat.planner.disruption.budget import Candidate, Removals, last_busy_s, order_of_leaving

# A gap between two tasks is not yet idleness.
OUTDATED_IDLE_S = 10.0
# If machines from the new config do not come up, most of the old ones are still there.
OUTDATED_ONE_IN = 5

_NOT_LOST = frozenset(InstanceState) - {InstanceState.LOST}
_OUTDATED = Reason(Code.OUTDATED, "the node is idle, and its launch config has changed")


def outdated_nodes(removals: Removals) -> Iterator[Candidate]:
    inputs, count = removals.inputs, removals.count
    spec, fleet = inputs.spec, inputs.view.fleet
    idle = (node for node in inputs.capacity.idle if node.instance and node.instance.outdated)
    for hosts in sorted(removals.unclaimed(idle), key=order_of_leaving):
        name = hosts[0].node_type
        if name not in spec.node_types or name in inputs.stalls.backing_off:
            continue
        wait_s = min(OUTDATED_IDLE_S, spec.idle_timeout_of(name))
        if inputs.now_s <= (due_s := last_busy_s(hosts) + wait_s):
            removals.wake_at(due_s)
            continue
        size = max(fleet.instances.workers(_NOT_LOST)[name], spec.node_types[name].min_workers)
        has_few_away = (size - count.running[name]) * OUTDATED_ONE_IN < size
        if has_few_away and all(host.node and removals.can_go(host) for host in hosts):
            yield Candidate(hosts, _OUTDATED, is_faulty=True)
