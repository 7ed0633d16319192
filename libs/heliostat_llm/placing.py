"""Asks the planner what an empty cluster, with only its head, would buy for a set of replicas."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from heliostat.errors import InvalidInputError
from heliostat.model.demand import Bundle, Demand, PlacementGroup, Request, Strategy
from heliostat.model.plan import DemandKind
from heliostat.model.prices import prices_of
from heliostat.model.reason import Reason
from heliostat.model.resources import ACCELERATOR_PREFIX, HEAD_RESOURCE, UNIT, Shape
from heliostat.model.snapshot import Node, NodeList, NodeStatus, Snapshot
from heliostat.model.spec import ClusterSpec
from heliostat.planner.offline import fleet_of_nodes
from heliostat.planner.plan import make_plan

MAX_BUNDLES = 100_000
_HEAD = "head"


class Need(NamedTuple):
    """Copies of one replica, or of one gang of replicas."""

    name: str
    copies: int
    bundles: tuple[Shape, ...]
    strategy: Strategy | None
    """None for one actor outside any placement group."""
    groupings: tuple[tuple[tuple[Shape, ...], ...], ...] = ()
    """Ways to cut the bundles into parts that should each have one node, the best first."""


class Hosts(NamedTuple):
    """Equal nodes that hold the same."""

    node_type: str
    copies: int
    holds: tuple[tuple[str, int], ...] = ()
    """Pairs of a need's name and the number of its bundles on each node."""
    is_head: bool = False


@dataclass(frozen=True, slots=True)
class ReplicaLayout:
    hosts: tuple[Hosts, ...]
    unmet: tuple[tuple[Need, Reason], ...]
    """Each need has the number of copies that were left out."""

    @property
    def workers(self) -> Counter[str]:
        found: Counter[str] = Counter()
        for each in self.hosts:
            if not each.is_head:
                found[each.node_type] += each.copies
        return found

    def price_per_hour(self, spec: ClusterSpec, *, head: bool = True) -> float:
        prices = prices_of(spec).per_host
        paid = (each for each in self.hosts if head or not each.is_head)
        return round(sum(prices[each.node_type] * each.copies for each in paid), 6)


def wanted_by(needs: Sequence[Need]) -> set[str]:
    """The accelerators that they name."""
    names = {name for need in needs for shape in need.bundles for name, _ in shape}
    return {n.removeprefix(ACCELERATOR_PREFIX) for n in names if n.startswith(ACCELERATOR_PREFIX)}


def place(spec: ClusterSpec, needs: Sequence[Need]) -> ReplicaLayout:
    if (bundles := sum(each.copies * len(each.bundles) for each in needs)) > MAX_BUNDLES:
        raise InvalidInputError(
            f"the deployments come to {bundles:,} bundles, and the limit is {MAX_BUNDLES:,}"
        )
    actors = [each for each in needs if each.strategy is None and each.copies and each.bundles[0]]
    groups: list[Need] = []
    gangs: list[PlacementGroup] = []
    for need in needs:
        if need.strategy is not None:
            members = tuple(map(Bundle, need.bundles))
            gangs += [
                PlacementGroup(str(len(gangs) + n), need.strategy, members)
                for n in range(need.copies)
            ]
            groups += [need] * need.copies
    requests = tuple(Request(Bundle(each.bundles[0]), each.copies) for each in actors)
    # Pace and spare capacity say when nodes come, not whether the models fit.
    spec = replace(spec, upscaling_speed=MAX_BUNDLES, policy=replace(spec.policy, spare=()))
    snapshot = Snapshot(spec.name, 0, NodeList(_head(spec)), Demand(requests, tuple(gangs)))
    plan = make_plan(spec, fleet_of_nodes(spec, snapshot), snapshot, 0)

    hosts: Counter[Hosts] = Counter()
    empty: Counter[str] = Counter()
    for launch in plan.launches:
        empty[launch.node_type] += launch.hosts
    head = [Hosts(node.node_type, 1, is_head=True) for node in snapshot.nodes]
    for each in plan.placements:
        held = Counter(groups[gang].name for gang, _ in each.gang_bundles)
        for index, count in each.requests:
            held[actors[index].name] += count
        holds = tuple(sorted(held.items()))
        if each.instance_id == _HEAD:
            head = [head[0]._replace(holds=holds)]
        else:
            hosts[Hosts(each.node_type, 0, holds)] += each.copies
            empty[each.node_type] -= each.copies
    hosts.update({Hosts(name, 0): count for name, count in empty.items() if count > 0})

    left: Counter[Need] = Counter()
    reasons = {}
    for unmet in plan.unmet:
        if unmet.kind in (DemandKind.GANG, DemandKind.REQUEST):
            need = (groups if unmet.kind is DemandKind.GANG else actors)[unmet.position]
            left[need] += unmet.copies
            reasons[need] = unmet.reason
    return ReplicaLayout(
        (*head, *(each._replace(copies=count) for each, count in sorted(hosts.items()))),
        tuple((need._replace(copies=count), reasons[need]) for need, count in left.items()),
    )


def _head(spec: ClusterSpec) -> tuple[Node, ...]:
    known = spec.node_types.get(spec.head_node_type)
    if known is None:
        return ()
    has = {**known.resources, HEAD_RESOURCE: UNIT}
    return (Node(_HEAD, _HEAD, known.name, NodeStatus.RUNNING, has, has, known.labels),)
