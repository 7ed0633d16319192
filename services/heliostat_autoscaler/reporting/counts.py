"""The cluster in counts, for the status and the metrics."""

from collections import Counter
from collections.abc import Iterator

from heliostat.feeds.fleet import FleetReading
from heliostat.model.fleet import ON_THE_WAY, STAYING, InstanceState
from heliostat.model.resources import Resources, belongs_to_group, total
from heliostat.model.snapshot import NodeStatus, Snapshot

WITHOUT_NODE = (InstanceState.MISSING, InstanceState.LOST)


def hosts_by_type(view: FleetReading, snapshot: Snapshot | None) -> Counter[tuple[str, str]]:
    """Counts by node type and by one of: busy, idle, starting, leaving, lost."""
    fleet, nodes = view.fleet, snapshot.nodes_by_instance() if snapshot else {}
    counts: Counter[tuple[str, str]] = Counter()
    for host_id in nodes.keys() | fleet.instances.keys():
        node, instance = nodes.get(host_id), fleet.instances.get(host_id)
        status = node.status if node else None
        if (instance and instance.state not in STAYING) or status is NodeStatus.DRAINING:
            standing = "leaving"
        elif status in (NodeStatus.RUNNING, NodeStatus.IDLE):
            standing = "busy" if status is NodeStatus.RUNNING else "idle"
        elif instance is None:
            continue
        elif instance.state in WITHOUT_NODE:
            standing = "lost"
        else:
            standing = "starting" if instance.state in ON_THE_WAY else "leaving"
        node_type = instance.node_type if instance else nodes[host_id].node_type
        # A head that was started by hand does not know its type.
        if not node_type and node is not None and node.is_head:
            node_type = view.spec.head_node_type or "head"
        counts[node_type, standing] += 1
    return counts


def usage(snapshot: Snapshot | None) -> Iterator[tuple[str, int, int]]:
    """Each resource with its used and total amounts, leaving out those of one node or group."""
    nodes = snapshot.nodes if snapshot else ()
    free: Resources = total(node.available for node in nodes)
    for name, units in sorted(total(node.total for node in nodes).items()):
        if not name.startswith("node:") and not belongs_to_group(name):
            yield name, units - free.get(name, 0), units
