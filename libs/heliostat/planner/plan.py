"""One plan, from the census to the reasons."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from heliostat.model.demand import Demand
from heliostat.model.fleet import Fleet
from heliostat.model.plan import DemandKind, Plan, Unmet
from heliostat.model.prices import prices_of
from heliostat.model.reason import Code, Reason
from heliostat.model.snapshot import Snapshot
from heliostat.model.spec import ClusterSpec
from heliostat.planner.demand.tiers import Reserves, reserves_of
from heliostat.planner.disruption.pipeline import Removals
from heliostat.planner.explain import sentences, warnings
from heliostat.planner.explain.limits import Limits
from heliostat.planner.explain.unmet import Obstacles
from heliostat.planner.hindsight import Hindsight
from heliostat.planner.scale_up.allocate import Procurement
from heliostat.planner.scale_up.placement_group_deadline import find_partial
from heliostat.planner.supply.capacity import ClusterNode, cluster_nodes, counted_by_type
from heliostat.planner.supply.offers import PurchaseLimits
from heliostat.planner.supply.stalled_launches import find_stalls
from heliostat.planner.supply.undersized import as_observed, describe_undersized

_SHARED = (Code.CLUSTER_MAXIMUM, Code.SPENDING_CAP)
_FOR_A_MINIMUM = Reason(Code.CLUSTER_MAXIMUM, "a min_workers needs the room under max_workers")


def make_plan(
    spec: ClusterSpec,
    fleet: Fleet,
    snapshot: Snapshot,
    now_s: float,
    hindsight: Hindsight | None = None,
) -> Plan:
    """`snapshot` must be fresh."""
    planner = _Planner(spec, fleet, snapshot, now_s, hindsight or Hindsight())
    reserves = reserves_of(spec, fleet, snapshot, now_s)
    plan = planner.plan(reserves)
    if all(reason.code != Code.SPARE for *_, reason in (*plan.kept, *plan.launches)):
        return plan
    if not (waiting := _waiting(spec, plan)):
        return plan
    blocked = _blocked_work(plan)
    limit = blocked[0].reason if blocked else _FOR_A_MINIMUM
    leaner = _with_less_spare(spec, planner, reserves, limit)
    return leaner if _waiting(spec, leaner) < waiting else plan


def _waiting(spec: ClusterSpec, plan: Plan) -> int:
    """The work, and the hosts of minimums, for which the shared limits leave no room."""
    hosts = Counter(each.node_type for each in plan.kept if each.reason.code != Code.HEAD)
    hosts += sentences.hosts_launched(plan.launches)
    lacking = sum(max(each.min_workers - hosts[name], 0) for name, each in spec.node_types.items())
    room = max(spec.max_workers - hosts.total(), 0)
    return sum(each.copies for each in _blocked_work(plan)) + max(lacking - room, 0)


def _blocked_work(plan: Plan) -> list[Unmet]:
    """What waits for a limit that spare capacity counts towards too."""
    return [x for x in plan.unmet if x.kind is not DemandKind.SPARE and x.reason.code in _SHARED]


def _with_less_spare(
    spec: ClusterSpec, planner: "_Planner", reserves: Reserves, limit: Reason
) -> Plan:
    """Give up about as little spare capacity as lets the work run, or else all of it."""

    def giving_up(most: int) -> Plan:
        spare = [each._replace(copies=max(each.copies - most, 0)) for each in reserves.spare]
        plan = planner.plan(replace(reserves, spare=tuple(spare)))
        reason = limit._replace(message=f"work comes first: {limit.message}")
        given_up = (
            Unmet(DemandKind.SPARE, index, min(copies, most), str(bundle), reason, False)
            for index, (bundle, copies) in enumerate(reserves.spare)
            if copies
        )
        return replace(plan, unmet=(*plan.unmet, *given_up))

    largest = max(each.copies for each in reserves.spare)
    without = giving_up(largest)
    if _waiting(spec, without):
        return without
    plans = (giving_up(2**power) for power in range((largest - 1).bit_length()))
    return next((plan for plan in plans if not _waiting(spec, plan)), without)


class _Planner:
    def __init__(
        self, spec: ClusterSpec, fleet: Fleet, snapshot: Snapshot, now_s: float, past: Hindsight
    ) -> None:
        short = {name: each for name, each in fleet.shortfalls.items() if now_s < each.retry_time_s}
        prices = prices_of(spec)
        self._spec, self._fleet = as_observed(spec, fleet, short)
        self._demand: Demand = snapshot.demand
        self._now_s = now_s
        self._past = past
        self._everyone = cluster_nodes(self._spec, prices, self._fleet, snapshot, past.free)
        self._stalls = find_stalls(spec, fleet, self._everyone, now_s)
        undersized = {name: describe_undersized(each) for name, each in short.items()}
        unbilled = self._stalls.queued - self._stalls.movable
        self._terms = PurchaseLimits(
            self._spec, prices, self._stalls.backing_off, undersized, unbilled
        )
        self._due_s = min([self._stalls.due_s, *(each.retry_time_s for each in short.values())])

    def plan(self, reserves: Reserves) -> Plan:
        removals = self._start_removals()
        members = removals.remaining()
        bought = self._procure(members, reserves)
        needed = self._needed_without_lag(members, reserves) | bought.needed
        self._release(removals, needed, bought)
        if any(bought.main.shortfall) and len(removals.remaining()) < len(members):
            bought, needed = self._trade(members, removals, reserves, bought, needed)
            removals = self._start_removals()
            self._release(removals, needed, bought)

        members, launches = removals.remaining(), tuple(bought.launches)
        partial = find_partial(bought.served, self._now_s)
        needed = needed | {each: reason for gang, reason in partial for each in gang.idle_ids}
        unmet = tuple(self._unmet(members, bought))
        removed, kept = tuple(removals.removed.values()), tuple(removals.kept(needed))
        coming = sum(m.on_the_way and m.id not in self._stalls.causes for m in members)
        due_s = min(removals.due_s, reserves.due_s, self._due_s)
        return Plan(
            summary=sentences.summary(launches, removed, unmet, coming),
            launches=launches,
            removals=removed,
            kept=kept,
            unmet=unmet,
            placements=tuple(sentences.placements(self._spec, bought.main.demand)),
            price_per_hour=round(bought.price_per_hour, 6),
            prices_estimated=bool(self._terms.prices.estimated),
            notes=(
                *warnings.notes(self._spec, self._fleet, members, self._now_s),
                *dict.fromkeys(reason for _, reason in partial),
            ),
            kept_totals=tuple(warnings.kept_totals(self._terms.prices, members, kept)),
            partial_gangs=tuple(gang for gang, _ in partial),
            unneeded=removals.unneeded,
            due_s=due_s if due_s < math.inf else None,
        )

    def _start_removals(self) -> Removals:
        return Removals(self._spec, self._fleet, self._everyone, self._now_s)

    def _procure(self, members: list[ClusterNode], reserves: Reserves) -> Procurement:
        terms, stalls, doubts = self._terms, self._stalls, self._past.doubts
        return Procurement(terms, stalls, members, self._demand, reserves, doubts, self._now_s)

    def _needed_without_lag(
        self, members: list[ClusterNode], reserves: Reserves
    ) -> dict[str, Reason]:
        """Room that has just been taken still counts as free, which is no ground to cancel.

        While nodes keep joining there is always some, so a few launches would seem unneeded.
        """
        is_due = any(self._past.overdue.values()) or not self._spec.policy.unneeded_launch_grace_s
        cancellable = {member.id for member in members if member.can_be_cancelled} if is_due else ()
        if not (cancellable and self._past.free):
            return {}
        reported = [m._replace(free=m.node.available) if m.node else m for m in members]
        needed = self._procure(reported, reserves).needed
        return {
            key: needed[key]
            for key in cancellable
            if key in needed and key not in self._stalls.movable
        }

    def _release(self, removals: Removals, needed: dict[str, Reason], bought: Procurement) -> None:
        stalls = self._stalls
        removals.withdraw({each: stalls.causes[each] for each in stalls.movable - needed.keys()})
        removals.count_launches(bought.hosts)
        removals.cancel_unneeded(needed, self._past.overdue)
        removals.remove_idle(needed, self._past.released)

    def _trade(
        self,
        members: list[ClusterNode],
        removals: Removals,
        reserves: Reserves,
        first: Procurement,
        needed: dict[str, Reason],
    ) -> tuple[Procurement, dict[str, Reason]]:
        """Spend the room under the limits that the members which leave set free."""
        second = self._procure(removals.remaining(), reserves)
        if second.main.shortfall >= first.main.shortfall and not second.hosts - first.hosts:
            return first, needed
        # A node of a type that would only be launched again had better stay.
        wanted = second.hosts
        staying: dict[tuple[str, str], list[str]] = {}
        unsound = {
            m.instance.replica for m in members if m.instance and m.id in self._stalls.causes
        }
        for member in members:
            if (
                member.id in removals.removed
                and member.instance
                and member.instance.replica not in unsound
            ):
                if member.instance.replica not in staying and wanted[member.node_type] > 0:
                    wanted[member.node_type] -= self._spec.hosts_per_replica(member.node_type)
                    staying[member.instance.replica] = []
                staying.get(member.instance.replica, []).append(member.id)
        if reprieved := {each for hosts in staying.values() for each in hosts}:
            rest = [m for m in members if m.id in reprieved or m.id not in removals.removed]
            third = self._procure(rest, reserves)
            if third.main.shortfall <= second.main.shortfall:
                second, needed = third, dict.fromkeys(reprieved, sentences.FOR_DEMAND) | needed
        # The launches were planned in the room of every stalled host that is not needed now.
        needed = {k: reason for k, reason in needed.items() if k not in self._stalls.movable}
        return second, needed | second.needed

    def _unmet(self, members: list[ClusterNode], bought: Procurement) -> Iterator[Unmet]:
        counted = [member for member in members if member.id not in self._stalls.movable]
        workers: Counter[str] = counted_by_type(self._spec, counted) + bought.hosts
        obstacles = Obstacles(Limits(self._terms, counted, workers, bought.price_per_hour))
        yield from sentences.unmet(self._spec, self._demand, bought.main, obstacles)
        for kind, served in bought.reserved.items():
            for unmet in sentences.unplaced(self._spec, kind, served, obstacles):
                # Ray knows nothing of this demand, so it must not be told that it is infeasible.
                yield unmet._replace(infeasible=False)
