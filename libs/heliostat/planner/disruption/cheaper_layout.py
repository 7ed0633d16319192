"""Finds busy nodes whose work would cost less on other nodes.

Serve replicas can move, into the free room of other nodes or onto cheaper new ones. Tasks cannot,
but the tasks that follow them can start on a cheaper node: on spot once that is back, or on a small
node once a large job has ended. A node with any other actor or a placement group is left alone.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import Bundle, Demand, Request
from heliostat.model.fleet import CLOSED_NODE_PATIENCE_S
from heliostat.model.reason import Code
from heliostat.model.resources import Shape, size_of
from heliostat.model.spec import NodeType
from heliostat.planner.disruption.budget import Removals
from heliostat.planner.disruption.free_room import FreeRoom, emptiest_first, largest_first
from heliostat.planner.disruption.moves import Move
from heliostat.planner.inputs import PlanInputs
from heliostat.planner.supply.node_fit import fit_by_size, fit_on_node, fit_on_type
from heliostat.planner.supply.node_types import labels_of
from heliostat.planner.supply.substitutes import substitutes

MAX_MOVES = 50
MAX_DESTINATIONS = 200
# New nodes are launched only to save at least this share of the old node's price.
LEAST_SAVING = 0.2


def find_moves(removals: Removals) -> dict[str, Move]:
    inputs, snapshot = removals.inputs, removals.inputs.view.snapshot
    serving, others = [], []
    for nodes in inputs.view.by_room.groups.values():
        for node in nodes.values():
            assert node.node is not None
            if snapshot.can_be_emptied(node.node):
                serving.append(node)
            elif snapshot.can_be_closed(node.node):
                others.append(node)
    serving = [each for each in serving if is_movable(removals, each)]
    moves = dict(_into_free_room(removals, sorted(serving, key=emptiest_first)[:MAX_MOVES]))
    replacement = cache(partial(_onto_new_nodes, inputs))
    tasks = inputs.memory.tasks
    others = [x for x in others if tasks.has_left_no_objects(x.node_type, inputs.now_s)]
    work = [(node, _replicas(inputs, node), ()) for node in serving if node.id not in moves]
    for node, replicas, used in (*work, *((x, (), x.used) for x in others)):
        if is_movable(removals, node):
            has_room = has_room_for_usual_work(inputs, node)
            if move := replacement(node.node_type, replicas, used, has_room):
                moves[node.id] = move
    return dict(sorted(moves.items(), key=lambda pair: (-pair[1].saving, pair[0]))[:MAX_MOVES])


def is_movable(removals: Removals, node: ClusterNode) -> bool:
    return (
        node.idle_since_s is None
        and node.node_type in removals.inputs.spec.node_types
        and node.id not in removals.removed
        and (node.id not in removals.claims or removals.claims[node.id].code == Code.DEMAND)
        # The provider deletes a whole replica once one of its hosts has exited.
        and not (node.instance and node.instance.replica_id)
        and removals.can_go(node, busy_too=True)
        and removals.minimum([node]) is None
    )


def _into_free_room(removals: Removals, nodes: list[ClusterNode]) -> Iterator[tuple[str, Move]]:
    inputs = removals.inputs
    bundles = {each for node in nodes for each in _replicas(inputs, node)}
    demand = Demand(tuple(Request(each, 1) for each in bundles))
    others = [
        each
        for each in (inputs.capacity.with_room_for(demand) if bundles else ())
        if each.is_worker and each.node and each.idle_since_s is None
        if each.id not in removals.claims and each.id not in removals.removed
    ]
    others = sorted(others, key=emptiest_first, reverse=True)[:MAX_DESTINATIONS]
    room = FreeRoom((each.id, each.node.available, each.labels) for each in others if each.node)
    for node in nodes:
        replicas = _replicas(inputs, node)
        if room.take(node.id, replicas) is not None:
            saving = inputs.view.prices.of(node.node_type, node.total)
            wait_s = _risk_s(inputs, node.node_type, has_room_for_usual_work(inputs, node))
            yield node.id, Move(inputs.now_s, wait_s, saving, replicas)


def _onto_new_nodes(
    inputs: PlanInputs, name: str, replicas: tuple[Bundle, ...], used: Shape, has_room: bool
) -> Move | None:
    """For a node that holds `replicas`, or tasks that have `used` in use."""
    spec, prices, history = inputs.spec, inputs.view.prices, inputs.memory.history
    count, usual, options = inputs.capacity.count(), history.of(name).bundles, []
    lists = [each.per_host for each in inputs.price_lists]
    for new in substitutes(spec, prices, spec.node_types[name], replicas or usual):
        hosts = _hosts_for(replicas, new) if replicas else _hosts_for_tasks(used, usual, new)
        price = hosts * prices.per_host[new.name]
        if hosts and all(_saves_enough(each[name], hosts * each[new.name]) for each in lists):
            is_full = count.of(new.name) - count.coming[new.name] + hosts > new.max_workers
            options.append(
                (is_full, new.name in inputs.view.fleet.backoffs, price, hosts, new.name)
            )
    if not options:
        return None
    *_, price, hosts, new_type = min(options)
    saving = prices.per_host[name] - price
    # Both nodes are paid for while the new one boots, and until the old one's tasks have ended.
    overlap_s = max(history.of(each).boot_s for each in (name, new_type))
    overlap_s += 0 if replicas else CLOSED_NODE_PATIENCE_S
    new_and_old = ((hosts * each[new_type], each[name]) for each in lists)
    wait_s = max(2 * overlap_s * after / (before - after) for after, before in new_and_old)
    old, new = spec.node_types[name], spec.node_types[new_type]
    is_smaller = not fit_by_size(size_of(old.resources), new.resources)
    wait_s += _risk_s(inputs, name, has_room) if is_smaller else 0.0
    return Move(inputs.now_s, wait_s, saving, replicas, new_type, hosts, used, False, is_smaller)


def _saves_enough(before: float, after: float) -> bool:
    return before > 0 and after <= (1 - LEAST_SAVING) * before


def _risk_s(inputs: PlanInputs, name: str, has_room: bool) -> float:
    """Room that a move gives up may be wanted again, and work would then wait for a boot."""
    spec, known = inputs.spec, inputs.memory.history.of(name)
    wait_worth = max(known.wait_worth(each.trade_off) for each in inputs.closing_specs)
    boots = 1 + (wait_worth if has_room else 1)
    # A stated timeout says for how long unused room is worth keeping.
    return max(
        boots * known.boot_s, 0 if spec.learns_idle_timeout(name) else spec.idle_timeout_of(name)
    )


def has_room_for_usual_work(inputs: PlanInputs, node: ClusterNode) -> bool:
    usual = inputs.memory.history.of(node.node_type).bundles
    return all(fit_on_node(each, node.free, node.labels) for each in usual)


def _hosts_for(bundles: Sequence[Bundle], node_type: NodeType) -> int:
    """By first fit. It is 0 if the type cannot hold them all."""
    if not all(fit_on_type(each, node_type) for each in bundles):
        return 0
    labels = labels_of(node_type)
    room = FreeRoom((str(n), node_type.resources, labels) for n in range(len(bundles)))
    room.take("", bundles)
    return len(room.taking)


def _hosts_for_tasks(used: Shape, usual: Sequence[Bundle], node_type: NodeType) -> int:
    """Ray gives only the sum of a node's tasks. It is divided only if none of the `usual` work
    of the old node's type could be in it that is too large for the new one."""
    if fit_by_size(used, node_type.resources):
        return 1
    running = [each for each in usual if fit_by_size(each.shape, dict(used))]
    if not usual or not all(fit_on_type(each, node_type) for each in running):
        return 0
    if not all(name in node_type.resources for name, _ in used):
        return 0
    return max(math.ceil(units / node_type.resources[name]) for name, units in used)


def _replicas(inputs: PlanInputs, node: ClusterNode) -> tuple[Bundle, ...]:
    assert node.node is not None
    return largest_first(inputs.view.snapshot.serve_replicas[node.node.id], node)
