"""Measure the memory and CPU that an autoscaler takes beside an idle Ray head.

Each one in turn, with a config loaded and its metrics served, adds a node for a task and removes
it again. It is then left to settle, and measured. RSS counts a shared page in full for every
process that maps it; PSS divides it among them. A MB is a million bytes. PSS needs Linux.
"""

import argparse
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, astuple, dataclass

import psutil

from benchmarks import report
from benchmarks.rig import command
from benchmarks.rig.cluster import connect
from benchmarks.rig.contenders import (
    FOUR_PROCESSES,
    ONE_PROCESS,
    STOCK_DEFAULT,
    Contender,
    Heliostat,
    Scenario,
)
from benchmarks.rig.waiting import pause

CONTENDERS = (ONE_PROCESS, FOUR_PROCESSES, STOCK_DEFAULT)
SCENARIO = Scenario(max_workers=1, idle_timeout_s=6.0, nodes_join=True)
SETTLE_S = 10.0
MAX_MEMORY_MB = 150
MAX_CPU_PERCENT = 3


@dataclass(frozen=True)
class Usage:
    rss_mb: float
    pss_mb: float
    cpu_percent: float
    """Of one core, user and system time together."""

    def cells(self) -> list[str]:
        return [f"{self.rss_mb:.0f} MB", f"{self.pss_mb:.0f} MB", f"{self.cpu_percent:.2f}%"]


Results = Mapping[Contender, Mapping[str, Usage]]


def total(usages: Iterable[Usage]) -> Usage:
    return Usage(*map(sum, zip(*map(astuple, usages), strict=True)))


def idle_usage(contender: Contender, window_s: float) -> dict[str, Usage]:
    command.progress(f"{contender.title}: scaling up and down")
    with contender.start(SCENARIO) as autoscaler:
        with connect(autoscaler) as cluster:
            cluster.scale_up()
            cluster.wait_for_scale_down()
        command.progress(f"  settling for {SETTLE_S:g} s, then measuring for {window_s:g} s")
        pause(SETTLE_S)
        autoscaler.check_alive()
        began_s = time.monotonic()
        before_s = {name: _cpu_s(process) for name, process in autoscaler.processes.items()}
        pause(window_s)
        autoscaler.check_alive()
        usages = {}
        for name, process in autoscaler.processes.items():
            share = (_cpu_s(process) - before_s[name]) / (time.monotonic() - began_s)
            memory = process.memory_full_info()
            usages[name] = Usage(memory.rss / 1e6, memory.pss / 1e6, 100 * share)
        return usages


def _cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def results_table(results: Results) -> str:
    rows = []
    for contender, usages in results.items():
        rows.append([contender.title, *total(usages.values()).cells()])
        if len(usages) > 1:
            rows += [[f"of which {name}", *usage.cells()] for name, usage in usages.items()]
    return report.table(["Autoscaler", "RSS", "PSS", "CPU, of one core"], rows)


def judge(results: Results) -> Iterator[report.Verdict]:
    for contender, usages in results.items():
        if isinstance(contender, Heliostat):
            used, title = total(usages.values()), contender.title
            yield report.Verdict(title, "RSS", used.rss_mb, MAX_MEMORY_MB, " MB")
            yield report.Verdict(title, "PSS", used.pss_mb, MAX_MEMORY_MB, " MB")
            yield report.Verdict(title, "CPU", used.cpu_percent, MAX_CPU_PERCENT, "%")


def measure(options: argparse.Namespace) -> None:
    setting, window_s = report.setting(), options.window
    results = {each: idle_usage(each, window_s) for each in CONTENDERS if each.key in options.only}
    verdicts = list(judge(results))
    conditions = f"{setting} CPU over {window_s} s."
    print("\n\n".join([results_table(results), conditions, report.verdict_list(verdicts)]))
    document = {
        "setting": setting,
        "window_s": window_s,
        "usage": {
            contender.key: {name: asdict(usage) for name, usage in usages.items()}
            for contender, usages in results.items()
        },
        "verdicts": [verdict.as_json() for verdict in verdicts],
    }
    command.write_json(options.json, document)


def main() -> None:
    parser = command.parser_for("idle", __doc__, CONTENDERS)
    parser.add_argument(
        "--window",
        type=command.positive,
        default=30,
        metavar="SECONDS",
        help="how long to count CPU time (default: %(default)s)",
    )
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("only Linux reports PSS")
    command.run(lambda: measure(options))


if __name__ == "__main__":
    main()
