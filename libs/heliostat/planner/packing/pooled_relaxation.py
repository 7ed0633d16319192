"""A quick relaxation for many kinds of item: the room of all nodes of a bin is pooled.

Items with like proportions are merged, so the programme stays small however many there are.
"""

from typing import NamedTuple

import numpy as np

from heliostat.planner.packing.arrays import fingerprints
from heliostat.planner.packing.bins import Floats, Ints, Mask
from heliostat.planner.packing.linear_program import Programme
from heliostat.planner.packing.problem import Solution

MAX_GROUPS = 120


class Outlook(NamedTuple):
    values: Floats
    """[item]: what its share of a node costs."""
    nodes: Floats
    """[bin]: how many would be used."""
    bin_values: Floats
    """[bin]: what a full one is worth."""


def pooled_outlook(solution: Solution) -> Outlook:
    """The outlook for what `solution` has yet to place."""
    problem, items = solution.problem, np.flatnonzero(solution.left)
    fit = problem.bins.fit()
    fits = (fit > 0) & (solution.available() > 0)[:, None]
    scale = np.maximum(problem.bins.free.max(axis=0), 1)
    free, sizes = problem.bins.free / scale, problem.bins.rules.sizes / scale
    must = problem.required_of(solution.left)
    group = _groups(sizes[items], fits[:, items], must[items] > 0)
    groups, (bins, dimensions) = int(group.max()) + 1, free.shape
    members = np.zeros((groups, len(solution.left)))
    members[group, items] = solution.left[items]
    # One row for each group, which must be shared out whole, and one for each bin's dimension.
    supply = -(problem.brings[:-1, :, None] * free).reshape(-1, bins * dimensions)
    programme = Programme(
        problem.market.after(solution.bought),
        lower=np.concatenate([np.ones(groups), np.full(bins * dimensions, -np.inf)]),
        upper=np.concatenate([np.full(groups, np.inf), (free * solution.spare[:, None]).ravel()]),
        supply=np.hstack([np.zeros((len(supply), groups)), supply]),
    )
    penalties = np.where(must > 0, problem.required_penalty, problem.penalty)
    programme.add(members @ penalties, np.ones(groups), np.eye(groups, groups + bins * dimensions))
    of_group, to_bin = np.nonzero(members @ ~fits.T == 0)
    entries = np.zeros((len(to_bin), bins, dimensions))
    entries[np.arange(len(to_bin)), to_bin] = (members @ sizes)[of_group]
    flows = np.hstack([np.eye(groups)[of_group], entries.reshape(len(to_bin), bins * dimensions)])
    programme.add(np.zeros(len(to_bin)), np.full(len(to_bin), np.inf), flows)
    optimum = programme.solve()
    prices = optimum.duals[groups:].reshape(bins, dimensions)
    shares = np.where(fits, prices @ sizes.T, np.inf)
    values = np.minimum(shares.min(axis=0), penalties)
    nodes = solution.spare + optimum.replicas @ problem.brings[:-1]
    return Outlook(values, nodes, (prices * free).sum(axis=1))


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
