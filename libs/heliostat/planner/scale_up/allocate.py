"""Serves each kind of demand in turn, from the room and the limits that the earlier ones leave.

Each kind is first bought for as if the stalled hosts were not there and their types were resting,
which is the fall-back. Types that have failed before come after the others. What is then left over
is tried on the stalled hosts, with no type resting. Whatever that uses is kept: a host keeps its
place in a queue, and a placement group keeps the nodes that it already has.
"""

from collections import Counter
from dataclasses import replace

from heliostat.model.demand import Demand, Request
from heliostat.model.plan import DemandKind, Launch
from heliostat.model.prices import PRICE_SLACK
from heliostat.model.reason import Code, Reason
from heliostat.planner.demand.items import Avoided
from heliostat.planner.demand.tiers import Reserves
from heliostat.planner.explain import sentences
from heliostat.planner.scale_up.leftovers import demand_after, room_after
from heliostat.planner.scale_up.purchase import Allocation, Purchase, purchase
from heliostat.planner.scale_up.replay_check import steady_purchase
from heliostat.planner.supply.capacity import ClusterNode, counted_by_type
from heliostat.planner.supply.offers import PurchaseLimits
from heliostat.planner.supply.stalled_launches import StalledLaunches


class Procurement:
    def __init__(
        self,
        terms: PurchaseLimits,
        stalls: StalledLaunches,
        members: list[ClusterNode],
        demand: Demand,
        reserves: Reserves,
        doubts: Avoided,
        now_s: float,
    ) -> None:
        self.launches: list[Launch] = []
        self.price_per_hour = 0.0
        self.needed: dict[str, Reason] = {}
        self.served: list[Allocation] = []
        """Every packing that holds members."""
        self.reserved: dict[DemandKind, Allocation] = {}
        self._terms, self._stalls, self._doubts, self._now_s = terms, stalls, doubts, now_s
        self._stalled = [m for m in members if m.id in stalls.queued]
        self._members = [
            member._replace(on_the_way=False) if member.id in stalls.causes else member
            for member in members
            if member.id not in stalls.movable
        ]
        self._unsettled: Purchase | None = None
        self.main = self._serve(DemandKind.REQUEST, demand)
        self._reserve(DemandKind.REPLACEMENT, reserves.replacements)
        self._reserve(DemandKind.SPARE, reserves.spare)

    @property
    def hosts(self) -> Counter[str]:
        """What is launched, by node type."""
        return sentences.hosts_launched(self.launches)

    def _reserve(self, kind: DemandKind, requests: tuple[Request, ...]) -> None:
        if any(each.copies for each in requests):
            self.reserved[kind] = self._serve(kind, Demand(requests)).demand

    def _serve(self, kind: DemandKind, demand: Demand) -> Purchase:
        terms, tried = self._terms, self._stalls.tried
        first = last = self._buy(
            kind, demand, replace(terms, backing_off={**terms.backing_off, **tried})
        )
        if tried and any(first.shortfall):
            demand = demand_after(demand, first)
            last = self._buy(kind, demand, terms)
        if terms.backing_off and any(last.shortfall):
            self._try_stalled(kind, demand_after(demand, last))
        return first

    def _buy(self, kind: DemandKind, demand: Demand, terms: PurchaseLimits) -> Purchase:
        doubts = self._doubts if kind is DemandKind.REQUEST else {}
        bought = steady_purchase(
            terms, self._room(), demand, lambda some: purchase(terms, some, demand, doubts)
        )
        self._hold(kind, bought)
        self._launch(kind, bought)
        return bought

    def _try_stalled(self, kind: DemandKind, demand: Demand) -> None:
        stalled = self._stalled_within_limits()
        ids = {member.id for member in stalled}
        members = [member for member in self._room() if member.id not in ids] + stalled
        bought = purchase(replace(self._terms, backing_off={}), members, demand, self._doubts)
        self._hold(kind, bought)
        used = {m.instance.replica for m in stalled if m.instance and m.id in self.needed}
        for member in stalled:
            if member.instance and member.instance.replica in used:
                message = f"no other type takes its work: {self._stalls.causes[member.id]}"
                self.needed[member.id] = Reason(Code.KEEPS_ITS_PLACE, message)
        self._stalled = [member for member in self._stalled if member.id not in self.needed]
        self._members = [
            member._replace(on_the_way=False) if member.id in ids else member
            for member in members
            if member.id in self.needed or member.id not in self._stalls.movable
        ]
        unwanted = self._stalls.blocked | {member.node_type for member in self._stalled}
        if unwanted.isdisjoint(+bought.hosts(self._terms.spec)):
            self._launch(kind, bought)
        else:
            self._unsettled = bought.without_launches()

    def _stalled_within_limits(self) -> list[ClusterNode]:
        """Those that could be withdrawn stay only in the room that the fall-back has left."""
        terms, room = self._terms, self._room()
        slots = terms.spec.max_workers - counted_by_type(terms.spec, room).total()
        cap = terms.spec.policy.max_price_per_hour
        budget = float("inf") if cap is None else cap - terms.spending(room) + PRICE_SLACK
        replicas: dict[object, list[ClusterNode]] = {}
        for member in self._stalled:
            replicas.setdefault(member.instance and member.instance.replica, []).append(member)
        staying = []
        for hosts in replicas.values():
            if hosts[0].id in self._stalls.movable:
                if len(hosts) > slots or terms.spending(hosts) > budget:
                    continue
                slots, budget = slots - len(hosts), budget - terms.spending(hosts)
            staying += hosts
        return staying

    def _hold(self, kind: DemandKind, bought: Purchase) -> None:
        self.needed = sentences.needed_members(bought, kind) | self.needed
        self.served.append(bought.demand)

    def _launch(self, kind: DemandKind, bought: Purchase) -> None:
        self.launches += sentences.launches(self._terms, bought, self._doubts, kind)
        self.price_per_hour += bought.price_per_hour
        self._unsettled = bought

    def _room(self) -> list[ClusterNode]:
        """Worked out only when something more is to be served, which most rounds do not have."""
        if self._unsettled is not None:
            self._members = room_after(
                self._terms.spec, self._members, self._unsettled, self._now_s
            )
            self._unsettled = None
        return self._members
