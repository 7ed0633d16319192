"""Keeps a plan from buying again what an earlier plan bought.

A tight packing is hard to find a second time on the very nodes that were bought for it. But the
planner is deterministic: without those nodes it would make the earlier plan again. So before it
buys, it asks whether the newest empty nodes are just what it would buy if they were not there.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from heliostat.model.demand import Demand
from heliostat.model.resources import Resources
from heliostat.planner.scale_up.assignment import Assigned
from heliostat.planner.scale_up.matrices import NodeClass
from heliostat.planner.scale_up.purchase import Allocation, Purchase
from heliostat.planner.supply.capacity import ClusterNode, labels_of
from heliostat.planner.supply.offers import PurchaseLimits

# Nodes that fell idle this close together are taken to have joined together.
TOGETHER_S = 1.0


def steady_purchase(
    terms: PurchaseLimits,
    members: list[ClusterNode],
    demand: Demand,
    buy: Callable[[list[ClusterNode]], Purchase],
) -> Purchase:
    fresh = buy(members)
    # At a limit, another packing could free other idle nodes, and so lead to a launch.
    if not fresh.replicas.any() and not any(fresh.shortfall):
        return fresh
    for cohort in _cohorts(terms, members, demand):
        has_joined = any(member.node is not None for member in cohort)
        # A repeat of an earlier plan would leave only a remainder to buy.
        is_remainder = fresh.replicas.any() and fresh.price_per_hour <= terms.spending(cohort)
        if has_joined and not is_remainder:
            continue
        ids = {member.id for member in cohort}
        earlier = buy([member for member in members if member.id not in ids])
        # Once they have joined, the pace allows more than it did then.
        if has_joined and (earlier.demand.held_back or earlier.shortfall > fresh.shortfall):
            continue
        if (settled := _on(cohort, terms, earlier)) is not None:
            return settled
    return fresh


def _cohorts(
    terms: PurchaseLimits, members: list[ClusterNode], demand: Demand
) -> Iterator[list[ClusterNode]]:
    """Sets of members that are as good as new, and that one plan may have launched."""
    types = terms.spec.node_types
    empty = [
        each
        for each in members
        if each.is_worker and each.node_type in types
        if _covers(each, types[each.node_type].resources) and each.takes_work
    ]
    if not empty:
        return
    bundles = {request.bundle for request in (*demand.requests, *demand.floor)}
    bundles.update(bundle for gang in demand.gangs for bundle in gang.bundles)
    keys = {rule.key for bundle in bundles for selector in bundle.selectors for rule in selector}
    for locality in (gang.locality for gang in demand.gangs if gang.locality):
        keys |= {locality.label, *(rule.key for rule in locality.selector)}

    declared = {name: [labels_of(each).get(key) for key in keys] for name, each in types.items()}
    empty = [m for m in empty if [m.labels.get(key) for key in keys] == declared[m.node_type]]
    coming = [member for member in empty if member.on_the_way]
    idle = [member for member in empty if member.idle_since_s is not None]
    tried: list[list[ClusterNode]] = [[]]
    for cohort in (
        _latest(empty, _launched_s, 0),
        _latest(coming, _launched_s, 0),
        coming,
        _latest(idle, lambda member: member.idle_since_s or 0, TOGETHER_S) + coming,
        empty,
    ):
        if cohort not in tried:
            tried.append(cohort)
            yield cohort


def _latest(
    members: list[ClusterNode], time_s: Callable[[ClusterNode], float], within_s: float
) -> list[ClusterNode]:
    latest_s = max(map(time_s, members), default=0.0)
    return [member for member in members if time_s(member) >= latest_s - within_s]


def _launched_s(member: ClusterNode) -> float:
    return member.instance.create_time_s if member.instance else 0.0


def _on(cohort: list[ClusterNode], terms: PurchaseLimits, earlier: Purchase) -> Purchase | None:
    """`earlier` with members of `cohort` in place of all its launches, if there are enough."""
    if earlier.hosts(terms.spec) - Counter(member.node_type for member in cohort):
        return None
    demand, floor = (_moved(each, cohort, terms) for each in (earlier.demand, earlier.floor))
    if demand is None or floor is None:
        return None
    return replace(earlier, minimums=np.zeros_like(earlier.minimums), demand=demand, floor=floor)


def _moved(
    served: Allocation, cohort: list[ClusterNode], terms: PurchaseLimits
) -> Allocation | None:
    names = list(terms.spec.node_types)
    unused = {member.id: member for member in cohort}

    def suiting(origin: NodeClass) -> Iterator[ClusterNode]:
        for member in [each for each in unused.values() if each.node_type == names[origin.offer]]:
            if _covers(member, origin.resources):
                yield unused.pop(member.id)

    assigned = [node for node in served.assigned if node.member is not None]
    # In this order a replica's first host, which has the most, chooses first.
    for number, origin in enumerate(served.origins):
        if origin.offer < 0:
            continue
        members = suiting(origin)
        for node in (each for each in served.assigned if each.origin == number):
            for _ in range(node.copies):
                if (member := next(members, None)) is None:
                    return None
                assigned.append(Assigned(number, member, 1, node.requests, node.gang_bundles))
    return replace(served, bought=np.zeros_like(served.bought), assigned=assigned)


def _covers(member: ClusterNode, resources: Resources) -> bool:
    free = member.free
    # A generator would take twice as long, for every node of the cluster.
    for name, units in resources.items():  # noqa: SIM110
        if free.get(name, 0) < units:
            return False
    return True
