"""Finds the nodes on which nothing runs but what ended jobs have left behind."""

from collections.abc import Sequence

from heliostat.api.autoscaler.v1.explanation_pb2 import LeftOverNode
from heliostat.model.cluster_view import ClusterView
from heliostat.model.holders import Holder
from heliostat.model.resources import total
from heliostat.model.snapshot import NodeStatus
from heliostat.planner.explain.holders import hourly
from heliostat_autoscaler.explain.holder_costs import (
    PricedNode,
    by_node,
    charges,
    listed,
    outermost,
    priced_node,
)
from heliostat_autoscaler.explain.state_reader import StateReader


async def left_over_nodes(
    cluster: ClusterView, node_type: str, state: StateReader, now_s: float
) -> list[LeftOverNode]:
    """The most expensive first. An empty `node_type` means all."""
    left, nodes = await state.holders(left_over=True), cluster.snapshot.nodes.by_id
    suspects = [
        priced_node(cluster, nodes[x]) for x in by_node(left.holders if left else ()) if x in nodes
    ]
    suspects = [each for each in suspects if node_type in ("", each.node_type)]
    everything = suspects and await state.holders(node_ids=[each.node.id for each in suspects])
    if not everything:
        return []
    if everything.omitted:
        state.warnings.append(
            "too much runs beside left-over work to tell which nodes hold nothing else; "
            "`heliostat savings` lists that work"
        )
        return []
    holders = by_node(everything.holders)
    found = (if_left_over(each, holders.get(each.node.id, ()), now_s) for each in suspects)
    return sorted(filter(None, found), key=lambda x: (-x.cost_per_hour, -x.cost_so_far))


def if_left_over(on: PricedNode, holders: Sequence[Holder], now_s: float) -> LeftOverNode | None:
    """`holders` are all that the node has."""
    node = on.node
    if node.is_head or node.status is not NodeStatus.RUNNING:
        return None
    if not holders or not all(each.left_over for each in holders):
        return None
    outer = outermost(holders)
    held = total(each.resources for each in outer)
    # A task that Ray's record lacks still shows in the node's resources. Amounts are rounded.
    if any(units > held.get(name, 0) + len(outer) for name, units in node.used):
        return None
    found = charges(on, holders, now_s)
    largest = next(listed(found, now_s))
    others = sum(each.count for each in outer) - largest.holder.count
    price = hourly(on.per_hour, estimated=on.estimated)
    return LeftOverNode(
        instance_id=node.instance_id,
        node_type=on.node_type,
        message=f"the node costs {price}, and holds only left-over work: {largest.message}"
        + (f"; and {others:,} more" if others else ""),
        cost_per_hour=on.per_hour,
        cost_so_far=sum(each.so_far or 0.0 for each in found),
        estimated=on.estimated,
    )
