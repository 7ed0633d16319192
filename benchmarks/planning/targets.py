"""The planner's targets. Each is judged on the seed where it comes out worst."""

import statistics
from collections.abc import Iterable, Iterator, Sequence

from benchmarks.planning.cases import FAMILIES
from benchmarks.planning.trial import Trial
from benchmarks.report import Verdict

MANY_SHAPES = ("shapes_200", "shapes_1000")
SPEED_UPS = {"nodes_1000": 100, "requests_10000": 100, "gangs_1000": 100, "shapes_1000": 25}
GROWTH = (("requests_1000000", "requests_1000", 2), ("nodes_10000", "nodes_1000", 12))


def faults(trials: Sequence[Trial]) -> Iterator[Verdict]:
    """What must never happen, on any machine."""
    for measure, count in (
        ("plans that are invalid", sum(not each.ours.valid for each in trials)),
        (
            "incomplete plans where all fits",
            sum(t.bound is not None and not t.ours.complete for t in trials),
        ),
        ("requests left out that would fit", sum(each.ours.neglected for each in trials)),
    ):
        yield Verdict("validity", f"the number of {measure}", count, 0, "")


def targets(trials: Sequence[Trial]) -> Iterator[Verdict]:
    seeds = [
        {each.case: each for each in trials if each.seed == seed}
        for seed in dict.fromkeys(each.seed for each in trials)
    ]
    means = [statistics.fmean(gaps) for cases in seeds if (gaps := _gaps(cases.values()))]
    yield from _at_most("cost", "the mean over the bound", means, 0.5, "%")
    few = _gaps(each for each in trials if each.case not in MANY_SHAPES)
    yield from _at_most("cost", "the worst over the bound", few, 2, "%")
    many = _gaps(each for each in trials if each.case in MANY_SHAPES)
    yield from _at_most("cost", "the worst from 200 shapes", many, 3, "%")
    paired = [(each, each.rays) for each in trials if each.rays]
    costlier = [
        t.ours.price > rays.price + 1e-4 for t, rays in paired if rays.valid and rays.complete
    ]
    if costlier:
        yield Verdict("cost", "the number of plans that cost more than Ray's", sum(costlier), 0, "")
    placed = [t.ours.requests / rays.requests for t, rays in paired if t.case == "tight_limits"]
    yield from _at_least("tight_limits", "requests placed against Ray", placed, 2)
    for case, factor in SPEED_UPS.items():
        speed_ups = [rays.seconds / t.ours.seconds for t, rays in paired if t.case == case]
        yield from _at_least(case, "speed against Ray", speed_ups, factor)
    families = [
        [
            rays.seconds / t.ours.seconds
            for t, rays in paired
            if t.case in FAMILIES and t.seed == seed
        ]
        for seed in dict.fromkeys(each.seed for each in trials)
    ]
    means = [statistics.geometric_mean(each) for each in families if len(each) == len(FAMILIES)]
    yield from _at_least("families", "speed against Ray (geometric mean)", means, 5)
    for large, small, factor in GROWTH:
        both = [cases for cases in seeds if large in cases and small in cases]
        ratios = [cases[large].ours.seconds / cases[small].ours.seconds for cases in both]
        yield from _at_most(large, f"time against {small}", ratios, factor, "x")


def _gaps(trials: Iterable[Trial]) -> list[float]:
    return [gap for each in trials if (gap := each.gap(each.ours)) is not None]


def _at_most(
    subject: str, measure: str, values: list[float], limit: float, unit: str
) -> list[Verdict]:
    return [Verdict(subject, measure, max(values), limit, unit)] if values else []


def _at_least(subject: str, measure: str, values: list[float], limit: float) -> list[Verdict]:
    return [Verdict(subject, measure, min(values), limit, "x", at_least=True)] if values else []
