"""Splits the demand into tiers. A tier gets only the room that the tiers before it leave.

The order is: minimums, work by age, `request_resources`, replacements for draining nodes, and spare
capacity.

Within pending work of one age, placement groups go in Ray's order, and then as many tasks and
actors as possible, so small ones go before large ones. A placement group that does not fit buys
nothing, and holds up no later one.
"""

import math
from collections.abc import Set
from itertools import pairwise
from typing import NamedTuple

from heliostat.model.cluster_view import ClusterView
from heliostat.model.demand import (
    Demand,
    DemandKey,
)
from heliostat.model.plan import DemandKind
from heliostat.model.spec import Policy
from heliostat.planner.demand.backlog import Backlogs, fits_live_nodes
from heliostat.planner.demand.replacement import replacements
from heliostat.planner.supply.capacity import Capacity

# Each tier is packed by itself, so the youngest of the old work shares the last of a few.
MAX_OLD_TIERS = 3


class Tier(NamedTuple):
    kind: DemandKind
    """REQUEST stands for all of Ray's pending work, placement groups included."""
    demand: Demand
    is_old: bool = False
    is_starved: bool = False
    """It is old, and for a long while the cluster has had no nodes that could run it."""


def work_tiers(
    demand: Demand, backlogs: Backlogs, capacity: Capacity, early: Set[DemandKey]
) -> list[Tier]:
    """Starved work, then other old work, each from the oldest; then `early`; then the rest."""
    fits, tiers = fits_live_nodes(capacity), []
    old = {key: each for key, each in backlogs.items() if each.is_old}
    starved = {k: x.had_nodes_s for k, x in old.items() if x.has_long_lacked_nodes and not fits(k)}
    for since_s in (starved, {k: x.since_s for k, x in old.items() if k not in starved}):
        firsts_s = sorted(set(since_s.values()))[:MAX_OLD_TIERS]
        for start_s, end_s in pairwise([*firsts_s, math.inf]):
            keys = {key for key, time_s in since_s.items() if start_s <= time_s < end_s}
            tiers.append(
                Tier(DemandKind.REQUEST, demand.only(keys.__contains__), True, since_s is starved)
            )
    if early := early - old.keys():
        tiers.append(Tier(DemandKind.REQUEST, demand.only(early.__contains__)))
    rest = demand.only(lambda key: key not in old and key not in early) if tiers else demand
    return [*tiers, Tier(DemandKind.REQUEST, rest)]


def reserve_tiers(view: ClusterView, now_s: float) -> list[Tier]:
    """Room that is asked for although no work is waiting for it."""
    spare = (
        each.request
        if each.schedule is None or each.schedule.is_open(now_s)
        else each.request._replace(copies=0)
        for each in view.spec.policy.spare
    )
    return [
        Tier(DemandKind.FLOOR, Demand(view.snapshot.demand.floor)),
        Tier(DemandKind.REPLACEMENT, replacements(view)),
        Tier(DemandKind.SPARE, Demand(tuple(spare))),
    ]


def schedule_changes_s(policy: Policy, now_s: float) -> list[float]:
    return [each.schedule.next_change_s(now_s) for each in policy.spare if each.schedule]
