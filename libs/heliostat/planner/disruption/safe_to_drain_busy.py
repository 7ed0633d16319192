"""Watches whether the nodes of a type can be expected to leave soon after they are closed.

A closed node stays, and takes no work, for as long as a result in its object store is in use. A job
that keeps its results until its last task has run would then wait for the node that it keeps up.
Ray does not say what a running task will return, so a node is closed only if tasks have lately
ended on its type, and none has left an object there for a day.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from heliostat.model.cluster_view import ClusterView
from heliostat.model.demand import Bundle, DemandKey
from heliostat.model.resources import DEVICE_RESOURCES
from heliostat.model.snapshot import NodeList
from heliostat.planner.demand.backlog import LONG_WAIT_S
from heliostat.planner.supply.node_fit import fit_on_node

# A task that returns a large result may run for hours before it shows the next one.
OBJECTS_COUNT_FOR_S = 24 * 3600.0


@dataclass(frozen=True, slots=True)
class TaskHistory:
    nodes: NodeList = field(default_factory=NodeList)
    pending: Mapping[DemandKey, int] = field(default_factory=dict)
    ended_s: Mapping[str, float] = field(default_factory=dict)
    """By node type: when work last ended on one of its nodes."""
    objects_s: Mapping[str, float] = field(default_factory=dict)
    """By node type: when one of its nodes last had an object in its store."""
    accelerators_s: Mapping[str, float] = field(default_factory=dict)
    """By node type: when one of its nodes last joined, or took or freed an accelerator."""

    def shows_small_results(self, node_type: str, now_s: float) -> bool:
        has_ended = self.ended_s.get(node_type, -math.inf) >= now_s - LONG_WAIT_S
        return has_ended and self.has_left_no_objects(node_type, now_s)

    def has_left_no_objects(self, node_type: str, now_s: float) -> bool:
        """That is enough for a node whose replacement has already joined."""
        return self.objects_s.get(node_type, -math.inf) < now_s - OBJECTS_COUNT_FOR_S


def note_tasks(
    history: TaskHistory, view: ClusterView, took_room: bool, now_s: float
) -> TaskHistory:
    """`took_room` says that work has just started in room that was free."""
    nodes, pending = view.snapshot.nodes, view.snapshot.demand.pending()
    ended, accelerators = set(), set()
    for key in nodes.changed_since(history.nodes):
        new = nodes.by_id.get(key)
        if new is None or (node := view.steady_node(new.instance_id)) is None:
            continue
        old, devices = history.nodes.by_id.get(key), node.total.keys() & DEVICE_RESOURCES
        if old is None or any(old.available.get(x) != node.free.get(x) for x in devices):
            accelerators.add(node.node_type)
        if old and any(node.free.get(x, 0) > old.available.get(x, 0) for x in old.total):
            ended.add(node.node_type)
    # On full nodes, the only sign of a task's end is that another has left the queue.
    for work, count in () if took_room else history.pending.items():
        if isinstance(work, Bundle) and pending[work] < count:
            sizes = (sample for sample, _ in view.steady.samples())
            ended.update(x.node_type for x in sizes if fit_on_node(work, x.total, x.labels))
    with_objects = (each.node_type for each in view.steady.groups if each.holds_objects)
    return TaskHistory(
        nodes,
        pending,
        {**history.ended_s, **dict.fromkeys(ended, now_s)},
        {**history.objects_s, **dict.fromkeys(with_objects, now_s)},
        {**history.accelerators_s, **dict.fromkeys(accelerators, now_s)},
    )
