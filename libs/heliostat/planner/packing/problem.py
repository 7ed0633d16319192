"""A packing problem and a solution to it, as every solver sees them."""

import math
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from heliostat.planner.packing.rooms import Floats, Ints, Mask, Rooms

# Forgives rounding when prices are added up against a budget.
PRICE_SLACK = 1e-9


@dataclass(frozen=True)
class Market:
    """What may be bought. An offer is sold by the replica, and each array is by offer."""

    price: Floats
    cost: Floats
    """What is minimised: the price, and amounts far below any price that settle ties."""
    hosts: Floats
    limit: Floats
    slots: float
    """Hosts, over all offers."""
    budget: float = math.inf

    def after(self, bought: Floats) -> Self:
        return replace(
            self,
            limit=self.limit - bought,
            slots=self.slots - float(bought @ self.hosts),
            budget=self.budget - float(bought @ self.price),
        )

    def only(self, offers: Mask) -> Self:
        return replace(self, limit=self.limit * offers)

    def room(self) -> Floats:
        """How many of each offer could be bought, for each offer alone."""
        room = np.minimum(self.limit, np.floor(self.slots / self.hosts))
        if self.budget < math.inf:
            afforded = (max(self.budget, 0) + PRICE_SLACK) / np.maximum(self.price, 1e-30)
            room = np.minimum(room, np.floor(afforded))
        return np.maximum(room, 0)


@dataclass(frozen=True)
class Problem:
    """Something fits in every bin, and every item is wanted. Bins are in order of preference."""

    rooms: Rooms
    """One unloaded row for each bin."""
    copies: Floats
    """[bin]: how many are there already, and free of charge."""
    offer: Ints
    """[bin]: the offer that sells more, or -1."""
    per_replica: Floats
    """[bin]: how many one replica of that offer brings."""
    market: Market
    wanted: Floats
    """[item]"""
    required: Floats
    """[item]: the part of `wanted` that comes before all the rest."""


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
        self.bought = np.zeros_like(problem.market.price)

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
        return float(self.bought @ self.problem.market.cost)

    def available(self) -> Floats:
        """[bin]: how many more can be filled, for each bin alone."""
        problem = self.problem
        room = np.append(problem.market.after(self.bought).room(), 0)
        available: Floats = self.spare + room[problem.offer] * problem.per_replica
        return available

    def add(self, bin_: int, load: Floats, times: float) -> None:
        problem = self.problem
        if (short := times - self.spare[bin_]) > 0:
            offer = problem.offer[bin_]
            replicas = math.ceil(short / problem.per_replica[bin_])
            self.bought[offer] += replicas
            self.spare += (problem.offer == offer) * problem.per_replica * replicas
        self.spare[bin_] -= times
        self.left -= load * times
        self.cuts.append(Cut(bin_, load, times))
