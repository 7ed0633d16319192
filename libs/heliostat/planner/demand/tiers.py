"""Demand that Ray does not report: spare capacity, and the work on nodes that are to go."""

import math
from dataclasses import dataclass

from heliostat.model.demand import GROUP_LABEL_PREFIX, Bundle, LabelRule, Request, Selector
from heliostat.model.fleet import Fleet
from heliostat.model.resources import ACCELERATOR_LABEL, Shape, is_rays_own, to_shape
from heliostat.model.snapshot import Node, NodeStatus, Snapshot
from heliostat.model.spec import ClusterSpec, NodeType


@dataclass(frozen=True, slots=True)
class Reserves:
    replacements: tuple[Request, ...]
    """For each node that drains with work on it, that work as one bundle."""
    spare: tuple[Request, ...]
    """One for each entry of the policy, with no copies outside its schedule."""
    due_s: float


def reserves_of(spec: ClusterSpec, fleet: Fleet, snapshot: Snapshot, now_s: float) -> Reserves:
    policy, replacements = spec.policy, []
    for node in snapshot.nodes if policy.replace_preempted else ():
        instance = fleet.instances.get(node.instance_id)
        is_going = node.status is NodeStatus.DRAINING and instance and instance.leaves_slowly
        if instance and is_going and not instance.is_head and (shape := _used(node)):
            selectors = _like(node, spec.node_types.get(instance.node_type))
            replacements.append(Request(Bundle(shape, selectors), 1))
    spare = tuple(
        each.request
        if each.schedule is None or each.schedule.is_open(now_s)
        else each.request._replace(copies=0)
        for each in policy.spare
    )
    changes_s = (each.schedule.next_change_s(now_s) for each in policy.spare if each.schedule)
    return Reserves(tuple(replacements), spare, min(changes_s, default=math.inf))


def _like(node: Node, node_type: NodeType | None) -> tuple[Selector, ...]:
    """Ray does not say which labels the work asked for, so the same ones are preferred."""
    declared = node_type.labels if node_type else {}
    same = {key: LabelRule(key, (value,)) for key, value in sorted(declared.items())}
    # Its group may have to stay spread, so no node with another of its bundles will do.
    apart = [
        LabelRule(k, (v,), True)
        for k, v in sorted(node.labels.items())
        if k.startswith(GROUP_LABEL_PREFIX)
    ]
    needed = [same[ACCELERATOR_LABEL]] if ACCELERATOR_LABEL in same else []
    return tuple(dict.fromkeys([(*same.values(), *apart), (*needed, *apart)]))


def _used(node: Node) -> Shape:
    used = {
        name: max(units - node.available.get(name, 0), 0)
        for name, units in node.total.items()
        if not is_rays_own(name)
    }
    return to_shape(used)
