"""What to launch, beside a given set of members, for the minimums, the demand and the floor."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from heliostat.model.demand import Demand
from heliostat.model.spec import ClusterSpec
from heliostat.planner.demand.items import Avoided, DemandItems
from heliostat.planner.packing.bins import Floats
from heliostat.planner.packing.greedy import greedy
from heliostat.planner.packing.problem import Offers
from heliostat.planner.packing.solve import solve
from heliostat.planner.scale_up.assignment import Assigned, assign, unplaced
from heliostat.planner.scale_up.locality import locate
from heliostat.planner.scale_up.matrices import NodeClass, make_matrices
from heliostat.planner.scale_up.placement_groups import place_workload
from heliostat.planner.scale_up.preferences import Packer
from heliostat.planner.scale_up.rate_limit import hold_back
from heliostat.planner.supply.capacity import ClusterNode
from heliostat.planner.supply.offers import (
    PurchaseLimits,
    favouring_whole_groups,
    offers_within,
    short_of_minimums,
    within_limits,
)


@dataclass(frozen=True)
class Allocation:
    """One workload, packed."""

    workload: DemandItems
    bought: Floats
    """[offer]: the replicas launched for it."""
    origins: list[NodeClass] = field(default_factory=list)
    assigned: list[Assigned] = field(default_factory=list)
    refused_gangs: list[tuple[int, int]] = field(default_factory=list)
    """Pairs of a gang's index and its kind."""
    unplaced: Counter[int] = field(default_factory=Counter)
    """By request: how many there is no room for within the limits."""
    held_back: Counter[int] = field(default_factory=Counter)
    """By request: how many wait only for `upscaling_speed`."""


@dataclass(frozen=True)
class Purchase:
    minimums: Floats
    """[offer]"""
    below_minimums: float
    """Replicas that the minimums ask for and the maximums leave no room for."""
    demand: Allocation
    floor: Allocation
    homeless_gangs: list[int]
    """Those whose locality requirement cannot be met."""
    offer_prices: Floats

    @property
    def replicas(self) -> Floats:
        """[offer]"""
        return self.minimums + self.demand.bought + self.floor.bought

    def hosts(self, spec: ClusterSpec) -> Counter[str]:
        """What is launched, by node type."""
        pairs = zip(spec.node_types.values(), self.replicas.tolist(), strict=True)
        return Counter({each.name: int(count) * each.hosts_per_replica for each, count in pairs})

    def without_launches(self) -> "Purchase":
        """Only what it puts on members."""
        none = np.zeros_like(self.minimums)
        demand, floor = (
            replace(each, bought=none, assigned=[node for node in each.assigned if node.member])
            for each in (self.demand, self.floor)
        )
        return replace(self, minimums=none, demand=demand, floor=floor)

    @property
    def price_per_hour(self) -> float:
        return float(self.replicas @ self.offer_prices)

    @property
    def shortfall(self) -> tuple[float, ...]:
        """What the limits leave out, the most important first."""
        gangs = len(self.demand.refused_gangs) + len(self.homeless_gangs)
        return self.below_minimums, gangs, self.demand.unplaced.total(), self.floor.unplaced.total()


def purchase(
    terms: PurchaseLimits, members: list[ClusterNode], demand: Demand, doubts: Avoided
) -> Purchase:
    market = favouring_whole_groups(offers_within(terms, members), terms.spec, demand.gangs)
    short = short_of_minimums(terms.spec, members)
    minimums = within_limits(short, market)
    gangs, homeless = locate(terms, members, demand.gangs, doubts, market.after(minimums), minimums)
    pending = DemandItems(demand.requests, gangs, members, doubts)
    floor = DemandItems(demand.floor, (), members, {})

    def serve(workload: DemandItems, earlier: Allocation | None) -> Allocation:
        ordered = minimums + earlier.bought if earlier else minimums
        return _serve(terms, members, workload, market, ordered, is_floor=workload is floor)

    def together(served: Allocation, covered: Allocation) -> Purchase:
        below = float((short - minimums).sum())
        return Purchase(minimums, below, served, covered, homeless, market.price)

    # The floor is on total capacity, so every node counts towards it, the new ones included.
    served = serve(pending, None)
    best = together(served, serve(floor, served))
    if served.bought.any() and best.floor.bought.any():
        # The nodes that the floor needs anyway may hold the demand too.
        covered = serve(floor, None)
        other = together(serve(pending, covered), covered)
        best = min(best, other, key=lambda each: (each.shortfall, each.price_per_hour))
    return best


def _serve(
    terms: PurchaseLimits,
    members: list[ClusterNode],
    workload: DemandItems,
    market: Offers,
    ordered: Floats,
    *,
    is_floor: bool,
) -> Allocation:
    if not workload.items:
        return Allocation(workload, np.zeros_like(ordered))
    spec = terms.spec
    matrices = make_matrices(
        spec, members, workload, market.after(ordered), ordered, by_total=is_floor
    )
    well, quickly = Packer(terms, matrices, solve), Packer(terms, matrices, greedy)
    packed = place_workload(matrices.layout, workload, well, quickly)
    assigned = assign(matrices, workload, packed)
    left, bought, held_back = unplaced(workload, assigned), packed.layout.bought, Counter[int]()
    if not is_floor:
        bought = bought - hold_back(spec, members, matrices, assigned, ordered, bought)
        held_back = unplaced(workload, assigned) - left
    refused = [
        (gang, number)
        for number, kind in enumerate(workload.kinds)
        for gang in kind.gangs[packed.admitted[number] :]
    ]
    return Allocation(
        workload, bought, matrices.origins, assigned, sorted(refused), left, held_back
    )
