"""Watches whether the tasks on a node type are of the kind that closing a node leaves alone.

A closed node exits the moment that its last task ends. If that task's result is large enough to go
to the object store, the result is lost. Ray does not say what a running task will return, so a node
is closed only if tasks have kept ending, and no node of its type has had an object in its store.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from heliostat.model.cluster_view import ClusterView
from heliostat.model.demand import DemandKey
from heliostat.planner.demand.backlog import LONG_WAIT_S


@dataclass(frozen=True, slots=True)
class TaskHistory:
    pending: Mapping[DemandKey, int] = field(default_factory=dict)
    started_s: float = -math.inf
    """When work last left a queue, or took room on a node. In a full cluster, other work ended."""
    objects_s: Mapping[str, float] = field(default_factory=dict)
    """By node type: when one of its nodes last had an object in its store."""

    def shows_small_results(self, node_type: str, now_s: float) -> bool:
        return self.objects_s.get(node_type, -math.inf) < now_s - LONG_WAIT_S <= self.started_s


def note_tasks(
    history: TaskHistory, view: ClusterView, took_room: bool, now_s: float
) -> TaskHistory:
    pending = view.snapshot.demand.pending()
    has_started = took_room or any(pending[key] < count for key, count in history.pending.items())
    with_objects = {each.node_type: now_s for each in view.steady.groups if each.holds_objects}
    return TaskHistory(
        pending, now_s if has_started else history.started_s, {**history.objects_s, **with_objects}
    )
