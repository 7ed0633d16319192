"""Buy, again and again, the node whose load is worth the most for its price."""

import numpy as np

from heliostat.planner.packing.bins import Bins, Floats
from heliostat.planner.packing.first_fit import first_fit
from heliostat.planner.packing.problem import Problem, Solution


def greedy(problem: Problem) -> Solution:
    return greedy_from(Solution(problem))


def greedy_from(solution: Solution) -> Solution:
    first_fit(solution)
    _buy(solution, lone_costs(solution.problem))
    return solution


def _bin_costs(problem: Problem) -> Floats:
    """[bin]: its share of a replica's cost. Infinite where none can be bought."""
    offers = problem.offers
    costs: Floats = np.append(offers.cost / offers.hosts, np.inf)[problem.offer]
    return costs


def lone_costs(problem: Problem) -> Floats:
    """[item]: what one costs on the nodes that suit it best, if they hold nothing else."""
    bins = problem.bins
    headroom = bins.headroom()
    costs = _bin_costs(problem)[:, None] / np.maximum(np.floor(headroom), 1)
    cheapest: Floats = np.where(bins.fit(headroom) > 0, costs, np.inf).min(axis=0)
    # What cannot be bought has first call on the nodes that are there.
    known = np.isfinite(cheapest)
    cheapest[~known] = 2 * cheapest.max(initial=1.0, where=known)
    return cheapest


def fill(bins: Bins, values: Floats, most: Floats | None = None) -> None:
    """Load each row until nothing more fits, for as much value as a greedy choice finds.

    Taking only most of what fits, and choosing again, keeps the dimensions in balance.
    """
    rows = np.arange(len(bins))
    while True:
        headroom = bins.headroom()
        fit = bins.fit(headroom)
        if most is not None:
            np.minimum(fit, most - bins.load, out=fit)
        best = np.where(fit > 0, headroom * values, -1).argmax(axis=1)
        counts = fit[rows, best]
        if not counts.any():
            return
        bins.put(best, np.ceil(counts * 0.65))


def _buy(solution: Solution, values: Floats) -> None:
    problem = solution.problem
    costs = _bin_costs(problem)
    while not solution.is_complete:
        available = solution.available()
        bin_numbers = np.flatnonzero((available > 0) & (problem.offer >= 0))
        items = np.flatnonzero(solution.left)
        if not len(bin_numbers):
            return
        bins = problem.bins.narrowed(bin_numbers, items, solution.left[items])
        fill(bins, values[items])
        if not bins.load.any():
            return
        # The other hosts of a replica that has been bought are already paid for.
        paid = solution.spare[bin_numbers] > 0
        worth = (
            bins.load
            @ values[items]
            / np.where(paid, costs[bin_numbers] * 1e-6, costs[bin_numbers])
        )
        best = int(np.where(bins.load.any(axis=1), worth, -1).argmax())
        load = np.zeros_like(solution.left)
        load[items] = bins.load[best]
        repeats = solution.repeats(load)
        bin_ = int(bin_numbers[best])
        most = solution.spare[bin_]
        if not most:
            # Leave the replicas' other hosts their share of the repeats.
            replicas = max(repeats // problem.offers.hosts[problem.offer[bin_]], 1)
            most = min(available[bin_], replicas * problem.per_replica[bin_])
        solution.add(bin_, load, min(repeats, most))
