"""Packs some demand once: on the room that given nodes have, and on new nodes within the limits."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, repeat
from typing import NamedTuple

import numpy as np

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import NO_GROUP, Bundle, Demand, DemandKey, Request
from heliostat.model.prices import Prices
from heliostat.model.resources import DEVICE_RESOURCES, UNIT, Resources, amount_of, belongs_to_group
from heliostat.model.spec import NodeType
from heliostat.planner.demand.items import Avoided, DemandItems, on_devices
from heliostat.planner.packing.greedy import greedy
from heliostat.planner.packing.solve import solve
from heliostat.planner.scale_up.assignment import Assigned, assign, unplaced
from heliostat.planner.scale_up.locality import locate
from heliostat.planner.scale_up.matrices import make_matrices
from heliostat.planner.scale_up.placement_groups import place_workload
from heliostat.planner.scale_up.preferences import Packer
from heliostat.planner.supply.headcount import Headcount
from heliostat.planner.supply.node_fit import fit_on_type
from heliostat.planner.supply.node_types import hosts_of
from heliostat.planner.supply.offers import PurchaseLimits, favouring_whole_groups, offers_within


class Load(NamedTuple):
    """What one node is to hold."""

    requests: tuple[tuple[int, int], ...] = ()
    """Pairs of a request's index and a count."""
    gang_bundles: tuple[tuple[int, int], ...] = ()
    """Pairs of a placement group's index and the index of its bundle."""

    def plus(self, other: "Load") -> "Load":
        return Load(self.requests + other.requests, self.gang_bundles + other.gang_bundles)

    def bundles(self, demand: Demand) -> Iterator[tuple[Bundle, int]]:
        yield from ((demand.requests[index].bundle, count) for index, count in self.requests)
        yield from ((demand.gangs[gang].bundles[index], 1) for gang, index in self.gang_bundles)


NO_LOAD = Load()


class NewReplicas(NamedTuple):
    """Equal replicas to launch."""

    node_type: NodeType
    hosts: tuple[tuple[Resources, Load], ...]
    """Those of one replica. The first host comes first."""
    copies: int

    @property
    def host_count(self) -> int:
        return len(self.hosts) * self.copies


@dataclass
class Purchase:
    left: Demand
    """What found no room. Each entry keeps its index."""
    loads: dict[str, Load] = field(default_factory=dict)
    """By id, for the nodes that exist or are on their way."""
    replicas: list[NewReplicas] = field(default_factory=list)
    homeless: set[int] = field(default_factory=set)
    """The placement groups among `left` whose locality requirement cannot be met."""

    def rank(self, terms: PurchaseLimits) -> tuple[int, int, float]:
        """Of two purchases for the same demand, the one with the lower rank is better."""
        return *count_of(self.left), round(price_of(self.replicas, terms.prices), 9)


def price_of(replicas: Iterable[NewReplicas], prices: Prices) -> float:
    return sum(prices.per_host[each.node_type.name] * each.host_count for each in replicas)


def count_of(demand: Demand) -> tuple[int, int]:
    """The placement groups, and the tasks and actors."""
    return sum(bool(each.bundles) for each in demand.gangs), sum(x.copies for x in demand.requests)


def purchase(
    terms: PurchaseLimits,
    count: Headcount,
    nodes: list[ClusterNode],
    demand: Demand,
    avoided: Avoided,
    *,
    by_total: bool = False,
) -> Purchase:
    """With `by_total`, each node's whole size is room, whatever runs on it."""
    spec = terms.spec
    if not demand.has_work or not (nodes or demand.gangs or _may_launch(terms, count, demand)):
        return Purchase(demand.only(lambda key: not _is_for_a_group(key)))
    offers = favouring_whole_groups(offers_within(terms, count), spec, demand.gangs)
    gangs, homeless = locate(terms, nodes, demand.gangs, avoided, offers)
    items = DemandItems(demand.requests, gangs, nodes, avoided)
    refused, left, assigned, replicas = set(homeless), Counter[int](), [], []
    if items.items:
        matrices = make_matrices(spec, nodes, items, offers, by_total=by_total)
        well, quickly = Packer(terms, matrices, solve), Packer(terms, matrices, greedy)
        packed = place_workload(matrices.layout, items, well, quickly)
        assigned = assign(matrices, items, packed)
        left = unplaced(items, assigned)
        for kind, admitted in zip(items.kinds, packed.admitted, strict=True):
            refused.update(kind.gangs[admitted:])
        node_types = list(spec.node_types.values())
        for offer in np.flatnonzero(packed.layout.bought).tolist():
            kinds = (n for n, origin in enumerate(matrices.origins) if origin.offer == offer)
            loads = [
                [(_load_of(each), each.copies) for each in assigned if each.origin == kind]
                for kind in kinds
            ]
            replicas += new_replicas(node_types[offer], int(packed.layout.bought[offer]), loads)
    return Purchase(
        Demand(
            tuple(Request(each.bundle, left[n]) for n, each in enumerate(demand.requests)),
            tuple(each if n in refused else NO_GROUP for n, each in enumerate(demand.gangs)),
        ),
        {x.existing.id: _load_of(x) for x in assigned if x.existing},
        replicas,
        set(homeless),
    )


