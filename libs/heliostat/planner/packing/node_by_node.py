"""Packing for many kinds of item, where their variety is enough to fill each node tightly."""

import numpy as np

from heliostat.planner.packing.bins import Bins, Floats, Mask
from heliostat.planner.packing.first_fit import first_fit
from heliostat.planner.packing.greedy import lone_costs
from heliostat.planner.packing.pooled_relaxation import Outlook, pooled_outlook
from heliostat.planner.packing.problem import Solution

# The outlook is worked out again when this share of the kinds of item is left.
REFRESH_AT = 0.6
# Each node chooses among about this many kinds of item, and tries this many ways to end.
CANDIDATES = 256
ENDINGS = 12
# Large items go first, since small ones are needed to the end to fill gaps.
SIZE_BIAS = 0.1
# A dimension that is in surplus now runs short if nodes waste it, so it has some worth too.
SURPLUS_WORTH = 0.15
MAX_ALIKE = 16


def pack_until_few(solution: Solution, few: int) -> None:
    """Add nodes until at most `few` kinds of item are left, or nothing more can be placed."""
    # Nodes that exist in numbers are packed as tightly as new ones. The odd ones are filled first.
    alike = np.zeros(len(solution.spare), dtype=bool)
    alike[np.argsort(-solution.spare, kind="stable")[:MAX_ALIKE]] = True
    first_fit(solution, ~alike)
    least_values = 1e-3 * lone_costs(solution.problem)
    fits = solution.problem.bins.fit() > 0
    while (kinds := np.count_nonzero(solution.left)) > few:
        outlook = pooled_outlook(solution.rest(), fits & (solution.available() > 0)[:, None])
        outlook = outlook._replace(values=np.maximum(outlook.values, least_values))
        used = np.zeros_like(outlook.nodes)
        while np.count_nonzero(solution.left) > max(few, kinds * REFRESH_AT):
            due = (outlook.nodes - used > 1e-6) & (solution.available() > 0)
            due &= fits @ (solution.left > 0)
            if (due & (solution.spare > 0)).any():
                due &= solution.spare > 0
            if not due.any():
                break
            # The bin that is furthest behind its share of the outlook goes next.
            behind = (used + 0.5) / np.maximum(outlook.nodes, 1e-6)
            bin_ = int(np.where(due, behind, np.inf).argmin())
            most = np.ceil((outlook.nodes[bin_] - used[bin_]) / 2)
            most = min(most, solution.spare[bin_] or most)
            used[bin_] += _add_nodes(solution, outlook, bin_, fits[bin_], most)
        if not used.any():
            return


def _add_nodes(solution: Solution, outlook: Outlook, bin_: int, fits: Mask, most: float) -> float:
    """Add up to `most` nodes with one load, and return their number."""
    items = np.flatnonzero(fits & (solution.left > 0))
    stride = -(-len(items) // CANDIDATES)
    items = items[len(solution.cuts) % stride :: stride]
    room = solution.problem.bins.narrowed(np.array([bin_]), items, solution.left[items])
    values = outlook.values[items]
    bulk = (room.rules.sizes / np.maximum(room.free, 1)).sum(axis=1) / max(room.free.size, 1)
    load = np.zeros_like(solution.left)
    load[items] = _tight_load(room, values + SURPLUS_WORTH * outlook.bin_values[bin_] * bulk)
    times: float = min(solution.repeats(load), solution.available()[bin_], most)
    solution.add(bin_, load, times)
    return times


def _tight_load(room: Bins, values: Floats) -> Floats:
    """Load one node with items that keep its dimensions in balance, and then the best ending."""
    appeal = values * (values / values.max()) ** SIZE_BIAS
    load: Floats = room.load[0]
    while True:
        headroom = room.headroom()
        fit = room.fit(headroom)[0]
        scores = headroom[0] * appeal * (fit > 0)
        best = scores.argmax(keepdims=True)
        if not fit[best]:
            return load
        if headroom[0, best] < 2.5:
            break
        room.put(best, np.minimum(fit[best], np.ceil(headroom[0, best] / 4)))
    first = np.argsort(-scores, kind="stable")[: min(ENDINGS, np.count_nonzero(fit))]
    endings, rows = room.take(np.zeros_like(first)), np.arange(len(first))
    endings.put(first, np.ones(len(first)))
    while (fit := endings.fit()).any():
        best = (values * (fit > 0)).argmax(axis=1)
        endings.put(best, np.ceil(fit[rows, best] / 2))
    return np.asarray(endings.load[(endings.load @ values).argmax()])
