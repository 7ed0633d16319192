"""Measure `heliostat run` on simulated clusters of up to 50,000 nodes and a million tasks.

The four services are real, and talk over gRPC. The GCS, in this process, and the provider are
simulated. Ray's scheduler is no peer here: it takes over a minute for one such plan.

The cluster is full, the waiting tasks have 20 shapes, and the load of 5% of the nodes changes each
second. About once a second, the GCS lists a task that needs one more node, which then joins, falls
idle and is drained. Times run from the change in the GCS to the provider call.

In a separate phase, each read of the GCS finds one node's load changed. "Ray's reply" is the CPU
time that a bare client needs to receive and parse the state. "One changed node" is all that the
services use beyond that. Most of it goes to comparing every node with the last reply.

The churn looks for leaks. It buys and removes ten nodes at a time in the cluster of 1,000, and
compares the memory and the journal of its second quarter with those of its last.

With --actors, the cluster runs twice: without reading the holders, and then with the actors and one
running task on each node. They belong to 50 running jobs, 200 more have ended, and every record has
a runtime environment of 1.5 kB. The simulated GCS answers from prepared records, so the time that a
real one spends on its tables is left out. With 300 samples the ratio of the p99s is rough.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import time
from dataclasses import asdict, dataclass

import psutil

from benchmarks import report
from benchmarks.rig import command
from benchmarks.rig.meter import metered
from benchmarks.rig.waiting import pause
from benchmarks.scale import holders, readers
from benchmarks.scale.stage import WARM_UP_S, Stage, percentile, staged

SEED = 11
P99_LIMITS_MS = {1000: 150, 10_000: 600, 50_000: 3000}
# These three hold at 10,000 nodes.
MAX_MEMORY_MB, MAX_CPU_PERCENT, MAX_ONE_CHANGE_MS = 350, 50, 10
ONE_CHANGE_S = 20.0
CHURN_NODES, CHURN_BURST = 1000, 10
MAX_GROWTH_PERCENT = 5


@dataclass
class Size:
    nodes: int
    times_ms: list[float]
    cpu_percent: float
    peak_rss_mb: float
    read_ms: float
    """The CPU time to receive and parse the GCS's reply."""
    one_change_ms: float
    """The CPU time beyond that, for each read that finds one node changed."""

    def percentile(self, share: float) -> float:
        return percentile(self.times_ms, share)


@dataclass
class Minute:
    launched: int
    rss_mb: float
    journal_mb: float


def measure_size(nodes: int, samples: int) -> Size:
    with staged(nodes, SEED) as stage:
        stage.buy(1)
        pause(WARM_UP_S)
        with metered(stage.process.pid, sample_s=5) as usage:
            times_ms = stage.reactions_ms(samples, (0.5, 1.5), SEED)
        round_ms = _cpu_per_read_ms(stage)
        stage.process.terminate()
        reader = [
            sys.executable,
            "-m",
            "benchmarks.scale.reader_main",
            f"127.0.0.1:{stage.gcs.port}",
        ]
        read_ms = 1000 * float(subprocess.check_output(reader))
    return Size(nodes, times_ms, usage.cpu_percent, usage.peak_rss_mb, read_ms, round_ms - read_ms)


def _cpu_per_read_ms(stage: Stage) -> float:
    """All that the four services do meanwhile is counted, their timers included."""
    stage.gcs.one_change_per_read, process = True, psutil.Process(stage.process.pid)
    pause(WARM_UP_S)
    reads, cpu_s = stage.gcs.reads, sum(process.cpu_times()[:2])
    pause(ONE_CHANGE_S)
    return 1000 * (sum(process.cpu_times()[:2]) - cpu_s) / (stage.gcs.reads - reads)


def measure_churn(minutes: int) -> list[Minute]:
    found, launched = [], 0
    with staged(CHURN_NODES, SEED) as stage:
        began_s, process = time.monotonic(), psutil.Process(stage.process.pid)
        for minute in range(1, minutes + 1):
            while time.monotonic() < began_s + 60 * minute:
                stage.buy(CHURN_BURST)
                launched += CHURN_BURST
                stage.gcs.free_oldest(keep=5 * CHURN_BURST)
                pause(1)
            found.append(
                Minute(launched, process.memory_info().rss / 1e6, stage.journal_bytes() / 1e6)
            )
            command.progress(f"minute {minute}: {found[-1]}")
    return found


