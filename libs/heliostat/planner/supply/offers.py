"""What the limits still allow to be launched, and what the minimums require."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce

import numpy as np

from heliostat.model.demand import PlacementGroup, Strategy
from heliostat.model.prices import Prices
from heliostat.model.resources import Shape, amount_of, to_shape, total
from heliostat.model.spec import MAX_HOSTS_PER_PLAN, ClusterSpec, NodeType
from heliostat.planner.packing.bins import Floats
from heliostat.planner.packing.problem import Offers
from heliostat.planner.supply.headcount import Headcount

# At equal price a higher priority wins, and then fewer nodes. Both are shares of a price.
PRIORITY_STEP = 1e-5
PER_HOST = 1e-7
# The most that keeping a PACK group on fewer nodes may add to a price, as a share of it.
SPLIT_SURCHARGE = 0.005


@dataclass(frozen=True)
class PurchaseLimits:
    """The terms on which nodes are bought in one pass."""

    spec: ClusterSpec
    prices: Prices
    backing_off: Mapping[str, str]
    """The types that must not be launched yet, each with the cause."""
    spares_accelerators: bool = True
    """No accelerator node is bought for work that fits a node type without accelerators."""
    has_waited: bool = False
    """All such work has waited long enough, so a better use of a full cluster may overrule that."""
    excluded: frozenset[str] = frozenset()
    """Other types that this pass does not launch."""


def offers_within(terms: PurchaseLimits, count: Headcount) -> Offers:
    """One offer for each node type, in the spec's order."""
    node_types = list(terms.spec.node_types.values())
    closed = terms.excluded.union(terms.backing_off)
    limits = [0 if t.name in closed else t.max_workers - count.of(t.name) for t in node_types]
    hosts = np.array([each.hosts_per_replica for each in node_types], dtype=float)
    price = np.array([terms.prices.per_host[each.name] for each in node_types]) * hosts
    priorities = sorted({each.priority for each in node_types if each.max_workers}, reverse=True)
    rank = np.array([sum(other > each.priority for other in priorities) for each in node_types])
    rank = rank + _twins_before(node_types, price) / max(len(node_types), 1)
    least = min((each for each in price if each > 0), default=1.0)
    return Offers(
        price=price,
        cost=price + np.maximum(price, least) * PRIORITY_STEP * rank + least * PER_HOST * hosts,
        hosts=hosts,
        limit=np.floor(np.clip(limits, 0, MAX_HOSTS_PER_PLAN) / hosts),
        slots=min(max(count.slots, 0), MAX_HOSTS_PER_PLAN),
        budget=count.budget,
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
    offers: Offers, spec: ClusterSpec, gangs: Sequence[PlacementGroup]
) -> Offers:
    """Make a type a little more expensive, the less of a PACK group one of its hosts holds.

    A group starts when the slowest of its nodes has booted, and the others are billed meanwhile.
    """
    groups = {g.bundles for g in gangs if g.strategy is Strategy.PACK and len(g.bundles) > 1}
    node_types = spec.node_types.values()
    # The surcharge would outweigh the operator's priorities.
    if not groups or len({each.priority for each in node_types if each.max_workers}) > 1:
        return offers
    held = np.ones_like(offers.cost)

    @cache
    def amounts(name: str) -> Floats:
        return np.array([amount_of(each.resources, name) for each in node_types], dtype=float)

    @cache
    def share(shape: Shape) -> Floats:
        """[offer]: how much of `shape` one host covers, up to 1."""
        return reduce(np.minimum, (amounts(name) / n for name, n in shape), np.ones_like(held))

    for bundles in groups:
        holds_one = reduce(np.maximum, (share(bundle.shape) for bundle in bundles)) == 1
        whole = to_shape(total(dict(bundle.shape) for bundle in bundles))
        np.minimum(held, share(whole), out=held, where=holds_one)
    return replace(offers, cost=offers.cost * (1 + SPLIT_SURCHARGE * (1 - held)))


def for_minimums(spec: ClusterSpec, count: Headcount, offers: Offers) -> Floats:
    """[offer]: the replicas that bring each type to its minimum, as far as the maximums allow.

    A minimum is not held to the spending cap.
    """
    types = spec.node_types.values()
    short = [max(t.min_workers - count.serving[t.name] - count.unmanaged[t.name], 0) for t in types]
    replicas: Floats = np.minimum(np.ceil(short / offers.hosts), offers.limit)
    slots = offers.slots
    for offer in np.flatnonzero(replicas):
        replicas[offer] = min(replicas[offer], slots // offers.hosts[offer])
        slots -= replicas[offer] * offers.hosts[offer]
    return replicas
