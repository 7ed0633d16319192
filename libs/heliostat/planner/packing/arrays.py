"""Grouping and ranking the rows of arrays."""

import numpy as np

from heliostat.planner.packing.bins import Floats, Ints


def fingerprints(rows: Floats) -> Floats:
    """Equal for equal rows. Callers lose a little quality, and no validity, by a clash."""
    weights = np.sqrt(np.arange(rows.shape[1]) * np.pi + 2)
    sums: Floats = (rows * weights).sum(axis=1)
    return sums


def first_of_each(rows: Floats) -> Ints:
    """The index of the first of each set of equal rows."""
    return np.unique(fingerprints(rows), return_index=True)[1]


def leading(scores: Floats, count: int) -> tuple[Ints, Ints]:
    """Where up to `count` positive scores are: the best of each row and column, then the next."""
    rows, columns = np.nonzero(scores > 0)
    if len(rows) <= count:
        return rows, columns
    keys = -scores[rows, columns]
    ranks = np.minimum(ranks_within(rows, keys), ranks_within(columns, keys))
    chosen = np.sort(np.lexsort((keys, ranks))[:count])
    return rows[chosen], columns[chosen]


def ranks_within(groups: Ints, keys: Floats) -> Ints:
    """Each element's place among those of its group, lowest key first."""
    order = np.lexsort((keys, groups))
    ordered = groups[order]
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    return ranks
