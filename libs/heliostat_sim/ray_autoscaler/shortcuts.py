"""Ways to simulate Ray's autoscaler in less CPU time that change none of its decisions.

A round that is known to do nothing is skipped, nodes are copied without their immutable parts, and
the records of instances that have ended are dropped, where Ray keeps them for ever.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

from ray.autoscaler.v2 import scheduler
from ray.autoscaler.v2.instance_manager import storage
from ray.autoscaler.v2.instance_manager.config import InstanceReconcileConfig
from ray.core.generated.instance_manager_pb2 import Instance

from heliostat.model.demand import Demand
from heliostat_sim.engine import Simulation
from heliostat_sim.ray_autoscaler.gcs import ModelGcs

_TIMEOUTS_S = {
    Instance.REQUESTED: InstanceReconcileConfig.request_status_timeout_s,
    Instance.ALLOCATED: InstanceReconcileConfig.allocate_status_timeout_s,
    Instance.RAY_STOP_REQUESTED: InstanceReconcileConfig.ray_stop_requested_status_timeout_s,
    Instance.TERMINATING: InstanceReconcileConfig.terminating_status_timeout_s,
}
_ENDED = (Instance.TERMINATED, Instance.ALLOCATION_FAILED)
_CLASSES: dict[str, type] = {}


class Shortcuts:
    def __init__(self, simulation: Simulation, autoscaler: Any, gcs: ModelGcs) -> None:
        self._simulation = simulation
        self._gcs = gcs
        self._records = autoscaler._instance_manager._instance_storage
        self._monitor = autoscaler._cloud_resource_monitor
        self._did_nothing_on: object = None
        self._due_s = math.inf
        self._version = 0

    def has_news(self) -> bool:
        """Whether a round now could do anything."""
        return self._simulation.now_s >= self._due_s or self._inputs() != self._did_nothing_on

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Goes around a round."""
        inputs = self._inputs()
        with (
            mock.patch.object(scheduler, "copy", SimpleNamespace(deepcopy=_copy)),
            mock.patch.object(scheduler, "dataclass", _dataclass_once),
            mock.patch.object(storage, "copy", SimpleNamespace(deepcopy=dict)),
        ):
            yield
            records, version = self._records.get_instances()
        if version == self._version:
            self._did_nothing_on = inputs
        else:
            self._did_nothing_on, self._version = None, self._drop_ended(records) or version
        self._due_s = min(map(_timeout_s, records.values()))

    def _inputs(self) -> object:
        simulation = self._simulation
        ray, now_s = simulation.ray, simulation.now_s
        expired = [
            node.id
            for node in ray.nodes.values()
            if node.idle_since_s is not None
            and int((now_s - node.idle_since_s) * 1000)
            > simulation.spec.idle_timeout_of(node.node_type) * 1000
        ]
        roll = ray.roll_version, simulation.provider.version, expired
        if ray.demand() == Demand():
            return roll
        # While a type is marked as unavailable, its score changes with the time.
        return roll, ray.version, self._monitor.get_resource_availabilities() and now_s

    def _drop_ended(self, records: dict[str, Any]) -> int | None:
        """Returns the records' new version, if any were dropped."""
        alive = {node.id for node in self._simulation.ray.nodes.values()}
        ended = [x for x in records.values() if x.status in _ENDED and x.node_id not in alive]
        if not ended:
            return None
        self._gcs.forgotten.update(each.node_id for each in ended)
        return int(self._records.batch_delete_instances([x.instance_id for x in ended]).version)


def _timeout_s(record: Any) -> float:
    since_s: float = record.status_history[-1].timestamp_ns / 1e9
    timeout_s: float = _TIMEOUTS_S.get(record.status, math.inf)
    # A second early, since Ray counts in nanoseconds and this in floating point.
    return since_s + timeout_s - 1


def _dataclass_once(cls: type) -> type:
    """Ray's scheduler defines a class anew for each node that it chooses."""
    if cls.__qualname__ not in _CLASSES:
        _CLASSES[cls.__qualname__] = dataclass(cls)
    return _CLASSES[cls.__qualname__]


def _copy(value: Any) -> Any:
    if isinstance(value, list):
        return [_copy(each) for each in value]
    if not isinstance(value, scheduler.SchedulingNode):
        return copy.deepcopy(value) if value else copy.copy(value)
    node = object.__new__(scheduler.SchedulingNode)
    vars(node).update(
        vars(value),
        labels=dict(value.labels),
        total_resources=dict(value.total_resources),
        sched_requests={key: list(each) for key, each in value.sched_requests.items()},
        available_resources_for_sched={
            key: dict(each) for key, each in value.available_resources_for_sched.items()
        },
    )
    return node
