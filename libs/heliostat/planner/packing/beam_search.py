"""From a fractional mix to whole nodes: take most of it as it is, and search for the rest.

The search adds one node a step to many partial plans at once. A plan's *waste* is what its nodes
are worth beyond what they hold, by the mix's dual values, and is what it will cost over the mix.
"""

from dataclasses import dataclass

import numpy as np

from heliostat.model.prices import PRICE_SLACK
from heliostat.planner.packing.arrays import first_of_each, ranks_within
from heliostat.planner.packing.bins import Floats, Ints
from heliostat.planner.packing.column_generation import Mix
from heliostat.planner.packing.greedy import fill
from heliostat.planner.packing.problem import Problem, Solution

# Each partial plan tries the best pattern of each of its MAX_BINS best bins, and this many more.
EXTRA_MOVES = 12
EXTRA_STEPS = 6
MAX_BINS = 24


@dataclass(frozen=True)
class _Plans:
    """One row for each partial plan."""

    left: Floats
    spare: Floats
    bought: Floats
    waste: Floats
    parent: Ints
    bin: Ints
    load: Floats

    def take(self, rows: Ints) -> "_Plans":
        return _Plans(*(array[rows] for array in vars(self).values()))


def whole_part(problem: Problem, mix: Mix, given_back: int) -> Solution:
    """The mix rounded down, less `given_back` nodes of each pattern that is bought."""
    solution = Solution(problem)
    for pattern in np.flatnonzero(mix.times > 0.5).tolist():
        bin_, load = int(mix.bin_numbers[pattern]), mix.loads[pattern]
        times = np.floor(mix.times[pattern] + 1e-6) - given_back * (problem.offer[bin_] >= 0)
        if times > solution.spare[bin_]:
            times = min(times, solution.available()[bin_])
        # A pattern may hold more of an item than is still wanted.
        while times > 0 and (load := np.minimum(load, solution.left)).any():
            repeats = min(times, solution.repeats(load))
            solution.add(bin_, load, repeats)
            times -= repeats
    return solution


def finish(start: Solution, mix: Mix, width: int, to_beat: float, enough: float) -> Solution | None:
    """The best completion of `start` that is found, if its objective is below `to_beat`.

    The search ends early once it is within `enough` of the mix.
    """
    problem = start.problem
    search = _Search(start, mix, to_beat - mix.objective)
    none = np.zeros(1, dtype=np.intp)
    plans = _Plans(
        start.left[None],
        start.spare[None],
        start.bought[None],
        np.zeros(1),
        none,
        none,
        start.left[None],
    )
    nodes = mix.times.sum() - sum(cut.times for cut in start.cuts)
    trail: list[_Plans] = []
    best: tuple[int, _Plans] | None = None
    fallback = start if start.objective < to_beat else None
    to_beat = min(to_beat, start.objective)
    for _ in range(int(1.5 * nodes) + EXTRA_STEPS):
        most_waste = to_beat - mix.objective
        if most_waste <= enough or (grown := search.grow(plans, most_waste)) is None:
            break
        objectives = problem.objective(grown.bought, grown.left)
        row = int(objectives.argmin())
        if objectives[row] < to_beat:
            best, to_beat = (len(trail), grown.take(np.array([row]))), objectives[row]
        plans = search.select(grown, width, to_beat - mix.objective)
        trail.append(plans)
    if best is None:
        return fallback
    depth, last = best
    moves, row = [(last.bin[0], last.load[0])], last.parent[0]
    for level in reversed(trail[:depth]):
        moves.append((level.bin[row], level.load[row]))
        row = level.parent[row]
    solution = start.copy()
    for bin_, load in reversed(moves):
        solution.add(int(bin_), load, 1)
    return solution


