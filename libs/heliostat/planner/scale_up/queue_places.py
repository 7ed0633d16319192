"""Keeps launches in their queues while their work has no host anywhere, and shares out the limits.

Suppose that an A100 pod has waited in Kueue for five minutes, and an H100 pod is then launched for
the same work and waits too. Either may be admitted first, so both stay until one has a host. If a
limit leaves no room for the H100 pod, the newest A100 pod gives up its place to it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from heliostat.model.cluster_view import ClusterNode, ClusterView
from heliostat.model.group_sizes import marks_for, sizes_from, without_a_host
from heliostat.model.reason import Code, Reason
from heliostat.planner.demand.tiers import Tier
from heliostat.planner.disruption.budget import Candidate, order_of_leaving
from heliostat.planner.scale_up.allocation import Allocation
from heliostat.planner.scale_up.placement_group_deadline import queued
from heliostat.planner.scale_up.purchase import Load, held_by
from heliostat.planner.supply.offers import PurchaseLimits

KEEPS_ITS_PLACE = Reason(
    Code.KEEPS_ITS_PLACE, "the launch stays queued until another node for its work is scheduled"
)
_GIVES_UP_ITS_PLACE = Reason(
    Code.IN_THE_WAY,
    "the launch is queued, and the limits allow another node type only if it is cancelled",
)


def note_gated(before: frozenset[str], view: ClusterView) -> frozenset[str]:
    """The types that were gated when last tried, for as long as any launch waits for a host."""
    waiting = [x for x in view.fleet.instances.unsettled.values() if x.can_be_cancelled]
    gated = {each.node_type for each in waiting if each.is_gated}
    admitted = {each.node_type for each in waiting if each.has_host}
    return frozenset(gated | (before - admitted)) if waiting else frozenset()


def long_gated(allocation: Allocation) -> list[ClusterNode]:
    gated = allocation.inputs.stalls.gated - allocation.removals.removed.keys()
    return [each for each in allocation.inputs.capacity.coming if each.id in gated] if gated else []


def places_to_trade(allocation: Allocation) -> Iterator[tuple[list[Candidate], frozenset[str]]]:
    """Ever more of the newest gated launches, and the types that are not to take their places.

    The next trade waits until the last has got its hosts, so a queue loses few places to a type
    that turns out to be gated too.
    """
    inputs, removals = allocation.inputs, allocation.removals
    launches = (each.instance for each in inputs.capacity.coming if each.instance)
    excluded = inputs.memory.gated_types | {x.node_type for x in launches if not x.has_host}
    if not (others := inputs.spec.node_types.keys() - excluded):
        return
    replicas = (
        r for r in removals.unclaimed(long_gated(allocation)) if all(map(removals.can_go, r))
    )
    newest_first = sorted(replicas, key=order_of_leaving)
    candidates = removals.removable(Candidate(x, _GIVES_UP_ITS_PLACE) for x in newest_first)
    most = 0
    while most < len(candidates):
        most = 2 * most or max(sum(removals.count.serving[name] for name in others), 1)
        yield candidates[:most], excluded


def keep_places(
    allocation: Allocation,
    tier: Tier,
    no_launches: PurchaseLimits,
    waiting: Sequence[tuple[str, Load]],
    stalled: Sequence[ClusterNode],
) -> None:
    """`waiting` is the work of `tier` on launches that have no host yet, by node type.

    `stalled` launches stay too if that work is only gated, or they would be made again and again.
    """
    inputs, removals = allocation.inputs, allocation.removals
    gated = (x for x in inputs.capacity.coming if x.instance and x.instance.is_gated)
    unused: defaultdict[str, list[ClusterNode]] = defaultdict(list)
    for node in (*gated, *stalled):
        if node.id not in removals.claims and node.id not in removals.removed:
            unused[node.node_type].append(node)
    for name, nodes in unused.items():
        is_stalled = nodes[0].id in inputs.stalls.queued
        elsewhere = [
            load
            for node_type, load in waiting
            if node_type != name and (node_type in inputs.stalls.only_gated or not is_stalled)
        ]
        work = tier._replace(demand=held_by(tier.demand, elsewhere))
        loads = allocation.pack(work, no_launches, nodes).loads if elsewhere else {}
        for hosts in inputs.capacity.replicas_of(x for x in nodes if x.id in loads):
            removals.claims |= {host.id: KEEPS_ITS_PLACE for host in hosts}
            removals.count.add(host for host in hosts if host.id in removals.uncounted)
            removals.uncounted -= {host.id for host in hosts}
        for load in loads.values():
            allocation.second_places.update({(name, gang) for gang, _ in load.gang_bundles})


def changed_group_sizes(allocation: Allocation) -> dict[str, tuple[int, ...]]:
    """By node type: the placement groups that its launches are for, where their marks are wrong."""
    inputs, removed = allocation.inputs, allocation.removals.removed
    launched: Counter[str] = Counter()
    for launch in allocation.launches:
        launched[launch.node_type] += launch.hosts
    hosts = allocation.second_places + Counter(
        (node.node_type, gang)
        for gang, nodes in allocation.gang_nodes.items()
        for node in nodes
        if node.node is None and not (node.instance and node.instance.has_host)
    )
    unsettled = inputs.view.fleet.instances.unsettled
    names = {each.node_type for each in unsettled.values() if each.is_gated} | launched.keys()
    names -= {
        unsettled[x].node_type for x in queued(inputs.memory.group_attempts) if x in unsettled
    }
    # A type that no placement group waits for, and that has no marks, has nothing to change.
    names &= {name for name, _ in hosts} | {x.node_type for x in unsettled.values() if x.group_size}
    changed = {}
    for name in names:
        waiting = [x for x in without_a_host(unsettled.values(), name) if x.id not in removed]
        sizes = sorted(size for (of, _), size in hosts.items() if of == name and size > 1)
        marks = marks_for(sizes, len(waiting) + launched[name]) if sizes else []
        if sizes_from(marks) != sizes_from(each.group_size for each in waiting):
            changed[name] = tuple(sizes)
    return changed
