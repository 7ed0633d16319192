"""Runs Heliostat and Ray's autoscaler on twelve workloads, in the same simulator.

Six are the made-up ones of `examples/workloads`, with seeds 11, 12 and 13. `thousand-nodes` is left
out, since Ray's scheduler is too slow for it. The others are three windows each of public traces,
whose node types and boot times are assumptions:

- openb, genai and dlrm, from Alibaba: long pods with fractions of GPUs, GPU requests of about 23 s,
  and serving replicas.
- philly, from Microsoft: training jobs, as placement groups.
- wf, from WfInstances: graphs of short CPU tasks, at made-up arrival times.
- serve-spot: Serve replicas that follow genai's load, on the spot capacity in SkyPilot's traces of
  three AWS zones.

Heliostat's constants were chosen on the first window or seed. Those of `cost` were changed once
after the second had been seen.

Ray's side is its own reconciler, instance manager and scheduler on a virtual clock, with stand-ins
for the GCS and the provider. It has its defaults: a round every 5 s, at most 10 launches a round,
and an hour before it gives up on a machine. It knows no prices. Neither side takes time to think,
and plain actors and placement groups are never moved.

Each figure is a share of Ray's with its default timeout. Bills include the head. A second is added
to each p95 wait, since it can be 0. Tuned Ray has the cheapest of six idle timeouts from 10 s to 15
min whose mean wait is within 5% + 1 s of Heliostat's, or else the one that waits least.
"""

import argparse
import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

from benchmarks.closed_loop import scores
from benchmarks.closed_loop.scores import KUBERAY_DEFAULT_S, RAY_DEFAULT_S, RAY_TIMEOUTS_S, Runs
from benchmarks.closed_loop.trial import Contender, Run, run_trial
from benchmarks.closed_loop.workloads import EXAMPLE_NAMES, TRACE_NAMES, WINDOWS, Case
from benchmarks.report import setting, table, verdict_list
from benchmarks.rig.command import parser_for, progress, write_json
from heliostat.model.optimize_for import TRADE_OFFS

NAMES = (*EXAMPLE_NAMES, *TRACE_NAMES)
SUMMARY = ("Autoscaler", "Bill", "Mean wait", "p95 wait", "Bill / tuned Ray", "Bill / bound")
DETAIL = (
    *("Workload", "Ray's bill", "Ray's mean wait", "Bill", "Mean wait", "p95 wait"),
    *("Bill / Ray at 60 s", "Bill / tuned Ray", "Bill / bound", "Unfinished (Ray's)"),
)

Key = tuple[str, int, Contender]


def main() -> None:
    args, machine = _arguments(), setting()
    keys: list[Key] = list(product(args.only, args.windows, (*args.modes, *RAY_TIMEOUTS_S)))
    done = _read(args.resume)
    with ProcessPoolExecutor() as pool:
        running = {
            key: pool.submit(run_trial, Case(key[0], key[1], args.traces), key[2])
            for key in keys
            if key not in done
        }
        for key, future in running.items():
            done[key] = future.result()
            progress(f"{key[0]}, window {key[1]}, {key[2]}: {done[key].cpu_s:.0f} s")
            write_json(args.json, {"runs": [_as_json(*each) for each in done.items()]})
    workloads = {
        name: {x: [done[name, w, x] for w in args.windows] for x in (*args.modes, *RAY_TIMEOUTS_S)}
        for name in args.only
    }
    print(f"{machine} Windows: {', '.join(map(str, args.windows))}.\n")
    print(table(SUMMARY, _summary(workloads, args.modes)))
    for mode in args.modes:
        rows = [_detail(name, runs, mode) for name, runs in workloads.items()]
        print(f"\n`{mode}`\n\n{table(DETAIL, rows)}\n")
        print(verdict_list(scores.verdicts(workloads, mode)))
    print(f"\nThe runs took {sum(done[key].cpu_s for key in keys):.0f} s of CPU time.")


def _arguments() -> argparse.Namespace:
    parser = parser_for("closed_loop", __doc__, ())
    parser.add_argument("--only", nargs="+", choices=NAMES, metavar="WORKLOAD", default=NAMES)
    parser.add_argument("--windows", type=int, nargs="+", choices=WINDOWS, default=WINDOWS)
    parser.add_argument("--modes", nargs="+", choices=TRADE_OFFS, default=list(TRADE_OFFS))
    parser.add_argument(
        "--traces",
        type=Path,
        default=Path(__file__).parents[3] / "shared" / "traces",
        metavar="FOLDER",
        help="the public traces, with their convert.py",
    )
    parser.add_argument(
        "--resume", type=Path, metavar="FILE", help="do not repeat the runs of an earlier --json"
    )
    args = parser.parse_args()
    if set(args.only) & set(TRACE_NAMES) and not (args.traces / "convert.py").exists():
        examples = " ".join(EXAMPLE_NAMES)
        parser.error(f"{args.traces} has no traces; give --traces, or --only {examples}")
    return args


def _summary(workloads: Mapping[str, Runs], modes: Sequence[Contender]) -> Iterator[list[str]]:
    every = workloads.values()
    rays = {RAY_DEFAULT_S: "Ray, its default of 5 min", KUBERAY_DEFAULT_S: "Ray, KubeRay's 60 s"}
    for each, title in (*rays.items(), *((mode, f"Heliostat, `{mode}`") for mode in modes)):
        default = scores.overall([scores.against(runs, each, RAY_DEFAULT_S) for runs in every])
        tuned = [scores.against(runs, each, scores.tuned_timeout_s(runs, each)) for runs in every]
        bound = statistics.geometric_mean(_over_bound(runs[each]) for runs in every)
        yield [title, *(f"{x:.2f}" for x in (*default, scores.overall(tuned).bill, bound))]


def _detail(name: str, runs: Runs, mode: Contender) -> list[str]:
    ray, ours = scores.mean_run(runs[RAY_DEFAULT_S]), scores.mean_run(runs[mode])
    tuned_s = scores.tuned_timeout_s(runs, mode)
    return [
        f"`{name}`",
        f"{ray.bill:,.1f}",
        f"{ray.mean_wait_s:,.0f} s",
        *(f"{each:.2f}" for each in scores.ratios(ours, ray)),
        f"{scores.against(runs, mode, KUBERAY_DEFAULT_S).bill:.2f}",
        f"{scores.against(runs, mode, tuned_s).bill:.2f} ({tuned_s:.0f} s)",
        f"{_over_bound(runs[mode]):.2f}",
        f"{ours.unfinished:.0f} ({ray.unfinished:.0f})",
    ]


def _over_bound(runs: Sequence[Run]) -> float:
    mean = scores.mean_run(runs)
    return mean.bill / mean.bound


def _as_json(key: Key, run: Run) -> dict[str, object]:
    return dict(zip(("workload", "window", "contender"), key, strict=True)) | run._asdict()


def _read(path: Path | None) -> dict[Key, Run]:
    entries = json.loads(path.read_text())["runs"] if path else []
    return {(x.pop("workload"), x.pop("window"), x.pop("contender")): Run(**x) for x in entries}


if __name__ == "__main__":
    main()
