"""Place a workload so that each gang is whole or absent, and gangs come before requests."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from heliostat.planner.demand.items import DemandItems
from heliostat.planner.packing.arrays import ranks_within
from heliostat.planner.packing.bins import Floats, Ints
from heliostat.planner.packing.bounds import might_fit, most_of_each
from heliostat.planner.packing.layout import Layout

# Each trial packs everything anew, so a long queue is shortened in about this many steps.
STEPS = 64

Pack = Callable[[Layout, Floats, Floats], Layout]
"""Adds what it can of the wanted items to a layout, the required ones first."""


class Packed(NamedTuple):
    layout: Layout
    admitted: list[int]
    """[kind]: how many gangs are placed. They are the first of their kind."""


def place_workload(empty: Layout, workload: DemandItems, well: Pack, quickly: Pack) -> Packed:
    requested = workload.requested()
    none = [0] * len(workload.kinds)
    empty = empty.with_quotas(workload.quotas(none))
    gangs = sorted((gang, n) for n, kind in enumerate(workload.kinds) for gang in kind.gangs)
    queue = _possible(Packed(empty, none), workload, np.array([n for _, n in gangs], dtype=np.intp))
    everyone = _with(none, queue)

    def is_too_many(count: int, start: Layout = empty) -> bool:
        roomy = start.with_quotas(workload.quotas(everyone))
        return not might_fit(roomy, workload.needs(_with(none, queue[:count])))

    # A few gangs are quicker to try than to check.
    might_all_fit = len(queue) <= STEPS or not is_too_many(len(queue))
    if might_all_fit and (layout := attempt(empty, workload, everyone, well, requested)):
        return Packed(layout, everyone)
    most = bisect_left(range(1, len(queue) + requested.any()), True, key=is_too_many)
    # Where the cluster's maximum is what stops a long queue, a small node would waste its place.
    large_only = (
        most >= STEPS
        and not might_all_fit
        and empty.offers.budget == np.inf
        and not is_too_many(most + 1, replace(empty, offers=replace(empty.offers, slots=np.inf)))
    )
    start = Packed(replace(empty, offers=replace(empty.offers, large_only=large_only)), none)
    best = _longest(start, workload, queue[:most], well)
    gangs_only, admitted = _topped_up(best, workload, queue[sum(best.admitted) :], quickly)
    gangs_only = replace(gangs_only, offers=replace(gangs_only.offers, large_only=False))
    is_settled = (gangs_only.bought == best.layout.bought).all()
    if not requested.any() and (gangs_only.offers.slots < 1 if large_only else is_settled):
        return Packed(gangs_only, admitted)
    # Packed together they may cost less or serve more. Failing that, requests get what is left.
    layout = attempt(empty, workload, admitted, well, requested)
    return Packed(layout or well(gangs_only, requested, requested * 0), admitted)


def attempt(
    start: Layout,
    workload: DemandItems,
    admitted: Sequence[int],
    pack: Pack,
    requested: Floats | float = 0,
) -> Layout | None:
    """Top `start` up to `admitted` gangs and add `requested`. None unless all those gangs fit."""
    needs = workload.needs(admitted)
    missing = needs - start.placed
    layout = pack(start.with_quotas(workload.quotas(admitted)), missing + requested, missing)
    return layout if (layout.placed >= needs).all() else None


def _with(admitted: list[int], queue: Ints) -> list[int]:
    """A queue has the kind of each of some gangs, in Ray's order."""
    counts: list[int] = (np.bincount(queue, minlength=len(admitted)) + admitted).tolist()
    return counts


def _possible(start: Packed, workload: DemandItems, queue: Ints) -> Ints:
    """`queue` less the gangs for which there is plainly no room, even with no other kind."""
    if not len(queue):
        return queue
    layout = start.layout.with_quotas(workload.quotas(start.admitted) + 1)
    most = most_of_each(layout, *workload.uses)
    # The places of a STRICT_SPREAD kind were counted for one gang, and others can share them.
    most[(most > 0) & [kind.spread >= 0 for kind in workload.kinds]] = np.inf
    return queue[ranks_within(queue, np.zeros(len(queue))) < most[queue]]


def _longest(start: Packed, workload: DemandItems, queue: Ints, pack: Pack) -> Packed:
    """The most gangs from the front of `queue` that fit. That is usually nearly all of it."""
    stride = len(queue) // STEPS
    counts = range(len(queue) - stride, 0, -max(stride, 1))
    best, low, high = start, 0, len(counts)
    # For a long queue, one more step is not worth a trial: topping up covers the difference.
    while high - low > bool(best is not start and stride):
        step = min(max(3 * low - 1, 0), (low + high) // 2)
        admitted = _with(start.admitted, queue[: counts[step]])
        if layout := attempt(start.layout, workload, admitted, pack):
            best, high = Packed(layout, admitted), step
        else:
            low = step + 1
    return best


def _topped_up(best: Packed, workload: DemandItems, queue: Ints, pack: Pack) -> Packed:
    """Add the gangs that still fit, in order and in batches that grow for as long as they fit."""
    queue, size = _possible(best, workload, queue), 1
    while size := min(size, len(queue)):
        admitted = _with(best.admitted, queue[:size])
        if layout := attempt(best.layout, workload, admitted, pack):
            best = Packed(layout, admitted)
            queue, size = _possible(best, workload, queue[size:]), 2 * size
        elif size > 1:
            size //= 2
        else:
            queue = queue[queue != queue[0]]
    return best
