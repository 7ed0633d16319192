"""The result of `heliostat simulate`: as JSON, and as the tables that the other forms show."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import metadata
from typing import Any, NamedTuple

from heliostat.model.reason import counted, duration
from heliostat_cli.commands.simulate.lineup import Autoscaler, Run
from heliostat_sim.results import Split, Waits
from heliostat_sim.runner import Trial
from heliostat_sim.workloads.workload import Workload

MAX_ROWS = 20
MAX_UNMET = 3


class SimulationResults(NamedTuple):
    workload: Workload
    seed: int
    interval_s: float
    runs: Sequence[Run]
    trials: Mapping[str, Trial]
    """By the label of the run, and in the same order."""

    @property
    def has_ray(self) -> bool:
        return any(run.autoscaler is Autoscaler.RAY for run in self.runs)


class Grid(NamedTuple):
    """A heading that begins with `>` is that of a column of numbers."""

    headings: list[str]
    rows: list[list[str]]


def comparison_data(comparison: SimulationResults) -> dict[str, Any]:
    return {
        "workload": comparison.workload.name,
        "duration_s": comparison.workload.duration_s,
        "seed": comparison.seed,
        "round_interval_s": comparison.interval_s,
        "notes": list(notes(comparison)),
        "runs": [
            {
                "config": run.config,
                "autoscaler": run.autoscaler.value,
                **_run(comparison.trials[run.label]),
            }
            for run in comparison.runs
        ],
    }


def headline(comparison: SimulationResults) -> str:
    return f"{duration(comparison.workload.duration_s)} of virtual time, seed {comparison.seed}"


def summary(comparison: SimulationResults) -> Grid:
    trials = list(comparison.trials.values())
    first = trials[0].outcome.cost.total
    measures: dict[str, Callable[[Trial], str]] = {
        "Cost of workers": lambda t: money(t.outcome.cost.total),
        "  against the first": lambda t: _against(t, trials[0]),
        "  busy": lambda t: money(t.outcome.cost.busy),
        "  idle": lambda t: money(t.outcome.cost.idle),
        "  starting": lambda t: money(t.outcome.cost.starting),
        "Cost of the head": lambda t: money(t.outcome.head_cost),
        "Wait, mean": lambda t: wait(t.outcome.waits.mean_s),
        "Wait, median": lambda t: wait(t.outcome.waits.median_s),
        "Wait, p95": lambda t: wait(t.outcome.waits.p95_s),
        "Wait, longest": lambda t: wait(t.outcome.waits.max_s),
        "Jobs": lambda t: f"{t.outcome.waits.jobs + t.not_submitted:,}",
        "  never ran": lambda t: f"{t.outcome.waits.never_ran + t.not_submitted:,}",
        "  unfinished": lambda t: f"{t.outcome.waits.unfinished + t.not_submitted:,}",
        "  interrupted": lambda t: f"{t.outcome.waits.interrupted:,}",
        "Running time lost": lambda t: wait(t.outcome.waits.lost_s),
        "Nodes, mean": lambda t: f"{_mean_nodes(t):,.1f}",
        "Nodes, peak": lambda t: f"{t.outcome.peak_nodes:,}",
        "Nodes started": lambda t: f"{sum(u.launched for u in t.outcome.by_type.values()):,}",
        "CPU time to simulate": lambda t: f"{t.cpu_s:.1f} s",
    }
    if len(trials) == 1 or not first or comparison.has_ray:
        del measures["  against the first"]
    rows = [[name, *map(measure, trials)] for name, measure in measures.items()]
    if comparison.has_ray:
        rows.insert(1, ["  against Ray", *(_against_ray(comparison, r) for r in comparison.runs)])
    return Grid(["", *(f">{label}" for label in comparison.trials)], rows)


def by_type(comparison: SimulationResults) -> Grid:
    headings = ["Node type", ">Node-hours", ">Cost", ">Idle cost", ">Started", ">Pre-empted"]
    return _per_config(
        comparison,
        headings,
        lambda trial: [
            [
                name,
                f"{hours.total:,.1f}",
                money(cost.total),
                money(cost.idle),
                f"{n:,}",
                f"{lost:,}",
            ]
            for name, (hours, cost, n, lost) in trial.outcome.by_type.items()
        ],
    )


def by_work(comparison: SimulationResults) -> Grid:
    headings = ["Work", ">Submitted", ">Never ran", ">Median wait", ">p95 wait"]
    return _per_config(
        comparison,
        headings,
        lambda trial: [
            [name, f"{w.jobs:,}", f"{w.never_ran:,}", wait(w.median_s), wait(w.p95_s)]
            for name, w in trial.outcome.waits_by_name.items()
        ],
    )


def notes(comparison: SimulationResults) -> Iterator[str]:
    yield from comparison.workload.caveats
    if interval_s := comparison.interval_s:
        yield (
            f"To save time, Heliostat acts only every {duration(interval_s)} here, so launches and "
            "removals come up to that much later than they would. --round-interval 0 follows every "
            "change."
        )
    if comparison.has_ray:
        yield (
            f"Ray's runs use the v2 autoscaler of Ray {metadata.version('ray')}, with the config's "
            "limits and idle timeouts. They have the same work and prices, and no Heliostat policy."
        )
    for label, trial in comparison.trials.items():
        if trial.outcome.prices_estimated:
            yield f"{label}: some prices are estimated; `heliostat check` shows how."
        if never := trial.outcome.waits.never_ran:
            yield (
                f"{label}: {counted(never, 'job')} never ran. Each counts with the time that it "
                "waited until it was withdrawn or the run ended."
            )
        if trial.not_submitted:
            yield (
                f"{label}: {counted(trial.not_submitted, 'job')} stayed behind unfinished work and "
                "never reached Ray. They are in neither the cost nor the waits."
            )
        yield from (f"{label}: unmet at the end: {each}" for each in trial.unmet[:MAX_UNMET])


def money(amount: float) -> str:
    return f"{amount:,.2f}"


def wait(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def _per_config(
    comparison: SimulationResults, headings: list[str], rows_of: Callable[[Trial], list[list[str]]]
) -> Grid:
    rows = []
    for label, trial in comparison.trials.items():
        own = rows_of(trial)
        if len(own) > MAX_ROWS:
            more = f"and {len(own) - MAX_ROWS:,} more, in the JSON"
            own[MAX_ROWS:] = [[more, *[""] * (len(headings) - 1)]]
        rows += [["" if index else label, *row] for index, row in enumerate(own)]
    if len(comparison.trials) == 1:
        return Grid(headings, [row[1:] for row in rows])
    return Grid(["Run" if comparison.has_ray else "Config", *headings], rows)


def _mean_nodes(trial: Trial) -> float:
    hours = sum(usage.hours.total for usage in trial.outcome.by_type.values())
    return hours * 3600 / trial.outcome.duration_s


def _run(trial: Trial) -> dict[str, Any]:
    outcome = trial.outcome
    return {
        **_costs(outcome.cost),
        "head_cost": round(outcome.head_cost, 6),
        "prices_estimated": outcome.prices_estimated,
        **_waits(outcome.waits),
        "not_submitted": trial.not_submitted,
        "unmet": trial.unmet,
        "mean_nodes": round(_mean_nodes(trial), 3),
        "peak_nodes": outcome.peak_nodes,
        "node_types": {
            name: {
                **_costs(usage.cost),
                "node_hours": _rounded(usage.hours._asdict()),
                "started": usage.launched,
                "preempted": usage.preempted,
            }
            for name, usage in outcome.by_type.items()
        },
        "work": {name: _waits(waits) for name, waits in outcome.waits_by_name.items()},
        "series": [
            _rounded(
                {"after_s": after_s, **nodes._asdict(), "cost_per_hour": price, "waiting": jobs}
            )
            for after_s, nodes, price, jobs in outcome.series
        ],
        "rounds": trial.rounds,
        "cpu_seconds": round(trial.cpu_s, 3),
    }


def _costs(cost: Split) -> dict[str, float]:
    return _rounded({"cost": cost.total, **{f"{k}_cost": v for k, v in cost._asdict().items()}})


def _waits(waits: Waits) -> dict[str, float]:
    renamed = {f"{name}_s": f"wait_{name}_s" for name in ("median", "p95", "max", "mean")}
    return _rounded({renamed.get(name, name): value for name, value in waits._asdict().items()})


def _rounded(numbers: Mapping[str, float]) -> dict[str, float]:
    return {name: round(number, 6) for name, number in numbers.items()}


def _against_ray(comparison: SimulationResults, run: Run) -> str:
    ray = comparison.trials.get(run.ray_label)
    return _against(comparison.trials[run.label], ray) if ray and ray.outcome.cost.total else ""


def _against(trial: Trial, first: Trial) -> str:
    """A config must not look cheap for leaving work undone."""
    change = f"{trial.outcome.cost.total / first.outcome.cost.total - 1:+.1%}"
    done, expected = (t.outcome.waits.jobs - t.outcome.waits.unfinished for t in (trial, first))
    if abs(done - expected) > 0.01 * max(done, expected):
        return f"{change}, for {'less' if done < expected else 'more'} work"
    return change
