"""The cluster in counts, for the status and the metrics."""

from collections import Counter
from collections.abc import Iterable, Iterator

from heliostat.model.cluster_view import ClusterView
from heliostat.model.fleet import (
    AWAITING_A_HOST,
    ON_THE_WAY,
    STAYING,
    Fleet,
    Instance,
    InstanceState,
)
from heliostat.model.provider import WaitReason
from heliostat.model.resources import Resources, belongs_to_group, total
from heliostat.model.snapshot import Node, NodeStatus

WITHOUT_NODE = (InstanceState.MISSING, InstanceState.LOST)
_NOT_STARTING = AWAITING_A_HOST | {
    WaitReason.IMAGE_PULL,
    WaitReason.CANNOT_START,
    WaitReason.CRASH_LOOP,
}


def state_of(instance: Instance | None, node: Node | None) -> str | None:
    """One of: busy, idle, starting, leaving, lost. None for a dead node that has no instance."""
    status = node.status if node else None
    if (instance and instance.state not in STAYING) or status is NodeStatus.DRAINING:
        return "leaving"
    if status in (NodeStatus.RUNNING, NodeStatus.IDLE):
        return "busy" if status is NodeStatus.RUNNING else "idle"
    if instance is None:
        return None
    if instance.state in WITHOUT_NODE:
        return "lost"
    return "starting" if instance.state in ON_THE_WAY else "leaving"


def shown_type(view: ClusterView, instance: Instance | None, node: Node | None) -> str:
    return view.type_of(instance, node) or ("head" if node and node.is_head else "")


def hosts_by_type(view: ClusterView) -> Counter[tuple[str, str]]:
    """Counts by node type and by `state_of`."""
    counts: Counter[tuple[str, str]] = Counter()
    for _, instance, node, copies in view.machines():
        if state := state_of(instance, node):
            counts[shown_type(view, instance, node), state] += copies
    return counts


def is_pending(instance: Instance) -> bool:
    """It is on its way, and has no machine yet, or one that cannot start Ray."""
    return instance.state in (InstanceState.QUEUED, InstanceState.REQUESTED) or (
        instance.state is InstanceState.STARTING and instance.hindrance in _NOT_STARTING
    )


def pending_by_type(fleet: Fleet) -> Counter[str]:
    return Counter(x.node_type for x in fleet.instances.unsettled.values() if is_pending(x))


def usage(nodes: Iterable[Node]) -> Iterator[tuple[str, int, int]]:
    """Each resource with its used and total amounts, leaving out those of one node or group."""
    free: Resources = total(node.available for node in nodes)
    for name, units in sorted(total(node.total for node in nodes).items()):
        if not name.startswith("node:") and not belongs_to_group(name):
            yield name, units - free.get(name, 0), units
