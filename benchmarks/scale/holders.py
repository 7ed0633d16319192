"""Measures what reading the holders of a cluster with many actors does to the reaction."""

import argparse
import json
import random
import subprocess
import sys
from dataclasses import asdict, dataclass

from benchmarks import report
from benchmarks.rig import command
from benchmarks.rig.gcs import serving
from benchmarks.rig.meter import metered
from benchmarks.rig.waiting import pause
from benchmarks.scale.cluster import BusyGcs
from benchmarks.scale.stage import WARM_UP_S, percentile, staged
from heliostat.errors import HeliostatError

MAX_P99_RATIO = 1.1
# Shorter than for the other sizes, since a p99 needs hundreds of samples.
PAUSES_S = (0.1, 0.5)
# Each task then runs for longer than a boot. With shorter ones the planner would choose to wait for
# a node that it has, which in this simulation never takes the task.
BUSY_PROBES = 60
RESAMPLES = 1000


@dataclass
class Run:
    actors: int
    times_ms: list[float]
    cpu_percent: float
    peak_rss_mb: float
    readings: int
    """Of the holders, while the samples were taken or just before."""
    actor_lists: int
    """How often the control loop asked which nodes have actors, in the same time."""


def measure_run(nodes: int, actors: int, samples: int, seed: int) -> Run:
    command.progress(f"{nodes:,} nodes, {actors:,} actors")
    with staged(nodes, seed, actors, holders=actors > 0, actor_list=True) as stage:
        stage.buy(1)
        pause(WARM_UP_S)
        with metered(stage.process.pid, sample_s=5) as usage:
            times_ms = stage.reactions_ms(samples, PAUSES_S, seed, BUSY_PROBES)
        readings = stage.gcs.actors.calls["GetTaskEvents"]
        if actors and (not readings or "holders_not_read" in (stage.folder / "log").read_text()):
            raise HeliostatError("Heliostat did not read the holders, so the times say nothing")
        lists = stage.gcs.actors.passes - readings
    return Run(actors, times_ms, usage.cpu_percent, usage.peak_rss_mb, readings, lists)


def measure_reading(nodes: int, actors: int, seed: int) -> dict[str, float]:
    with serving(BusyGcs(nodes, seed, actors)) as gcs:
        program = [sys.executable, "-m", "benchmarks.scale.holders_main", f"127.0.0.1:{gcs.port}"]
        return dict(json.loads(subprocess.check_output(program).splitlines()[-1]))


def ratio_interval(without: Run, with_actors: Run, seed: int) -> tuple[float, float]:
    """Nine in ten of the p99's ratios lie in it, when both runs' samples are drawn anew."""
    chance = random.Random(seed)

    def p99_ms(run: Run) -> float:
        return percentile(chance.choices(run.times_ms, k=len(run.times_ms)), 0.99)

    ratios = [p99_ms(with_actors) / p99_ms(without) for _ in range(RESAMPLES)]
    return percentile(ratios, 0.05), percentile(ratios, 0.95)


def measure(options: argparse.Namespace, seed: int) -> None:
    setting, rows, notes, verdicts, sizes = report.setting(), [], [], [], []
    for nodes in options.nodes:
        reading = measure_reading(nodes, options.actors, seed)
        runs = [measure_run(nodes, each, options.samples, seed) for each in (0, options.actors)]
        rows += [
            [
                *(f"{nodes:,}", f"{run.actors:,}" if run.actors else "not read"),
                *(f"{percentile(run.times_ms, share):,.0f} ms" for share in (0.5, 0.9, 0.99, 1)),
                *(f"{run.cpu_percent:.0f}%", f"{run.peak_rss_mb:.0f} MB"),
            ]
            for run in runs
        ]
        ratio = percentile(runs[1].times_ms, 0.99) / percentile(runs[0].times_ms, 0.99)
        low, high = ratio_interval(runs[0], runs[1], seed)
        verdicts.append(
            report.Verdict(f"{nodes:,} nodes", "p99's growth", ratio, MAX_P99_RATIO, "x")
        )
        notes.append(
            f"With {nodes:,} nodes the p99 is {ratio:.2f} times as long (90% interval: {low:.2f} "
            f"to {high:.2f}). One reading of {reading['counted']:,} actors, tasks and drivers "
            f"takes {reading['cpu_s']:.2f} s of CPU, holds the event loop for at most "
            f"{reading['longest_stall_ms']:.0f} ms, and adds {reading['added_rss_mb']:.0f} MB at "
            f"its peak. The run had {runs[1].readings} readings of the holders, and "
            f"{runs[1].actor_lists} lists of actors for the control loop."
        )
        sizes.append({"nodes": nodes, "reading": reading, "runs": list(map(asdict, runs))})
    columns = ["Nodes", "Actors", "Median", "p90", "p99", "Worst", "CPU, of one core", "Peak RSS"]
    print(
        "\n\n".join([report.table(columns, rows), *notes, setting, report.verdict_list(verdicts)])
    )
    document = {"setting": setting, "sizes": sizes, "verdicts": [x.as_json() for x in verdicts]}
    command.write_json(options.json, document)
