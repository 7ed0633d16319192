"""The result of `heliostat simulate` on a terminal."""

from collections.abc import Iterator
from datetime import timedelta
from statistics import fmean

from rich.console import Group, RenderableType

from heliostat_cli.commands.simulate.result import (
    SimulationResults,
    by_type,
    by_work,
    headline,
    notes,
    summary,
)
from heliostat_cli.render.reports import line, table
from heliostat_sim.results import POINTS

STEPS = 12


def comparison_view(comparison: SimulationResults) -> RenderableType:
    return Group(*_parts(comparison))


def _parts(comparison: SimulationResults) -> Iterator[RenderableType]:
    yield line((comparison.workload.name, "bold"), f": {headline(comparison)}")
    for headings, rows in summary(comparison), by_type(comparison), by_work(comparison):
        if rows:
            yield ""
            yield table(headings, rows)
    yield ""
    yield _nodes_over_time(comparison)
    for index, note in enumerate(notes(comparison)):
        yield from () if index else [""]
        yield line(("Note: ", "yellow"), note)


def _nodes_over_time(comparison: SimulationResults) -> RenderableType:
    series, size = [trial.outcome.series for trial in comparison.trials.values()], POINTS // STEPS
    rows = [
        [
            str(timedelta(seconds=round(series[0][first].after_s))),
            *(
                f"{fmean(p.nodes.total for p in each[first : first + size]):,.1f}"
                for each in series
            ),
        ]
        for first in range(0, POINTS, size)
    ]
    return table(["Mean nodes from", *(f">{label}" for label in comparison.trials)], rows)
