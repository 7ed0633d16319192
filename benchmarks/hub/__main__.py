"""Measure a hub's CPU, memory and latency while many clusters report to it.

A real hub process starts on a history of ended clusters. Each live cluster has a TLS connection of
its own. At the default interval it sends its status, two events, the present hour's costs, and
explanations of 25 nodes and four jobs that have changed each time. In each interval the metrics are
scraped, the clusters are listed, a node and a job are explained, and 90 days of costs are summed by
team. The first size then also has a backup taken, and an outage of a day, after which all clusters
send their backlog at the same moment. The clusters share this machine with the hub. A MB is a
million bytes. It needs Linux.
"""

import argparse
import asyncio
import random
import shutil
import statistics
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks import report
from benchmarks.hub import fleet_history, history
from benchmarks.hub.hub_process import Hub, running_hub
from benchmarks.hub.load import INTERVAL_S, Load, Observed, wait
from benchmarks.hub.reports import Cluster
from benchmarks.rig import command
from benchmarks.rig.meter import Usage, metered
from heliostat.storage import open_database
from heliostat_server.tuning import allow_many_files
from heliostat_telemetry.hub.schema import FILE_NAME, MIGRATIONS

TARGET_CLUSTERS = 1000
MAX_CPU_PERCENT = 50
MAX_MEMORY_MB = 512
BACKLOG_EVENTS = 500
_SAMPLE_S = 1.0


@dataclass(frozen=True)
class Phase:
    title: str
    usage: Usage
    observed: Observed
    note: str = ""

    def cells(self) -> list[str]:
        times = sorted(self.observed.latencies_s) or [0]
        at = [times[min(int(share * len(times)), len(times) - 1)] for share in (0.5, 0.99, 1)]
        return [
            self.title,
            f"{self.usage.wall_s:,.0f} s",
            f"{len(self.observed.latencies_s):,}",
            f"{self.observed.failures:,}",
            f"{self.observed.slowed:,}",
            f"{self.usage.cpu_percent:.0f}%",
            f"{self.usage.peak_rss_mb:.0f} MB",
            *(f"{1000 * each:,.0f} ms" for each in at),
        ]

    def notes(self) -> list[str]:
        reads = [
            f"{name} {1000 * statistics.median(times):,.0f} ms"
            for name, times in self.observed.reads_s.items()
        ]
        text = "; ".join(filter(None, [self.note, *reads]))
        return [f"- {self.title}: {text}"] if text else []


async def usual_load(
    hub: Hub, clusters: list[Cluster], window_s: int, *, with_backup: bool
) -> list[Phase]:
    load, title = Load(hub, clusters), f"{len(clusters):,} clusters"
    async with load.running():
        command.progress(f"{title}: connecting for {INTERVAL_S:g} s, measuring for {window_s} s")
        await wait(INTERVAL_S)
        load.observed = Observed()
        with metered(hub.pid, _SAMPLE_S) as usage:
            await wait(window_s)
        observed, load.observed = load.observed, Observed()
        note = f"{await asyncio.to_thread(hub.scrape):,} series"
        phases = [Phase(title, usage, observed, note)]
        if with_backup:
            command.progress("  taking a backup")
            load.observed = Observed()
            with metered(hub.pid, _SAMPLE_S) as usage:
                size = await load.backup()
            phases.append(Phase(f"{title}, in a backup", usage, load.observed, _mb(size)))
    return phases


async def after_an_outage(hub: Hub, clusters: list[Cluster], file: Path) -> Phase:
    command.progress("  catching up after an outage")
    load, note = Load(hub, clusters), f"started in {hub.start_s:.1f} s on {_mb(_size(file))}"
    with metered(hub.pid, _SAMPLE_S) as usage:
        await load.catch_up(BACKLOG_EVENTS)
    title = f"{len(clusters):,} clusters, each with 25 hours and {BACKLOG_EVENTS} events"
    return Phase(title, usage, load.observed, note)


def _size(file: Path) -> int:
    return file.stat().st_size


def _mb(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


def run_size(filled: Path, size: int, window_s: int, *, is_first: bool) -> list[Phase]:
    clusters = [Cluster(number) for number in range(size)]
    with tempfile.TemporaryDirectory(dir=filled.parent) as name:
        file = Path(shutil.copyfile(filled, Path(name, FILE_NAME)))
        with running_hub(file.parent) as hub:
            phases = asyncio.run(usual_load(hub, clusters, window_s, with_backup=is_first))
        if is_first:
            with running_hub(file.parent) as hub:
                phases.append(asyncio.run(after_an_outage(hub, clusters, file)))
    return phases


def measure(options: argparse.Namespace) -> None:
    setting, verdicts = report.setting(), []
    phases: list[Phase] = []
    with tempfile.TemporaryDirectory() as folder:
        filled = Path(folder, FILE_NAME)
        command.progress(f"Filling a history of {options.ended:,} ended clusters")
        now_s = time.time()
        ended = list(fleet_history.clusters(options.ended, 0, now_s, random.Random(0)))
        with open_database(filled, MIGRATIONS, central=True) as database:
            history.fill(database, ended, now_s)
        conditions = f"{setting} {options.ended:,} ended clusters in {_mb(_size(filled))}."
        for size in options.clusters:
            usual, *others = run_size(filled, size, options.window, is_first=not phases)
            phases += [usual, *others]
            if size <= TARGET_CLUSTERS:
                cpu = usual.usage.cpu_percent
                verdicts.append(report.Verdict(usual.title, "CPU", cpu, MAX_CPU_PERCENT, "%"))
                verdicts += [
                    report.Verdict(x.title, "peak RSS", x.usage.peak_rss_mb, MAX_MEMORY_MB, " MB")
                    for x in (usual, *others)
                ]
    header = ["Load", "Time", "Reports", "Failed", "Slowed", "CPU, of one core", "Peak RSS"]
    table = report.table([*header, "Median", "p99", "Slowest"], [each.cells() for each in phases])
    notes = "\n".join(line for each in phases for line in each.notes())
    print("\n\n".join([table, notes, conditions, report.verdict_list(verdicts)]))
    document = {
        "setting": conditions,
        "phases": [asdict(each) for each in phases],
        "verdicts": [each.as_json() for each in verdicts],
    }
    command.write_json(options.json, document)


def main() -> None:
    parser = command.parser_for("hub", __doc__, ())
    parser.add_argument(
        "--clusters",
        nargs="+",
        type=command.positive,
        default=[TARGET_CLUSTERS, 3000, 5000],
        metavar="COUNT",
        help="how many clusters report, a run for each (default: %(default)s)",
    )
    parser.add_argument(
        "--ended",
        type=command.positive,
        default=50_000,
        metavar="COUNT",
        help="how many ended clusters the history has (default: %(default)s)",
    )
    parser.add_argument(
        "--window",
        type=command.positive,
        default=120,
        metavar="SECONDS",
        help="how long to measure the usual load (default: %(default)s)",
    )
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("only Linux reports a process's peak memory")
    allow_many_files()
    command.run(lambda: measure(options))


if __name__ == "__main__":
    main()
