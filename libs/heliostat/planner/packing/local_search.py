"""Last improvements to a solution: the same loads on cheaper nodes, or on fewer."""

import numpy as np

from heliostat.planner.packing.problem import Cut, Problem, Solution


def polished(solution: Solution) -> Solution:
    return _merged(_moved_to_cheaper(solution))


def _moved_to_cheaper(solution: Solution) -> Solution:
    problem, prices = solution.problem, solution.problem.list_prices
    if not solution.cuts:
        return solution
    cuts, added = list(solution.cuts), []
    used = np.array([cut.load for cut in cuts]) @ problem.bins.rules.sizes
    paid = prices[[cut.bin for cut in cuts]]
    possible = (
        (used[:, None] <= problem.bins.free).all(axis=2) & (prices > 0) & (prices < paid[:, None])
    )
    bought = solution.bought.copy()
    for index, bin_ in sorted(np.argwhere(possible).tolist(), key=lambda pair: prices[pair[1]]):
        cut, offer = cuts[index], problem.offer[bin_]
        times = min(cut.times, problem.offers.limit[offer] - bought[offer])
        is_single = problem.per_replica[[bin_, cut.bin]].max() == 1
        if (
            times > 0
            and is_single
            and problem.bins.take(np.array([bin_])).can_take(cut.load[None])[0]
        ):
            bought[offer] += times
            bought[problem.offer[cut.bin]] -= times
            cuts[index] = cut._replace(times=cut.times - times)
            added.append(Cut(bin_, cut.load, times))
    better = _replayed(problem, [cut for cut in cuts if cut.times] + added) if added else None
    return better or solution


def _merged(solution: Solution) -> Solution:
    """Put several small nodes' loads on one large node, if that costs no more.

    Small sizes go first, so that what they merge into can merge again.
    """
    problem, limit = solution.problem, solution.problem.offers.limit
    sold = np.flatnonzero(problem.list_prices)
    sold = sold[np.argsort(problem.list_prices[sold], kind="stable")]
    free, prices = problem.bins.free[sold], problem.list_prices[sold]
    for small, room, price in zip(sold.tolist(), free, prices, strict=True):
        if solution.bought[problem.offer[small]] < 2:
            continue
        # [large]: how many of the small have their room in it.
        multiple = np.floor((free + 0.5) / np.maximum(room, 1e-9)).min(axis=1, initial=1e9)
        for large in np.flatnonzero((multiple > 1) & (multiple * price > prices)).tolist():
            offer, bought = problem.offer[sold[large]], solution.bought
            if bought[problem.offer[small]] < multiple[large] or bought[offer] >= limit[offer]:
                continue
            cuts = _regrouped(problem, solution.cuts, small, sold[large], multiple[large])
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
    fitting = problem.bins.take(np.full(len(groups), large)).can_take(loads)
    for (parts, times), load, fits in zip(groups, loads, fitting, strict=True):
        apart = [each._replace(times=each.times * times) for each in parts]
        result += [Cut(large, load, times)] if fits else apart
    return result + begun


def _replayed(problem: Problem, cuts: list[Cut]) -> Solution | None:
    """The solution made of `cuts`, if the limits allow it."""
    solution = Solution(problem)
    for cut in cuts:
        solution.add(*cut)
    return solution if problem.offers.allows(solution.bought) else None
