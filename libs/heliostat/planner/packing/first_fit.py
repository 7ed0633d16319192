"""Fill the bins that are already there, one item at a time, without buying any."""

import numpy as np

from heliostat.planner.packing.bins import Floats, Ints, Mask
from heliostat.planner.packing.problem import Solution


def _hardest_first(fit: Floats, spare: Floats, left: Floats) -> Ints:
    """The items that can be placed, those with the fewest places first."""
    places = spare @ fit
    usable = np.flatnonzero((places > 0) & (left > 0))
    return usable[np.argsort(places[usable], kind="stable")]


def first_fit(solution: Solution, only: Mask | bool = True) -> None:
    """Add cuts on the spare bins. Equal bins are handled together, so counts cost nothing."""
    bin_numbers = np.flatnonzero(solution.spare * only)
    bins, left = solution.problem.bins, solution.left.copy()
    order = _hardest_first(_unbounded_fit(solution)[bin_numbers], solution.spare[bin_numbers], left)
    if not len(bin_numbers) or not len(order):
        return
    # An item splits at most one row, into three: full, partly filled and untouched.
    extra = int(min(2 * len(order), (solution.spare[bin_numbers] - 1).sum()))
    bins = bins.take(np.concatenate([bin_numbers, np.full(extra, bin_numbers[0])]))
    copies = np.concatenate([solution.spare[bin_numbers], np.zeros(extra)])
    queue = np.arange(len(bin_numbers))
    for item in order.tolist():
        counts = np.zeros(len(bins))
        fit = bins.fit_of(item)
        reached = np.cumsum((fit * copies)[queue])
        full = int(np.searchsorted(reached, left[item], side="right"))
        counts[queue[:full]] = fit[queue[:full]]
        left[item] -= reached[full - 1] if full else 0
        if full < len(queue) and left[item]:
            row = queue[full]
            filled, rest = divmod(left[item], fit[row])
            for number, count in ((filled, fit[row]), (float(rest > 0), rest)):
                if number == copies[row]:
                    counts[row] = count
                elif number:
                    part = len(queue)
                    bins.copy_row(row, part)
                    copies[part], counts[part] = number, count
                    copies[row] -= number
                    queue, full = np.concatenate([queue[:full], [part], queue[full:]]), full + 1
            left[item] = 0
        bins.put(item, counts)
    for row in queue[bins.load[queue].any(axis=1)].tolist():
        solution.add(int(bins.origin[row]), bins.load[row], copies[row])


def _unbounded_fit(solution: Solution) -> Floats:
    """How roomy each bin is for each item, not cut off at the number that is wanted."""
    bins = solution.problem.bins
    headroom = bins.headroom()
    return np.where(bins.fit(headroom) > 0, np.floor(headroom), 0)
