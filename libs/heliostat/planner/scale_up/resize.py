"""Grows running nodes in place for demand that has no room, before anything is launched for it.

This only chooses the nodes. The tier is then packed as usual, with those nodes at their larger
size, and the plan resizes the ones whose added room was used.
"""

from collections.abc import Iterator
from dataclasses import replace

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.fleet import InstanceState
from heliostat.model.plan import DemandKind, Resize
from heliostat.model.prices import PRICE_SLACK
from heliostat.model.resources import Resources
from heliostat.planner.demand.tiers import Tier
from heliostat.planner.explain.sentences import why_grown
from heliostat.planner.scale_up.allocation import Allocation, enlarged
from heliostat.planner.scale_up.purchase import room_after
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
    room = {each.id: each for each in nodes}
    # The nodes that may grow go last, so that the room which the others already have is used first.
    for node, more in sorted(growable, key=lambda pair: _order(allocation, pair[0])):
        left = room.pop(node.id, None) or allocation.room_left_on(node, tier.kind)
        room[node.id] = enlarged(left, more)
    by_total = tier.kind is DemandKind.FLOOR
    for key, load in as_they_are.loads.items():
        free = room_after(room[key].total if by_total else room[key].free, load, tier.demand)
        room[key] = room[key]._replace(total=free) if by_total else room[key]._replace(free=free)
    rest = tier._replace(demand=as_they_are.left)
    # A placement group may need both grown nodes and new ones.
    has_gangs = any(each.bundles for each in rest.demand.gangs)
    loads = allocation.pack(rest, terms if has_gangs else no_launches, list(room.values())).loads
    for node, more in growable:
        price = allocation.price_of_growing(node, more)
        if (
            node.id in loads
            and price * node.is_worker <= max(removals.count.budget, 0) + PRICE_SLACK
        ):
            allocation.grow(node, more)
            size = enlarged(node, more).total
            allocation.why_grown[node.id] = why_grown(
                tier.kind, tier.demand, loads[node.id], size, price
            )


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
    grown = enlarged(node, more)
    free = allocation.room_left_on(grown, DemandKind.REQUEST).free
    uncovered = allocation.room_left_on(grown, DemandKind.FLOOR).total
    return any(min(free[name], uncovered[name]) < units for name, units in more.items())


def _order(allocation: Allocation, node: ClusterNode) -> tuple[bool, bool, bool, str]:
    """A node keeps its size until it leaves, which the head never does. Busy nodes stay anyway."""
    has_accelerator = node.node_type in allocation.inputs.capacity.accelerator_types
    return node.is_head, has_accelerator, node.idle_since_s is not None, node.id
