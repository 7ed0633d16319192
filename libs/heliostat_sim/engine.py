"""Runs a model cluster and an autoscaler together in virtual time.

controller = HeliostatController()
simulation = Simulation(spec, controller, supplies={"gpu": Supply(boot=Span(90))})
job = simulation.ray.submit(Work((bundle,), duration_s=600))
simulation.run_for(3600)
print(job.start_s, controller.plan, simulation.provider.calls, measure(simulation))
"""

import math
from collections.abc import Callable, Mapping
from typing import Protocol

from heliostat.config.vertex_limits import with_vertex_limits
from heliostat.model.spec import ClusterSpec
from heliostat_sim.cloud.provider import ModelProvider
from heliostat_sim.cloud.supply import Supply
from heliostat_sim.ray.cluster import ModelRay
from heliostat_sim.virtual_time import Timeline

# Monday, 5 January 2026, 00:00 UTC.
DEFAULT_START_S = 1_767_571_200.0
# A controller that is always due at once must not stop the clock.
MIN_PAUSE_S = 0.01


class Controller(Protocol):
    """An autoscaler. It takes no virtual time to think."""

    @property
    def reaction_s(self) -> float:
        """How soon after a change in Ray, the provider or the spec it gets a turn.

        Infinite for one that only runs on its own timer.
        """

    def turn(self, simulation: "Simulation") -> float:
        """Look and act, and return the time of the next turn if nothing changes.

        To be fair it uses only `now_s`, `spec`, `ray.snapshot`, `ray.drain`, `provider.observe`
        and `provider.apply`, and the versions that say whether those have news.
        """


class Simulation:
    """It begins with only the head. Between runs, anything in it may be read or scripted."""

    def __init__(
        self,
        spec: ClusterSpec,
        controller: Controller | None,
        *,
        supplies: Mapping[str, Supply] | None = None,
        default_supply: Supply | None = None,
        seed: int = 0,
        start_s: float = DEFAULT_START_S,
    ) -> None:
        """`supplies` are by node type. With no controller, the caller does the autoscaling."""
        spec = with_vertex_limits(spec)
        self.seed = seed
        self.timeline = Timeline(start_s)
        self.ray = ModelRay(self.timeline, seed)
        self.provider = ModelProvider(
            self.timeline, self.ray, spec, supplies or {}, default_supply or Supply(), seed
        )
        self.after_step: list[Callable[[], object]] = []
        """Called after each moment at which something happened, as for checking invariants."""
        self._spec = spec
        self._controller = controller
        self._turn_s = start_s
        self._seen = (-1, -1)

    @property
    def now_s(self) -> float:
        return self.timeline.now_s

    @property
    def start_s(self) -> float:
        return self.timeline.start_s

    @property
    def spec(self) -> ClusterSpec:
        return self._spec

    def set_spec(self, spec: ClusterSpec) -> None:
        """Change the config. Machines that exist keep their resources and their price."""
        self._spec, self._seen = with_vertex_limits(spec), (-1, -1)
        self.provider.learn(self._spec)

    def set_controller(self, controller: Controller | None) -> None:
        """Stop the autoscaler, and start this one in its place."""
        self._controller, self._turn_s = controller, self.now_s

    def run_until(self, time_s: float) -> None:
        """Run everything that is due up to and at this time, which counts from the epoch."""
        while self._step(time_s):
            pass

    def run_for(self, seconds: float) -> None:
        self.run_until(self.now_s + seconds)

    def wait_for(self, condition: Callable[[], object], within_s: float) -> bool:
        """Run until `condition` holds, for at most this long, and return whether it does."""
        limit_s = self.now_s + within_s
        while not condition():
            if not self._step(limit_s):
                return bool(condition())
        return True

    def _step(self, limit_s: float) -> bool:
        timeline, controller = self.timeline, self._controller
        if controller is None:
            self._turn_s = math.inf
        elif (versions := (self.ray.version, self.provider.version)) != self._seen:
            self._seen = versions
            self._turn_s = min(self._turn_s, timeline.now_s + controller.reaction_s)
        next_s = min(timeline.next_s, self._turn_s)
        timeline.advance(min(next_s, limit_s))
        if next_s > limit_s:
            return False
        # One of the timeline's calls may have replaced it.
        if self._controller is not None and self._turn_s <= next_s:
            self._seen = self.ray.version, self.provider.version
            self._turn_s = max(self._controller.turn(self), next_s + MIN_PAUSE_S)
        for call in self.after_step:
            call()
        return True
