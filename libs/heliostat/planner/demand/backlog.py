"""For how long each kind of work has waited for room, and whether its queue is getting shorter."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

from heliostat.model.demand import Bundle, Demand, DemandKey, Strategy
from heliostat.model.plan import DemandKind, Plan
from heliostat.model.spec import Policy
from heliostat.planner.supply.capacity import Capacity
from heliostat.planner.supply.group_too_large import needs_of
from heliostat.planner.supply.node_fit import MANY, fit_on_node

# Work that has waited this long, and is not nearly done, comes before newer work.
LONG_WAIT_S = 300.0
# While more than this share of the cluster is booting for a backlog, it does not count as stuck.
BOOTING_SHARE = 0.1


class Backlog(NamedTuple):
    """The queue is measured twice in each wait, since its length jumps from second to second."""

    since_s: float
    measured_s: float
    length: int
    shrunk_by: int
    """Between the last two measurements."""
    last_shrunk_s: float
    had_nodes_s: float
    """The last measurement at which the live nodes could have run it, had they been empty."""
    is_held_up: bool
    """The last plan left some of it out. Old work stays so, to keep its rank and its launch."""

    @property
    def is_old(self) -> bool:
        """It has waited long, and at its present pace will wait as long again."""
        is_long = self.measured_s >= self.since_s + LONG_WAIT_S
        return self.is_held_up and is_long and self.length > 2 * self.shrunk_by

    @property
    def has_long_lacked_nodes(self) -> bool:
        return self.measured_s >= self.had_nodes_s + LONG_WAIT_S

    def is_stuck(self, wait_s: float) -> bool:
        return self.measured_s >= self.last_shrunk_s + wait_s


Backlogs = Mapping[DemandKey, Backlog]


def before_plan(backlogs: Backlogs, demand: Demand, policy: Policy, now_s: float) -> Backlogs:
    pending, current = demand.pending() if backlogs else {}, {}
    for key, backlog in backlogs.items():
        if (length := pending.get(key, 0)) and now_s >= backlog.measured_s + _interval_s(policy):
            shrunk_by = max(backlog.length - length, 0)
            last_shrunk_s = now_s if shrunk_by else backlog.last_shrunk_s
            current[key] = backlog._replace(
                measured_s=now_s, length=length, shrunk_by=shrunk_by, last_shrunk_s=last_shrunk_s
            )
        elif length:
            current[key] = backlog
    return current


def after_plan(backlogs: Backlogs, capacity: Capacity, plan: Plan, now_s: float) -> Backlogs:
    """Work waits until all of it fits on live nodes. A launch may yet fail, so it ends no wait."""
    snapshot = capacity.view.snapshot
    demand, booting = snapshot.demand, Counter[DemandKey]()
    for each in plan.placements:
        if each.instance_id not in snapshot.nodes.by_instance:
            keys: list[DemandKey] = [demand.requests[index].bundle for index, _ in each.requests]
            keys += [demand.gangs[index].id for index, _ in each.gang_bundles]
            coming = capacity.view.fleet.instances.get(each.instance_id or "")
            is_failing = each.node_type in capacity.view.fleet.backoffs
            is_booting = coming is not None and coming.has_host and not is_failing
            booting.update(dict.fromkeys(keys, int(is_booting)))
    unmet: dict[DemandKey, None] = {}
    for waiting in (each for each in plan.unmet if not each.infeasible):
        if waiting.kind is DemandKind.REQUEST:
            unmet[demand.requests[waiting.position].bundle] = None
        elif waiting.kind is DemandKind.GANG:
            unmet[demand.gangs[waiting.position].id] = None
    pending, fits, current = demand.pending(), fits_live_nodes(capacity), {}
    for key in {**booting, **unmet}:
        backlog = backlogs.get(key) or Backlog(now_s, now_s, pending[key], 0, now_s, now_s, False)
        if backlog.since_s < backlog.measured_s == now_s and fits(key):
            backlog = backlog._replace(had_nodes_s=now_s)
        if booting[key] > BOOTING_SHARE * len(capacity.view.steady.keys):
            backlog = backlog._replace(last_shrunk_s=now_s)
        current[key] = backlog._replace(is_held_up=key in unmet or backlog.is_old)
    return current


def fits_live_nodes(capacity: Capacity) -> Callable[[DemandKey], bool]:
    """Whether the nodes that have joined could run some pending work, if they were empty."""
    gangs = {each.id: each for each in capacity.view.snapshot.demand.gangs}

    @cache
    def places(bundle: Bundle, most_on_one: int) -> int:
        sizes = ((node, count) for node, count in capacity.sizes_for([bundle]) if node.node)
        return sum(n * min(fit_on_node(bundle, x.total, x.labels), most_on_one) for x, n in sizes)

    def fits(key: DemandKey) -> bool:
        if isinstance(key, Bundle):
            return places(key, 1) > 0
        most = 1 if gangs[key].strategy is Strategy.STRICT_SPREAD else MANY
        return all(places(each, most) >= count for each, count in needs_of(gangs[key]).items())

    return fits


def due_s(backlogs: Backlogs, policy: Policy) -> float:
    earliest_s = min((each.measured_s for each in backlogs.values()), default=math.inf)
    return earliest_s + _interval_s(policy)


def _interval_s(policy: Policy) -> float:
    return min(policy.accelerator_wait_s or LONG_WAIT_S, LONG_WAIT_S) / 2
