"""Which limit keeps the types that would fit some demand from being launched."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from heliostat.model.fleet import Backoff
from heliostat.model.policy_settings import hub_that_sets_prices
from heliostat.model.prices import PRICE_SLACK
from heliostat.model.reason import Code, Reason, counted, type_named
from heliostat.model.spec import MAX_HOSTS_PER_PLAN, NodeType
from heliostat.planner.supply.headcount import Headcount
from heliostat.planner.supply.offers import PurchaseLimits

MAX_NAMED = 4

# Of several limits, one that ends by itself leads, and then one that holds for every type.
_ORDER = (
    Code.UPSCALING_SPEED,
    Code.BACKING_OFF,
    Code.SPENDING_CAP,
    Code.CLUSTER_MAXIMUM,
    Code.TYPE_MAXIMUM,
)


class Limits:
    def __init__(
        self,
        terms: PurchaseLimits,
        count: Headcount,
        unbilled: int,
        backoffs: Mapping[str, Backoff],
    ) -> None:
        """`count` is as of the end of the plan. `unbilled` of its hosts are stalled in a queue."""
        self._retried = {
            name: f"{type_named(name)} is being tried again after a failed launch: {each.message}"
            for name, each in backoffs.items()
            if count.coming[name] and name not in terms.backing_off
        }
        self._terms = replace(terms, backing_off={**terms.backing_off, **self._retried})
        self._count, self._unbilled = count, unbilled
        self._spending, self._cluster_room = count.spending, count.slots

    def _on_trial(self, node_type: NodeType) -> int:
        """The hosts on their way of a type that keeps failing.

        They come and go with each try, so they must not make a maximum the reason in between.
        """
        return self._count.coming[node_type.name] * (node_type.name in self._retried)

    def own_room(self, node_type: NodeType) -> int:
        """The hosts that the type's own maximum and back-off allow."""
        room = max(node_type.max_workers - self._count.of(node_type.name), 0)
        return 0 if node_type.name in self._terms.backing_off else room

    def on_one_more(self, node_types: Sequence[NodeType]) -> Reason:
        """Why not even one more replica of any of these is launched."""
        return _joined([self._first_reached(each) for each in node_types])

    def of_their_own(self, node_types: Sequence[NodeType]) -> Reason:
        return _joined([self._own(each) for each in node_types])

    def on_several(self, node_types: Sequence[NodeType]) -> Reason:
        """The limit that would be reached first if these were launched without end."""
        cluster_room, cap = self._cluster_room, self._terms.spec.policy.max_price_per_hour
        open_types = [each for each in node_types if self.own_room(each)]
        if cap is not None and open_types:
            most_expensive = max(open_types, key=self._price)
            replicas = (
                min(cluster_room, self.own_room(most_expensive)) // most_expensive.hosts_per_replica
            )
            if (
                replicas
                and self._spending + self._price(most_expensive) * replicas > cap + PRICE_SLACK
            ):
                return self._cap(most_expensive, cap)
        if cluster_room < sum(map(self.own_room, node_types)):
            return self._cluster()
        return self.of_their_own(node_types)

    def _price(self, node_type: NodeType) -> float:
        return self._terms.prices.per_host[node_type.name] * node_type.hosts_per_replica

    def _first_reached(self, node_type: NodeType) -> Reason:
        size, cap = node_type.hosts_per_replica, self._terms.spec.policy.max_price_per_hour
        on_trial = self._on_trial(node_type)
        if node_type.max_workers - self._count.of(node_type.name) + on_trial < size:
            return self._own(node_type)
        if self._cluster_room + on_trial < size:
            return self._cluster()
        if node_type.name in self._terms.backing_off:
            return self._own(node_type)
        if cap is not None and self._spending + self._price(node_type) > cap + PRICE_SLACK:
            return self._cap(node_type, cap)
        message = (
            f"one plan launches at most {MAX_HOSTS_PER_PLAN:,} nodes, so the rest follow later"
        )
        return Reason(Code.UPSCALING_SPEED, message)

    def _own(self, node_type: NodeType) -> Reason:
        name = node_type.name
        room = node_type.max_workers - self._count.of(name)
        is_open = room + self._on_trial(node_type) >= node_type.hosts_per_replica
        if is_open and name in self._terms.backing_off:
            return Reason(Code.BACKING_OFF, self._terms.backing_off[name])
        most = counted(node_type.max_workers, "node")
        return Reason(Code.TYPE_MAXIMUM, f"{type_named(name)} {_near(room)} {most}")

    def _cluster(self) -> Reason:
        most = counted(self._terms.spec.max_workers, "worker")
        if stalled := self._unbilled:
            most += f", counting {counted(stalled, 'pending node')} that a minimum keeps"
        return Reason(Code.CLUSTER_MAXIMUM, f"the cluster {_near(self._cluster_room)} {most}")

    @cached_property
    def _basis_of_prices(self) -> str:
        hub = hub_that_sets_prices(self._terms.spec)
        return f", by the default rates of the hub at {hub}" if hub else ""

    def _cap(self, node_type: NodeType, cap: float) -> Reason:
        unit = "node" if node_type.hosts_per_replica == 1 else "replica"
        return Reason(
            Code.SPENDING_CAP,
            f"max_price_per_hour is {cap:,.2f}, the workers already cost {self._spending:,.2f} an "
            f"hour, and {type_named(node_type.name)} costs {self._price(node_type):,.2f} a {unit}"
            f"{self._basis_of_prices}",
        )


def _near(room: int) -> str:
    if room > 0:
        return f"has room for only {counted(room, 'more node')} under its maximum of"
    return "is at its maximum of"


def _joined(reasons: list[Reason]) -> Reason:
    distinct = sorted(dict.fromkeys(reasons), key=lambda reason: _ORDER.index(Code(reason.code)))
    more = len(distinct) - MAX_NAMED
    rest = f"; and so on for {counted(more, 'more node type')}" if more > 0 else ""
    return Reason(distinct[0].code, "; ".join(each.message for each in distinct[:MAX_NAMED]) + rest)
