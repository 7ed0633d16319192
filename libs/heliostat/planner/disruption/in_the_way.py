"""Finds the nodes whose places under a maximum old work needs for nodes of another type.

An idle node is drained. A busy one is *closed*: it takes no new work, and exits when its work has
ended. Closing cannot be undone, so only nodes that run nothing but plain tasks are closed.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import Request
from heliostat.model.fleet import CLOSED_NODE_PATIENCE_S, Drain
from heliostat.model.prices import is_plain
from heliostat.model.reason import Code, Reason, duration
from heliostat.model.resources import BYTE_RESOURCES, size_of
from heliostat.model.spec import NodeType
from heliostat.planner.demand.backlog import LONG_WAIT_S
from heliostat.planner.demand.tiers import Tier
from heliostat.planner.disruption.budget import Candidate, Removals, order_of_leaving
from heliostat.planner.supply.node_fit import fit_on_node, fit_on_type

# A node is far too small if another type holds this many times as much of the backlog.
FAR_SMALLER = 4
# Tasks and actors get this share of the nodes in one step. A placement group gets what it needs.
SHARE_AT_ONCE = 0.25
# How many of the largest node types are tried in the place of small nodes.
MAX_TRIED = 3


class Trade(NamedTuple):
    candidates: list[Candidate]
    node_types: set[str]
    """Those that may be launched in their place."""
    needs_actor_list: bool
    """Busy nodes were passed over because it is not known which of them hold actors."""


def trades_for(tier: Tier, removals: Removals) -> Iterator[Trade]:
    """`tier` has only the demand that found no room in any other way."""
    inputs, count, bundles = removals.inputs, removals.count, tier.demand.bundles()
    launchable = [
        each
        for each in inputs.spec.node_types.values()
        if each.max_workers - count.of(each.name) >= each.hosts_per_replica
        if each.name not in inputs.stalls.backing_off
        if any(fit_on_type(bundle, each) for bundle in bundles)
    ]
    if not launchable:
        return
    waited = f"has waited for over {duration(LONG_WAIT_S)}"

    def trade(
        is_in_the_way: Callable[[ClusterNode], bool], types: list[NodeType], why: str
    ) -> Trade:
        # Judged by one node of each size, so that a full cluster costs little in each round.
        groups = inputs.view.steady.groups.values()
        found = [
            n
            for nodes in groups
            if is_in_the_way(next(iter(nodes.values())))
            for n in nodes.values()
        ]
        found += [n for n in inputs.capacity.coming if n.can_be_cancelled and is_in_the_way(n)]
        names = {each.name for each in types} - {node.node_type for node in found}
        is_all_or_nothing = any(gang.bundles for gang in tier.demand.gangs)
        most = len(found) if is_all_or_nothing else math.ceil(len(found) * SHARE_AT_ONCE)
        candidates = removals.removable(_candidates(removals, found, Reason(Code.IN_THE_WAY, why)))
        is_unknown = inputs.view.snapshot.nodes_with_actors is None
        return Trade(
            candidates[:most], names, is_unknown and len(candidates) < most and bool(names)
        )

    if tier.is_starved:
        yield trade(
            lambda node: not all(fit_on_node(each, node.total, node.labels) for each in bundles),
            launchable,
            f"work that it cannot run {waited}, and needs its place under the limits",
        )
    requests = [each for each in tier.demand.requests if each.copies]
    for larger in sorted(launchable, key=lambda each: -each.resources.get("CPU", 0))[:MAX_TRIED]:
        yield trade(
            partial(_is_far_smaller, removals, larger, requests),
            [larger],
            f"a backlog {waited}, and a {larger.name} node in its place runs far more of it",
        )


def _is_far_smaller(
    removals: Removals, larger: NodeType, requests: list[Request], node: ClusterNode
) -> bool:
    """The larger type must also run whatever the node runs, and the backlog must fill it."""
    own = removals.inputs.spec.node_types.get(node.node_type)
    if (
        own is None
        or is_plain(own) != is_plain(larger)
        or not own.labels.items() <= larger.labels.items()
    ):
        return False
    for name, units in size_of(node.total):
        # A node finds out its own memory, so a type need not declare it.
        if larger.resources.get(name, math.inf if name in BYTE_RESOURCES else 0) < units:
            return False
    return any(
        0
        < FAR_SMALLER * fit_on_node(bundle, node.total, node.labels)
        <= fit_on_type(bundle, larger)
        <= copies
        for bundle, copies in requests
    )


def _candidates(
    removals: Removals, nodes: list[ClusterNode], reason: Reason
) -> Iterator[Candidate]:
    """Launches and idle nodes first. Then the busy ones, from the least used."""
    inputs = removals.inputs
    unused = removals.unclaimed(each for each in nodes if each.id not in removals.uncounted)
    for hosts in sorted((r for r in unused if all(map(removals.can_go, r))), key=order_of_leaving):
        yield Candidate(hosts, reason)
    closed = [each for each in inputs.view.fleet.instances.unsettled.values() if each.is_closed]
    waiting_s = [
        i.state_time_s + CLOSED_NODE_PATIENCE_S for i in closed if not i.lingers(inputs.now_s)
    ]
    # Nodes are closed step by step, and never most of a cluster whose tasks run for hours.
    if (
        waiting_s
        or 2 * len(closed) >= removals.count.workers.total()
        or inputs.spec.shrinks_blindly
    ):
        return
    busy = [
        (_used_share(each), each.id, each)
        for each in nodes
        if each.node
        and each.idle_since_s is None
        and each.instance
        and not each.instance.replica_id
        if each.id not in removals.claims and each.id not in removals.removed
        if inputs.view.snapshot.can_be_closed(each.node) and removals.can_go(each, busy_too=True)
    ]
    for *_, node in sorted(busy):
        yield Candidate([node], reason, Drain.CLOSE)


def _used_share(node: ClusterNode) -> float:
    return sum(1 - node.free.get(name, 0) / units for name, units in size_of(node.total))
