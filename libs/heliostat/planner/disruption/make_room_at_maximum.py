"""Finds the nodes whose places under a maximum old work needs for nodes of another type.

An idle node is drained. A busy one is *closed*: it takes no new work, and exits when its work has
ended.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import Request
from heliostat.model.prices import FAR_MORE, is_plain
from heliostat.model.reason import Code, Reason, duration, nodes_of
from heliostat.model.resources import BYTE_RESOURCES, size_of
from heliostat.model.spec import NodeType
from heliostat.planner.demand.backlog import LONG_WAIT_S
from heliostat.planner.demand.tiers import Tier
from heliostat.planner.disruption.budget import Candidate, Removals, last_busy_s, order_of_leaving
from heliostat.planner.disruption.drain_busy import SHARE_AT_ONCE, nodes_to_close
from heliostat.planner.disruption.idle import SHORTEST_IDLE_S
from heliostat.planner.inputs import PlanInputs
from heliostat.planner.supply.node_fit import could_hold_any, fit_on_node, fit_on_type

# A node is far too small if another type holds this many times as much of the backlog.
FAR_SMALLER = 4
# No node is given up for a type that has failed to launch within this time.
FAILURE_COUNTS_FOR_S = 1800.0
# How many of the largest node types are tried in the place of small nodes.
MAX_TRIED = 3


class Trade(NamedTuple):
    candidates: list[Candidate]
    node_types: set[str]
    """Those that may be launched in their place."""


def trades_for(tier: Tier, removals: Removals) -> Iterator[Trade]:
    """`tier` has only the demand that found no room in any other way."""
    inputs, count, bundles = removals.inputs, removals.count, tier.demand.bundles()
    launchable = [
        each
        for each in inputs.spec.node_types.values()
        if each.max_workers - count.of(each.name) >= each.hosts_per_replica
        # The next step waits until the nodes of the last one have joined.
        if each.name not in inputs.stalls.backing_off and not count.coming[each.name]
        if not _has_failed_lately(inputs, each.name)
        if any(each.name in inputs.capacity.per_host(bundle) for bundle in bundles)
    ]
    if not launchable:
        return
    waited = f"has waited for over {duration(LONG_WAIT_S)}"

    def trades(
        is_in_the_way: Callable[[ClusterNode], bool], types: list[NodeType], why: str
    ) -> Iterator[Trade]:
        # Judged by one node of each size, so that a full cluster costs little in each round.
        samples = inputs.view.steady.samples()
        found = [node for sample, nodes in samples if is_in_the_way(sample) for node in nodes]
        found += [n for n in inputs.capacity.coming if n.can_be_cancelled and is_in_the_way(n)]
        names = {each.name for each in types} - {node.node_type for node in found}
        most = 1 if names <= inputs.failing.keys() else math.ceil(len(found) * SHARE_AT_ONCE)
        reason = Reason(Code.IN_THE_WAY, why)
        removals.needs_actor_list |= bool(found and names)
        # Until the GCS has been asked where actors and drivers are, even an idle node stays.
        candidates = _candidates(removals, found, reason) if inputs.has_actor_list else ()
        removable = removals.removable(candidates)
        yield Trade(removable[:most], names)
        # A placement group, a multi-host replica or a node under a spending cap may need more.
        while tier.is_starved and most < len(removable):
            most *= 2
            yield Trade(removable[:most], names)

    if tier.is_starved:
        yield from trades(
            lambda node: not all(fit_on_node(each, node.total, node.labels) for each in bundles),
            launchable,
            f"work that cannot run on this node {waited}, and the limits allow another node only "
            "if this one goes",
        )
    requests = [each for each in tier.demand.requests if each.copies]
    for larger in sorted(launchable, key=lambda each: -each.resources.get("CPU", 0))[:MAX_TRIED]:
        yield from trades(
            partial(_is_far_smaller, removals, larger, requests),
            [larger],
            f"a backlog {waited}, and {nodes_of(1, larger.name)} would run far more of it than "
            "this node",
        )


def _has_failed_lately(inputs: PlanInputs, node_type: str) -> bool:
    last = inputs.failing.get(node_type)
    return last is not None and inputs.now_s < last.fail_time_s + FAILURE_COUNTS_FOR_S


def _is_far_smaller(
    removals: Removals, larger: NodeType, requests: list[Request], node: ClusterNode
) -> bool:
    """The larger type must also run whatever the node runs, not cost far more for each task, and
    be filled by the backlog."""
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
    lists = [each.per_host for each in removals.inputs.price_lists]
    for bundle, copies in requests:
        few, many = fit_on_node(bundle, node.total, node.labels), fit_on_type(bundle, larger)
        is_affordable = all(x[larger.name] * few <= FAR_MORE * x[own.name] * many for x in lists)
        # A node that is full of other work would only hand that work on to the larger one.
        runs_it = all(
            node.free.get(name, 0) + n <= node.total.get(name, n) for name, n in bundle.shape
        )
        if 0 < FAR_SMALLER * few <= many <= copies and is_affordable and runs_it:
            return True
    return False


def _candidates(
    removals: Removals, nodes: list[ClusterNode], reason: Reason
) -> Iterator[Candidate]:
    """Launches and idle nodes first. Then the busy ones, from the least used."""
    inputs, snapshot = removals.inputs, removals.inputs.view.snapshot
    tied = [b for b in snapshot.demand.bundles() if not inputs.capacity.per_host(b)]
    replicas = removals.unclaimed(
        node
        for node in nodes
        if node.id not in removals.uncounted
        if not (node.node and node.node.id in (snapshot.nodes_with_actors or ()))
        # Some pending work can run on this node, and on no new one.
        if not could_hold_any(node, tied)
    )
    for hosts in sorted(
        (r for r in replicas if all(map(removals.can_go, r))), key=order_of_leaving
    ):
        if inputs.now_s >= (due_s := last_busy_s(hosts) + SHORTEST_IDLE_S):
            yield Candidate(hosts, reason)
        else:
            removals.wake_at(due_s)
    yield from nodes_to_close(removals, replicas, reason)
