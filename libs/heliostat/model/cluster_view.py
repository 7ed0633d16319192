"""Joins the provider's instances with Ray's nodes, so that each machine is counted exactly once.

Most machines of a large cluster are *steady*: the instance is settled, and its one node takes work.
The view keeps those in groups of equal nodes, and a new view redoes only the ones that changed.
The planner and the reports then work on the groups, and on the few other machines one by one.

A round still visits every idle node. It visits all nodes while `request_resources` is set, or a
placement group with a locality requirement is pending.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

from heliostat.model.changes import changed_keys
from heliostat.model.fleet import Fleet, Instance, InstanceState
from heliostat.model.prices import Prices, prices_of
from heliostat.model.resources import Resources, Shape, size_of
from heliostat.model.snapshot import WORKING, Node, NodeList, NodeStatus, Snapshot
from heliostat.model.spec import ClusterSpec

KeyT = TypeVar("KeyT")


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
    def used(self) -> Shape:
        return self.node.used if self.node else ()

    @property
    def takes_work(self) -> bool:
        return self.on_the_way or self.node is not None

    @property
    def can_be_cancelled(self) -> bool:
        return self.on_the_way and self.instance is not None and self.instance.can_be_cancelled


class NodeGroup(NamedTuple):
    """What the steady nodes of one group have in common."""

    node_type: str
    size: Shape
    is_idle: bool
    holds_objects: bool
    holds_only_objects: bool


class NodeIndex(Generic[KeyT]):
    """Nodes in groups, each by id. A copy shares each group with the original until it changes."""

    def __init__(self, original: "NodeIndex[KeyT] | None" = None) -> None:
        self.groups: dict[KeyT, dict[str, ClusterNode]] = original.groups.copy() if original else {}
        self.keys: dict[str, KeyT] = original.keys.copy() if original else {}
        self._own: set[KeyT] = set()

    def put(self, node: ClusterNode, key: KeyT) -> None:
        if self.keys.get(node.id, key) != key:
            self.remove(node.id)
        self.keys[node.id] = key
        self._group(key)[node.id] = node

    def remove(self, node_id: str) -> None:
        if node_id in self.keys:
            group = self._group(key := self.keys.pop(node_id))
            del group[node_id]
            if not group:
                del self.groups[key]
                self._own.remove(key)

    def samples(self) -> Iterator[tuple[ClusterNode, Collection[ClusterNode]]]:
        """For each group: one node that stands for it, and all of its nodes."""
        return ((next(iter(each.values())), each.values()) for each in self.groups.values())

    def _group(self, key: KeyT) -> dict[str, ClusterNode]:
        if key not in self._own:
            self._own.add(key)
            self.groups[key] = self.groups[key].copy() if key in self.groups else {}
        return self.groups[key]


class ClusterView:
    """It never changes once it is made, so a thread can read it while the next one is made."""

    def __init__(
        self,
        spec: ClusterSpec,
        fleet: Fleet,
        snapshot: Snapshot,
        earlier: "ClusterView | None" = None,
    ) -> None:
        """With an `earlier` view of the cluster, only what has changed since then is joined."""
        if earlier is not None and earlier.spec != spec:
            earlier = None
        self.spec: ClusterSpec = spec
        self.fleet: Fleet = fleet
        self.snapshot: Snapshot = linked(snapshot, spec, fleet)
        self.prices: Prices = earlier.prices if earlier else prices_of(spec)
        self.own_prices: Prices = earlier.own_prices if earlier else self.prices
        """As they would be without the hub's rates."""
        if spec.hub_defaults and not earlier:
            self.own_prices = prices_of(spec.without_hub)
        self.can_resize: bool = (
            earlier.can_resize if earlier else any(x.resize for x in spec.node_types.values())
        )
        """Some node type's nodes may be grown in place."""
        self.steady: NodeIndex[NodeGroup] = NodeIndex(earlier.steady if earlier else None)
        self.by_room: NodeIndex[Shape] = NodeIndex(earlier.by_room if earlier else None)
        """The steady nodes that are busy, by what they have free."""
        self.others: set[str] = earlier.others.copy() if earlier else set()
        """The instance ids of all other machines, and of live nodes that are on none."""
        self._damaged: set[tuple[str, str]] = {
            each.replica
            for each in fleet.instances.unsettled.values()
            if each.replica_id and each.state is InstanceState.STOPPED
        }
        changed = changed_keys(earlier.fleet.instances if earlier else {}, fleet.instances)
        before = earlier.snapshot.nodes if earlier else NodeList()
        changed += self.snapshot.nodes.instances_changed_since(before)
        for replica in sorted(self._damaged ^ earlier._damaged) if earlier else ():
            changed += [host.id for host in fleet.instances.hosts_of(replica)]
        for instance_id in dict.fromkeys(changed):
            self._join(instance_id)

    def steady_node(self, instance_id: str) -> ClusterNode | None:
        key = self.steady.keys.get(instance_id)
        return None if key is None else self.steady.groups[key][instance_id]

    def type_of(self, instance: Instance | None, node: Node | None) -> str:
        name = instance.node_type if instance else node.node_type if node else ""
        # A head that was started by hand does not know its type.
        is_head = (node and node.is_head) or (instance and instance.is_head)
        return name or (self.spec.head_node_type if is_head else "")

    def machines(self) -> Iterator[tuple[str, Instance | None, Node | None, int]]:
        """Each machine's id, instance and node, and how many equal busy machines it stands for."""
        for sample, nodes in self.steady.samples():
            if sample.idle_since_s is None:
                yield sample.id, sample.instance, sample.node, len(nodes)
            else:
                yield from ((each.id, each.instance, each.node, 1) for each in nodes)
        for key in sorted(self.others):
            yield key, self.fleet.instances.get(key), self.snapshot.nodes.by_instance.get(key), 1

    def _join(self, key: str) -> None:
        instance = self.fleet.instances.get(key)
        alive = [n for n in self.snapshot.nodes.of_instance(key) if n.status is not NodeStatus.DEAD]
        if instance is None or len(alive) != 1 or not self._is_steady(instance, node := alive[0]):
            self.steady.remove(key)
            self.by_room.remove(key)
            (self.others.add if instance or alive else self.others.discard)(key)
            return
        name, idle_s, old = instance.node_type, node.idle_since_s, self.steady_node(key)
        size = (
            self.steady.keys[key].size if old and old.total == node.total else size_of(node.total)
        )
        resources = node.total, node.available, node.labels
        joined = ClusterNode(
            key, name, instance, node, False, *resources, False, True, True, idle_s
        )
        self.others.discard(key)
        only_objects = idle_s is None and node.holds_only_objects
        self.steady.put(
            joined, NodeGroup(name, size, idle_s is not None, node.holds_objects, only_objects)
        )
        if idle_s is None:
            free = node.available
            self.by_room.put(joined, tuple([(n, free[n]) for n, _ in size if free.get(n)]))
        else:
            self.by_room.remove(key)

    def _is_steady(self, instance: Instance, node: Node) -> bool:
        return (
            instance.is_settled
            and node.status in WORKING
            and not node.is_head
            and self.spec.manages(instance.node_type)
            and instance.replica not in self._damaged
        )


