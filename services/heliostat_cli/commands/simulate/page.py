"""The result of `heliostat simulate` as one file, with the web page's look and charts."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from heliostat_cli.commands.simulate import result
from heliostat_cli.commands.simulate.lineup import Autoscaler
from heliostat_cli.commands.simulate.result import SimulationResults
from heliostat_sim.results import Point
from heliostat_web.charts import COLOURS, Chart, Series
from heliostat_web.standalone import standalone_page

_PARTS = ("busy", "idle", "starting")
_TIME_UNITS = (("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1))


class Bar(NamedTuple):
    label: str
    figure: str
    parts: Sequence[tuple[float, str]]
    """Each is a share of the longest bar, and a colour."""


def html_report(comparison: SimulationResults) -> str:
    return standalone_page(
        "simulation.html",
        workload=comparison.workload,
        headline=result.headline(comparison),
        notes=list(result.notes(comparison)),
        summary=result.summary(comparison),
        by_type=result.by_type(comparison),
        by_work=result.by_work(comparison),
        bill_against_waiting=list(_bill_against_waiting(comparison)),
        cost_bars=list(_cost_bars(comparison)),
        wait_bars=list(_wait_bars(comparison)),
        nodes=list(_nodes(comparison)),
        overlays=[
            _overlay(comparison, "Cost", "cost an hour", lambda point: point.cost_per_hour),
            _overlay(comparison, "Jobs waiting", "jobs", lambda point: point.waiting),
        ],
    )


def _series(
    comparison: SimulationResults, label: str, y: Sequence[float], x: Sequence[float] | None = None
) -> Series:
    """Ray's run is hollow or dashed, in the colour of Heliostat's on the same config."""
    runs = comparison.runs
    number = next(n for n, run in enumerate(runs) if label in (run.label, run.ray_label))
    is_ray = any(run.label == label and run.autoscaler is Autoscaler.RAY for run in runs)
    return Series(label, f"c{number % COLOURS}", [round(each, 4) for each in y], x, is_ray)


def _bill_against_waiting(comparison: SimulationResults) -> Iterator[Chart]:
    if len(comparison.runs) == 1:
        return
    for name, field in ("mean", "mean_s"), ("p95", "p95_s"):
        dots = []
        for label, trial in comparison.trials.items():
            outcome = trial.outcome
            bill, wait_s = outcome.cost.total + outcome.head_cost, getattr(outcome.waits, field)
            dots.append(_series(comparison, label, [bill], [wait_s]))
        yield Chart(f"Against the {name} wait", "bill", "dots", dots, x_unit="seconds")


def _cost_bars(comparison: SimulationResults) -> Iterator[Bar]:
    most = max(each.outcome.cost.total for each in comparison.trials.values()) or 1
    for label, trial in comparison.trials.items():
        cost = trial.outcome.cost
        yield Bar(label, result.money(cost.total), [(getattr(cost, x) / most, x) for x in _PARTS])


def _wait_bars(comparison: SimulationResults) -> Iterator[Bar]:
    most = max(each.outcome.waits.p95_s for each in comparison.trials.values()) or 1
    for label, trial in comparison.trials.items():
        median_s, p95_s = trial.outcome.waits.median_s, trial.outcome.waits.p95_s
        parts = [(median_s / most, "c0"), ((p95_s - median_s) / most, "c4")]
        yield Bar(label, f"{result.wait(median_s)}, {result.wait(p95_s)}", parts)


def _time_axis(comparison: SimulationResults) -> tuple[str, list[float]]:
    """The unit, and where each step begins and the last one ends."""
    duration_s = comparison.workload.duration_s
    unit, unit_s = next((x for x in _TIME_UNITS if duration_s >= 3 * x[1]), _TIME_UNITS[-1])
    starts = (point.after_s for point in next(iter(comparison.trials.values())).outcome.series)
    return unit, [round(each / unit_s, 4) for each in (*starts, duration_s)]


def _held(points: Sequence[Point]) -> list[Point]:
    """The last point again, for the end of its step."""
    return [*points, points[-1]]


def _nodes(comparison: SimulationResults) -> Iterator[Chart]:
    trials, (unit, x) = comparison.trials, _time_axis(comparison)
    most = max(point.nodes.total for each in trials.values() for point in each.outcome.series)
    for label, trial in trials.items():
        points = _held(trial.outcome.series)
        series = [
            Series(part.capitalize(), part, [round(getattr(p.nodes, part), 4) for p in points])
            for part in _PARTS
        ]
        yield Chart(label, "nodes", "areas", series, x, unit, (0, x[-1]), most or 1, is_count=True)


def _overlay(
    comparison: SimulationResults, title: str, unit: str, value: Callable[[Point], float]
) -> Chart:
    x_unit, x = _time_axis(comparison)
    series = [
        _series(comparison, label, list(map(value, _held(trial.outcome.series))))
        for label, trial in comparison.trials.items()
    ]
    return Chart(title, unit, "lines", series, x, x_unit)
