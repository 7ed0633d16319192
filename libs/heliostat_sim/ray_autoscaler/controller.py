"""Ray's own v2 autoscaler as a `Controller`. No Ray process is started.

Its `Autoscaler` runs with the real reconciler, instance manager, scheduler and subscribers. Only
the GCS client, the cloud provider, the clock and the thread that sends drains are stand-ins.
"""

import logging
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

from ray.autoscaler._private.constants import AUTOSCALER_UPDATE_INTERVAL_S
from ray.autoscaler.v2 import autoscaler, scheduler
from ray.autoscaler.v2.instance_manager import common, reconciler
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.instance_manager.subscribers import cloud_resource_monitor, ray_stopper

from heliostat.errors import InvalidInputError
from heliostat.model.resources import to_floats
from heliostat.model.spec import ClusterSpec, NodeType
from heliostat_sim.engine import Simulation
from heliostat_sim.random_streams import stream
from heliostat_sim.ray_autoscaler.cloud import ModelCloud
from heliostat_sim.ray_autoscaler.gcs import ModelGcs
from heliostat_sim.ray_autoscaler.shortcuts import Shortcuts

_CLOCK_READERS = (common, reconciler, scheduler, cloud_resource_monitor)


class RayController:
    """It reads the config once. With `literal` it takes none of the `Shortcuts`."""

    reaction_s = math.inf

    def __init__(
        self, *, literal: bool = False, interval_s: float = AUTOSCALER_UPDATE_INTERVAL_S
    ) -> None:
        self.rounds = 0
        """Those that were run, and not skipped."""
        self._literal = literal
        self._interval_s = interval_s
        self._autoscaler: Any = None
        self._shortcuts: Shortcuts | None = None

    def turn(self, simulation: Simulation) -> float:
        interval_s = self._interval_s
        if self._autoscaler is None:
            gcs = ModelGcs(simulation)
            with _in_virtual_time(simulation):
                self._autoscaler = _start(simulation, gcs)
            if not self._literal:
                self._shortcuts = Shortcuts(simulation, self._autoscaler, gcs)
            # Work that arrives on the minute must not always meet the same phase of the loop.
            return simulation.now_s + stream(simulation.seed, "ray's loop").uniform(0, interval_s)
        if self._shortcuts is None:
            self._round(simulation)
        elif self._shortcuts.has_news():
            with self._shortcuts.taken():
                self._round(simulation)
        return simulation.now_s + interval_s

    def _round(self, simulation: Simulation) -> None:
        self.rounds += 1
        with _in_virtual_time(simulation):
            self._autoscaler.update_autoscaling_state()


def _start(simulation: Simulation, gcs: ModelGcs) -> Any:
    config = AutoscalingConfig(_config(simulation.spec), skip_content_hash=True)
    reader = SimpleNamespace(
        get_cached_autoscaling_config=lambda: config, refresh_cached_autoscaling_config=lambda: None
    )
    with (
        mock.patch.object(autoscaler, "KubeRayProvider", return_value=ModelCloud(simulation)),
        mock.patch.object(ray_stopper, "ThreadPoolExecutor", return_value=_Inline()),
    ):
        return autoscaler.Autoscaler("simulated", reader, gcs)


def _config(spec: ClusterSpec) -> dict[str, Any]:
    """In the form that Ray derives from a RayCluster."""
    if spec.head_node_type not in spec.node_types:
        raise InvalidInputError("Ray's autoscaler needs the head's node type in the config")
    return {
        "cluster_name": spec.name,
        "provider": {"type": "kuberay", "disable_node_updaters": True},
        "auth": {},
        "cluster_synced_files": [],
        "head_node_type": spec.head_node_type,
        "max_workers": spec.max_workers,
        "upscaling_speed": spec.upscaling_speed,
        "idle_timeout_minutes": spec.idle_timeout_s / 60,
        "available_node_types": {name: _type(spec, each) for name, each in spec.node_types.items()},
    }


def _type(spec: ClusterSpec, node_type: NodeType) -> dict[str, Any]:
    if node_type.hosts_per_replica > 1:
        raise InvalidInputError(f"{node_type.name}: multi-host replicas are not modelled for Ray")
    return {
        "node_config": {},
        "resources": to_floats(node_type.resources),
        "labels": dict(node_type.labels),
        "min_workers": node_type.min_workers,
        "max_workers": node_type.max_workers,
        "idle_timeout_s": spec.idle_timeout_of(node_type.name),
        "priority": node_type.priority,
    }


class _Inline:
    """An executor with no thread."""

    def submit(self, call: Callable[..., object], *arguments: object) -> Future[object]:
        future: Future[object] = Future()
        future.set_result(call(*arguments))
        return future


def _reraise(*_: object) -> None:
    raise


@contextmanager
def _in_virtual_time(simulation: Simulation) -> Iterator[None]:
    now_s = simulation.now_s
    clock = SimpleNamespace(
        time=lambda: now_s, monotonic=lambda: now_s, time_ns=lambda: int(now_s * 1e9)
    )
    with ExitStack() as stack:
        for module in _CLOCK_READERS:
            stack.enter_context(mock.patch.object(module, "time", clock))
        # Ray logs a failure and goes on. Here a faulty stand-in would then pass for a slow Ray.
        for module in (autoscaler, ray_stopper):
            stack.enter_context(mock.patch.object(module.logger, "exception", _reraise))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        yield
