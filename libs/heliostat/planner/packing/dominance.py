"""Finds the node types that are never worth buying, which in a cloud's catalogue are most."""

import numpy as np

from heliostat.planner.packing.arrays import first_of_each
from heliostat.planner.packing.bins import Mask
from heliostat.planner.packing.problem import Problem

# A type is far larger than another if it has this many times as much of every resource.
FAR_LARGER = 1.25


def dominated(problem: Problem) -> Mask:
    """[bin]: whether better types hold all that it holds, and their maximums cover the demand."""
    bins, offers = problem.bins, problem.offers
    sold = np.flatnonzero((problem.list_prices > 0) & (offers.hosts[problem.offer] == 1))
    sold = sold[np.argsort(problem.list_prices[sold], kind="stable")]
    numbers, rules = problem.offer[sold], bins.rules
    free, price = bins.free[sold].T, offers.price[numbers]
    allowances = np.column_stack([rules.caps / problem.wanted, rules.quotas])[sold].T
    # [bin, other bin]
    covers = np.tri(len(sold), k=-1, dtype=bool) & (price[:, None] >= price)
    if offers.large_only:
        is_larger = (free[:, :, None] * FAR_LARGER <= free[:, None]).all(axis=0)
        covers |= is_larger & (free.sum(axis=0)[:, None] > 0)
    for merit in (*free, *allowances[first_of_each(allowances)]):
        covers &= merit[:, None] <= merit
    nodes = np.ceil(problem.wanted / np.maximum(bins.fit()[sold], 1)).sum(axis=1)
    result = np.zeros(len(bins), dtype=bool)
    result[sold] = np.einsum("ij,j", covers, offers.room()[numbers]) >= np.minimum(
        nodes, offers.slots
    )
    return result
