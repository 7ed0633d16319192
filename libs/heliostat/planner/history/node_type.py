"""All that has been learnt about one node type."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

from heliostat.model.demand import Bundle
from heliostat.model.optimize_for import TradeOff
from heliostat.planner.history.forecast import Rise
from heliostat.planner.history.gaps import Gaps
from heliostat.planner.history.headroom import Headroom, Need, learn_headroom
from heliostat.planner.history.idle_timeout import Timeout, learn_timeout

# Starting afresh also costs imports and caches, which no autoscaler sees.
SHORTEST_BOOT_S = 10.0
# `TradeOff.wait_worth` holds for a type that is paid for this many times as long as waited for.
USUAL_PAID_PER_WAITED = 10.0


class Turnover(NamedTuple):
    """How quickly work ends. Both sums fade while the type is in use, and count in whole nodes."""

    time_s: float = 0.0
    in_use: float = 0.0
    busy_s: float = 0.0
    ended: float = 0.0

    @property
    def run_s(self) -> float:
        """The mean run time, by Little's law."""
        return self.busy_s / self.ended if self.ended and self.busy_s else math.inf

    def after(self, in_use: float, replaced: float, fades_s: float, now_s: float) -> "Turnover":
        """`replaced` is work that ended unseen, since its room was taken at once."""
        kept = math.exp(-max(now_s - self.time_s, 0) / fades_s) if self.in_use else 1.0
        busy_s = self.busy_s * kept + self.in_use * fades_s * (1 - kept)
        ended = self.ended * kept + max(self.in_use - in_use, 0) + replaced
        return Turnover(now_s, in_use, busy_s, ended)


class Spending(NamedTuple):
    """For how many node-seconds a type has lately been paid for, and been waited for."""

    since_s: float = 0.0
    nodes: int = 0
    awaited: int = 0
    paid_s: float = 0.0
    waited_s: float = 0.0

    def after(self, nodes: int, awaited: int, fades_s: float, now_s: float) -> "Spending":
        kept = math.exp(-max(now_s - self.since_s, 0) / fades_s) if self.nodes else 1.0
        paid_s = self.paid_s * kept + self.nodes * fades_s * (1 - kept)
        waited_s = self.waited_s * kept + self.awaited * fades_s * (1 - kept)
        return Spending(now_s, nodes, awaited, paid_s, waited_s)


@dataclass(frozen=True)
class TypeHistory:
    boots_s: tuple[float, ...] = ()
    """From the launch until the node joined, for its latest nodes."""
    bundles: tuple[Bundle, ...] = ()
    """The latest kinds of work that its nodes were launched for."""
    gaps: Gaps = field(default_factory=Gaps)
    rises: tuple[Rise, ...] = ()
    needs: tuple[Need, ...] = ()
    spending: Spending = field(default_factory=Spending)

    def __post_init__(self) -> None:
        """It may come from a file."""
        levels = [*(each.nodes for each in self.gaps.peaks), self.gaps.needed, -1]
        if any(high <= low for high, low in pairwise(levels)):
            raise ValueError("its peaks are out of order")
        if not all(0 <= each < math.inf for each in (*self.boots_s, *self.spending)):
            raise ValueError("a boot time or an amount is negative or not a number")

    @property
    def latest_s(self) -> float:
        return max(self.gaps.since_s, self.spending.since_s)

    def without_times(self) -> "TypeHistory":
        return TypeHistory(self.boots_s, self.bundles)

    def wait_worth(self, trade_off: TradeOff) -> float:
        """Waiting is worth more on a type whose bill is large beside the waiting that is left.

        For jobs of hours, one spare node hardly shows in the bill. For jobs of minutes, it does.
        """
        paid_s = self.spending.paid_s + USUAL_PAID_PER_WAITED * self.boot_s
        ratio = paid_s / (self.spending.waited_s + self.boot_s) / USUAL_PAID_PER_WAITED
        # In steps, so that what was learnt for one value holds for a while.
        factor = 1.25 ** round(math.log(math.sqrt(ratio), 1.25))
        return min(trade_off.wait_worth * factor, trade_off.most_wait_worth)

    @cached_property
    def boot_s(self) -> float:
        return max(statistics.median(self.boots_s or [0.0]), SHORTEST_BOOT_S)

    @cached_property
    def timeout(self) -> Callable[[int, float], Timeout]:
        """By level, and by what a second of waiting is worth."""
        return cache(partial(learn_timeout, self.gaps, self.boot_s))

    @cached_property
    def headroom(self) -> Callable[[float, float], Headroom]:
        """By what a second of waiting is worth, and by the time."""
        return lru_cache(1)(partial(learn_headroom, self.needs, self.boot_s))

    @cached_property
    def slow_boot_s(self) -> float:
        """Four boots in five take no longer."""
        return max([self.boot_s, *sorted(self.boots_s)[: math.ceil(0.8 * len(self.boots_s))]])
