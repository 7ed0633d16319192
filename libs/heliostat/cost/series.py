"""Lays the rows of a cost report out over steps of time, for a stacked chart.

Idle cost is shared over the whole range, so the shares of single steps would not add up to a row.
Instead, a row's share is put in the steps in which its own work ran, as far as those steps have
idle cost, and the rest of it in the others. Each row then has its sum, and so has each step.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from heliostat.cost.steps import DAY_S, HOUR_S

# None of them cuts a shorter step of a ledger, which is a minute, an hour or a day.
_LENGTHS_S = (
    *(60 * each for each in (1, 2, 5, 10, 15, 30)),
    *(HOUR_S * each for each in (1, 2, 3, 6, 12)),
    *(DAY_S * each for each in (1, 2, 3, 6, 12, 18, 36)),
)


class Axis(NamedTuple):
    """Steps that begin at multiples of their length. The range may cut the first and the last."""

    start_s: float
    end_s: float
    step_s: int

    @classmethod
    def of(cls, start_s: float, end_s: float, most: int, least_s: int = 0) -> "Axis":
        """With the shortest steps of at least `least_s` of which `most` are enough."""
        axes = (cls(start_s, end_s, each) for each in _lengths_s() if each >= least_s)
        return next(each for each in axes if each.length <= most)

    @property
    def origin_s(self) -> int:
        return int(self.start_s // self.step_s) * self.step_s

    @property
    def length(self) -> int:
        return math.ceil((self.end_s - self.origin_s) / self.step_s)

    def steps(self) -> Iterator[tuple[float, float]]:
        for number in range(self.length):
            at_s = self.origin_s + number * self.step_s
            yield max(at_s, self.start_s), min(at_s + self.step_s, self.end_s)


def _lengths_s() -> Iterator[int]:
    yield from _LENGTHS_S
    yield from (_LENGTHS_S[-1] * 2**each for each in range(1, 20))


class Line(NamedTuple):
    cost: float
    """Of the whole range, with any share of the idle cost."""
    unshared: Sequence[float]
    """Of each step, before idle cost was shared."""
    is_idle: bool


def lay_out(lines: Sequence[Line], idle: Sequence[float]) -> list[list[float]]:
    """Each line's cost in each step. `idle` is what no work held. Earlier lines choose first."""
    found, left = [], list(idle)
    for cost, unshared, is_idle in lines:
        whole = math.fsum(unshared)
        own = 0.0 if is_idle else min(whole, cost)
        parts = [each / whole if whole else 0.0 for each in unshared]
        taken = [min((cost - own) * part, room) for part, room in zip(parts, left, strict=True)]
        left = [room - each for room, each in zip(left, taken, strict=True)]
        found.append([own * part + each for part, each in zip(parts, taken, strict=True)])
    for line, costs in zip(lines, found, strict=True):
        # A hub may have stored more between the reading of the rows and that of the steps.
        weights = next(x for x in (left, costs, [1.0] * len(left)) if any(x))
        missing, whole = max(line.cost - math.fsum(costs), 0.0), math.fsum(weights)
        costs[:] = [
            x + missing * (weight / whole) for x, weight in zip(costs, weights, strict=True)
        ]
    return found
