"""A quick relaxation for many kinds of item: the room of all nodes of a bin is pooled.

Items with like proportions are merged, so the programme stays small however many there are. With
many node types, a flow of items to a bin is added only once the dual values show that it would pay.
"""

from typing import NamedTuple

import numpy as np

from heliostat.planner.packing.arrays import fingerprints, leading
from heliostat.planner.packing.bins import Floats, Ints, Mask
from heliostat.planner.packing.linear_program import Programme
from heliostat.planner.packing.problem import Problem

MAX_GROUPS = 120
MAX_ROUNDS = 12
FLOWS_PER_ROUND = 800


class Outlook(NamedTuple):
    values: Floats
    """[item]: what its share of a node costs."""
    nodes: Floats
    """[bin]: how many would be used."""
    bin_values: Floats
    """[bin]: what a full one is worth."""


def pooled_outlook(problem: Problem, fits: Mask) -> Outlook:
    """`fits` [bin, item] says where each item may go."""
    items = np.flatnonzero(problem.wanted)
    scale = np.maximum(problem.bins.free.max(axis=0), 1)
    free, sizes = problem.bins.free / scale, problem.bins.rules.sizes / scale
    group = _groups(sizes[items], fits[:, items], problem.required[items] > 0)
    groups = int(group.max()) + 1
    members = np.zeros((groups, len(problem.wanted)))
    members[group, items] = problem.wanted[items]
    # One row for each group, which must be shared out whole, and one for each bin's dimension.
    rows = groups + np.arange(free.size).reshape(free.shape)
    programme = Programme(
        problem,
        lower=np.concatenate([np.ones(groups), np.full(free.size, -np.inf)]),
        upper=np.concatenate([np.full(groups, np.inf), (free * problem.copies[:, None]).ravel()]),
        rows=rows,
        supply=-free,
    )
    penalties = np.where(problem.required > 0, problem.required_penalty, problem.penalty)
    worth, amounts, ones = members @ penalties, members @ sizes, np.ones((groups, 1))
    programme.add(worth, ones[:, 0], np.arange(groups)[:, None], ones)
    untried = members @ ~fits.T == 0
    # Until there are dual values, a bin's price is split evenly over its dimensions.
    split = 1 / np.maximum(free, 1e-9) / np.maximum((free > 0).sum(axis=1, keepdims=True), 1)
    gains = worth[:, None] / np.maximum(amounts @ (split.T * problem.list_prices), 1e-12)
    for _ in range(MAX_ROUNDS):
        of_group, to_bin = leading(gains * untried, FLOWS_PER_ROUND)
        untried[of_group, to_bin] = False
        programme.add(
            np.zeros(len(to_bin)),
            np.full(len(to_bin), np.inf),
            np.column_stack([of_group, rows[to_bin]]),
            np.hstack([ones, amounts])[of_group],
        )
        optimum = programme.solve()
        prices = optimum.duals[groups:].reshape(free.shape)
        nodes = problem.copies + np.append(optimum.replicas, 0)[problem.offer] * problem.per_replica
        # A bin that is not bought has its price split as those of the bought ones are.
        usual = nodes @ prices + 1e-12
        prices += usual * (optimum.overpriced / np.maximum(free @ usual, 1e-30))[:, None]
        gains = optimum.duals[:groups, None] / np.maximum(amounts @ prices.T, 1e-12) - 1.001
        if not (gains[untried] > 0).any():
            break
    shares = np.where(fits, prices @ sizes.T, np.inf)
    return Outlook(np.minimum(shares.min(axis=0), penalties), nodes, (prices * free).sum(axis=1))


def _groups(sizes: Floats, fits: Mask, required: Mask) -> Ints:
    """[item]: the same number for items that fit the same bins in about the same proportions."""
    weight = np.maximum(sizes.sum(axis=1, keepdims=True), 1e-12)
    shape = np.column_stack([sizes / weight, np.log2(weight) / 64])
    for steps in (64, 32, 16, 8, 4, 0):
        keys = np.column_stack([fits.T, required, np.ceil(shape * steps)])
        group: Ints = np.unique(fingerprints(keys), return_inverse=True)[1]
        if group.max() < MAX_GROUPS:
            break
    return group
