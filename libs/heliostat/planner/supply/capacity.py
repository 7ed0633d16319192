"""Joins the fleet with the snapshot, so that each machine is counted exactly once."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from heliostat.model.fleet import ON_THE_WAY, SERVING, STAYING, Fleet, Instance, InstanceState
from heliostat.model.prices import Prices
from heliostat.model.provider import WaitReason
from heliostat.model.resources import Resources, total
from heliostat.model.snapshot import WORKING, Node, NodeStatus, Snapshot
from heliostat.model.spec import ClusterSpec, NodeType

# Ray gives every node this label, with the name of its node type.
GROUP_LABEL = "ray.io/node-group"


class ClusterNode(NamedTuple):
    """A node that takes work, an instance that stays, or both."""

    id: str
    node_type: str
    instance: Instance | None
    """None for a node that is not ours to manage. It can take work, but is never removed."""
    node: Node | None
    """None unless it is alive and takes work."""
    on_the_way: bool
    total: Resources
    free: Resources
    labels: Mapping[str, str]
    is_head: bool
    is_worker: bool
    """It counts towards the maximums."""
    is_serving: bool
    """It counts towards its type's minimum."""
    idle_since_s: float | None

    @property
    def takes_work(self) -> bool:
        return self.on_the_way or self.node is not None

    @property
    def can_be_cancelled(self) -> bool:
        return self.on_the_way and self.instance is not None and self.instance.can_be_cancelled


def cluster_nodes(
    spec: ClusterSpec,
    prices: Prices,
    fleet: Fleet,
    snapshot: Snapshot,
    free: Mapping[str, Resources],
) -> list[ClusterNode]:
    """The members, in the order in which they should be given work.

    `free` overrides what some nodes report as available, by node id.
    """
    nodes = snapshot.nodes_by_instance()
    managed = {i.id: i for i in fleet.instances.values() if i.is_head or spec.manages(i.node_type)}
    broken = fleet.broken_replicas(snapshot.time_s)
    busy: list[ClusterNode] = []
    idle: list[ClusterNode] = []
    expected, others, unmatched = [], [], dict(managed)
    for node in snapshot.nodes:
        instance = fleet.instances.get(node.instance_id)
        if node.status not in WORKING or (instance and instance.state not in STAYING):
            continue
        # Ray was started twice on one machine. Both nodes take work; one speaks for the machine.
        speaks = nodes[node.instance_id] is node
        own, is_head = managed.get(node.instance_id) if speaks else None, node.is_head
        # Kept for work, it would hold its dead hosts' places under a maximum for ever.
        is_broken = bool(broken) and own is not None and own.replica in broken
        is_leftover = is_broken and node.idle_since_s is not None
        member = ClusterNode(
            node.instance_id if speaks else node.id,
            instance.node_type if instance else node.node_type,
            own,
            node,
            False,
            node.total,
            {} if is_leftover else free.get(node.id, node.available),
            node.labels,
            is_head,
            own is not None and not is_head,
            own is not None and not is_head and own.state in SERVING and not is_broken,
            node.idle_since_s,
        )
        (busy if node.idle_since_s is None else idle).append(member)
        if own is not None:
            del unmatched[own.id]
    for instance in unmatched.values():
        listed = nodes.get(instance.id)
        # A cloud can start a stopped machine again under its old id.
        if listed and listed.status is NodeStatus.DEAD and instance.state is InstanceState.STARTING:
            listed = None
        # A launch in its place would have to wait for it.
        if instance.lingers:
            others.append(without_node(instance, False, {}, {}))
        if instance.state not in STAYING or (listed and listed.status in WORKING):
            continue
        # The snapshot may be a moment behind a fleet that already has the node as running.
        awaited = instance.state in ON_THE_WAY or instance.state is InstanceState.RUNNING
        if listed is None and awaited:
            expected.append(instance)
        else:
            others.append(without_node(instance, False, {}, {}))
    # Work goes last to the dearest idle nodes, and to those idle longest, so that they can leave.
    # One that a minimum keeps costs nothing more, and spare capacity on it lets another leave.
    serving = Counter([each.node_type for each in managed.values() if each.state in SERVING])
    bound = {name for name, each in spec.node_types.items() if serving[name] <= each.min_workers}

    def saving(member: ClusterNode) -> float:
        can_leave = member.is_worker and member.node_type not in bound
        return prices.of(member.node_type, member.total) * can_leave

    idle.sort(key=lambda member: (saving(member), -(member.idle_since_s or 0)))
    return [*busy, *idle, *_expected(spec, expected, busy + idle), *others]


