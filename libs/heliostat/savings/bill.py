"""Hands out the cluster's money to the advisers, so that no saving is counted twice.

An adviser never works out money by itself. It claims nodes, each of which can be claimed once, or
some of a node type's recorded hours. All claims on a type together stay within what it costs.

Whether a node would really go is for the planner to say. `would_go` makes a plan for the cluster as
it would be after the earlier advice, with some more nodes empty. So minimums, spare capacity,
`request_resources`, pending work and multi-host replicas keep nodes here just as they do there.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.fleet import Fleet
from heliostat.model.plan import Plan
from heliostat.model.prices import PRICE_SLACK
from heliostat.model.reason import Code
from heliostat.model.resources import belongs_to_group
from heliostat.model.snapshot import WORKING, Node, NodeStatus, Snapshot
from heliostat.model.spec import ClusterSpec, ProviderTraits
from heliostat.planner.offline import fleet_of_nodes
from heliostat.planner.plan import make_plan
from heliostat.savings.inputs import SavingsInputs
from heliostat.savings.saving import Money

# A node that would go within this time counts as one that goes.
_PATIENCE_S = 86_400.0


class Bill:
    def __init__(self, inputs: SavingsInputs) -> None:
        self._inputs = inputs
        self._claimed: set[str] = set()
        self._needed: set[str] = set()
        self._spent: defaultdict[str, float] = defaultdict(float)
        self._spec = _free_to_remove(inputs.spec)
        self._baseline: tuple[set[str], float] | None = None

    def unclaimed(self, nodes: Iterable[ClusterNode]) -> list[ClusterNode]:
        return [each for each in nodes if not (each.id in self._claimed or each.id in self._needed)]

    def keep(self, nodes: Iterable[ClusterNode]) -> None:
        """Some advice counts on these nodes, so no other may do away with them."""
        self._needed.update(each.id for each in nodes)

    def claim(self, nodes: Iterable[ClusterNode], less_per_hour: float = 0.0) -> Money:
        """The price of those that nobody has claimed, less that of any nodes that replace them."""
        nodes = self.unclaimed(nodes)
        self._claimed.update(each.id for each in nodes)
        prices: defaultdict[str, float] = defaultdict(float)
        for each in nodes:
            prices[each.node_type] += self._inputs.price(each)
        return Money(
            sum(self._spend(*each) for each in prices.items()) - less_per_hour,
            any(map(self._inputs.spec.is_estimated, prices)),
            frozenset(prices),
            tuple(each.id for each in nodes),
        )

    def claim_time(self, node_type: str, mean_nodes: float) -> Money:
        """The price of so many nodes on average, whichever they are at the time."""
        per_hour = mean_nodes * self._inputs.view.prices.per_host[node_type]
        is_estimated = self._inputs.spec.is_estimated(node_type)
        return Money(self._spend(node_type, per_hour), is_estimated, frozenset([node_type]))

    def lower_minimum(self, node_type: str, hosts: int) -> None:
        """Later advice builds on a minimum that this advice lowers."""
        types = self._spec.node_types
        lowered = replace(types[node_type], min_workers=hosts)
        self._spec = replace(self._spec, node_types={**types, node_type: lowered})

    def minimum(self, node_type: str) -> int:
        return self._spec.node_types[node_type].min_workers

    def unit_of(self, node: ClusterNode) -> Hashable:
        """Equal for the nodes that can only go together."""
        if self._inputs.spec.traits.removes_by_count:
            return node.node_type
        return node.instance.replica if node.instance else node.id

    def would_go(self, emptied: Sequence[ClusterNode]) -> dict[str, list[ClusterNode]]:
        """For each of `emptied`: the nodes that are removed thanks to it, if there are any.

        That is mostly the node itself. It can also be the idle hosts of its replica, or an idle
        node whose place it takes as spare capacity.
        """
        emptied = self.unclaimed(emptied)
        if not emptied:
            return {}
        leaving, launches_cost = self._leaving_anyway()
        plan = self._plan(leaving | self._claimed, {each.id for each in emptied})
        nodes = self._inputs.nodes
        gone = [nodes[x.instance_id] for x in plan.removals if x.instance_id in nodes]
        gone = [each for each in gone if each.node]
        # A node that makes way for a launch saves nothing.
        extra = plan.price_per_hour - launches_cost
        while gone and extra > PRICE_SLACK:
            extra -= self._inputs.price(gone.pop())
        by_unit = {self.unit_of(each): each.id for each in emptied}
        units_gone = set(map(self.unit_of, gone))
        staying = [key for unit, key in by_unit.items() if unit not in units_gone]
        found = defaultdict(list)
        for node in gone:
            if (unit := self.unit_of(node)) not in by_unit and staying:
                by_unit[unit] = staying.pop()
            if unit in by_unit:
                found[by_unit[unit]].append(node)
        return dict(found)

    def _leaving_anyway(self) -> tuple[set[str], float]:
        """The nodes that go with no advice, and the price of the launches that are due."""
        if self._baseline is None:
            plan = self._plan(self._claimed, set())
            self._baseline = {each.instance_id for each in plan.removals}, plan.price_per_hour
        return self._baseline

    def _plan(self, gone: set[str], emptied: set[str]) -> Plan:
        inputs, snapshot = self._inputs, self._inputs.view.snapshot
        long_ago_s = inputs.now_s - _PATIENCE_S
        changes: dict[str, Node | None] = {}
        for node_id, node in snapshot.nodes.by_id.items():
            if node.instance_id in gone:
                changes[node_id] = None
            elif node.instance_id in emptied and node.status in WORKING:
                # The node that has been idle for longest leaves first.
                changes[node_id] = _empty(node, long_ago_s - 1)
            elif node.instance_id in self._needed_by_jobs:
                changes[node_id] = replace(node, status=NodeStatus.RUNNING, idle_since_s=None)
            elif node.idle_since_s is not None:
                changes[node_id] = replace(node, idle_since_s=long_ago_s)
        nodes = snapshot.nodes.updated(changes)
        snapshot = Snapshot(snapshot.cluster_id, snapshot.time_s, nodes, snapshot.demand)
        return make_plan(self._spec, self._fleet(snapshot, gone), snapshot, inputs.now_s)

    def _fleet(self, snapshot: Snapshot, gone: set[str]) -> Fleet:
        if self._inputs.spec.read_only:
            return fleet_of_nodes(self._spec, snapshot)
        fleet = self._inputs.view.fleet
        instances = fleet.instances.copy()
        for key in gone:
            instances.put(key, None)
        return replace(fleet, instances=instances)

    def _spend(self, node_type: str, per_hour: float) -> float:
        granted = min(per_hour, self._cost_of(node_type) - self._spent[node_type])
        self._spent[node_type] += granted
        return granted

    def _cost_of(self, node_type: str) -> float:
        """An hour of a type: what it costs now, or on average if that is more."""
        inputs, ledger = self._inputs, self._inputs.ledger
        mean_nodes = ledger.mean(ledger.nodes(node_type, lambda _: True))
        usual = mean_nodes * inputs.view.prices.per_host.get(node_type, 0.0)
        return max(self._costs_now[node_type], usual)

    @cached_property
    def _needed_by_jobs(self) -> set[str]:
        """These are idle, but stay for a driver or an actor, which a single plan cannot see."""
        return {key for key, each in self._inputs.kept.items() if each.code == Code.NEEDED_BY_JOB}

    @cached_property
    def _costs_now(self) -> defaultdict[str, float]:
        view = self._inputs.view
        costs: defaultdict[str, float] = defaultdict(float)
        for _, instance, node, copies in view.machines():
            if machine := instance or node:
                size = node.total if node and node.status is not NodeStatus.DEAD else {}
                size = size or (instance.resources if instance else {})
                costs[machine.node_type] += copies * view.prices.of(machine.node_type, size)
        return costs


def _free_to_remove(spec: ClusterSpec) -> ClusterSpec:
    """Budgets only delay a removal. Where Heliostat may not remove at all, a step says who can."""
    policy = replace(
        spec.policy,
        max_concurrent_drains=None,
        max_removals_per_minute=None,
        shrink_without_drain=True,
    )
    return replace(spec, policy=policy, traits=ProviderTraits() if spec.read_only else spec.traits)


def _empty(node: Node, since_s: float) -> Node:
    total = {name: units for name, units in node.total.items() if not belongs_to_group(name)}
    return replace(
        node,
        status=NodeStatus.IDLE,
        total=total,
        available=total,
        idle_since_s=since_s,
        activity=(),
    )
