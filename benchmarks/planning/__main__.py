"""Runs Heliostat's planner and Ray's scheduler on the same cases, and has every plan judged.

The 26 cases are generated from a seed: 14 families of workloads, and series of growing size. Node
types have roughly the list prices of cloud machines. Each planner solves each case in a new
process. A referee that shares no code with either verifies each placement, and computes a price
that no valid plan can go below.

Times are the CPU time of planning alone, without imports or reading the input. They are the median
over the seeds, and prices are the mean. The default seeds were not used in tuning. Once Ray passes
its cap, it skips that case's other seeds. Where the limits cannot hold all the work, the table says
how much was placed. Ray's plans for `fractional_gpu_uneven` are invalid: they split one task's
fraction over two GPUs.

No case has the slowest known inputs, which take 4 to 6 s: hundreds of node types that each allow
two nodes, 200 placement groups that each need one of 200 racks, and 600 different groups at the
maximums of unpriced types.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks.planning.cases import CASES
from benchmarks.planning.targets import faults, targets
from benchmarks.planning.trial import Trial, run_trial
from benchmarks.report import setting, table, verdict_list

HEADER = ("Case", "Ray", "Heliostat", "Faster", "Ray over the bound", "Heliostat over it (worst)")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="CASE", default=list(CASES))
    parser.add_argument("--cap", type=float, default=60, help="Ray's CPU seconds; 0 leaves Ray out")
    parser.add_argument("--repeats", type=int, default=3, help="runs of Heliostat for each median")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every trial here")
    args = parser.parse_args()
    machine = setting()
    trials = list(_trials(args.only, args.seeds, max(args.repeats, 1), args.cap))
    rows = [_row([each for each in trials if each.case == name], args.cap) for name in args.only]
    wrong = list(faults(trials))
    print(f"{machine} Seeds: {', '.join(map(str, args.seeds))}.\n")
    print(f"{table(HEADER, rows)}\n\n{verdict_list([*wrong, *targets(trials)])}")
    if args.json:
        args.json.write_text(json.dumps([asdict(each) for each in trials], indent=2) + "\n")
    sys.exit(not all(each.met for each in wrong))


def _trials(
    names: Sequence[str], seeds: Sequence[int], repeats: int, cap_s: float
) -> Iterator[Trial]:
    # Once Ray has run out of time on a case, it is spared that case's other seeds.
    hopeless: set[str] = set()
    for seed in seeds:
        for name in names:
            print(f"seed {seed}: {name}", file=sys.stderr, flush=True)
            with tempfile.TemporaryDirectory() as folder:
                cap = 0 if name in hopeless else cap_s
                trial = run_trial(name, seed, Path(folder, name), repeats, cap)
            if trial.rays is None:
                hopeless.add(name)
            yield trial


def _row(trials: list[Trial], cap_s: float) -> list[str]:
    ours_s = statistics.median(each.ours.seconds for each in trials)
    rays = [each.rays for each in trials if each.rays]
    our_gaps = [gap for each in trials if (gap := each.gap(each.ours)) is not None]
    ray_gaps = [gap for each in trials if (gap := each.gap(each.rays)) is not None]
    our_cost = (
        f"{statistics.fmean(each.ours.requests + each.ours.gangs for each in trials):,.0f} placed"
    )
    if our_gaps:
        our_cost = f"{statistics.fmean(our_gaps):.2f}% ({max(our_gaps):.2f}%)"
    if not rays:
        ray_time, faster = (f"> {cap_s:g} s", f"> {cap_s / ours_s:,.0f}x") if cap_s else ("-", "-")
        return [f"`{trials[0].case}`", ray_time, _ms(ours_s), faster, "-", our_cost]
    ray_cost = f"{statistics.fmean(each.requests + each.gangs for each in rays):,.0f} placed"
    if ray_gaps or not any(each.valid for each in rays):
        ray_cost = f"{statistics.fmean(ray_gaps):.1f}%" if ray_gaps else ""
    if invalid := sum(not each.valid for each in rays):
        ray_cost = f"{ray_cost} ({invalid} of {len(rays)} invalid)".strip()
    rays_s = statistics.median(each.seconds for each in rays)
    faster = f"{rays_s / ours_s:,.{0 if rays_s > 10 * ours_s else 1}f}x"
    return [f"`{trials[0].case}`", _ms(rays_s), _ms(ours_s), faster, ray_cost, our_cost]


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms"


if __name__ == "__main__":
    main()
