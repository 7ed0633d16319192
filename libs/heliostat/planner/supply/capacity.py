"""The nodes that one plan can count on: those that are live, and those that are on their way."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property

from heliostat.model.cluster_view import ClusterNode, ClusterView
from heliostat.model.demand import Bundle, Demand
from heliostat.model.fleet import ON_THE_WAY, SERVING, STAYING, Instance, InstanceState
from heliostat.model.prices import is_plain
from heliostat.model.provider import WaitReason
from heliostat.model.resources import Resources, Shape, is_rays_own, total
from heliostat.model.snapshot import WORKING, NodeStatus
from heliostat.model.spec import ClusterSpec, NodeType
from heliostat.model.undersized import note_size
from heliostat.planner.supply.headcount import Headcount
from heliostat.planner.supply.node_fit import fit_on_type
from heliostat.planner.supply.node_types import GROUP_LABEL, labels_of
from heliostat.planner.supply.undersized import as_observed
from heliostat.planner.supply.unknown_sizes import with_assumed

Replica = list[ClusterNode]
"""Hosts that come and go together. Most replicas have one."""


class Capacity:
    def __init__(
        self,
        view: ClusterView,
        lagging: Mapping[str, Resources],
        assumed: Mapping[str, Resources],
        now_s: float,
    ) -> None:
        """`lagging` is the room to count on, by node id, where a node reports less.

        `assumed` is what a node type of unknown size is taken to have, by its name.
        """
        self.view = view
        undersized = dict(view.fleet.shortfalls)
        # The snapshot may be a moment ahead of the fleet.
        for each in view.fleet.instances.unsettled.values():
            if node := view.snapshot.nodes.by_instance.get(each.id):
                note_size(undersized, view.spec, each, node, now_s)
        self.undersized = {k: x for k, x in undersized.items() if now_s < x.retry_time_s}
        self.spec: ClusterSpec = as_observed(with_assumed(view.spec, assumed), self.undersized)
        """With each undersized node type at its real size."""
        self._lagging, self._assumed = lagging, assumed
        self._per_host: dict[Bundle, dict[str, int]] = {}
        self.others: dict[str, ClusterNode] = {}
        """Every node that is not steady. Those on their way are in their order of arrival."""
        self._join_others(now_s)

    def count(self) -> Headcount:
        count = Headcount(self.spec, self.view.prices)
        count.add(self.others.values())
        for sample, nodes in self.view.steady.samples():
            count.add([sample], len(nodes))
        return count

    def get(self, node_id: str) -> ClusterNode | None:
        return self.others.get(node_id) or self.view.steady_node(node_id)

    def __iter__(self) -> Iterator[ClusterNode]:
        """Every node. That is slow in a large cluster, so most rounds do without it."""
        yield from self.others.values()
        for nodes in self.view.steady.groups.values():
            yield from nodes.values()

    @cached_property
    def idle(self) -> list[ClusterNode]:
        idle = [each for each in self.others.values() if each.idle_since_s is not None]
        for group, nodes in self.view.steady.groups.items():
            idle += nodes.values() if group.is_idle else ()
        return idle

    @cached_property
    def just_joined(self) -> list[ClusterNode]:
        """For about a second, Ray lists a new node as busy although nothing runs on it."""
        sizes = sorted({group.size for group in self.view.steady.groups})
        unused = (x for size in sizes for x in self.view.by_room.groups.get(size, {}).values())
        return [
            each
            for each in (*self.others.values(), *unused)
            if each.node and each.idle_since_s is None
            if not (each.node.activity or each.node.has_room_in_use or each.node.holds_objects)
        ]

    @cached_property
    def coming(self) -> list[ClusterNode]:
        return [each for each in self.others.values() if each.on_the_way]

    def per_host(self, bundle: Bundle) -> Mapping[str, int]:
        """By node type: how many of `bundle` a new host holds, for the types that hold any."""
        if bundle not in self._per_host:
            fits = ((name, fit_on_type(bundle, t)) for name, t in self.spec.node_types.items())
            self._per_host[bundle] = {name: count for name, count in fits if count}
        return self._per_host[bundle]

    @cached_property
    def plain_types(self) -> frozenset[str]:
        return frozenset(name for name, each in self.spec.node_types.items() if is_plain(each))

    @cached_property
    def accelerator_types(self) -> frozenset[str]:
        """Like `plain_types`, it has only types that may be launched."""
        launchable = (name for name, each in self.spec.node_types.items() if each.max_workers)
        return frozenset(launchable) - self.plain_types

    def is_plain_work(self, bundle: Bundle) -> bool:
        """It fits a node type that has no accelerator."""
        return not self.plain_types.isdisjoint(self.per_host(bundle))

    def is_lagging(self, node: ClusterNode) -> bool:
        return node.node is not None and node.node.id in self._lagging

    def replicas_of(self, nodes: Iterable[ClusterNode]) -> list[Replica]:
        """The whole replicas of those of `nodes` that Heliostat may remove."""
        replicas: dict[object, Replica] = {}
        for node in () if self.spec.read_only else nodes:
            if node.instance is None or node.is_head:
                continue
            if not node.instance.replica_id:
                replicas[node.id] = [node]
            elif (key := node.instance.replica) not in replicas:
                hosts = (self.get(host.id) for host in self.view.fleet.instances.hosts_of(key))
                replicas[key] = [host for host in hosts if host is not None]
        return list(replicas.values())

    def sizes_for(self, bundles: Iterable[Bundle]) -> list[tuple[ClusterNode, int]]:
        """The nodes that take work. One stands for all that `bundles` cannot tell apart."""
        if any(any(b.selectors) or any(is_rays_own(name) for name, _ in b.shape) for b in bundles):
            return [(node, 1) for node in self if node.takes_work]
        others = [(node, 1) for node in self.others.values() if node.takes_work]
        return others + [(sample, len(nodes)) for sample, nodes in self.view.steady.samples()]

    def with_room_for(self, demand: Demand, *, by_total: bool = False) -> list[ClusterNode]:
        """The nodes that may have room for some of `demand`, in the order in which they get work.

        That is the busy ones, then the idle ones, then those on their way.
        """
        view = self.view
        # A group with a locality requirement must know where its other bundles are.
        needs_all = by_total or any(gang.locality for gang in demand.gangs)
        may_fit = _room_filter(set() if needs_all else demand.bundles())
        others = (n for n in self.others.values() if n.node and n.idle_since_s is None)
        busy = {node.id: node for node in others if may_fit(node.free)}
        for room, nodes in view.by_room.groups.items():
            if may_fit(dict(room)):
                busy |= nodes
        for node_id, free in self._lagging.items():
            if may_fit(free):
                node = view.steady_node(view.snapshot.nodes.by_id[node_id].instance_id)
                if node and node.idle_since_s is None and node.node and node.node.id == node_id:
                    busy[node.id] = node._replace(free=free)
        idle, coming = ([n for n in some if may_fit(n.free)] for some in (self.idle, self.coming))
        return [*map(busy.__getitem__, sorted(busy)), *(idle and self._in_order(idle)), *coming]

    def _in_order(self, idle: list[ClusterNode]) -> list[ClusterNode]:
        """Work goes last to the most expensive and the longest idle, so that those can leave.

        One that a minimum keeps costs nothing more, and spare capacity on it lets another leave.
        """
        serving, types = self.view.fleet.instances.workers(SERVING), self.spec.node_types
        kept = {name for name, each in types.items() if serving[name] <= each.min_workers}

        def order(node: ClusterNode) -> tuple[bool, float, float, str]:
            can_leave = node.is_worker and node.node_type not in kept
            saving = self.view.prices.of(node.node_type, node.total) * can_leave
            is_orphan = can_leave and node.node_type not in types
            return is_orphan, saving, -(node.idle_since_s or 0), node.id

        return sorted(idle, key=order)

    def _join_others(self, now_s: float) -> None:
        fleet, nodes, expected = self.view.fleet, self.view.snapshot.nodes, []
        broken = fleet.broken_replicas(self.view.snapshot.time_s)
        for key in sorted(self.view.others):
            instance, listed = fleet.instances.get(key), nodes.of_instance(key)
            is_ours = instance and (instance.is_head or self.spec.manages(instance.node_type))
            stays = instance is None or instance.state in STAYING
            for node in (each for each in listed if stays and each.status in WORKING):
                # Ray was started twice on one machine. Both nodes take work; one stands for it.
                own = instance if is_ours and node is listed[0] else None
                is_worker = own is not None and not node.is_head
                is_broken = own is not None and own.replica in broken
                # Kept for work, it would hold its dead hosts' places under a maximum for ever.
                is_leftover = is_broken and node.idle_since_s is not None
                node_id = key if node is listed[0] else node.id
                self.others[node_id] = ClusterNode(
                    node_id,
                    instance.node_type if instance else node.node_type,
                    own,
                    node,
                    False,
                    node.total,
                    {} if is_leftover else self._lagging.get(node.id, node.available),
                    node.labels,
                    node.is_head,
                    is_worker,
                    own is not None and is_worker and own.state in SERVING and not is_broken,
                    node.idle_since_s,
                )
            if instance is None or not is_ours or key in self.others:
                continue
            # A cloud can start a stopped machine again under its old id.
            is_reused = instance.state is InstanceState.STARTING and all(
                each.status is NodeStatus.DEAD for each in listed
            )
            # The snapshot may be a moment behind a fleet that already has the node as running.
            is_awaited = instance.state in ON_THE_WAY or instance.state is InstanceState.RUNNING
            if is_awaited and (is_reused or not listed):
                expected.append(instance)
            elif stays or instance.lingers(now_s):
                self.others[key] = without_node(instance, False, {}, {})
        self.others |= {each.id: each for each in self._expected(expected)}

    def _expected(self, instances: list[Instance]) -> Iterator[ClusterNode]:
        types = self.spec.node_types
        by_type: dict[str, list[Instance]] = {name: [] for name in types}
        # Work goes first to those that are furthest along, so that the others can be cancelled.
        for instance in sorted(instances, key=order_of_arrival):
            by_type.setdefault(instance.node_type, []).append(instance)
        for name, hosts in by_type.items():
            if not hosts:
                continue
            node_type = types.get(name) or NodeType(name, {}, 0)
            firsts = self._first_hosts(node_type, hosts) if node_type.first_host_resources else ()
            declared = node_type.resources, labels_of(node_type)
            for instance in hosts:
                resources, labels = declared
                # A machine that exists is what it was launched as, whatever the config says now.
                if instance.resources and (instance.has_machine or name not in types):
                    resources, labels = instance.resources, {GROUP_LABEL: name, **instance.labels}
                    if name in self._assumed:
                        resources = {**resources, **self._assumed[name]}
                    if name in self.undersized:
                        resources = self.undersized[name].shrink(resources)
                if instance.id in firsts:
                    resources = total([resources, node_type.first_host_resources])
                yield without_node(instance, True, resources, labels)

    def _first_hosts(self, node_type: NodeType, hosts: list[Instance]) -> set[str]:
        """The hosts on their way to credit with the first host's resources: one in each replica."""
        joined = [n for n in self if n.node_type == node_type.name and n.is_worker and n.node]
        replicas = -(-(len(joined) + len(hosts)) // node_type.hosts_per_replica)
        seen = sum(node_type.first_host_resources.keys() <= node.total.keys() for node in joined)
        leaders = {instance.replica: instance.id for instance in reversed(hosts)}
        return set(list(leaders.values())[: max(replicas - seen, 0)])


def order_of_arrival(instance: Instance) -> tuple[bool, bool, bool, float]:
    is_hindered = instance.hindrance is not WaitReason.NONE
    return instance.can_be_cancelled, not instance.has_machine, is_hindered, instance.create_time_s


def without_node(
    instance: Instance, on_the_way: bool, resources: Resources, labels: Mapping[str, str]
) -> ClusterNode:
    is_worker = not instance.is_head
    roles = instance.is_head, is_worker, is_worker and instance.state in SERVING
    room = resources, resources, labels
    return ClusterNode(
        instance.id, instance.node_type, instance, None, on_the_way, *room, *roles, None
    )


def _room_filter(bundles: set[Bundle]) -> Callable[[Resources], bool]:
    """A quick test that passes any room in which one of `bundles` fits. With none, all passes."""
    least: dict[tuple[str, ...], dict[str, int]] = {}
    for shape in {bundle.shape for bundle in bundles}:
        amounts = {name: units for name, units in shape if not is_rays_own(name)}
        known = least.setdefault(tuple(amounts), amounts)
        known |= {name: min(units, known[name]) for name, units in amounts.items()}
    if not least or () in least:
        return lambda _: True
    by_last_name: defaultdict[str, list[Shape]] = defaultdict(list)
    for names, amounts in least.items():
        by_last_name[names[-1]].append(tuple(amounts.items()))

    def may_fit(free: Resources) -> bool:
        for last in free:
            for shape in by_last_name.get(last, ()):
                for name, units in shape:
                    if free.get(name, 0) < units:
                        break
                else:
                    return True
        return False

    return may_fit
