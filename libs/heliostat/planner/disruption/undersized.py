"""Replaces idle nodes that have fewer CPUs or accelerators than their type declares.

A minimum would otherwise keep such a node for ever, in the place of one that works.
"""

from collections.abc import Iterator

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.reason import Code, Reason, type_named
from heliostat.model.resources import DEVICE_RESOURCES
from heliostat.planner.disruption.budget import Candidate, Removals, last_busy_s, order_of_leaving

# Memory is left out, since most machines report a little less than they are sold with.
_COUNTED = DEVICE_RESOURCES | {"CPU"}


def undersized_nodes(removals: Removals) -> Iterator[Candidate]:
    inputs = removals.inputs
    spec, known = inputs.view.spec, inputs.view.fleet.shortfalls
    declared = {
        name: [
            (each, units)
            for each, units in node_type.resources.items()
            if each in _COUNTED and each not in node_type.sources
        ]
        for name, node_type in spec.node_types.items()
        if node_type.min_workers and name not in inputs.stalls.backing_off
    }

    def is_undersized(node: ClusterNode) -> bool:
        return any(node.total.get(each, 0) < units for each, units in declared[node.node_type])

    idle = (
        (n for n in inputs.capacity.idle if n.node_type in declared and n.total) if declared else ()
    )
    for hosts in sorted(removals.unclaimed(filter(is_undersized, idle)), key=order_of_leaving):
        name = hosts[0].node_type
        due_s = last_busy_s(hosts) + spec.idle_timeout_of(name)
        if inputs.now_s <= (due_s := max(due_s, known[name].retry_time_s if name in known else 0)):
            removals.wake_at(due_s)
        elif all(host.node and removals.can_go(host) for host in hosts):
            message = (
                f"the node is idle, and has fewer CPUs or accelerators than {type_named(name)} "
                "declares"
            )
            yield Candidate(hosts, Reason(Code.UNDERSIZED, message), is_faulty=True)
