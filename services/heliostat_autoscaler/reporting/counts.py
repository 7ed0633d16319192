"""The cluster in counts, for the status and the metrics."""

from collections import Counter
from collections.abc import Iterator

from heliostat.model.cluster_view import ClusterView
from heliostat.model.fleet import AWAITING_A_HOST, ON_THE_WAY, STAYING, Fleet, InstanceState
from heliostat.model.provider import WaitReason
from heliostat.model.resources import Resources, belongs_to_group, total
from heliostat.model.snapshot import NodeStatus, Snapshot

WITHOUT_NODE = (InstanceState.MISSING, InstanceState.LOST)
_NOT_STARTING = AWAITING_A_HOST | {
    WaitReason.IMAGE_PULL,
    WaitReason.CANNOT_START,
    WaitReason.CRASH_LOOP,
}


def hosts_by_type(view: ClusterView) -> Counter[tuple[str, str]]:
    """Counts by node type and by one of: busy, idle, starting, leaving, lost."""
    counts: Counter[tuple[str, str]] = Counter()
    for _, instance, node, copies in view.machines():
        status = node.status if node else None
        if (instance and instance.state not in STAYING) or status is NodeStatus.DRAINING:
            state = "leaving"
        elif status in (NodeStatus.RUNNING, NodeStatus.IDLE):
            state = "busy" if status is NodeStatus.RUNNING else "idle"
        elif instance is None:
            continue
        elif instance.state in WITHOUT_NODE:
            state = "lost"
        else:
            state = "starting" if instance.state in ON_THE_WAY else "leaving"
        node_type = instance.node_type if instance else node.node_type if node else ""
        # A head that was started by hand does not know its type.
        if not node_type and node is not None and node.is_head:
            node_type = view.spec.head_node_type or "head"
        counts[node_type, state] += copies
    return counts


def pending_by_type(fleet: Fleet) -> Counter[str]:
    """The hosts on their way that have no machine yet, or whose machine cannot start Ray."""
    return Counter(
        each.node_type
        for each in fleet.instances.unsettled.values()
        if each.state in (InstanceState.QUEUED, InstanceState.REQUESTED)
        or (each.state is InstanceState.STARTING and each.hindrance in _NOT_STARTING)
    )


def usage(snapshot: Snapshot | None) -> Iterator[tuple[str, int, int]]:
    """Each resource with its used and total amounts, leaving out those of one node or group."""
    nodes = snapshot.nodes if snapshot else ()
    free: Resources = total(node.available for node in nodes)
    for name, units in sorted(total(node.total for node in nodes).items()):
        if not name.startswith("node:") and not belongs_to_group(name):
            yield name, units - free.get(name, 0), units
