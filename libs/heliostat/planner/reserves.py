"""Demand that Ray does not report: spare capacity, and the work on nodes that are to go."""

import math
from dataclasses import dataclass

from heliostat.model.demand import Bundle, Request
from heliostat.model.fleet import Fleet
from heliostat.model.resources import belongs_to_group, to_shape
from heliostat.model.snapshot import Node, NodeStatus, Snapshot
from heliostat.model.spec import Policy


@dataclass(frozen=True, slots=True)
class Reserves:
    replacements: tuple[Request, ...]
    """For each node that drains with work on it, that work as one bundle."""
    notice_time_s: float
    """Of the earliest of those. A host launched since is a replacement, whatever it now holds."""
    spare: tuple[Request, ...]
    """One for each entry of the policy, with no copies outside its schedule."""
    due_s: float


def reserves_of(policy: Policy, fleet: Fleet, snapshot: Snapshot, now_s: float) -> Reserves:
    replacements, notice_time_s = [], math.inf
    for node in snapshot.nodes if policy.replace_preempted else ():
        instance = fleet.instances.get(node.instance_id)
        is_going = node.status is NodeStatus.DRAINING and instance and instance.leaves_slowly
        if instance and is_going and not instance.is_head and (work := _work_on(node)).shape:
            replacements.append(Request(work, 1))
            notice_time_s = min(notice_time_s, instance.state_time_s)
    spare = tuple(
        each.request
        if each.schedule is None or each.schedule.is_open(now_s)
        else each.request._replace(copies=0)
        for each in policy.spare
    )
    changes_s = (each.schedule.next_change_s(now_s) for each in policy.spare if each.schedule)
    return Reserves(tuple(replacements), notice_time_s, spare, min(changes_s, default=math.inf))


def _work_on(node: Node) -> Bundle:
    used = {
        name: max(units - node.available.get(name, 0), 0)
        for name, units in node.total.items()
        if not (name.startswith(("node:", "object_store_memory")) or belongs_to_group(name))
    }
    return Bundle(to_shape(used))
