"""Which nodes can grow in place, and which types are worth launching in order to be grown."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import Bundle
from heliostat.model.fleet import SERVING
from heliostat.model.resize import OBSTACLE_KEPT_S, growth
from heliostat.model.resources import Resources, total
from heliostat.model.spec import NodeType
from heliostat.planner.supply.capacity import Capacity
from heliostat.planner.supply.group_too_large import MostThatFits, needs_of
from heliostat.planner.supply.node_fit import fit_on_type

# After this many pods of a type have lately failed to grow, no more are launched to try.
MAX_FAILED_TRIES = 3


def at_its_largest(node_type: NodeType) -> NodeType:
    more = growth(node_type.resources, node_type.resize.largest if node_type.resize else {})
    return replace(node_type, resources=total([node_type.resources, more]))


def growable_nodes(capacity: Capacity) -> Iterator[tuple[ClusterNode, Resources]]:
    """Each live node that may be asked to grow, with what that would add."""
    types, resizes = capacity.spec.node_types, capacity.view.fleet.resizes
    alone = ((each, (each,)) for each in capacity.others.values())
    for sample, nodes in (*alone, *capacity.view.steady.samples()):
        limits = types[sample.node_type].resize if sample.node_type in types else None
        is_ours = sample.instance is not None and sample.instance.state in SERVING
        if limits and sample.node and is_ours and (more := growth(sample.total, limits.largest)):
            yield from ((each, more) for each in nodes if each.id not in resizes)


def sizes_to_launch_at(capacity: Capacity, now_s: float) -> dict[str, Resources]:
    """By node type: its largest size, if some demand can run only once a new node of it has grown.

    Otherwise a type is planned at the size that it starts with, which is certain to be had.
    """
    snapshot, types = capacity.view.snapshot, capacity.spec.node_types
    failures = Counter(
        each.node_type
        for each in capacity.view.fleet.resizes.values()
        if each.obstacle and now_s < each.obstacle_time_s + OBSTACLE_KEPT_S
    )
    larger = [
        at_its_largest(each)
        for each in types.values()
        if each.resize and each.max_workers and failures[each.name] < MAX_FAILED_TRIES
    ]
    bundles = snapshot.demand.bundles().union(x for x, copies in snapshot.demand.floor if copies)
    count, failing = capacity.count(), capacity.view.fleet.backoffs.keys()
    full = {name for name, each in types.items() if count.running[name] >= each.max_workers}
    too_large: set[Bundle] = set()
    if snapshot.demand.gangs:
        most = MostThatFits(capacity, count, types.keys())
        for gang in snapshot.demand.gangs:
            bundles.update(needs_of(gang) if gang.bundles else ())
            too_large.update(needs_of(gang) if gang.bundles and any(most.excesses(gang)) else ())

    def has_no_other_home(bundle: Bundle, name: str) -> bool:
        # An accelerator node is no home for work that a grown CPU node could take.
        plain = capacity.plain_types
        homes = plain if name in plain else plain | capacity.accelerator_types
        homes = (homes - full - failing) | {name}
        return bundle in too_large or homes.isdisjoint(capacity.per_host(bundle))

    return {
        each.name: {name: each.resources[name] for name in each.resize.largest}
        for each in larger
        if each.resize
        and any(fit_on_type(x, each) and has_no_other_home(x, each.name) for x in bundles)
    }
