"""Sets real runs beside simulated ones, as a table and as verdicts."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks import report
from benchmarks.rig.contenders import Contender, Heliostat
from benchmarks.simulator_accuracy.run import Run

MAX_ERROR_PERCENT = 10
# A smaller saving is within what two real runs of one autoscaler differ by.
MIN_SAVING_PERCENT = 5

_HEADER = (
    "Workload and autoscaler",
    "Node-seconds, real",
    "Simulated (range)",
    "Ratio",
    "Bill, real",
    "Simulated",
    "Ratio",
    "Mean wait, real",
    "Simulated",
    "Saving, real",
    "Simulated",
)


class Figures(NamedTuple):
    node_s: float
    bill: float
    mean_wait_s: float

    @classmethod
    def mean_of(cls, *runs: Run) -> "Figures":
        return cls(*(statistics.fmean(getattr(run, name) for run in runs) for name in cls._fields))


@dataclass(frozen=True)
class Comparison:
    workload: str
    contender: Contender
    real_run: Run
    simulated_runs: Sequence[Run]
    """One for each seed."""
    load_average: float
    """Of the machine, over the five minutes up to the end of the real run."""

    @property
    def title(self) -> str:
        return f"{self.workload}: {self.contender.title}"

    @property
    def real(self) -> Figures:
        return Figures.mean_of(self.real_run)

    @property
    def simulated(self) -> Figures:
        return Figures.mean_of(*self.simulated_runs)


class Saving(NamedTuple):
    """Of Heliostat, in percent of the bill under Ray's autoscaler."""

    real: float
    simulated: float


def saving_of(ours: Comparison, results: Sequence[Comparison]) -> Saving | None:
    """None for Ray's autoscaler, and if that was not run on the same workload."""
    for rays in results if isinstance(ours.contender, Heliostat) else ():
        if rays.workload == ours.workload and not isinstance(rays.contender, Heliostat):
            return Saving(
                100 * (1 - ours.real.bill / rays.real.bill),
                100 * (1 - ours.simulated.bill / rays.simulated.bill),
            )
    return None


def results_table(results: Sequence[Comparison]) -> str:
    return report.table(_HEADER, [_cells(each, saving_of(each, results)) for each in results])


def _cells(each: Comparison, saving: Saving | None) -> list[str]:
    real, simulated = each.real, each.simulated
    seeds_s = [run.node_s for run in each.simulated_runs]
    return [
        each.title,
        f"{real.node_s:.0f}",
        f"{simulated.node_s:.0f} ({min(seeds_s):.0f} to {max(seeds_s):.0f})",
        f"{simulated.node_s / real.node_s:.2f}",
        f"${real.bill:.3f}",
        f"${simulated.bill:.3f}",
        f"{simulated.bill / real.bill:.2f}",
        f"{real.mean_wait_s:.1f} s",
        f"{simulated.mean_wait_s:.1f} s",
        *(["", ""] if saving is None else [f"{percent:.0f}%" for percent in saving]),
    ]


def judge(results: Sequence[Comparison]) -> Iterator[report.Verdict]:
    for each in results:
        error = 100 * abs(each.simulated.node_s / each.real.node_s - 1)
        measure = "the error in simulated node-time"
        yield report.Verdict(each.title, measure, error, MAX_ERROR_PERCENT, "%")
        if saving := saving_of(each, results):
            measure = "the saving on real Ray"
            yield report.Verdict(
                each.title, measure, saving.real, MIN_SAVING_PERCENT, "%", at_least=True
            )
