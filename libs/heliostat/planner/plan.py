"""One plan, from the census to the reasons."""

import math
from collections import Counter
from collections.abc import Callable, Mapping

from heliostat.model.fleet import Fleet
from heliostat.model.plan import Plan
from heliostat.model.prices import prices_of
from heliostat.model.reason import Reason
from heliostat.model.resources import Resources
from heliostat.model.snapshot import Snapshot
from heliostat.model.spec import ClusterSpec
from heliostat.planner import account
from heliostat.planner.census import Member, occupants_by_type, take_census
from heliostat.planner.limits import Limits
from heliostat.planner.market import Terms
from heliostat.planner.obstacles import Obstacles
from heliostat.planner.purchase import Purchase, purchase
from heliostat.planner.removals import Removals
from heliostat.planner.steadiness import steady_purchase
from heliostat.planner.workload import Doubts


def make_plan(
    spec: ClusterSpec,
    fleet: Fleet,
    snapshot: Snapshot,
    now_s: float,
    free: Mapping[str, Resources] | None = None,
    doubts: Doubts | None = None,
) -> Plan:
    """`snapshot` must be fresh. `free` and `doubts` are what earlier rounds have taught."""
    resting = {name: each for name, each in fleet.backoffs.items() if now_s < each.retry_time_s}
    terms, demand = Terms(spec, prices_of(spec), resting), snapshot.demand
    everyone = take_census(spec, terms.prices, fleet, snapshot, free or {})

    def start_removals() -> Removals:
        return Removals(spec, fleet, everyone, now_s)

    def buy(members: list[Member]) -> Purchase:
        return steady_purchase(
            terms, members, demand, lambda some: purchase(terms, some, demand, doubts or {})
        )

    removals = start_removals()
    members = removals.remaining()
    bought = buy(members)
    needed = account.needed_members(bought)
    removals.remove_idle(needed, bought.hosts(spec))
    if any(bought.shortfall) and len(removals.remaining()) < len(members):
        bought, needed = _trade(spec, members, removals, buy, bought, needed)
        removals = start_removals()
        removals.remove_idle(needed, bought.hosts(spec))

    members = removals.remaining()
    launches = tuple(account.launches(terms, bought, doubts or {}))
    workers = occupants_by_type(spec, members) + bought.hosts(spec)
    obstacles = Obstacles(Limits(terms, members, workers, bought.price_per_hour))
    unmet = tuple(account.unmet(spec, demand, bought, obstacles))
    removed = tuple(removals.removed.values())
    coming = sum(member.on_the_way for member in members)
    due_s = min([removals.due_s, *(each.retry_time_s for each in resting.values())])
    return Plan(
        summary=account.summary(launches, removed, unmet, coming),
        launches=launches,
        removals=removed,
        kept=tuple(removals.kept(needed)),
        unmet=unmet,
        placements=tuple(account.placements(spec, bought.demand)),
        price_per_hour=round(bought.price_per_hour, 6),
        prices_estimated=bool(terms.prices.estimated),
        due_s=due_s if due_s < math.inf else None,
    )


def _trade(
    spec: ClusterSpec,
    members: list[Member],
    removals: Removals,
    buy: Callable[[list[Member]], Purchase],
    first: Purchase,
    needed: dict[str, Reason],
) -> tuple[Purchase, dict[str, Reason]]:
    """Spend the room under the limits that the idle nodes which leave set free."""
    second = buy(removals.remaining())
    if second.shortfall >= first.shortfall and not (second.replicas > first.replicas).any():
        return first, needed
    # A node of a type that would only be launched again had better stay.
    wanted = Counter(dict(zip(spec.node_types, second.replicas, strict=True)))
    staying: dict[tuple[str, str], list[str]] = {}
    for member in members:
        if member.id in removals.removed and member.instance is not None:
            if member.instance.replica not in staying and wanted[member.node_type] > 0:
                wanted[member.node_type] -= 1
                staying[member.instance.replica] = []
            staying.get(member.instance.replica, []).append(member.id)
    if reprieved := {each for hosts in staying.values() for each in hosts}:
        third = buy([m for m in members if m.id in reprieved or m.id not in removals.removed])
        if third.shortfall <= second.shortfall:
            second, needed = third, dict.fromkeys(reprieved, account.FOR_DEMAND) | needed
    return second, needed | account.needed_members(second)
