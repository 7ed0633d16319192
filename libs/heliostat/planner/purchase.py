"""What to launch, beside a given set of members, for the minimums, the demand and the floor."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from heliostat.model.demand import Demand
from heliostat.model.spec import ClusterSpec
from heliostat.planner.assignment import Assigned, assign, unplaced
from heliostat.planner.board import make_board
from heliostat.planner.census import Member
from heliostat.planner.gangs import place_workload
from heliostat.planner.market import for_minimums
from heliostat.planner.pace import hold_back
from heliostat.planner.packing.greedy import greedy
from heliostat.planner.packing.layout import Layout
from heliostat.planner.packing.problem import Market
from heliostat.planner.packing.rooms import Floats
from heliostat.planner.workload import Workload


@dataclass(frozen=True)
class Served:
    """One workload, packed."""

    workload: Workload
    bought: Floats
    """[offer]: the replicas launched for it."""
    offers: list[int]
    """[origin]: the offer of each origin that `assigned` names, or -1."""
    assigned: list[Assigned]
    refused_gangs: list[tuple[int, int]]
    """Pairs of a gang's index and its kind."""
    unplaced: Counter[int]
    """By request: how many there is no room for within the limits."""
    held_back: Counter[int]
    """By request: how many wait only for `upscaling_speed`."""


@dataclass(frozen=True)
class Purchase:
    minimums: Floats
    """[offer]"""
    demand: Served
    floor: Served

    @property
    def replicas(self) -> Floats:
        """[offer]"""
        return self.minimums + self.demand.bought + self.floor.bought


def purchase(spec: ClusterSpec, members: list[Member], demand: Demand, market: Market) -> Purchase:
    minimums = for_minimums(spec, members, market)
    pending = Workload(demand.requests, demand.gangs, members)
    served = _serve(spec, members, pending, market, minimums, is_floor=False)
    # The floor is on total capacity, so every node counts towards it, the new ones included.
    floor = Workload(demand.floor, (), members)
    ordered = minimums + served.bought
    return Purchase(minimums, served, _serve(spec, members, floor, market, ordered, is_floor=True))


def _serve(
    spec: ClusterSpec,
    members: list[Member],
    workload: Workload,
    market: Market,
    ordered: Floats,
    *,
    is_floor: bool,
) -> Served:
    if not workload.items:
        return Served(workload, np.zeros_like(ordered), [], [], [], Counter(), Counter())
    board = make_board(spec, members, workload, market.after(ordered), ordered, by_total=is_floor)

    def pack(layout: Layout, wanted: Floats, required: Floats) -> Layout:
        return layout.packed(wanted, required, greedy)

    packed = place_workload(board.layout, workload, pack, pack)
    assigned = assign(board, workload, packed)
    left, bought, held_back = unplaced(workload, assigned), packed.layout.bought, Counter[int]()
    if not is_floor:
        bought = bought - hold_back(spec, members, board, assigned, ordered, bought)
        held_back = unplaced(workload, assigned) - left
    refused = [
        (gang, number)
        for number, kind in enumerate(workload.kinds)
        for gang in kind.gangs[packed.admitted[number] :]
    ]
    offers = [origin.offer for origin in board.origins]
    return Served(workload, bought, offers, assigned, sorted(refused), left, held_back)
