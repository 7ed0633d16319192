"""Place a workload so that each gang is whole or absent, and gangs come before requests."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from heliostat.planner.demand.items import DemandItems
from heliostat.planner.packing.bins import Floats
from heliostat.planner.packing.layout import Layout

MAX_STEPS = 31

Pack = Callable[[Layout, Floats, Floats], Layout]
"""Adds what it can of the wanted items to a layout, the required ones first."""


class Packed(NamedTuple):
    layout: Layout
    admitted: list[int]
    """[kind]: how many gangs are placed. They are the first of their kind."""


def place_workload(empty: Layout, workload: DemandItems, well: Pack, quickly: Pack) -> Packed:
    requested = workload.requested()
    admitted = _possible(empty, workload)
    layout = attempt(empty, workload, admitted, well, requested)
    if layout is not None:
        return Packed(layout, admitted)
    gangs_only, admitted = _admit(empty, workload, admitted, well, quickly)
    # Packed together they may serve more. Failing that, requests get what the gangs leave.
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


def _possible(empty: Layout, workload: DemandItems) -> list[int]:
    """[kind]: its gangs, less those for which there is plainly no room even with no others."""
    if not workload.kinds:
        return []
    fit = empty.with_quotas(np.ones(workload.spread_groups)).bins.fit()
    for_sale = np.append(empty.market.room(), 0)[empty.offer] * empty.per_replica
    best_bought = (fit * (for_sale > 0)[:, None]).max(axis=0, initial=0)
    places = empty.copies @ fit + np.minimum(for_sale @ fit, best_bought * empty.market.slots)
    possible = []
    for kind in workload.kinds:
        most = int(min(places[item] // count for item, count in kind.needs.items()))
        # The places of a STRICT_SPREAD kind were counted for one gang, and others can share them.
        possible.append(
            len(kind.gangs) if most and kind.spread >= 0 else min(most, len(kind.gangs))
        )
    return possible


def _admit(
    empty: Layout, workload: DemandItems, possible: list[int], well: Pack, quickly: Pack
) -> Packed:
    """Take gangs in Ray's order for as long as they fit, and then any later ones that still do."""
    queue = sorted(
        (gang, number)
        for number, kind in enumerate(workload.kinds)
        for gang in kind.gangs[: possible[number]]
    )

    # Each trial packs everything anew, so a long queue is tried in steps of several gangs.
    stride = -(-len(queue) // MAX_STEPS) or 1

    def first(steps: int) -> list[int]:
        numbers = [number for _, number in queue[: steps * stride]]
        return list(map(int, np.bincount(numbers, minlength=len(possible))))

    best = _most(
        Packed(empty.with_quotas(workload.quotas(first(0))), first(0)),
        -(-len(queue) // stride),
        first,
        lambda admitted: attempt(empty, workload, admitted, well),
    )
    for number in dict.fromkeys(number for _, number in queue[sum(best.admitted) :]):
        best = _more_of(best, workload, number, possible[number], quickly)
    return best


def _more_of(start: Packed, workload: DemandItems, number: int, limit: int, pack: Pack) -> Packed:
    def with_more(extra: int) -> list[int]:
        return [count + extra * (kind == number) for kind, count in enumerate(start.admitted)]

    return _most(
        start,
        limit - start.admitted[number],
        with_more,
        lambda admitted: attempt(start.layout, workload, admitted, pack),
    )


def _most(
    fallback: Packed,
    limit: int,
    admitted_at: Callable[[int], list[int]],
    place: Callable[[list[int]], Layout | None],
) -> Packed:
    """The largest step up to `limit` that can be placed, found by halving."""
    found = [fallback]

    def fails(step: int) -> bool:
        admitted = admitted_at(step)
        layout = place(admitted)
        if layout is not None:
            found.append(Packed(layout, admitted))
        return layout is None

    bisect_left(range(1, limit + 1), True, key=fails)
    return found[-1]
