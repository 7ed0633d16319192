"""Chooses how to solve a problem. Effort is bounded by counts of work, never by a clock."""

import numpy as np

from heliostat.planner.packing.beam import finish, whole_part
from heliostat.planner.packing.first_fit import first_fit
from heliostat.planner.packing.greedy import greedy, greedy_from
from heliostat.planner.packing.linear import SolverFailedError
from heliostat.planner.packing.merge import merged
from heliostat.planner.packing.node_by_node import pack_until_few
from heliostat.planner.packing.patterns import best_mix
from heliostat.planner.packing.problem import Problem, Solution

# Up to this many kinds of item are solved by patterns. More are packed node by node, down to FEW.
MAX_PATTERN_ITEMS = 40
FEW = 16
# With more pairs of a bin and an item than this, the nodes that exist are filled first.
MAX_PATTERN_PAIRS = 3000
# Each search: the gap to the mix above which it is worth running, the nodes of each pattern that
# it may choose anew, and how many partial plans it keeps.
SEARCHES = ((-np.inf, 0, 8), (0.002, 1, 32), (0.01, 3, 48))


def solve(problem: Problem) -> Solution:
    """The cheapest solution that is found. It is never worse than the greedy one if incomplete."""
    try:
        solution = _solve(problem)
    except SolverFailedError:
        return greedy(problem)
    if not solution.is_complete:
        solution = min(greedy_from(solution), greedy(problem), key=lambda each: each.objective)
    return merged(solution)


def _solve(problem: Problem) -> Solution:
    solution = Solution(problem)
    if len(problem.wanted) > MAX_PATTERN_ITEMS:
        pack_until_few(solution, FEW)
    elif problem.rooms.load.size > MAX_PATTERN_PAIRS:
        first_fit(solution)
    if 0 < np.count_nonzero(solution.left) <= MAX_PATTERN_ITEMS:
        solution.solve_rest(lambda rest: _by_patterns(rest, solution.cost))
    return solution


def _by_patterns(problem: Problem, spent: float) -> Solution:
    """`spent` is the cost of the rest of the plan, beside which a small gap matters less."""

    mix = best_mix(problem, spent)
    best = Solution(problem)
    for gap, given_back, width in SEARCHES:
        if best.cuts and best.objective - mix.objective <= gap * (spent + best.objective):
            break
        best = finish(whole_part(problem, mix, given_back), mix, width, best.objective) or best
    return best
