"""Column generation: the cheapest fractional mix of whole-node loads, called *patterns*.

Its cost is the mark that a plan is held to, and its dual values say what each item and each bin is
worth, which guides the search for whole nodes.
"""

from dataclasses import dataclass

import numpy as np

from heliostat.planner.packing.arrays import first_of_each, leading, ranks_within
from heliostat.planner.packing.bins import Floats, Ints
from heliostat.planner.packing.greedy import fill, lone_costs
from heliostat.planner.packing.linear_program import Programme
from heliostat.planner.packing.problem import Problem

MAX_ROUNDS = 20
# Stop once no pattern could save more than this share of a node's price.
CLOSE_ENOUGH = 1e-3
NEW_PER_BIN = 4
# Rows times items in one round of pricing.
PRICING_CELLS = 3000
# With more pairs of a bin and an item than this, a round tries only the most promising ones.
MAX_PAIRS = 600


@dataclass(frozen=True)
class Mix:
    objective: float
    price: float
    """The part of the objective that is spent on replicas."""
    values: Floats
    """[item]: what placing one more would cost."""
    bin_values: Floats
    """[bin]: its price, and what its scarcity adds."""
    bin_numbers: Ints
    """[pattern]"""
    loads: Floats
    """[pattern, item]"""
    times: Floats
    """[pattern]"""


def best_mix(problem: Problem, spent: float) -> Mix:
    """`spent` is the cost of the rest of the plan. The more it is, the less exact this must be."""
    items, bin_numbers = len(problem.wanted), len(problem.copies)
    programme = Programme(
        problem,
        lower=np.concatenate([problem.wanted, np.full(bin_numbers, -np.inf)]),
        upper=np.concatenate([np.full(items, np.inf), problem.copies]),
        rows=items + np.arange(bin_numbers)[:, None],
        supply=-np.ones((bin_numbers, 1)),
    )
    left_out = np.arange(items)[:, None], np.ones((items, 1))
    programme.add(np.full(items, problem.penalty), problem.wanted - problem.required, *left_out)
    programme.add(np.full(items, problem.required_penalty), problem.required, *left_out)
    pool = _Pool(problem, programme)
    fit, values = problem.bins.fit(), lone_costs(problem)
    gains = fit * values / np.maximum(problem.list_prices, 1e-12)[:, None]
    lone_bins, lone_items = leading(gains, MAX_PAIRS + bin_numbers)
    lone = np.eye(items)[lone_items] * fit[lone_bins]
    pool.add(*_completed(problem, lone_bins, lone, values))
    for turn in range(MAX_ROUNDS + 1):
        optimum = programme.solve()
        values, bin_values = optimum.duals[:items], optimum.duals[items:]
        bin_values = np.maximum(bin_values + optimum.overpriced, problem.list_prices)
        hurdles = bin_values * (1 + CLOSE_ENOUGH * (1 + spent / max(optimum.objective, 1e-9)))
        if turn == MAX_ROUNDS or not _improve(problem, pool, fit, values, hurdles):
            break
    times = optimum.columns[2 * items :]
    price = float(optimum.replicas @ problem.offers.cost)
    return Mix(optimum.objective, price, values, bin_values, pool.bin_numbers, pool.loads, times)


class _Pool:
    def __init__(self, problem: Problem, programme: Programme) -> None:
        self.bin_numbers = np.zeros(0, dtype=np.intp)
        self.loads = np.zeros((0, len(problem.wanted)))
        self._programme = programme

    def add(self, bin_numbers: Ints, loads: Floats) -> None:
        count, items = loads.shape
        rows = np.column_stack([np.tile(np.arange(items), (count, 1)), items + bin_numbers])
        entries = np.column_stack([loads, np.ones(count)])
        self._programme.add(np.zeros(count), np.full(count, np.inf), rows, entries)
        self.bin_numbers = np.concatenate([self.bin_numbers, bin_numbers])
        self.loads = np.concatenate([self.loads, loads])


