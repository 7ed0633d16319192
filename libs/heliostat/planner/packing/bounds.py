"""Quick upper bounds on what a layout can still hold. They rule out a packing without trying it."""

import numpy as np

from heliostat.planner.packing.arrays import first_of_each
from heliostat.planner.packing.bins import PLENTY, Floats, Ints
from heliostat.planner.packing.layout import Layout
from heliostat.planner.packing.linear_program import Programme

MAX_BIN_SETS = 24


def most_of_each(layout: Layout, sets: Ints, items: Ints, counts: Ints) -> Floats:
    """[set]: the most times that a set of items could be added, for each set alone.

    Set `sets[n]` has `counts[n]` of `items[n]`. The sets are numbered from 0, and come in order.
    """
    bins, starts = layout.bins, np.flatnonzero(np.diff(sets, prepend=-1))
    fit, for_sale = bins.fit(), layout.for_sale
    sold = np.flatnonzero(for_sale)

    def in_sum(usable: Floats, each: Floats) -> Floats:
        """The sum of `each` [row, n] over the nodes, and those for sale, in `usable` [m, row]."""
        new = usable[:, sold] @ (each[sold] * for_sale[sold, None])
        most: Floats = np.minimum(new, each[sold].max(axis=0, initial=0) * layout.offers.slots)
        return usable @ (each * layout.copies[:, None]) + most

    places = in_sum(np.ones((1, len(bins))), fit)[0, items] // counts
    # What one node may hold of the items that are kept apart counts as one more resource.
    apart = bins.rules.quotas.max(initial=1)
    sizes = np.column_stack([bins.rules.sizes, bins.rules.spread >= 0])
    needed = np.add.reduceat(sizes[items] * counts[:, None], starts)
    usable = np.logical_or.reduceat((fit.T > 0)[items], starts).astype(float)
    room = in_sum(usable, np.column_stack([bins.free, np.full(len(bins), apart)]))
    times = np.floor((room + 0.5) / np.maximum(needed, 0.5 / PLENTY) * (1 + 1e-9)).min(axis=1)
    most: Floats = np.minimum(np.minimum.reduceat(places, starts), times)
    return most


def might_fit(layout: Layout, wanted: Floats) -> bool:
    """Whether the limits allow enough of each resource in sum, on the bins that can use it."""
    if (posed := layout.pose(wanted, wanted)) is None:
        return not wanted.any()
    problem = posed[0]
    fits, sizes = problem.bins.fit().T > 0, problem.bins.rules.sizes
    # Each set of bins, such as those with a GPU, must cover the items that fit nowhere else.
    sets = np.vstack([(sizes.T > 0) @ fits, fits[first_of_each(fits.astype(float))[:MAX_BIN_SETS]]])
    demand = ((~sets * 1.0) @ fits.T == 0) * problem.wanted @ sizes
    of_set, dimension = np.nonzero(demand)
    supply = sets[of_set].T * problem.bins.free[:, dimension] / demand[of_set, dimension]
    lacking = 1 - 1e-6 - problem.copies @ supply
    rows = np.broadcast_to(np.arange(len(lacking)), supply.shape)
    return not Programme(
        problem, lacking, np.full_like(lacking, np.inf), rows, supply
    ).is_infeasible()


def by_domain(layout: Layout, wanted: Floats, domain: Ints, domains: int) -> tuple[Floats, Floats]:
    """[domain]: the least that `wanted` could cost there, and how many times over it might fit.

    `domain` is by origin, and -1 stands for none.
    """
    items, offers, for_sale = np.flatnonzero(wanted), layout.offers, layout.for_sale
    bins = layout.bins.narrowed(np.arange(len(layout.bins)), items, wanted[items])
    fit, sizes = bins.fit(), bins.rules.sizes
    # Room is measured in places for each item, and in the usable amount of each resource.
    room = np.hstack([fit, np.minimum(bins.free, fit @ sizes)])
    room /= np.concatenate([wanted[items], wanted[items] @ sizes])
    live, new, largest, best_value = np.zeros((4, domains + 1, room.shape[1]))
    np.add.at(live, domain[layout.bins.origin], room * layout.copies[:, None])
    sold = np.flatnonzero(for_sale)
    np.add.at(new, domain[sold], room[sold] * for_sale[sold, None])
    np.maximum.at(largest, domain[sold], room[sold])
    host_costs = (offers.cost / offers.hosts)[layout.offer[sold], None]
    np.maximum.at(best_value, domain[sold], room[sold] / host_costs)
    least = (np.maximum(1 - 1e-9 - live, 0) / np.maximum(best_value, 1e-30)).max(axis=1)
    times = (live + np.minimum(new, largest * offers.slots)).min(axis=1)
    return np.where(times > 1 - 1e-9, least, np.inf)[:-1], times[:-1]
