"""Compares the runs of one `optimize_for` with Ray's, and judges the result."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks.closed_loop.trial import Contender, Run
from benchmarks.report import Verdict

RAY_DEFAULT_S, KUBERAY_DEFAULT_S = 300.0, 60.0
RAY_TIMEOUTS_S = (10.0, 30.0, KUBERAY_DEFAULT_S, 120.0, RAY_DEFAULT_S, 900.0)
# By mode: the most for the bill, the mean wait and the p95 wait, as shares of Ray's by default.
TARGETS = {"cost": (0.76, 1.35, None), "balanced": (0.87, 0.95, 0.85), "speed": (1.0, 0.70, 0.60)}
COST_OF_TUNED, WORST_COST_OF_TUNED = 0.88, 1.03

Runs = Mapping[Contender, Sequence[Run]]
"""Of one workload, each in the order of the windows."""


class Ratios(NamedTuple):
    bill: float
    mean_wait: float
    p95_wait: float
    """A second is added to both, since it can be 0."""


def mean_run(runs: Sequence[Run]) -> Run:
    return Run(*map(statistics.fmean, zip(*runs, strict=True)))


def ratios(ours: Run, theirs: Run) -> Ratios:
    p95 = (ours.p95_wait_s + 1) / (theirs.p95_wait_s + 1)
    return Ratios(ours.bill / theirs.bill, ours.mean_wait_s / theirs.mean_wait_s, p95)


def against(runs: Runs, ours: Contender, theirs: Contender) -> Ratios:
    return ratios(mean_run(runs[ours]), mean_run(runs[theirs]))


def overall(each: Sequence[Ratios]) -> Ratios:
    return Ratios(*map(statistics.geometric_mean, zip(*each, strict=True)))


def tuned_timeout_s(runs: Runs, ours: Contender) -> float:
    """Ray's cheapest whose mean wait is within 5% + 1 s of ours. If none is, its quickest."""
    most_s = 1.05 * mean_run(runs[ours]).mean_wait_s + 1
    rays = {each: mean_run(runs[each]) for each in RAY_TIMEOUTS_S}
    if quick := [each for each, run in rays.items() if run.mean_wait_s <= most_s]:
        return min(quick, key=lambda each: rays[each].bill)
    return min(rays, key=lambda each: rays[each].mean_wait_s)


def is_worse_in_both(runs: Runs, ours: Contender) -> bool:
    """It costs more than Ray and is slower, each by more than the standard error of the windows."""
    by_window = [ratios(*pair) for pair in zip(runs[ours], runs[RAY_DEFAULT_S], strict=True)]

    def is_above_one(values: Sequence[float]) -> bool:
        error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0
        return statistics.fmean(values) - error > 1

    return all(map(is_above_one, ([x.bill for x in by_window], [x.mean_wait for x in by_window])))


def verdicts(workloads: Mapping[str, Runs], mode: Contender) -> Iterator[Verdict]:
    name, every = str(mode), workloads.values()
    got = overall([against(runs, mode, RAY_DEFAULT_S) for runs in every])
    measures = "the bill", "the mean wait", "the p95 wait"
    for measure, value, most in zip(measures, got, TARGETS[name], strict=True):
        if most is not None:
            yield Verdict(name, measure, 100 * value, round(100 * most), "% of Ray's")
    if mode == "balanced":
        worse = sum(is_worse_in_both(runs, mode) for runs in every)
        yield Verdict(name, "the number of workloads that cost more and are slower", worse, 0, "")
    if mode == "cost":
        tuned = [against(runs, mode, tuned_timeout_s(runs, mode)).bill for runs in every]
        unit, mean = "% of tuned Ray's", statistics.geometric_mean(tuned)
        yield Verdict(name, "the bill", 100 * mean, round(100 * COST_OF_TUNED), unit)
        yield Verdict(
            name, "the worst bill", 100 * max(tuned), round(100 * WORST_COST_OF_TUNED), unit
        )
