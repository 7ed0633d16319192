"""Chooses how to solve a problem. Effort is bounded by counts of work, never by a clock.

Equal requests and equal nodes are grouped, so time follows the number of shapes and not of tasks.
What fits on the existing nodes needs only first fit. With few shapes, column generation finds the
cheapest fractional mix, and a beam search makes it whole. With many, a pooled relaxation gives the
mix of types, and nodes are filled one by one. If HiGHS fails, the greedy method takes over.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from heliostat.planner.packing.beam_search import finish, whole_part
from heliostat.planner.packing.column_generation import best_mix
from heliostat.planner.packing.first_fit import first_fit
from heliostat.planner.packing.greedy import greedy, greedy_from
from heliostat.planner.packing.linear_program import SolverFailedError
from heliostat.planner.packing.local_search import polished
from heliostat.planner.packing.node_by_node import pack_until_few
from heliostat.planner.packing.problem import Problem, Solution

# Up to this many kinds of item are solved by patterns. More are packed node by node, down to FEW.
MAX_PATTERN_ITEMS = 40
FEW = 16
# With more pairs of a bin and an item than this, the nodes that exist are filled first.
MAX_PATTERN_PAIRS = 3000
# Each search: the gap to the mix above which it is worth running, the nodes of each pattern that
# it may choose anew, and how many partial plans it keeps.
SEARCHES = ((-np.inf, 0, 8), (0.002, 1, 32), (0.01, 3, 48))
# With more pairs of a bin and an item than this, the searches narrow to keep their work the same.
FULL_WIDTH_PAIRS = 200
MIN_WIDTH = 4
# The share of the slots that a second try holds back for what packing leaves over.
SPARE_SLOTS = 0.08
# A search stops as soon as it is this close to the mix.
CLOSE_ENOUGH = 0.0005


def solve(problem: Problem) -> Solution:
    """The solution with the lowest objective that is found."""
    try:
        solution = _continued(Solution(problem))
        if not solution.is_complete:
            solution = min([solution, *_other_tries(solution)], key=lambda each: each.objective)
    except SolverFailedError:
        solution = greedy(problem)
    return polished(solution)


def _continued(solution: Solution) -> Solution:
    problem = solution.problem
    if np.count_nonzero(solution.left) > MAX_PATTERN_ITEMS:
        pack_until_few(solution, FEW)
    elif problem.bins.load.size > MAX_PATTERN_PAIRS:
        first_fit(solution)
    if 0 < np.count_nonzero(solution.left) <= MAX_PATTERN_ITEMS:
        solution.solve_rest(lambda rest: _by_patterns(rest, solution.cost))
    return solution if solution.is_complete else greedy_from(solution)


def _other_tries(first: Solution) -> Iterator[Solution]:
    """The relaxations count on perfect packing and on parts of replicas, and so can use up the
    last slots too early."""
    problem, offers = first.problem, first.problem.offers
    if are_few := len(problem.wanted) <= FEW:
        yield greedy(problem)
    largest = offers.hosts[problem.offer[problem.offer >= 0]].max(initial=1)
    is_close = not are_few and first.left.sum() <= SPARE_SLOTS * problem.wanted.sum()
    if offers.after(first.bought).slots >= largest or not (is_close or largest > 1):
        return
    held_back = max(np.ceil(offers.slots * SPARE_SLOTS), largest)
    fewer = replace(offers, slots=max(offers.slots - held_back, 0))
    solution = Solution(problem)
    for cut in _continued(Solution(replace(problem, offers=fewer))).cuts:
        solution.add(*cut)
    yield _continued(solution)


def _by_patterns(problem: Problem, spent: float) -> Solution:
    """`spent` is the cost of the rest of the plan, beside which a small gap matters less."""

    mix = best_mix(problem, spent)
    best = Solution(problem)
    enough = CLOSE_ENOUGH * (spent + mix.price)
    for gap, given_back, widest in SEARCHES:
        if best.cuts and best.objective - mix.objective <= gap * (spent + best.objective):
            break
        width = max(min(widest, widest * FULL_WIDTH_PAIRS // problem.bins.load.size), MIN_WIDTH)
        best = (
            finish(whole_part(problem, mix, given_back), mix, width, best.objective, enough) or best
        )
    return best