def order_of_arrival(instance: Instance) -> tuple[bool, bool, bool, float]:
    is_hindered = instance.hindrance is not WaitReason.NONE
    return instance.can_be_cancelled, not instance.has_machine, is_hindered, instance.create_time_s


def labels_of(node_type: NodeType) -> Mapping[str, str]:
    return {GROUP_LABEL: node_type.name, **node_type.labels}


def hosts_of(node_type: NodeType) -> list[tuple[Resources, int]]:
    """The kinds of host in one replica, each with how many there are."""
    if not node_type.first_host_resources:
        return [(node_type.resources, node_type.hosts_per_replica)]
    first = total([node_type.resources, node_type.first_host_resources])
    kinds = [(first, 1), (node_type.resources, node_type.hosts_per_replica - 1)]
    return [(resources, count) for resources, count in kinds if count]


def workers_by_type(members: Iterable[ClusterNode]) -> Counter[str]:
    return Counter([member.node_type for member in members if member.is_worker])


def counted_by_type(spec: ClusterSpec, members: list[ClusterNode]) -> Counter[str]:
    """The workers, and other nodes of a configured type: no launch adds to those beyond a limit."""
    return workers_by_type(members) + unmanaged_by_type(spec, members)


def unmanaged_by_type(spec: ClusterSpec, members: list[ClusterNode]) -> Counter[str]:
    """Nodes of a configured type that the provider does not have."""
    unknown = [member for member in members if member.instance is None and not member.is_head]
    return Counter([member.node_type for member in unknown if member.node_type in spec.node_types])


def _expected(
    spec: ClusterSpec, instances: list[Instance], live: list[ClusterNode]
) -> list[ClusterNode]:
    by_type: dict[str, list[Instance]] = {name: [] for name in spec.node_types}
    # Work goes first to those that are furthest along, so that the others can be cancelled.
    for instance in sorted(instances, key=order_of_arrival):
        by_type.setdefault(instance.node_type, []).append(instance)
    members = []
    for name, hosts in by_type.items():
        node_type = spec.node_types.get(name) or NodeType(name, {}, 0)
        firsts = _first_hosts(node_type, hosts, live) if node_type.first_host_resources else set()
        declared = node_type.resources, labels_of(node_type)
        for instance in hosts:
            resources, labels = declared
            # A machine that exists is what it was launched as, whatever the config says now.
            if instance.resources and (instance.has_machine or name not in spec.node_types):
                resources, labels = instance.resources, {GROUP_LABEL: name, **instance.labels}
            if instance.id in firsts:
                resources = total([resources, node_type.first_host_resources])
            members.append(without_node(instance, True, resources, labels))
    return members


def _first_hosts(node_type: NodeType, hosts: list[Instance], live: list[ClusterNode]) -> set[str]:
    """Which of the hosts on their way to credit with the first host's resources: one a replica."""
    joined = [member for member in live if member.node_type == node_type.name and member.is_worker]
    replicas = -(-(len(joined) + len(hosts)) // node_type.hosts_per_replica)
    seen = sum(node_type.first_host_resources.keys() <= member.total.keys() for member in joined)
    leaders = {instance.replica: instance.id for instance in reversed(hosts)}
    return set(list(leaders.values())[: max(replicas - seen, 0)])


def without_node(
    instance: Instance, on_the_way: bool, resources: Resources, labels: Mapping[str, str]
) -> ClusterNode:
    return ClusterNode(
        instance.id,
        instance.node_type,
        instance,
        None,
        on_the_way,
        resources,
        resources,
        labels,
        instance.is_head,
        not instance.is_head,
        not instance.is_head and instance.state in SERVING,
        None,
    )
