"""One round of planning, from the census to the finished plan."""

import math

from heliostat.model.fleet import Fleet
from heliostat.model.plan import Plan
from heliostat.model.snapshot import Snapshot
from heliostat.model.spec import ClusterSpec
from heliostat.planner import account
from heliostat.planner.census import take_census, workers_by_type
from heliostat.planner.market import open_market
from heliostat.planner.memory import Memory
from heliostat.planner.obstacles import Obstacles
from heliostat.planner.prices import prices_of
from heliostat.planner.purchase import purchase
from heliostat.planner.removals import Removals


def make_plan(
    spec: ClusterSpec, fleet: Fleet, snapshot: Snapshot, now_s: float, memory: Memory | None = None
) -> Plan:
    """`snapshot` must be fresh. `memory` must already have taken it in."""
    memory = memory or Memory()
    prices = prices_of(spec)
    removals = Removals(spec, fleet, take_census(spec, fleet, snapshot, memory.free()), now_s)
    removals.enforce_maximums()
    members = removals.remaining()
    market = open_market(spec, fleet, members, prices, now_s)
    bought = purchase(spec, members, snapshot.demand, market)
    needed = account.needed_members(bought)
    removals.remove_idle(needed)

    launches = tuple(account.launches(spec, bought, prices))
    workers = workers_by_type(members)
    for launch in launches:
        workers[launch.node_type] += launch.hosts
    unmet = tuple(account.unmet(spec, bought, Obstacles(spec, fleet, members, workers, now_s)))
    removed = tuple(removals.removed.values())
    coming = sum(member.on_the_way for member in members)
    retries = (each.retry_time_s for each in fleet.backoffs.values() if each.retry_time_s > now_s)
    due_s = min(removals.due_s, memory.due_s or math.inf, *retries)
    return Plan(
        summary=account.summary(launches, removed, unmet, coming),
        launches=launches,
        removals=removed,
        kept=tuple(removals.kept(needed)),
        unmet=unmet,
        placements=tuple(account.placements(spec, bought.demand)),
        price_per_hour=round(float(bought.replicas @ market.price), 6),
        prices_estimated=bool(prices.estimated),
        due_s=due_s if due_s < math.inf else None,
    )