def _may_launch(terms: PurchaseLimits, count: Headcount, demand: Demand) -> bool:
    """A quick test that spares a full cluster the packing of its queue in every round."""
    bundles, types = demand.bundles(), terms.spec.node_types.values()
    with_room = (t for t in types if min(t.max_workers - count.of(t.name), count.slots) > 0)
    return any(fit_on_type(bundle, each) for each in with_room for bundle in bundles)


def _is_for_a_group(key: DemandKey) -> bool:
    return isinstance(key, Bundle) and any(belongs_to_group(name) for name, _ in key.shape)


def _load_of(node: Assigned) -> Load:
    return Load(tuple(node.requests), tuple(node.gang_bundles))


def new_replicas(
    node_type: NodeType, count: int, loads: Sequence[Sequence[tuple[Load, int]]] = ((), ())
) -> list[NewReplicas]:
    """`loads` has, for each kind of host that `hosts_of` names, loads and how many hosts get each.

    The other hosts stay empty.
    """
    kinds = list(zip(hosts_of(node_type), loads, strict=False))
    if node_type.hosts_per_replica == 1:
        [((size, _), given)] = kinds
        every = [*given, (NO_LOAD, count - sum(copies for _, copies in given))]
        return [NewReplicas(node_type, ((size, load),), copies) for load, copies in every if copies]
    queues = [
        (size, hosts, chain((load for load, n in given for _ in range(n)), repeat(NO_LOAD)))
        for (size, hosts), given in kinds
    ]
    return [
        NewReplicas(
            node_type, tuple((size, x) for size, n, queue in queues for x in islice(queue, n)), 1
        )
        for _ in range(count)
    ]


def room_after(room: Resources, load: Load, demand: Demand) -> Resources:
    """What is left of `room`. Of devices that are partly used, only the emptiest counts."""
    left = dict(room)
    shares: dict[str, list[int]] = {}
    for bundle, count in load.bundles(demand):
        for name, units in bundle.shape:
            left[name] = max(amount_of(left, name) - units * count, 0)
            if name in DEVICE_RESOURCES and units % UNIT:
                shares.setdefault(name, [-room[name] % UNIT]).extend([units] * count)
    for name, amounts in shares.items():
        stranded = on_devices(amounts) - sum(amounts)
        left[name] = max(left[name] - stranded, 0)
    return left


def less(demand: Demand, loads: Iterable[Load]) -> Demand:
    """`demand` without what `loads` hold. They must hold whole placement groups."""
    placed, gangs = Counter[int](), set[int]()
    for load in loads:
        for index, count in load.requests:
            placed[index] += count
        gangs.update(gang for gang, _ in load.gang_bundles)
    return replace(
        demand,
        requests=tuple(
            Request(b, copies - placed[n]) for n, (b, copies) in enumerate(demand.requests)
        ),
        gangs=tuple(NO_GROUP if n in gangs else each for n, each in enumerate(demand.gangs)),
    )


def held_by(demand: Demand, loads: Iterable[Load]) -> Demand:
    """The part of `demand` that `loads` hold, with all of each placement group that they touch."""
    rest = less(demand, loads)
    requests = zip(demand.requests, rest.requests, strict=True)
    return Demand(
        tuple(Request(each.bundle, each.copies - left.copies) for each, left in requests),
        tuple(
            NO_GROUP if left.bundles else x
            for x, left in zip(demand.gangs, rest.gangs, strict=True)
        ),
    )