class _Search:
    def __init__(self, start: Solution, mix: Mix, most_waste: float) -> None:
        self._problem = problem = start.problem
        self._mix = mix
        waste = mix.bin_values[mix.bin_numbers] - mix.loads @ mix.values
        promising = np.isin(mix.bin_numbers, mix.bin_numbers[waste < most_waste]) | (
            start.spare[mix.bin_numbers] > 0
        )
        usable = np.flatnonzero(promising & (start.available()[mix.bin_numbers] > 0))
        usable = usable[np.argsort(mix.bin_numbers[usable], kind="stable")]
        self._bins, self._loads = mix.bin_numbers[usable], mix.loads[usable]
        _, self._first, self._group = np.unique(self._bins, return_index=True, return_inverse=True)
        self._holds = (problem.bins.fit() > 0).astype(float)
        # Items that the mix leaves out need not be placed. Of the rest, the costliest goes first.
        served = mix.times @ mix.loads >= problem.wanted - 1e-6
        self._urgency = np.where(served, 1 + np.argsort(np.argsort(mix.values, kind="stable")), 0)
        self._nudge = np.arange(len(usable)) * 1e-12 * mix.bin_values.max()

    def grow(self, plans: _Plans, most_waste: float) -> _Plans | None:
        problem, mix = self._problem, self._mix
        if not len(plans.left) or not len(self._bins):
            return None
        parents, patterns = self._moves(plans, most_waste)
        if not len(parents):
            return None
        bin_numbers, left = self._bins[patterns], plans.left[parents]
        bins = problem.bins.take(bin_numbers)
        bins.put_loads(np.minimum(self._loads[patterns], left))
        fill(bins, mix.values, left)
        loads = bins.load
        if len(bins.rules.device_items):
            loads = problem.bins.take(bin_numbers).put_loads(loads)
        rows = np.arange(len(bin_numbers))
        spare, bought = plans.spare[parents], plans.bought[parents]
        buying = spare[rows, bin_numbers] == 0
        offers = np.where(buying, problem.offer[bin_numbers], -1)
        spare += problem.brings(offers)
        spare[rows, bin_numbers] -= 1
        bought[rows[buying], offers[buying]] += 1
        waste = plans.waste[parents] + mix.bin_values[bin_numbers] - loads @ mix.values
        return _Plans(left - loads, spare, bought, waste, parents, bin_numbers, loads)

    def select(self, plans: _Plans, width: int, most_waste: float) -> _Plans:
        """The least wasteful at each stage of progress, since the last node decides the outcome."""
        rows = np.flatnonzero((plans.waste < most_waste) & plans.left.any(axis=1))
        rows = rows[np.argsort(plans.waste[rows], kind="stable")]
        rows = rows[first_of_each(plans.left[rows])]
        if len(rows) > width:
            to_do = plans.left[rows] @ self._mix.values
            stage = ((to_do - to_do.min()) * (width / 2) / (np.ptp(to_do) or 1)).astype(np.intp)
            rank = ranks_within(stage, plans.waste[rows])
            rows = rows[np.lexsort((plans.waste[rows], rank))[:width]]
        return plans.take(rows)

    def _moves(self, plans: _Plans, most_waste: float) -> tuple[Ints, Ints]:
        problem, mix, offers = self._problem, self._mix, self._problem.offers
        # Room that is paid for is used first. Then each node must take the most urgent item, so
        # that no plan looks good by putting a wasteful node off.
        free = (plans.spare > 0) & ((plans.left > 0) @ self._holds.T > 0)
        has_free = free.any(axis=1, keepdims=True)
        for_sale = (
            (plans.bought < offers.limit)
            & ((plans.bought @ offers.hosts)[:, None] + offers.hosts <= offers.slots)
            & (
                (plans.bought @ offers.price)[:, None] + offers.price
                <= max(offers.budget, 0) + PRICE_SLACK
            )
        )
        numbers = problem.offer[self._bins]
        urgency = (plans.left > 0) * self._urgency
        takes_urgent = (self._loads.T[urgency.argmax(axis=1)] > 0) | ~urgency.any(
            axis=1, keepdims=True
        )
        buyable = for_sale[:, numbers] & (numbers >= 0)
        urgent = buyable & takes_urgent
        buyable = np.where(urgent.any(axis=1, keepdims=True), urgent, buyable)
        allowed = np.where(has_free, self._bins == free.argmax(axis=1)[:, None], buyable)
        room = most_waste - plans.waste + plans.left @ mix.values
        allowed &= mix.bin_values[self._bins] < room[:, None]
        held = np.minimum(self._loads, plans.left[:, None, :])
        allowed &= held.any(axis=2)
        waste = np.where(
            allowed, mix.bin_values[self._bins] - held @ mix.values + self._nudge, np.inf
        )
        best = np.minimum.reduceat(waste, self._first, axis=1)
        if best.shape[1] > MAX_BINS:
            share = best / np.maximum(mix.bin_values[self._bins[self._first]], 1e-12)
            best[share > np.partition(share, MAX_BINS, axis=1)[:, MAX_BINS, None]] = -np.inf
        nth = min(EXTRA_MOVES, waste.shape[1] - 1)
        bar = np.partition(waste, nth, axis=1)[:, nth, None]
        parents, patterns = np.nonzero(allowed & ((waste == best[:, self._group]) | (waste <= bar)))
        return parents, patterns
