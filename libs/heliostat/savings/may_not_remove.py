"""Machines that do no work, and that Heliostat is not able or not allowed to remove."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.fleet import InstanceState
from heliostat.model.provider import WaitReason
from heliostat.model.reason import Code, counted
from heliostat.model.write_status import Mode
from heliostat.planner.explain.holders import elapsed
from heliostat.planner.explain.idle_pools import find_idle_pools
from heliostat.planner.supply.capacity import without_node
from heliostat.savings import steps
from heliostat.savings.bill import Bill
from heliostat.savings.inputs import LASTING_S, SavingsInputs
from heliostat.savings.saving import Kind, Saving, Step, first_few, nodes_in_words, types_in_words

_WITHOUT_RAY = (InstanceState.LOST, InstanceState.STOPPED)


def may_not_remove(inputs: SavingsInputs, bill: Bill) -> Iterator[Saving]:
    # Otherwise another autoscaler scales the cluster, and may well remove them.
    if not (inputs.spec.read_only or inputs.standing.mode is Mode.SHADOW):
        yield from _without_ray(inputs, bill)
        yield from _idle(inputs, bill)


def _without_ray(inputs: SavingsInputs, bill: Bill) -> Iterator[Saving]:
    by_type = defaultdict(list)
    for each in inputs.view.fleet.instances.unsettled.values():
        has_lasted = inputs.now_s - each.state_time_s >= LASTING_S
        is_stuck = each.state in _WITHOUT_RAY and has_lasted and not each.is_held(inputs.now_s)
        if is_stuck and each.has_host and not each.is_head:
            by_type[each.node_type].append(each)
    for name, instances in sorted(by_type.items()):
        nodes = [without_node(each, False, each.resources, {}) for each in instances]
        evidence = (
            f"{x.id}, for {elapsed(inputs.now_s - x.state_time_s)}: {x.reason.message}"
            for x in instances
        )
        yield Saving(
            Kind.MAY_NOT_REMOVE,
            f"You pay for {counted(len(nodes), 'machine')} of {types_in_words([name])} with no "
            "Ray node",
            bill.claim(nodes),
            first_few(evidence, len(nodes)),
            (_remove_by_hand(inputs, nodes),),
        )


def _idle(inputs: SavingsInputs, bill: Bill) -> Iterator[Saving]:
    pause, policy = inputs.standing.pause, inputs.spec.policy
    has_no_budget = 0 in (policy.max_concurrent_drains, policy.max_removals_per_minute)
    groups = {key: list(nodes) for key, nodes in inputs.idle_for.items()}
    if pause and pause.end_s is None and inputs.now_s - pause.start_s >= LASTING_S:
        for each in inputs.plan.removals:
            if (node := inputs.nodes.get(each.instance_id)) and node.idle_since_s is not None:
                groups.setdefault((node.node_type, Code.PAUSED), []).append(node)
    # A pool that is partly in use cannot be shrunk safely by hand either.
    pools = find_idle_pools(inputs.spec, inputs.view.snapshot, inputs.plan)
    groups = {key: nodes for key, nodes in groups.items() if key[1] != Code.SHRINK_NOT_ALLOWED}
    for pool in (each for each in pools if not each.is_in_use):
        nodes = [
            inputs.nodes[x.instance_id] for x in pool.removable if x.instance_id in inputs.nodes
        ]
        groups[pool.node_type, Code.SHRINK_NOT_ALLOWED] = nodes
    for (_, code), idle in sorted(groups.items()):
        if not (nodes := bill.unclaimed(filter(inputs.has_lasted, idle))):
            continue
        if code == Code.UNMANAGED:
            cause, to_do = _unmanaged(inputs, nodes)
        elif code == Code.SHRINK_NOT_ALLOWED:
            cause, to_do = inputs.kept[nodes[0].id].message, [steps.shrink_pools(inputs, nodes)]
        elif code == Code.PAUSED and pause:
            cause, to_do = pause.reason.message, list(steps.let_nodes_go(inputs, nodes))
        elif code == Code.SCALE_UP_ONLY or (code == Code.DRAIN_BUDGET and has_no_budget):
            cause, to_do = inputs.kept[nodes[0].id].message, list(steps.let_nodes_go(inputs, nodes))
        else:
            continue
        evidence = (f"{x.id} has been idle for {elapsed(inputs.lasted_s(x))}" for x in nodes)
        yield Saving(
            Kind.MAY_NOT_REMOVE,
            f"Heliostat may not remove {nodes_in_words(nodes)}, although no work needs "
            + ("them" if nodes[1:] else "it"),
            bill.claim(nodes),
            (*first_few(evidence, len(nodes)), cause),
            tuple(to_do),
        )


def _unmanaged(inputs: SavingsInputs, nodes: Sequence[ClusterNode]) -> tuple[str, list[Step]]:
    first = nodes[0]
    if first.node_type in inputs.spec.set_aside:
        fix = Step("Fix the fault that this shows in the group:", "heliostat check")
        return "the group has a fault in the config, so Heliostat leaves it alone", [fix]
    if first.instance and first.instance.hindrance is WaitReason.UNDELETABLE:
        cause = "the group was removed from the config, and Heliostat's Role cannot delete pods"
        return cause, [_remove_by_hand(inputs, nodes)]
    if first.id in inputs.view.fleet.instances:
        return inputs.kept[first.id].message, [_remove_by_hand(inputs, nodes)]
    # With no instance, the id is only what the node says of itself, and may name no machine.
    hosts = [each.node.ip or each.id for each in nodes if each.node]
    return inputs.kept[first.id].message, [steps.shut_down(hosts)]


def _remove_by_hand(inputs: SavingsInputs, nodes: Sequence[ClusterNode]) -> Step:
    if inputs.spec.traits.removes_by_count:
        return steps.shrink_pools(inputs, nodes)
    return steps.delete_machines(inputs.spec, [each.id for each in nodes])
