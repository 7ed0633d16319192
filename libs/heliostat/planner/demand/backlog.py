"""For how long each kind of work has waited for room, and whether its queue is getting shorter."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from heliostat.model.demand import Demand, DemandKey
from heliostat.model.plan import DemandKind, Plan
from heliostat.model.snapshot import Snapshot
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
    is_unmet: bool = True
    """The last plan left some of it out. Otherwise it waits for nodes that are on their way."""

    @property
    def is_old(self) -> bool:
        """It has waited long, and at its present pace will wait as long again."""
        is_long = self.measured_s >= self.since_s + LONG_WAIT_S
        return self.is_unmet and is_long and self.length > 2 * self.shrunk_by

    def is_stuck(self, wait_s: float) -> bool:
        return self.measured_s >= self.last_shrunk_s + wait_s


Backlogs = Mapping[DemandKey, Backlog]


def before_plan(backlogs: Backlogs, demand: Demand, policy: Policy, now_s: float) -> Backlogs:
    pending, current = demand.pending() if backlogs else {}, {}
    for key, backlog in backlogs.items():
        if (length := pending.get(key, 0)) and now_s >= backlog.measured_s + _interval_s(policy):
            shrunk_by = max(backlog.length - length, 0)
            last_shrunk_s = now_s if shrunk_by else backlog.last_shrunk_s
            current[key] = Backlog(
                backlog.since_s, now_s, length, shrunk_by, last_shrunk_s, backlog.is_unmet
            )
        elif length:
            current[key] = backlog
    return current


def after_plan(backlogs: Backlogs, snapshot: Snapshot, plan: Plan, now_s: float) -> Backlogs:
    """Work waits until all of it fits on live nodes. A launch may yet fail, so it ends no wait."""
    demand, pending = snapshot.demand, snapshot.demand.pending()
    is_unmet: dict[DemandKey, bool] = {}
    for placement in plan.placements:
        if placement.instance_id not in snapshot.nodes.by_instance:
            is_unmet |= {demand.requests[index].bundle: False for index, _ in placement.requests}
            is_unmet |= {demand.gangs[index].id: False for index, _ in placement.gang_bundles}
    for each in plan.unmet:
        if each.kind is DemandKind.REQUEST and not each.infeasible:
            is_unmet[demand.requests[each.position].bundle] = True
        elif each.kind is DemandKind.GANG and not each.infeasible:
            is_unmet[demand.gangs[each.position].id] = True
    return {
        key: (backlogs.get(key) or Backlog(now_s, now_s, pending[key], 0, now_s))._replace(
            is_unmet=unmet
        )
        for key, unmet in is_unmet.items()
    }


def due_s(backlogs: Backlogs, policy: Policy) -> float:
    earliest_s = min((each.measured_s for each in backlogs.values()), default=math.inf)
    return earliest_s + _interval_s(policy)


def _interval_s(policy: Policy) -> float:
    return min(policy.accelerator_wait_s or LONG_WAIT_S, LONG_WAIT_S) / 2
