"""Closes busy nodes whose work can be had for less, without ending any of it.

`cheaper_layout.py` finds the moves. This module waits until a move has been worth making for a
while, launches the new nodes that it needs, and closes the old node once those have joined.
"""

import math
from collections import Counter

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.fleet import BEING_DRAINED, Drain
from heliostat.model.reason import Code, Reason, nodes_of
from heliostat.model.write_status import Mode
from heliostat.planner.disruption.budget import Candidate, Removals
from heliostat.planner.disruption.cheaper_layout import (
    find_moves,
    has_room_for_usual_work,
    is_movable,
)
from heliostat.planner.disruption.drain_busy import has_place_left
from heliostat.planner.disruption.moves import Consolidation, Move
from heliostat.planner.disruption.warm_pool import WarmPool, warm_pool
from heliostat.planner.inputs import PlanInputs
from heliostat.planner.scale_up.allocation import Allocation
from heliostat.planner.supply.node_fit import could_hold_any

# Each search reads the GCS's list of actors, so a cluster with nothing to move is searched less.
SEARCH_EVERY_S, SEARCH_RARELY_S = 60.0, 300.0


def consolidate(allocation: Allocation, is_work_waiting: bool) -> Consolidation:
    inputs, removals = allocation.inputs, allocation.removals
    spec, now_s, last = inputs.spec, inputs.now_s, inputs.memory.consolidation
    budgets = spec.policy.max_concurrent_drains, spec.policy.max_removals_per_minute
    closing = {key: each for key, each in last.moves.items() if _is_closing(removals, key)}
    for key, move in closing.items():
        _reserve(allocation, key, move)
    may_close = spec.policy.close_busy_nodes and 0 not in budgets
    if inputs.is_one_shot or spec.traits.removes_by_count or spec.read_only or not may_close:
        return Consolidation(closing)
    if inputs.mode is Mode.SCALE_UP_ONLY or not inputs.view.by_room.groups:
        return Consolidation(closing)
    moves = {key: each for key, each in last.moves.items() if inputs.view.steady_node(key)}
    search_s = last.search_s or now_s + SEARCH_EVERY_S
    is_searched = now_s >= search_s and inputs.has_actor_list
    if is_searched:
        moves = {
            key: each.following(moves[key]) if key in moves else each
            for key, each in find_moves(removals).items()
        }
        has_any = moves or inputs.view.snapshot.serve_replicas
        search_s = now_s + (SEARCH_EVERY_S if has_any else SEARCH_RARELY_S)
    removals.needs_actor_list |= now_s >= search_s
    removals.wake_at(search_s if search_s > now_s else math.inf)
    missing: Counter[str] = Counter()
    turns = _moves_at_once(inputs)
    for key, move in moves.items():
        node = inputs.view.steady_node(key)
        if node is None or now_s < move.due_s or not _would_save(removals, node, move):
            continue
        if not move.hosts:
            # The free room that it counts on is known only as of a search.
            if is_searched:
                _close(removals, node, move)
        elif turns > 0 and not (is_work_waiting and removals.count.slots <= 0):
            turns -= 1
            reserved = _reserve(allocation, key, move)
            missing[move.node_type] += move.hosts - len(reserved)
            if sum(each.node is not None for each in reserved) == move.hosts:
                _close(removals, node, move)
    for name, hosts in (+missing).items():
        _launch(allocation, name, hosts)
    return Consolidation(closing | moves, search_s)


def _moves_at_once(inputs: PlanInputs) -> float:
    """New nodes for more moves than the budget lets through would be paid for while they wait."""
    policy, unsettled = inputs.spec.policy, inputs.view.fleet.instances.unsettled.values()
    lingering = sum(x.state in BEING_DRAINED and x.lingers(inputs.now_s) for x in unsettled)
    at_once = (policy.max_concurrent_drains or math.inf) - lingering
    return min(at_once, policy.max_removals_per_minute or math.inf)


def _is_closing(removals: Removals, key: str) -> bool:
    """Its work has yet to move. A node whose replicas have left stays up a while for its proxy."""
    view = removals.inputs.view
    instance, node = view.fleet.instances.get(key), view.snapshot.nodes.by_instance.get(key)
    if instance is None or not instance.is_closed or node is None or not node.used:
        return False
    return not instance.lingers(removals.inputs.now_s)


def _reserve(allocation: Allocation, key: str, move: Move) -> list[ClusterNode]:
    nodes = allocation.unclaimed_empty(move.node_type)[: move.hosts] if move.hosts else []
    reason = Reason(Code.CHEAPER_NODE, f"the node will take over from {key}, which costs more")
    allocation.removals.claims |= {each.id: reason for each in nodes}
    return nodes


def _launch(allocation: Allocation, name: str, hosts: int) -> None:
    inputs = allocation.inputs
    if name in inputs.failing:
        # One launch finds out whether the type can be had again.
        coming = [x.instance for x in inputs.capacity.coming if x.node_type == name and x.instance]
        if not any(each.has_host and not each.hindrance for each in coming):
            hosts = min(hosts, 1 - len(coming))
    reason = Reason(Code.CHEAPER_NODE, "to take over the work of a more expensive node")
    allocation.launch_up_to(name, hosts, reason)


def _would_save(removals: Removals, node: ClusterNode, move: Move) -> bool:
    inputs, name = removals.inputs, node.node_type
    if not is_movable(removals, node):
        return False
    # A long task can keep a closed node up for hours.
    if not (move.replicas or has_place_left(removals, name)):
        return False
    lists = [each.per_host for each in inputs.price_lists]
    # The move is as old as the last search, and its new type may have changed since.
    if move.hosts and (
        move.node_type not in inputs.spec.node_types
        or move.node_type in inputs.capacity.undersized
        or any(move.hosts * price[move.node_type] >= price[name] for price in lists)
    ):
        return False
    # Its free room may be what the type keeps for work that is likely to come back.
    loses_room = (move.is_smaller or not move.hosts) and has_room_for_usual_work(inputs, node)
    for spec in inputs.closing_specs if loses_room and warm_pool(inputs, name) else ():
        pool = WarmPool(spec, inputs.memory.history, name)
        if inputs.now_s <= pool.kept_until_s(removals.count.serving[name]):
            return False
    # Ray would start the replicas on an idle node that costs as much.
    return not any(
        could_hold_any(idle, move.replicas)
        for idle in inputs.capacity.idle
        if idle.is_worker
        if any(price.get(idle.node_type, math.inf) >= price[name] for price in lists)
    )


def _close(removals: Removals, node: ClusterNode, move: Move) -> None:
    snapshot = removals.inputs.view.snapshot
    assert node.node is not None
    removals.needs_actor_list = True
    if not (snapshot.can_be_emptied if move.replicas else snapshot.can_be_closed)(node.node):
        return
    place = nodes_of(move.hosts, move.node_type) if move.hosts else "other nodes"
    work = "the node's Serve replicas fit" if move.replicas else "tasks like this node's can run"
    reason = Reason(Code.CONSOLIDATED, f"{work} on {place}, for {move.saving:,.2f} an hour less")
    removals.remove(Candidate([node], reason, Drain.CLOSE))
