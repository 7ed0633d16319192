"""Runs Heliostat and Ray's autoscaler on the example workloads, in the same simulator."""

import argparse
import statistics
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path

from benchmarks.closed_loop.trial import WORKLOADS, Contender, Run, run_trial, score
from benchmarks.report import Verdict, setting, table, verdict_list
from benchmarks.rig.command import progress, write_json

# Ray's scheduler takes far too long over a day of this one.
TOO_LARGE = "thousand-nodes"
SAVING_PERCENT = 15
HEADER = ("Workload", "Cost", "Ratio (range)", "Idle cost", "Median wait", "p95 wait", "Unfinished")
VARIANTS = (
    (Contender.RAY_RANKED, Contender.HELIOSTAT),
    (Contender.RAY_UNLAGGED, Contender.HELIOSTAT),
    (Contender.RAY, Contender.HELIOSTAT_UNPRICED),
)

Pairs = Mapping[str, tuple[list[Run], list[Run]]]
"""By workload: Ray's runs and Heliostat's, each in the order of the seeds."""


def main() -> None:
    names = sorted(path.stem for path in WORKLOADS.glob("*.yaml"))
    usual = [name for name in names if name != TOO_LARGE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    parser.add_argument("--only", nargs="+", choices=names, metavar="WORKLOAD", default=usual)
    parser.add_argument(
        "--variants",
        action="store_true",
        help="also: priorities or no lag for Ray, no prices for us",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every run here")
    args = parser.parse_args()
    machine = setting()
    matches = [(Contender.RAY, Contender.HELIOSTAT), *(VARIANTS if args.variants else ())]
    contenders = dict.fromkeys(each for match in matches for each in match)
    runs = list(_runs(args.only, args.seeds, list(contenders)))
    print(f"{machine} Seeds: {', '.join(map(str, args.seeds))}.")
    for ray, ours in matches:
        pairs = {name: (_of(runs, name, ray), _of(runs, name, ours)) for name in args.only}
        rows = [_row(name, *pair) for name, pair in pairs.items()]
        print(f"\n{ray} / {ours}\n\n{table(HEADER, rows)}\n\n{verdict_list(targets(pairs))}")
    print(f"\nThe runs took {sum(run.cpu_s for run in runs):.0f} s of CPU time.")
    write_json(args.json, {"runs": [_as_json(run) for run in runs]})


def targets(pairs: Pairs) -> Iterator[Verdict]:
    scores = {name: (score(rays), score(ours)) for name, (rays, ours) in pairs.items()}
    ratio = statistics.geometric_mean(ours.cost / rays.cost for rays, ours in scores.values())
    measure = f"the saving (geometric mean of the ratios: {ratio:.3f})"
    yield Verdict("cost", measure, 100 * (1 - ratio), SAVING_PERCENT, "%", at_least=True)
    for name, (rays, ours) in scores.items():
        yield Verdict(name, "the p95 wait beyond Ray's", ours.p95_s - rays.p95_s, 0, " s")


def _runs(
    names: Sequence[str], seeds: Sequence[int], contenders: Sequence[Contender]
) -> Iterator[Run]:
    for seed, name in product(seeds, names):
        progress(f"seed {seed}: {name}")
        yield from (run_trial(name, seed, contender) for contender in contenders)


def _of(runs: Sequence[Run], name: str, contender: Contender) -> list[Run]:
    return [run for run in runs if run.workload == name and run.contender is contender]


def _row(name: str, rays: list[Run], ours: list[Run]) -> list[str]:
    ray, our = score(rays), score(ours)
    ratios = [mine.cost / theirs.cost for mine, theirs in zip(ours, rays, strict=True)]
    return [
        f"`{name}`",
        f"{ray.cost:,.1f} / {our.cost:,.1f}",
        f"{our.cost / ray.cost:.3f} ({min(ratios):.2f}-{max(ratios):.2f})",
        f"{ray.idle_cost:,.1f} / {our.idle_cost:,.1f}",
        f"{ray.median_s:,.0f} / {our.median_s:,.0f} s",
        f"{ray.p95_s:,.0f} / {our.p95_s:,.0f} s",
        f"{round(ray.unfinished, 1):g} / {round(our.unfinished, 1):g}",
    ]


def _as_json(run: Run) -> dict[str, object]:

    named = {"workload": run.workload, "seed": run.seed, "contender": run.contender}
    return named | score([run])._asdict() | {"cpu_s": run.cpu_s}


if __name__ == "__main__":
    main()
