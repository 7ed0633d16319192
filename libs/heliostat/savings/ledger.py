"""What the cost ledger recorded lately, hour by hour."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from heliostat.cost.accounts import Activity, Amounts

# Load follows the day, so less than one says little about a month.
LEAST_RECORDED_S = 86_400.0
LOOK_BACK_S = 7 * 86_400.0


class Hour(NamedTuple):
    recorded_s: float
    amounts: Amounts


@dataclass(frozen=True)
class Ledger:
    hours: Sequence[Hour] = ()
    """Oldest first, and only those of which something was recorded."""

    @cached_property
    def recorded_s(self) -> float:
        return sum(each.recorded_s for each in self.hours)

    @property
    def is_long_enough(self) -> bool:
        return self.recorded_s >= LEAST_RECORDED_S

    def nodes(self, node_type: str, counts: Callable[[Activity], bool]) -> list[float]:
        """For each hour: the mean number of nodes of a type whose activity counts."""
        series = [x for activity, x in self._series.get(node_type, {}).items() if counts(activity)]
        return [
            sum(each[index] for each in series) / hour.recorded_s
            for index, hour in enumerate(self.hours)
        ]

    def mean(self, by_hour: Sequence[float]) -> float:
        pairs = zip(by_hour, self.hours, strict=True)
        return sum(each * hour.recorded_s for each, hour in pairs) / (self.recorded_s or 1)

    @cached_property
    def _series(self) -> dict[str, dict[Activity, list[float]]]:
        """Node-seconds by type, activity and hour."""
        series: dict[str, dict[Activity, list[float]]] = {}
        for index, hour in enumerate(self.hours):
            for account, amount in hour.amounts.items():
                if account.node_type not in series:
                    series[account.node_type] = defaultdict(lambda: [0.0] * len(self.hours))
                series[account.node_type][account.activity][index] += amount.host_seconds
        return series


def is_in_use(activity: Activity) -> bool:
    """The node is needed, even if work holds only a part of it."""
    return activity.state == "busy" or activity.cause in ("unused", "objects", "replica", "gang")
