"""At no higher price, put several small nodes' loads on one large node."""

import numpy as np

from heliostat.planner.packing.problem import Cut, Problem, Solution


def merged(solution: Solution) -> Solution:
    """Small sizes go first, so that what they merge into can merge again."""
    problem = solution.problem
    sold = np.flatnonzero(problem.list_prices)
    sold = sold[np.argsort(problem.list_prices[sold], kind="stable")]
    free, prices = problem.rooms.free[sold], problem.list_prices[sold]
    # [small, large]: how many of the one have their room in the other.
    multiple = np.floor((free + 0.5) / np.maximum(free[:, None], 1e-9)).min(axis=2, initial=1e9)
    worthwhile = (multiple > 1) & (multiple < 1e9) & (multiple * prices[:, None] > prices)
    for small, large in np.argwhere(worthwhile).tolist():
        if solution.bought[problem.offer[sold[small]]] >= multiple[small, large]:
            cuts = _regrouped(
                problem, solution.cuts, sold[small], sold[large], multiple[small, large]
            )
            if (better := _replayed(problem, cuts)) is not None and better.cost < solution.cost:
                solution = better
    return solution


def _regrouped(problem: Problem, cuts: list[Cut], small: int, large: int, size: float) -> list[Cut]:
    """`cuts` with each `size` nodes of the small bin on one of the large, where that fits."""
    result = [cut for cut in cuts if cut.bin != small]
    groups: list[tuple[list[Cut], float]] = []
    begun: list[Cut] = []
    for cut in (cut for cut in cuts if cut.bin == small):
        times = cut.times
        if begun:
            taken = min(times, size - sum(each.times for each in begun))
            begun, times = [*begun, cut._replace(times=taken)], times - taken
            if sum(each.times for each in begun) == size:
                groups, begun = [*groups, (begun, 1)], []
        whole, rest = divmod(times, size)
        if whole:
            groups.append(([cut._replace(times=size)], whole))
        if rest:
            begun = [cut._replace(times=rest)]
    if not groups:
        return cuts
    loads = np.array([sum(each.load * each.times for each in parts) for parts, _ in groups])
    fitting = problem.rooms.take(np.full(len(groups), large)).can_take(loads)
    for (parts, times), load, fits in zip(groups, loads, fitting, strict=True):
        apart = [each._replace(times=each.times * times) for each in parts]
        result += [Cut(large, load, times)] if fits else apart
    return result + begun


def _replayed(problem: Problem, cuts: list[Cut]) -> Solution | None:
    """The solution made of `cuts`, if the limits allow it."""
    solution = Solution(problem)
    for cut in cuts:
        solution.add(*cut)
    return solution if problem.market.allows(solution.bought) else None
