"""Finds the nodes on which nothing runs but what ended jobs have left behind."""

import asyncio
from collections.abc import Iterable, Sequence

from heliostat.api.autoscaler.v1.explanation_pb2 import LeftOverNode
from heliostat.model.cluster_view import ClusterView
from heliostat.model.holders import Holder, HolderKind, only_left_overs_hold, outermost
from heliostat.model.resources import size_of, total
from heliostat.model.snapshot import WORKING, NodeStatus
from heliostat.planner.explain.holders import describe_holder, hourly
from heliostat_autoscaler.explain.holder_costs import (
    PricedNode,
    by_node,
    charges,
    listed,
    priced_node,
)
from heliostat_autoscaler.explain.state_reader import StateReader


async def left_over_nodes(
    cluster: ClusterView, node_type: str, state: StateReader, now_s: float
) -> list[LeftOverNode]:
    """The most expensive first. An empty `node_type` means all."""
    left, instances = await state.holders(left_over=True), cluster.fleet.instances
    nodes = filter(
        None, map(cluster.snapshot.nodes.by_id.get, by_node(left.holders if left else ()))
    )
    suspects = [x for x in nodes if node_type in ("", instances.get(x.instance_id, x).node_type)]
    everything = suspects and await state.holders(node_ids=[each.id for each in suspects])
    if not everything:
        return []
    if everything.omitted:
        state.warnings.append(
            "too much runs beside left-over work to tell which nodes hold nothing else; "
            "`heliostat savings` lists that work"
        )
        return []
    holders = by_node(everything.holders)
    found = (if_left_over(priced_node(cluster, x), holders.get(x.id, ()), now_s) for x in suspects)
    # There may be thousands, which the control loop should not wait for.
    return await asyncio.to_thread(_most_expensive_first, filter(None, found))


def in_the_way(
    waiting: Holder, left: Iterable[Holder], cluster: ClusterView, now_s: float
) -> str | None:
    """Names the left-over work without which a node would have room for one of `waiting`."""
    asked = {x: max(units // waiting.count, 1) for x, units in size_of(waiting.resources)}
    found: list[tuple[str, Holder]] = []
    for node_id, holders in by_node(left).items():
        node = cluster.snapshot.nodes.by_id.get(node_id)
        if node is None or node.status is not NodeStatus.RUNNING:
            continue
        lacking = {x: units - node.available.get(x, 0) for x, units in asked.items()}
        lacking = {name: units for name, units in lacking.items() if units > 0}
        theirs = [x for x in holders if not x.placement_group_id and x.resources.keys() & lacking]
        freed = total(each.resources for each in theirs)
        # Only the sum of a placement group's bundles is known, and they may go to several nodes.
        if waiting.kind is HolderKind.PLACEMENT_GROUP or all(
            freed.get(name, 0) >= units for name, units in lacking.items()
        ):
            found += (("the head" if node.is_head else node.instance_id, x) for x in theirs)
    if not found:
        return None
    where, first = max(found, key=lambda x: sum(x[1].resources.get(n, 0) / asked[n] for n in asked))
    others = sum(each.count for _, each in found) - first.count
    more = f"; and {others:,} more" if others else ""
    return f"left-over work on {where} holds what it needs: {describe_holder(first, now_s)}{more}"


def _most_expensive_first(nodes: Iterable[LeftOverNode]) -> list[LeftOverNode]:
    return sorted(nodes, key=lambda each: (-each.cost_per_hour, -each.cost_so_far))


def if_left_over(on: PricedNode, holders: Sequence[Holder], now_s: float) -> LeftOverNode | None:
    """`holders` are all that the node has."""
    node = on.node
    if node.is_head or node.status not in WORKING or not only_left_overs_hold(node.used, holders):
        return None
    found = charges(on, holders, now_s)
    largest = next(listed(found, now_s))
    others = sum(each.count for each in outermost(holders)) - largest.holder.count
    price = hourly(on.per_hour, estimated=on.estimated)
    return LeftOverNode(
        instance_id=node.instance_id,
        node_type=on.node_type,
        message=f"the node costs {price}, and holds only left-over work: {largest.message}"
        + (f"; and {others:,} more" if others else ""),
        cost_per_hour=on.per_hour,
        cost_so_far=sum(each.so_far or 0.0 for each in found),
        accrual_per_hour=sum(each.accrual_per_hour for each in found),
        estimated=on.estimated,
    )