def linked(snapshot: Snapshot, spec: ClusterSpec, fleet: Fleet) -> Snapshot:
    """Find the instances of nodes that do not name theirs, such as those of Ray's v1 autoscaler.

    That works only on VM clusters, where a machine has an address to itself.
    """
    if not spec.traits.has_own_addresses:
        return snapshot
    nodes, instances = snapshot.nodes, fleet.instances
    nameless = [nodes.by_id[key] for key in nodes.by_id.keys() & nodes.by_instance.keys()]
    nameless = [n for n in nameless if n.instance_id == n.id and n.id not in instances]
    ips, ids = {node.ip for node in nameless} - {""}, {node.id for node in nameless}
    near = [i for i in instances.values() if i.ip in ips or i.node_id in ids] if nameless else []
    holders = Counter(each.ip for each in near)
    by_ip = {each.ip: each.id for each in near if each.ip in ips and holders[each.ip] == 1}
    by_node = {each.node_id: each.id for each in near}
    links: dict[str, Node | None] = {}
    for node in nameless:
        # Addresses are used again, so a dead node's says nothing about today's machine.
        if found := by_node.get(node.id) if node.status is NodeStatus.DEAD else by_ip.get(node.ip):
            links[node.id] = replace(node, instance_id=found)
    return replace(snapshot, nodes=nodes.updated(dict(sorted(links.items()))))
