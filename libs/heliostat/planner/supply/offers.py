"""What the limits still allow to be launched, and what the minimums require."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from heliostat.model.demand import PlacementGroup, Strategy
from heliostat.model.prices import Prices, is_plain
from heliostat.model.resources import Resources, Shape, amount_of, to_shape, total
from heliostat.model.spec import MAX_HOSTS_PER_PLAN, ClusterSpec, NodeType
from heliostat.planner.packing.bins import Floats
from heliostat.planner.packing.problem import Offers
from heliostat.planner.supply.capacity import ClusterNode, counted_by_type, unmanaged_by_type

# At equal price a higher priority wins, and then fewer nodes. Both are shares of a price.
PRIORITY_STEP = 1e-5
PER_HOST = 1e-7
# The most that keeping a PACK group on fewer nodes may add to a price, as a share of it.
SPLIT_SURCHARGE = 0.005


@dataclass(frozen=True)
class PurchaseLimits:
    """The terms on which nodes are bought in this round."""

    spec: ClusterSpec
    prices: Prices
    backing_off: Mapping[str, str]
    """The types that must not be launched yet, each with the cause."""
    undersized: Mapping[str, str]
    """The types that `spec` has at less than their declared size, each with the cause."""
    unbilled: frozenset[str] = frozenset()
    """Members that stay for a minimum although they are stalled without a host."""

    @property
    def spares_accelerators(self) -> bool:
        """An estimate is too rough to justify an accelerator for work that does not need one."""
        launchable = [each for each in self.spec.node_types.values() if each.max_workers]
        return bool(self.prices.estimated) and not all(map(is_plain, launchable))

    def spending(self, members: list[ClusterNode]) -> float:
        """What the workers among `members` cost an hour."""
        return math.fsum(
            self.prices.of(m.node_type, m.total)
            for m in members
            if m.is_worker and m.id not in self.unbilled
        )


def offers_within(terms: PurchaseLimits, members: list[ClusterNode]) -> Offers:
    """One offer for each node type, in the spec's order."""
    spec, workers = terms.spec, counted_by_type(terms.spec, members)
    node_types = list(spec.node_types.values())
    limits = [
        0 if each.name in terms.backing_off else each.max_workers - workers[each.name]
        for each in node_types
    ]
    hosts = np.array([each.hosts_per_replica for each in node_types], dtype=float)
    price = np.array([terms.prices.per_host[each.name] for each in node_types]) * hosts
    priorities = sorted({each.priority for each in node_types if each.max_workers}, reverse=True)
    rank = np.array([sum(other > each.priority for other in priorities) for each in node_types])
    rank = rank + _twins_before(node_types, price) / max(len(node_types), 1)
    least = min((each for each in price if each > 0), default=1.0)
    cap = spec.policy.max_price_per_hour
    return Offers(
        price=price,
        cost=price + np.maximum(price, least) * PRIORITY_STEP * rank + least * PER_HOST * hosts,
        hosts=hosts,
        limit=np.floor(np.clip(limits, 0, MAX_HOSTS_PER_PLAN) / hosts),
        slots=min(max(spec.max_workers - workers.total(), 0), MAX_HOSTS_PER_PLAN),
        budget=math.inf if cap is None else cap - terms.spending(members),
    )


def _twins_before(node_types: list[NodeType], price: Floats) -> Floats:
    """[offer]: how many earlier types have its size and price. The first of such twins wins."""
    seen: Counter[object] = Counter()
    before = np.zeros_like(price)
    for offer, each in enumerate(node_types):
        key = to_shape(each.resources), price[offer]
        before[offer] = seen[key]
        seen[key] += bool(each.max_workers)
    return before


def favouring_whole_groups(
    market: Offers, spec: ClusterSpec, gangs: Sequence[PlacementGroup]
) -> Offers:
    """Make a type a little dearer, the less of a PACK group one of its hosts holds.

    A group starts when the slowest of its nodes has booted, and the others are billed meanwhile.
    """
    groups = {g.bundles for g in gangs if g.strategy is Strategy.PACK and len(g.bundles) > 1}
    node_types = spec.node_types.values()
    # The surcharge would outweigh the operator's priorities.
    if not groups or len({each.priority for each in node_types if each.max_workers}) > 1:
        return market
    held = np.ones_like(market.cost)
    for bundles in groups:
        shapes = {bundle.shape for bundle in bundles}
        whole = to_shape(total(dict(bundle.shape) for bundle in bundles))
        for offer, node_type in enumerate(node_types):
            if any(_share(node_type.resources, shape) == 1 for shape in shapes):
                held[offer] = min(held[offer], _share(node_type.resources, whole))
    return replace(market, cost=market.cost * (1 + SPLIT_SURCHARGE * (1 - held)))


def _share(resources: Resources, shape: Shape) -> float:
    """How much of `shape` they cover, up to 1."""
    return min([1.0, *(amount_of(resources, name) / units for name, units in shape)])


def short_of_minimums(spec: ClusterSpec, members: list[ClusterNode]) -> Floats:
    """[offer]: the replicas that would bring each type to its minimum."""
    serving = Counter([member.node_type for member in members if member.is_serving])
    serving += unmanaged_by_type(spec, members)
    node_types = spec.node_types.values()
    short = [max(each.min_workers - serving[each.name], 0) for each in node_types]
    replicas: Floats = np.ceil(np.divide(short, [each.hosts_per_replica for each in node_types]))
    return replicas


def within_limits(wanted: Floats, market: Offers) -> Floats:
    """As much of `wanted` [offer] as the maximums allow. A minimum is not held to the budget."""
    replicas, slots = np.minimum(wanted, market.limit), market.slots
    for offer in np.flatnonzero(replicas):
        replicas[offer] = min(replicas[offer], slots // market.hosts[offer])
        slots -= replicas[offer] * market.hosts[offer]
    return replicas
