"""Puts the price of every machine that is being paid for on the account of what it does."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from typing import NamedTuple

from heliostat.cost.resource_prices import PriceSplit, split_price
from heliostat.model.cluster_view import ClusterView
from heliostat.model.fleet import BEING_DRAINED, Instance, InstanceState
from heliostat.model.plan import Plan
from heliostat.model.reason import Code
from heliostat.model.snapshot import Node, NodeStatus


class Activity(IntEnum):
    """The numbers are those of the API, which describes each."""

    STARTING = 1
    BUSY = 2
    HEAD = 3
    IDLE_MINIMUM = 4
    IDLE_SPARE = 5
    IDLE_TIMEOUT = 6
    IDLE_GANG = 7
    IDLE_OBJECTS = 8
    IDLE_REQUESTED = 9
    IDLE_REPLICA = 10
    IDLE_LEAVING = 11
    IDLE_OTHER = 12
    IDLE_UNUSED = 13

    @property
    def state(self) -> str:
        """`starting`, `busy`, `idle` or `head`."""
        return self.name.lower().partition("_")[0]

    @property
    def cause(self) -> str:
        """Why it is idle. Empty for the other states."""
        return self.name.lower().partition("_")[2]


class Account(NamedTuple):
    node_type: str
    activity: Activity
    estimated: bool
    """The policy has no price for the type."""


class Amount(NamedTuple):
    host_seconds: float = 0.0
    money: float = 0.0

    def plus(self, other: "Amount", times: float = 1.0) -> "Amount":
        return Amount(
            self.host_seconds + other.host_seconds * times, self.money + other.money * times
        )


Amounts = Mapping[Account, Amount]

_IDLE_CAUSES: Mapping[str, Activity] = {
    Code.MINIMUM: Activity.IDLE_MINIMUM,
    Code.SPARE: Activity.IDLE_SPARE,
    Code.REPLACEMENT: Activity.IDLE_SPARE,
    Code.FORECAST: Activity.IDLE_SPARE,
    Code.HEADROOM: Activity.IDLE_SPARE,
    Code.CHEAPER_NODE: Activity.IDLE_SPARE,
    Code.IDLE_WITHIN_TIMEOUT: Activity.IDLE_TIMEOUT,
    Code.MAY_BE_NEEDED_BY_JOB: Activity.IDLE_TIMEOUT,
    Code.WAITING_FOR_GANG: Activity.IDLE_GANG,
    Code.REQUESTED_RESOURCES: Activity.IDLE_REQUESTED,
    Code.REPLICA_IN_USE: Activity.IDLE_REPLICA,
}
_ENDED = frozenset({InstanceState.STOPPED, InstanceState.DELETING})


class Machines(NamedTuple):
    """Some that are of one type and size, and do the same."""

    account: Account
    price: float
    """Of one, for an hour."""
    copies: int
    split: PriceSplit | None = None
    """Set if work can hold parts of them, as on busy nodes and on the head."""
    nodes: Iterable[Node] = ()
    """Set together with `split`."""


def each_second(view: ClusterView, plan: Plan) -> Amounts:
    """What one second costs. `plan` must have been made on `view`."""
    return amounts_of(paid_machines(view, plan))


def amounts_of(machines: Iterable[Machines]) -> Amounts:
    """What one second of these machines costs.

    A busy node counts as busy for the part of its price that work holds. The rest is idle.
    """
    hosts: defaultdict[tuple[Account, float], float] = defaultdict(float)
    for account, price, copies, split, nodes in machines:
        if split is None or account.activity is not Activity.BUSY:
            hosts[account, price] += copies
            continue
        unused = account._replace(activity=Activity.IDLE_UNUSED)
        for free, count in Counter(map(split.free_on, nodes)).items():
            share = split.share_of(split.held(free))
            hosts[account, price] += share * count
            hosts[unused, price] += round(1 - share, 12) * count
    amounts: dict[Account, Amount] = {}
    for (account, price), count_of in hosts.items():
        if count_of:
            second = Amount(1.0, price / 3600)
            amounts[account] = amounts.get(account, Amount()).plus(second, count_of)
    return amounts


def paid_machines(view: ClusterView, plan: Plan) -> Iterator[Machines]:
    steady = view.steady
    kept = {each.instance_id: each.reason.code for each in plan.kept_in_brief}
    for key, instance, node, copies in view.machines():
        if (paid := paid_machine(view, instance, node, kept.get(key, ""))) is None:
            continue
        if copies > 1:
            group = steady.groups[steady.keys[key]].values() if paid.split else ()
            paid = paid._replace(copies=copies, nodes=[each.node for each in group if each.node])
        yield paid


def paid_machine(
    view: ClusterView, instance: Instance | None, listed: Node | None, code: str
) -> Machines | None:
    """One machine, or None if it is not paid for. `code` says why the plan keeps it."""
    spec, prices = view.spec, view.prices
    node = None if listed is None or listed.status is NodeStatus.DEAD else listed
    # A machine counts from when it has a host until it has gone; a node in any case.
    if node is None and not (instance and instance.has_host):
        return None
    activity, name = _activity(instance, node, code), view.type_of(instance, node)
    resources = node.total if node else instance.resources if instance else {}
    account, price = Account(name, activity, spec.is_estimated(name)), prices.of(name, resources)
    if node is None or activity not in (Activity.BUSY, Activity.HEAD):
        return Machines(account, price, 1)
    return Machines(account, price, 1, split_price(spec, prices, name, node.total), [node])


def _activity(instance: Instance | None, node: Node | None, code: str) -> Activity:
    if (node and node.is_head) or (instance and instance.is_head):
        return Activity.HEAD
    state = instance.state if instance else InstanceState.RUNNING
    if node is None:
        if instance and instance.join_time_s is None and state is not InstanceState.LOST:
            return Activity.STARTING
        return Activity.IDLE_LEAVING if state in BEING_DRAINED | _ENDED else Activity.IDLE_OTHER
    if state in _ENDED and node.status is not NodeStatus.DRAINING:
        return Activity.IDLE_LEAVING
    if node.status is NodeStatus.RUNNING:
        return Activity.IDLE_OBJECTS if code == Code.HOLDING_OBJECTS else Activity.BUSY
    if node.status is NodeStatus.DRAINING:
        return Activity.BUSY if node.available != node.total else Activity.IDLE_LEAVING
    if state in BEING_DRAINED:
        return Activity.IDLE_LEAVING
    return _IDLE_CAUSES.get(code, Activity.IDLE_OTHER)
