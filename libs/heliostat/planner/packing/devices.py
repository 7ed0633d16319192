"""A search for a layout of fractions on devices, for when placing them one by one leaves no gap."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from heliostat.model.resources import UNIT
from heliostat.planner.packing.bins import Bins, Floats, Mask

MAX_STEPS = 2000
MAX_TRIES = 24


def rearrangements(bins: Bins, rows: Mask, wanted: Floats) -> Iterator[tuple[int, int, Bins]]:
    """A row, an item, and the row with one more of that item on devices that are laid out anew.

    Row N must be origin N with nothing on it.
    """
    rules = bins.rules
    items = rules.device_items[::-1]
    items = items[wanted[items] > 0]
    if not len(items):
        return
    in_sum = replace(rules, whole=rules.whole * 0, share=rules.share * 0)
    candidates = np.flatnonzero(rows & bins.load.any(axis=1))
    fits = replace(bins, rules=in_sum).take(candidates).fit()[:, items] > 0
    # On each row only the smallest item is tried: if that finds no place, no larger one would.
    positions = np.flatnonzero(fits.any(axis=1))[:MAX_TRIES]
    for position, column in zip(positions, fits.argmax(axis=1)[positions], strict=True):
        row, item = int(candidates[position]), int(items[column])
        grown = bins.take(np.array([row]))
        grown.load[0, item] += 1
        grown.free -= rules.sizes[item]
        for kind, empty in enumerate(bins.devices[bins.origin[row]]):
            shares = np.repeat(
                rules.share[kind], (grown.load[0] * (rules.share[kind] > 0)).astype(int)
            )
            pieces = [UNIT] * int(grown.load[0] @ rules.whole[kind]) + sorted(
                shares.tolist(), reverse=True
            )
            if (laid := _lay_out(tuple(sorted(empty.tolist())), tuple(pieces))) is None:
                break
            grown.devices[0, kind] = laid
        else:
            yield row, item, grown


@lru_cache(maxsize=1024)
def _lay_out(devices: tuple[float, ...], pieces: tuple[float, ...]) -> tuple[float, ...] | None:
    """What is left on the devices once they hold all the pieces, which come largest first."""
    spare = sum(devices) - sum(pieces)
    stack = [(0, devices)]
    seen: set[tuple[int, tuple[float, ...]]] = set()
    while stack and len(seen) < MAX_STEPS:
        placed, free = stack.pop()
        if placed == len(pieces):
            return free
        for index in reversed(range(len(free))):
            if free[index] >= pieces[placed]:
                after = tuple(
                    sorted((*free[:index], free[index] - pieces[placed], *free[index + 1 :]))
                )
                unusable = sum(room for room in after if room < pieces[-1])
                if unusable <= spare and (placed + 1, after) not in seen:
                    seen.add((placed + 1, after))
                    stack.append((placed + 1, after))
    return None
