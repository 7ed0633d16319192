"""Check the simulator against real Ray, on workloads whose times are divided by ten.

Each workload runs under Heliostat and under Ray's autoscaler: once on a real head with local
processes as nodes, and then in the simulator, which is told the same job list and the boot times
that the real nodes had. Node-time runs from an instance's launch to its deletion, and leaves out
the head. Each real run takes up to eight minutes.

Leave the machine alone meanwhile. On a busy one, Ray's workers are slow to start, and the real
runs take more node-time than the simulator can know of.

`genai` is 40 minutes of that trace: 132 short GPU tasks. In the other two workloads each CPU task
is followed by a GPU actor. `batch-inference` has 12 such pairs in six batches. `batch-at-maximum`
has 20 in three, which is more than the cheapest nodes can hold under `max_workers`. Jobs sleep, and
there are at most six nodes. Ray's idle timeout is divided by ten too, and its loop runs every
second. Heliostat has no settings.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

import psutil

from benchmarks import report
from benchmarks.rig import command
from benchmarks.rig.contenders import (
    ONE_PROCESS,
    ROOT,
    STOCK_FASTEST,
    Contender,
    Heliostat,
    Scenario,
)
from benchmarks.simulator_accuracy import cases
from benchmarks.simulator_accuracy.comparison import Comparison, judge, results_table
from benchmarks.simulator_accuracy.real import run_on_ray
from benchmarks.simulator_accuracy.simulated import simulate
from heliostat.errors import UnavailableError

# Ray's loop takes whole seconds, so 1 s is the nearest to a tenth of its default of 5 s.
CONTENDERS = (STOCK_FASTEST, ONE_PROCESS)
_MADE_UP = {"batch-inference": cases.batch_inference, "batch-at-maximum": cases.batch_at_maximum}
WORKLOADS = ("genai", *_MADE_UP)


def compare(case: cases.Case, contender: Contender, options: argparse.Namespace) -> Comparison:
    is_ours = isinstance(contender, Heliostat)
    timeout_s = options.idle_timeout if is_ours else cases.RAY_IDLE_TIMEOUT_S
    scenario = Scenario(cases.MAX_WORKERS, timeout_s, True, case.worker_types)
    command.progress(f"{case.name}: {contender.title}: {case.duration_s:g} s on real Ray")
    real = run_on_ray(case, contender, scenario)
    _, load_average, _ = psutil.getloadavg()
    if not real.instances:
        raise UnavailableError(f"{contender.title} launched no node for {case.name}")
    command.progress(f"  {real.node_s:.0f} node-seconds; simulating")
    simulated = [simulate(case, contender, scenario, real, seed) for seed in range(options.seeds)]
    return Comparison(case.name, contender, real, simulated, load_average)


def measure(options: argparse.Namespace) -> None:
    setting = report.setting()
    chosen = [
        cases.genai(options.traces) if name == "genai" else _MADE_UP[name]()
        for name in WORKLOADS
        if name in options.workloads
    ]
    results = [
        compare(case, each, options)
        for case in chosen
        for each in CONTENDERS
        if each.key in options.only
    ]
    verdicts = list(judge(results))
    ours = "not set" if options.idle_timeout is None else f"{options.idle_timeout} s"
    loads = ", ".join(f"{each.load_average:.1f}" for each in results)
    conditions = (
        f"{setting} Load averages of the real runs: {loads}. "
        f"Times are divided by {cases.COMPRESSION}. The idle timeout is "
        f"{cases.RAY_IDLE_TIMEOUT_S:g} s for Ray and {ours} for Heliostat. "
        f"Simulated figures are means of {options.seeds} seeds."
    )
    print("\n\n".join([results_table(results), conditions, report.verdict_list(verdicts)]))
    document = {
        "setting": setting,
        "compression": cases.COMPRESSION,
        "heliostat_idle_timeout_s": options.idle_timeout,
        "runs": [
            {
                "workload": each.workload,
                "autoscaler": each.contender.key,
                "load_average": each.load_average,
                "real": each.real._asdict() | asdict(each.real_run),
                "simulated": each.simulated._asdict()
                | {"seeds": [asdict(run) for run in each.simulated_runs]},
            }
            for each in results
        ],
        "verdicts": [verdict.as_json() for verdict in verdicts],
    }
    command.write_json(options.json, document)


def main() -> None:
    parser = command.parser_for("simulator_accuracy", __doc__, CONTENDERS)
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        default=WORKLOADS,
        metavar="NAME",
        help=f"run only these, of: {', '.join(WORKLOADS)}",
    )
    parser.add_argument(
        "--traces",
        type=Path,
        default=ROOT.parent / "shared" / "traces",
        metavar="FOLDER",
        help="the public traces and their convert.py, which genai needs (default: %(default)s)",
    )
    parser.add_argument(
        "--idle-timeout",
        type=command.positive,
        metavar="SECONDS",
        help="write this idle timeout, already compressed, in Heliostat's config (default: none)",
    )
    parser.add_argument(
        "--seeds",
        type=command.positive,
        default=10,
        help="simulated runs for each real one (default: %(default)s)",
    )
    command.run(lambda: measure(parser.parse_args()))


if __name__ == "__main__":
    main()