def _improve(problem: Problem, pool: _Pool, fit: Floats, values: Floats, hurdles: Floats) -> bool:
    """Add patterns that are worth more than their bin's hurdle. Returns whether there were any."""
    ceiling = _ceilings(problem, fit, values)
    hopeful = np.flatnonzero(ceiling > hurdles)
    if not len(hopeful):
        return False
    if len(hopeful) > (most := MAX_PAIRS // len(values)):
        bins = problem.bins.take(hopeful)
        fill(bins, values)
        worth = bins.load @ values / np.maximum(hurdles[hopeful], 1e-12)
        hopeful = np.sort(hopeful[np.argsort(-worth, kind="stable")[:most]])
    for seeds in (_fresh_seeds, _nearby_seeds):
        bin_numbers, loads = _completed(
            problem, *seeds(problem, pool, fit, hopeful, values), values
        )
        gain = loads @ values - hurdles[bin_numbers]
        better = np.flatnonzero(gain > 1e-9 * values.max())
        if len(better):
            chosen = better[ranks_within(bin_numbers[better], -gain[better]) < NEW_PER_BIN]
            pool.add(bin_numbers[chosen], loads[chosen])
            return True
    return False


def _ceilings(problem: Problem, fit: Floats, values: Floats) -> Floats:
    """[bin]: no load is worth more, going by each dimension alone."""
    sizes = problem.bins.rules.sizes
    ceiling = fit @ values
    for free, size in zip(problem.bins.free.T, sizes.T, strict=True):
        density = np.where(size > 0, values / np.maximum(size, 1), 0)
        alone = free * ((fit > 0) * density).max(axis=1) + fit @ (values * (size == 0))
        ceiling = np.minimum(ceiling, alone)
    return ceiling


def _fresh_seeds(
    problem: Problem, pool: _Pool, fit: Floats, hopeful: Ints, values: Floats
) -> tuple[Ints, Floats]:
    """Each bin begun with a range of counts of each item."""
    rows, items = np.nonzero(fit[hopeful])
    bin_numbers, most = hopeful[rows], fit[hopeful[rows], items]
    steps = np.minimum(most, max(PRICING_CELLS // (len(bin_numbers) * fit.shape[1]), 2)).astype(
        np.intp
    )
    pair = np.repeat(np.arange(len(bin_numbers)), steps)
    step = np.arange(len(pair)) - np.repeat(np.cumsum(steps) - steps, steps) + 1
    counts = np.ceil(most[pair] * step / steps[pair])
    return bin_numbers[pair], np.eye(fit.shape[1])[items[pair]] * counts[:, None]


def _nearby_seeds(
    problem: Problem, pool: _Pool, fit: Floats, hopeful: Ints, values: Floats
) -> tuple[Ints, Floats]:
    """The best patterns so far, each with a little of one item taken out and another put in."""
    count = fit.shape[1]
    known = np.flatnonzero(np.isin(pool.bin_numbers, hopeful))
    best = known[ranks_within(pool.bin_numbers[known], -pool.loads[known] @ values) < 3]
    rows, items = np.nonzero(pool.loads[best])
    bin_numbers, loads = pool.bin_numbers[best[rows]], pool.loads[best[rows]]
    taken = np.eye(count)[items]
    loads = np.concatenate([np.maximum(loads - taken * n, 0) for n in (1, 2, 4, 8)])
    bins = problem.bins.take(np.tile(bin_numbers, 4))
    loads = bins.put_loads(loads)
    room = bins.fit()
    rows, items = np.nonzero(room)
    keep = slice(None, None, 1 + len(rows) * count // (2 * PRICING_CELLS))
    rows, items = rows[keep], items[keep]
    return bins.origin[rows], loads[rows] + np.eye(count)[items] * room[rows]


def _completed(
    problem: Problem, bin_numbers: Ints, seeds: Floats, values: Floats
) -> tuple[Ints, Floats]:
    """The distinct patterns that come of filling up each seed."""
    bins = problem.bins.take(bin_numbers)
    bins.put_loads(seeds)
    fill(bins, values)
    loads = bins.load
    if len(bins.rules.device_items):
        # A pattern is only counts, so it must also fit when its devices are laid out afresh.
        loads = problem.bins.take(bin_numbers).put_loads(loads)
    distinct = first_of_each(np.column_stack([bin_numbers, loads]))
    return bin_numbers[distinct], loads[distinct]
