"""Closes accelerator nodes that only plain tasks use, in a cluster that is at a limit.

Such a cluster has a queue, so a GPU node whose GPU work has ended would never fall idle.
"""

import math
from collections.abc import Iterator

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.prices import FAR_MORE, PRICE_SLACK, Prices
from heliostat.model.reason import Code, Reason, duration
from heliostat.model.resources import BYTE_RESOURCES, DEVICE_RESOURCES, is_rays_own
from heliostat.model.spec import NodeType
from heliostat.planner.demand.backlog import LONG_WAIT_S
from heliostat.planner.disruption.budget import Candidate, Removals
from heliostat.planner.disruption.drain_busy import SHARE_AT_ONCE, nodes_to_close

_REASON = Reason(
    Code.ACCELERATORS_UNUSED,
    f"the node's accelerators have been unused for {duration(LONG_WAIT_S)}, and a much cheaper "
    "node can replace it",
)


def unused_accelerators(removals: Removals) -> Iterator[Candidate]:
    inputs, count, types = removals.inputs, removals.count, removals.inputs.spec.node_types
    view, quiet = inputs.view, _quiet_types(removals)
    plain = [
        types[name]
        for name in (inputs.capacity.plain_types if quiet else ())
        if count.of(name) < types[name].max_workers and not count.coming[name]
        if name not in inputs.failing and types[name].hosts_per_replica == 1
    ]
    found = [
        node
        for room, nodes in (view.by_room.groups.items() if plain else ())
        if not DEVICE_RESOURCES.isdisjoint(dict(room))
        for node in nodes.values()
        if node.node_type in quiet
        if any(all(_can_replace(x, node, prices) for prices in inputs.price_lists) for x in plain)
    ]
    closing = nodes_to_close(removals, removals.unclaimed(found), _REASON)
    yield from closing[: math.ceil(len(found) * SHARE_AT_ONCE)]


def _quiet_types(removals: Removals) -> set[str]:
    """The accelerator types at a limit whose accelerators nothing has used or asked for lately."""
    inputs, count, capacity = removals.inputs, removals.count, removals.inputs.capacity
    # A hub's rates could put any cluster at its spending limit.
    budget = math.inf if inputs.has_hub_prices else count.budget
    quiet = {
        name
        for name, used_s in inputs.memory.tasks.accelerators_s.items()
        if name in capacity.accelerator_types and inputs.now_s >= used_s + LONG_WAIT_S
        if count.slots <= 0 or budget + PRICE_SLACK < inputs.view.prices.per_host[name]
    }
    if not quiet:
        return quiet
    demand = inputs.view.snapshot.demand
    reserved = [*demand.floor, *(each.request for each in inputs.spec.policy.spare)]
    for bundle in demand.bundles() | {each.bundle for each in reserved}:
        if not capacity.is_plain_work(bundle):
            quiet -= capacity.per_host(bundle).keys()
    return quiet


def _can_replace(plain: NodeType, node: ClusterNode, prices: Prices) -> bool:
    """`plain` has every resource that is in use on `node`, and its CPUs cost far less."""
    used = {name for name, units in node.total.items() if node.free.get(name, 0) < units}
    if not all(map(is_rays_own, used - plain.resources.keys() - BYTE_RESOURCES)):
        return False
    old = prices.of(node.node_type, node.total) * plain.resources.get("CPU", 0)
    new = prices.per_host[plain.name] * node.total.get("CPU", 0)
    return FAR_MORE * new < old
