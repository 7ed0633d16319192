"""What each holder of a node costs an hour, and what it has cost so far.

The two differ on purpose. An hour's cost is the price of the resources that it holds, as in the
ledger. But an actor on a tenth of a GPU keeps the whole node from being removed, so the cost so far
shares the whole price among those that hold the node.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from heliostat.api.autoscaler.v1.explanation_pb2 import PricedHolder
from heliostat.cost.resource_prices import PriceSplit, split_price
from heliostat.model.cluster_view import ClusterView, NodeGroup
from heliostat.model.holders import (
    Holder,
    HolderKind,
    counted_from_s,
    groups_among,
    is_inside,
    outermost,
)
from heliostat.model.resources import total
from heliostat.model.snapshot import Node
from heliostat.planner.explain.holders import describe_holder
from heliostat.wire.holders import write_holder

MAX_HOLDERS = 100


class PricedNode(NamedTuple):
    node: Node
    node_type: str
    per_hour: float
    estimated: bool
    split: PriceSplit

    def price_of(self, holders: Sequence[Holder]) -> float:
        """Of the resources that these hold together, an hour."""
        held = total(each.resources for each in outermost(holders))
        return self.per_hour * self.split.share_of(held)


class Charge(NamedTuple):
    holder: Holder
    on: PricedNode
    share: float
    """Of the node's price, for the resources that it holds."""
    so_far: float | None
    accrual_per_hour: float = 0.0


def priced_node(cluster: ClusterView, node: Node) -> PricedNode:
    spec, name = cluster.spec, cluster.type_of(cluster.fleet.instances.get(node.instance_id), node)
    per_hour = cluster.prices.of(name, node.total)
    split = split_price(spec, cluster.prices, name, node.total)
    return PricedNode(node, name, per_hour, spec.is_estimated(name), split)


class NodePrices:
    """`priced_node` for many nodes. It works out the price of equal ones once."""

    def __init__(self, cluster: ClusterView) -> None:
        self._cluster = cluster
        self._known: dict[NodeGroup | str, PricedNode] = {}

    def key(self, node: Node) -> NodeGroup | str:
        """Nodes with the same key have the same price, and split it alike."""
        return self._cluster.steady.keys.get(node.instance_id) or node.id

    def of(self, node: Node) -> PricedNode:
        if (key := self.key(node)) not in self._known:
            self._known[key] = priced_node(self._cluster, node)
        return PricedNode(node, *self._known[key][1:])


def by_node(holders: Iterable[Holder]) -> dict[str, list[Holder]]:
    """Without those that wait."""
    found = defaultdict(list)
    for each in holders:
        if each.node_id:
            found[each.node_id].append(each)
    return dict(found)


def charges(on: PricedNode, holders: Sequence[Holder], now_s: float | None) -> list[Charge]:
    """`holders` are all that the node has. Otherwise give no `now_s`, and get no cost so far."""
    groups, outer = groups_among(holders), outermost(holders)
    # Ray's record of tasks can be incomplete, and then more is in use than the holders explain.
    held = max(
        sum(on.split.share_of(each.resources) for each in outer),
        on.split.share_of(dict(on.node.used)),
    )
    # Where nothing reserves anything, users' work shares the node evenly.
    has_users = any(not each.internal for each in outer)
    sharers = sum(each.count for each in outer if not (has_users and each.internal))

    def charge(holder: Holder) -> Charge:
        share, since_s = on.split.share_of(holder.resources), counted_from_s(holder)
        if on.node.is_head:
            # The head stays whatever runs on it.
            part = share
        elif held:
            part = share / held
        else:
            part = 0.0 if has_users and holder.internal else holder.count / max(sharers, 1)
        if now_s is None or since_s is None or not part or is_inside(holder, groups):
            return Charge(holder, on, share, None)
        rate = on.per_hour * part
        return Charge(holder, on, share, rate * max(now_s - since_s, 0) / 3600, rate)

    return list(map(charge, holders))


def listed(
    found: Sequence[Charge], now_s: float, *, with_job: bool = True
) -> Iterator[PricedHolder]:
    """The largest first, and after each placement group what runs in it."""
    groups = groups_among(each.holder for each in found)
    inside, outer = defaultdict(list), []
    for each in sorted(found, key=_size, reverse=True):
        if is_inside(each.holder, groups):
            inside[each.holder.node_id, each.holder.placement_group_id].append(each)
        else:
            outer.append(each)
    for each in outer:
        yield _message(each, now_s, with_job, in_group=False)
        if each.holder.kind is HolderKind.PLACEMENT_GROUP:
            for member in inside.pop((each.holder.node_id, each.holder.id), ()):
                # The group's line names the job.
                is_other = member.holder.job != each.holder.job
                yield _message(member, now_s, with_job and is_other, in_group=True)


def _message(charge: Charge, now_s: float, with_job: bool, *, in_group: bool) -> PricedHolder:
    holder, on, share, so_far, rate = charge
    return PricedHolder(
        holder=write_holder(holder),
        message=describe_holder(
            holder,
            now_s,
            on.node.total,
            so_far,
            accrual_per_hour=rate,
            estimated=on.estimated,
            with_job=with_job,
        ),
        instance_id=on.node.instance_id,
        cost_per_hour=0.0 if in_group else on.per_hour * share,
        cost_so_far=so_far,
        accrual_per_hour=rate,
        estimated=on.estimated,
        in_group=in_group,
        on_head=on.node.is_head,
    )


def _size(charge: Charge) -> tuple[float, float, bool, float]:
    holder, on, share, so_far, _ = charge
    return on.per_hour * share, share, not holder.internal, so_far or 0.0
