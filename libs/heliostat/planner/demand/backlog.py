"""For how long each kind of work has waited for room, and whether its queue is getting shorter."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from heliostat.model.demand import Demand, DemandKey
from heliostat.model.spec import Policy

# Work that has waited this long, and is not nearly done, comes before newer work.
LONG_WAIT_S = 300.0


class Backlog(NamedTuple):
    """The queue is measured twice in each wait, since its length jumps from second to second."""

    since_s: float
    measured_s: float
    length: int
    shrunk_by: int
    """Between the last two measurements."""
    last_shrunk_s: float

    @property
    def is_old(self) -> bool:
        """It has waited long, and at its present pace will wait as long again."""
        return self.measured_s >= self.since_s + LONG_WAIT_S and self.length > 2 * self.shrunk_by

    def is_stuck(self, wait_s: float) -> bool:
        return self.measured_s >= self.last_shrunk_s + wait_s


Backlogs = Mapping[DemandKey, Backlog]


def before_plan(backlogs: Backlogs, demand: Demand, policy: Policy, now_s: float) -> Backlogs:
    pending, current = demand.pending() if backlogs else {}, {}
    for key, backlog in backlogs.items():
        if (length := pending.get(key, 0)) and now_s >= backlog.measured_s + _interval_s(policy):
            shrunk_by = max(backlog.length - length, 0)
            last_shrunk_s = now_s if shrunk_by else backlog.last_shrunk_s
            current[key] = Backlog(backlog.since_s, now_s, length, shrunk_by, last_shrunk_s)
        elif length:
            current[key] = backlog
    return current


def after_plan(
    backlogs: Backlogs, demand: Demand, waiting: Iterable[DemandKey], now_s: float
) -> Backlogs:
    """`waiting` is the demand for which the plan has found no room. The rest starts afresh."""
    pending = demand.pending()
    return {
        key: backlogs.get(key) or Backlog(now_s, now_s, pending[key], 0, now_s) for key in waiting
    }


def due_s(backlogs: Backlogs, policy: Policy) -> float:
    earliest_s = min((each.measured_s for each in backlogs.values()), default=math.inf)
    return earliest_s + _interval_s(policy)


def _interval_s(policy: Policy) -> float:
    return min(policy.accelerator_wait_s or LONG_WAIT_S, LONG_WAIT_S) / 2
