"""What `heliostat simulate` runs against each config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from heliostat.model.demand import Bundle
from heliostat.model.spec import ClusterSpec
from heliostat_sim.cloud.supply import Supply
from heliostat_sim.engine import DEFAULT_START_S, Controller, Simulation
from heliostat_sim.ray.jobs import JobKind

MAX_JOBS = 2_000_000


class JobListFile(NamedTuple):
    path: Path
    warnings: tuple[str, ...]
    custom_resources: Mapping[str, str]
    """For each column that was read as a custom resource, its place in the file in words."""


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    duration_s: float
    schedule: Callable[[Simulation], int]
    """Puts the arrivals on a new simulation's timeline, and returns how many jobs they hold."""
    load_s: Mapping[Bundle, float]
    """Roughly for how long in all each bundle is in use."""
    jobs: float
    """Roughly how many."""
    description: str = ""
    start_s: float = DEFAULT_START_S
    supplies: Mapping[str, Supply] = field(default_factory=dict)
    default_supply: Supply = field(default_factory=Supply)
    caveats: tuple[str, ...] = ()
    job_list: JobListFile | None = None

    def begin(
        self, spec: ClusterSpec, controller: Controller | None, seed: int = 0
    ) -> tuple[Simulation, int]:
        """A simulation to be run for `duration_s`, and the number of jobs that it has to do.

        Fewer are submitted if some wait for others that do not finish in time.
        """
        simulation = Simulation(
            spec,
            controller,
            supplies=self.supplies,
            default_supply=self.default_supply,
            seed=seed,
            start_s=self.start_s,
        )
        return simulation, self.schedule(simulation)


def name_by_shape(kind: JobKind, bundle: Bundle) -> str:
    """What the reports call work that was given no name."""
    return f"{'groups of ' if kind is JobKind.GROUP else ''}{bundle}"
