"""Grows running nodes in place for demand that has no room, before anything is launched for it.

This only chooses the nodes. The tier is then packed as usual, with those nodes at their larger
size, and the plan resizes the ones whose added room was used.

A node grows straight to its group's largest size. A new node is planned at the size that it starts
with, unless no type holds the work at that size. Then it is launched, and grown once it has joined.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.fleet import InstanceState
from heliostat.model.plan import DemandKind, Resize
from heliostat.model.prices import PRICE_SLACK
from heliostat.model.resources import Resources
from heliostat.planner.demand.tiers import Tier
from heliostat.planner.explain.sentences import why_grown
from heliostat.planner.scale_up.allocation import Allocation, enlarged, loaded
from heliostat.planner.scale_up.purchase import Purchase
from heliostat.planner.supply.offers import PurchaseLimits
from heliostat.planner.supply.resizable import growable_nodes


def choose_nodes_to_grow(allocation: Allocation, tier: Tier, terms: PurchaseLimits) -> None:
    inputs, removals = allocation.inputs, allocation.removals
    no_launches = replace(terms, excluded=frozenset(inputs.spec.node_types))
    nodes = allocation.room_for(tier)
    as_they_are = allocation.pack(tier, no_launches, nodes)
    if not as_they_are.left.has_work:
        return
    growable = [
        (node, more)
        for node, more in growable_nodes(inputs.capacity)
        if node.id not in allocation.growing and node.id not in removals.removed
    ]
    if not growable:
        return
    larger = {each.id: each for each in nodes}
    # The nodes that may grow go last, so that the room which the others already have is used first.
    for node, more in sorted(growable, key=lambda pair: _order(allocation, pair[0])):
        left = larger.pop(node.id, None) or allocation.room_left_on(node, tier.kind)
        larger[node.id] = enlarged(left, more)
    # First, only the demand that is left over gets the added room, which grows the fewest nodes.
    room = _after(larger, as_they_are, tier)
    best = allocation.pack(tier._replace(demand=as_they_are.left), terms, list(room.values()))
    if best.replicas or best.left.has_work:
        # Small work may have taken a part of the node that large work needs all of.
        afresh = allocation.pack(tier, terms, list(larger.values()))
        if afresh.rank(terms) < best.rank(terms):
            best, room = afresh, larger
    room = _after(room, best, tier)
    for node, more in growable:
        if node.id not in best.loads or not _uses(_room_of(room[node.id], tier.kind), more):
            continue
        price = allocation.price_of_growing(node, more)
        if price * node.is_worker <= max(removals.count.budget, 0) + PRICE_SLACK:
            allocation.grow(node, more)
            load, size = best.loads[node.id], enlarged(node, more).total
            allocation.why_grown[node.id] = why_grown(tier.kind, tier.demand, load, size, price)


def resizes(allocation: Allocation) -> Iterator[Resize]:
    for key, reason in allocation.why_grown.items():
        node, more = allocation.inputs.capacity.get(key), allocation.growing[key]
        assert node is not None
        # One that is only just joining is counted on now, and resized in a later round.
        has_joined = node.total and node.instance and node.instance.state is InstanceState.RUNNING
        if (
            has_joined
            and key not in allocation.removals.removed
            and _is_used(allocation, node, more)
        ):
            allocation.price_per_hour += allocation.price_of_growing(node, more)
            yield Resize(key, node.node_type, reason)


def _is_used(allocation: Allocation, node: ClusterNode, more: Resources) -> bool:
    return any(
        _uses(_room_of(allocation.room_left_on(enlarged(node, more), kind), kind), more)
        for kind in (DemandKind.REQUEST, DemandKind.FLOOR)
    )


def _uses(room_left: Resources, more: Resources) -> bool:
    return any(room_left[name] < units for name, units in more.items())


def _room_of(node: ClusterNode, kind: DemandKind) -> Resources:
    return node.total if kind is DemandKind.FLOOR else node.free


def _after(
    nodes: Mapping[str, ClusterNode], packed: Purchase, tier: Tier
) -> dict[str, ClusterNode]:
    by_total, loads = tier.kind is DemandKind.FLOOR, packed.loads.items()
    return {**nodes, **{k: loaded(nodes[k], [(x, tier.demand)], by_total) for k, x in loads}}


def _order(allocation: Allocation, node: ClusterNode) -> tuple[bool, bool, bool, str]:
    """A node keeps its size until it leaves, which the head never does. Busy nodes stay anyway."""
    has_accelerator = node.node_type in allocation.inputs.capacity.accelerator_types
    return node.is_head, has_accelerator, node.idle_since_s is not None, node.id
