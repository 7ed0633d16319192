"""A packing problem and a solution to it, as every solver sees them."""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from heliostat.model.prices import PRICE_SLACK
from heliostat.planner.packing.bins import Bins, Floats, Ints, Mask

# Leaving an item out costs this many of the most expensive replica.
PENALTY = 10.0
MAX_DISPLACED = 10_000.0


@dataclass(frozen=True)
class Offers:
    """What may be bought. An offer is sold by the replica, and each array is by offer."""

    price: Floats
    cost: Floats
    """What is minimised: the price, and amounts far below any price that settle ties."""
    hosts: Floats
    limit: Floats
    slots: float
    """Hosts, over all offers."""
    budget: float = math.inf
    large_only: bool = False
    """More work waits for the slots, so none is to be spent on a type that has a far larger one."""

    def after(self, bought: Floats) -> Self:
        return replace(
            self,
            limit=self.limit - bought,
            slots=self.slots - float(bought @ self.hosts),
            budget=self.budget - float(bought @ self.price),
        )

    def only(self, offers: Mask) -> Self:
        return replace(self, limit=self.limit * offers)

    def allows(self, bought: Floats) -> bool:
        rest = self.after(bought)
        within_budget = rest.budget >= min(self.budget, 0) - PRICE_SLACK
        return bool((rest.limit >= 0).all()) and rest.slots >= 0 and within_budget

    def room(self) -> Floats:
        """How many of each offer could be bought, for each offer alone."""
        room = np.minimum(self.limit, np.floor(self.slots / self.hosts))
        if self.budget < math.inf:
            afforded = (max(self.budget, 0) + PRICE_SLACK) / np.maximum(self.price, 1e-30)
            room = np.minimum(room, np.floor(afforded))
        return np.maximum(room, 0)


@dataclass(frozen=True)
class Problem:
    """Every item is wanted. Bins are in order of preference."""

    bins: Bins
    """One row for each bin. A solver needs them unloaded, which is how `part` leaves them."""
    copies: Floats
    """[bin]: how many are there already, and free of charge."""
    offer: Ints
    """[bin]: the offer that sells more, or -1."""
    per_replica: Floats
    """[bin]: how many one replica of that offer brings."""
    offers: Offers
    wanted: Floats
    """[item]"""
    required: Floats
    """[item]: the part of `wanted` that comes before all the rest."""

    def brings(self, offers: Ints) -> Floats:
        """[..., bin]: what one replica of each of `offers` adds. -1 adds nothing."""
        brings: Floats = ((offers[..., None] == self.offer) & (self.offer >= 0)) * self.per_replica
        return brings

    @cached_property
    def list_prices(self) -> Floats:
        """[bin]: its cost where it is sold by itself, and otherwise 0."""
        alone = self.per_replica == np.append(self.offers.hosts, 0)[self.offer]
        each = np.append(self.offers.cost / self.offers.hosts, 0)[self.offer]
        prices: Floats = each * (alone & (self.copies == 0))
        return prices

    @cached_property
    def penalty(self) -> float:
        """The cost of leaving one item out: more than any node that could take it."""
        return PENALTY * float(self.offers.cost[self.offer[self.offer >= 0]].max(initial=1e-3))

    @cached_property
    def required_penalty(self) -> float:
        """The same for a required item: more than all the others that it could push off a node."""
        return self.penalty * min(2 * float(self.bins.fit().sum(axis=1).max()), MAX_DISPLACED)

    def part(self, bins: Ints, items: Ints) -> "Problem":
        """The smaller problem that has only these bins and items."""
        return Problem(
            bins=self.bins.narrowed(bins, items, self.wanted[items]),
            copies=self.copies[bins],
            offer=self.offer[bins],
            per_replica=self.per_replica[bins],
            offers=self.offers,
            wanted=self.wanted[items],
            required=self.required[items],
        )

    def required_of(self, left: Floats) -> Floats:
        """How many of the items `left` are required, given that those are placed first."""
        return np.maximum(left - (self.wanted - self.required), 0)

    def objective(self, bought: Floats, left: Floats) -> Floats:
        """What is minimised, for one solution or for a row of each."""
        required_left = self.required_of(left).sum(axis=-1)
        shortfall = self.penalty * (left.sum(axis=-1) - required_left)
        total: Floats = (
            bought @ self.offers.cost + shortfall + self.required_penalty * required_left
        )
        return total


class Cut(NamedTuple):
    bin: int
    load: Floats
    times: float


class Solution:
    """Built up cut by cut. It buys replicas as its cuts need them."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.cuts: list[Cut] = []
        self.left = problem.wanted.copy()
        self.spare = problem.copies.copy()
        self.bought = np.zeros_like(problem.offers.price)

    def copy(self) -> Self:
        twin = copy(self)
        twin.cuts, twin.left = self.cuts.copy(), self.left.copy()
        twin.spare, twin.bought = self.spare.copy(), self.bought.copy()
        return twin

    @property
    def is_complete(self) -> bool:
        return not self.left.any()

    @property
    def cost(self) -> float:
        return float(self.bought @ self.problem.offers.cost)

    @property
    def objective(self) -> float:
        return float(self.problem.objective(self.bought, self.left))

    def available(self) -> Floats:
        """[bin]: how many more can be filled, for each bin alone."""
        problem = self.problem
        room = np.append(problem.offers.after(self.bought).room(), 0)
        available: Floats = self.spare + room[problem.offer] * problem.per_replica
        return available

    def repeats(self, load: Floats) -> float:
        """How many nodes with this load the items that are left would fill."""
        return float(np.floor(self.left[load > 0] / load[load > 0]).min())

    def rest(self) -> Problem:
        """What is left to do, with the same bins and items."""
        problem = self.problem
        return replace(
            problem,
            copies=self.spare,
            offers=problem.offers.after(self.bought),
            wanted=self.left,
            required=problem.required_of(self.left),
        )

    def solve_rest(self, solver: "Solver") -> None:
        """Pose what is left as a smaller problem, and add the solver's answer to it."""
        rest = self.rest()
        items, bins = np.flatnonzero(self.left), np.flatnonzero(self.available())
        bins = bins[rest.bins.narrowed(bins, items, self.left[items]).fit().any(axis=1)]
        if not len(bins):
            return
        for cut in solver(rest.part(bins, items)).cuts:
            load = np.zeros_like(self.left)
            load[items] = cut.load
            self.add(int(bins[cut.bin]), load, cut.times)

    def add(self, bin_: int, load: Floats, times: float) -> None:
        problem = self.problem
        if (short := times - self.spare[bin_]) > 0:
            offer = problem.offer[bin_]
            replicas = math.ceil(short / problem.per_replica[bin_])
            self.bought[offer] += replicas
            self.spare += problem.brings(offer) * replicas
        self.spare[bin_] -= times
        self.left -= load * times
        self.cuts.append(Cut(bin_, load, times))


Solver = Callable[[Problem], Solution]
