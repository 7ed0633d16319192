"""Ray's own v2 autoscaler as a `Controller`. No Ray process is started.

Its `Autoscaler` runs with the real reconciler, instance manager, scheduler and subscribers. Only
the GCS client, the cloud provider, the clock and the thread that sends drains are stand-ins.
"""

import logging
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from random import Random
from types import SimpleNamespace
from typing import Any
from unittest import mock

from ray.autoscaler._private.constants import AUTOSCALER_UPDATE_INTERVAL_S
from ray.autoscaler.v2 import autoscaler, scheduler
from ray.autoscaler.v2.instance_manager import common, reconciler
from ray.autoscaler.v2.instance_manager.subscribers import cloud_resource_monitor, ray_stopper

from heliostat.errors import UnsupportedError
from heliostat.model.reason import duration
from heliostat_sim.engine import Simulation
from heliostat_sim.random_streams import stream
from heliostat_sim.ray_autoscaler.cloud import ModelCloud
from heliostat_sim.ray_autoscaler.config import ray_config
from heliostat_sim.ray_autoscaler.gcs import ModelGcs
from heliostat_sim.ray_autoscaler.shortcuts import Shortcuts

_CLOCK_READERS = (common, reconciler, scheduler, cloud_resource_monitor)
_JITTER = 0.25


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
        self._jitter: Random | None = None

    def turn(self, simulation: Simulation) -> float:
        interval_s = self._interval_s
        if self._autoscaler is None:
            gcs = ModelGcs(simulation)
            with _in_virtual_time(simulation):
                self._autoscaler = _start(simulation, gcs)
            if not self._literal:
                self._shortcuts = Shortcuts(simulation, self._autoscaler, gcs)
            if _joins_meet_rounds(simulation, interval_s):
                self._jitter = stream(simulation.seed, "ray's jitter")
            # Work that arrives on the minute must not always meet the same phase of the loop.
            return simulation.now_s + stream(simulation.seed, "ray's loop").uniform(0, interval_s)
        if self._shortcuts is None:
            self._round(simulation)
        elif self._shortcuts.has_news():
            with self._shortcuts.taken():
                self._round(simulation)
        if self._jitter is not None:
            interval_s *= self._jitter.uniform(1 - _JITTER, 1 + _JITTER)
        return simulation.now_s + interval_s

    def _round(self, simulation: Simulation) -> None:
        self.rounds += 1
        try:
            with _in_virtual_time(simulation):
                self._autoscaler.update_autoscaling_state()
        except Exception as error:
            after = duration(simulation.now_s - simulation.start_s)
            raise UnsupportedError(
                f"Ray's autoscaler failed {after} into the simulation: {error!r}"
            ) from error


def _joins_meet_rounds(simulation: Simulation, interval_s: float) -> bool:
    """Whether a fixed boot time, such as 60 s, makes every node join just before a round.

    The node's work is then still listed as waiting, and Ray buys for it again. On a real cluster
    that happens only by chance, so such a run gets rounds of uneven length.
    """
    types = simulation.spec.node_types.items()
    boots = (simulation.provider.supply(name).boot for name, each in types if each.max_workers)
    return any(
        boot.mean_s == boot.median_s and -boot.median_s % interval_s <= simulation.ray.load_lag_s
        for boot in boots
    )


def _start(simulation: Simulation, gcs: ModelGcs) -> Any:
    config = ray_config(simulation.spec)
    reader = SimpleNamespace(
        get_cached_autoscaling_config=lambda: config, refresh_cached_autoscaling_config=lambda: None
    )
    with (
        mock.patch.object(autoscaler, "KubeRayProvider", return_value=ModelCloud(simulation)),
        mock.patch.object(ray_stopper, "ThreadPoolExecutor", return_value=_Inline()),
    ):
        return autoscaler.Autoscaler("simulated", reader, gcs)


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