def judge(sizes: list[Size], churn: list[Minute]) -> list[report.Verdict]:
    verdicts = []
    for size in sizes:
        subject = f"{size.nodes:,} nodes"
        if limit := P99_LIMITS_MS.get(size.nodes):
            verdicts.append(report.Verdict(subject, "p99", size.percentile(0.99), limit, " ms"))
        if size.nodes == 10_000:
            verdicts += [
                report.Verdict(subject, "peak RSS", size.peak_rss_mb, MAX_MEMORY_MB, " MB"),
                report.Verdict(subject, "CPU", size.cpu_percent, MAX_CPU_PERCENT, "%"),
                report.Verdict(
                    subject, "one changed node", size.one_change_ms, MAX_ONE_CHANGE_MS, " ms"
                ),
            ]
    for small, large in itertools.pairwise(sizes):
        subject, ratio = f"{small.nodes:,} to {large.nodes:,} nodes", large.nodes / small.nodes
        for measure, growth in (
            ("the median's growth", large.percentile(0.5) / small.percentile(0.5)),
            ("CPU's growth", large.cpu_percent / small.cpu_percent),
            ("memory's growth", large.peak_rss_mb / small.peak_rss_mb),
        ):
            verdicts.append(report.Verdict(subject, measure, growth, ratio, "x"))
    if quarter := len(churn) // 4:
        # In the first quarter Ray's list of dead nodes and the journal's plan ids still fill up.
        for measure, field in (("memory", "rss_mb"), ("the journal", "journal_mb")):
            early, late = (
                statistics.mean(getattr(each, field) for each in part)
                for part in (churn[quarter : 2 * quarter], churn[-quarter:])
            )
            what = f"the growth of {measure} from the second quarter to the last"
            growth = 100 * (late / early - 1)
            verdicts.append(report.Verdict("Churn", what, growth, MAX_GROWTH_PERCENT, "%"))
    return verdicts


def measure(options: argparse.Namespace) -> None:
    setting, sizes = report.setting(), []
    for nodes in options.nodes:
        command.progress(f"{nodes:,} nodes")
        sizes.append(measure_size(nodes, options.samples))
    churn = measure_churn(options.churn) if options.churn else []
    rows = (
        [
            f"{each.nodes:,}",
            *(f"{each.percentile(share):,.0f} ms" for share in (0.5, 0.99, 1)),
            *(f"{each.cpu_percent:.0f}%", f"{each.peak_rss_mb:.0f} MB"),
            *(f"{each.read_ms:.1f} ms", f"{each.one_change_ms:.1f} ms"),
        ]
        for each in sizes
    )
    parts = [
        report.table(
            [
                "Nodes",
                "Median",
                "p99",
                "Worst",
                "CPU, of one core",
                "Peak RSS",
                "Ray's reply",
                "One changed node",
            ],
            rows,
        )
    ]
    if churn:
        minutes = (
            [
                str(number),
                f"{each.launched:,}",
                f"{each.rss_mb:.0f} MB",
                f"{each.journal_mb:.1f} MB",
            ]
            for number, each in enumerate(churn, start=1)
        )
        parts.append(report.table(["Minute", "Nodes launched", "RSS", "Journal"], minutes))
    verdicts = judge(sizes, churn)
    print("\n\n".join([*parts, setting, report.verdict_list(verdicts)]))
    document = {
        "setting": setting,
        "sizes": [asdict(each) for each in sizes],
        "churn": [asdict(each) for each in churn],
        "verdicts": [verdict.as_json() for verdict in verdicts],
    }
    command.write_json(options.json, document)


def main() -> None:
    parser = command.parser_for("scale", __doc__, ())
    add = parser.add_argument
    add(
        "--nodes",
        type=command.positive,
        nargs="*",
        default=[100, 1000, 10_000, 50_000],
        help="the sizes",
    )
    add("--samples", type=command.positive, default=100, help="for each size (default: 100)")
    add("--churn", type=int, default=20, metavar="MINUTES", help="0 leaves it out (default: 20)")
    add(
        "--actors",
        type=command.positive,
        help="measure only what reading this many actors does to the reaction, at each size",
    )
    add(
        "--readers",
        type=command.positive,
        help="measure only the calls of the web pages, with this many readers, at each size",
    )
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("only Linux reports a process's peak memory")
    if options.readers:
        command.run(lambda: readers.measure(options, SEED))
    else:
        command.run(lambda: holders.measure(options, SEED) if options.actors else measure(options))


if __name__ == "__main__":
    main()
