"""The workloads. Their times are written at full length, and divided by `COMPRESSION`."""

import csv
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.rig.contenders import WorkerType
from heliostat.errors import InvalidInputError
from heliostat_sim.random_streams import Span, stream

COMPRESSION = 10
RAY_IDLE_TIMEOUT_S = 300 / COMPRESSION
MAX_WORKERS = 6
"""As many raylets as a machine with two cores can run."""

_CPU_BOOT_S = 70 / COMPRESSION
_GPU_BOOT_S = 150 / COMPRESSION
_GIB = 2**30
_GENAI_ARRIVALS_S = 40 * 60
_S_PER_BATCH = 10 * 60

Row = dict[str, object]
"""A line of a job list, by column."""


@dataclass(frozen=True)
class Case:
    name: str
    worker_types: Mapping[str, WorkerType]
    jobs: Sequence[Row]
    duration_s: float
    """Long enough for the jobs to end, and for Ray's idle timeout after that."""

    def write_jobs(self, path: Path) -> None:
        with path.open("w", newline="") as file:
            table = csv.DictWriter(file, list(self.jobs[0]))
            table.writeheader()
            table.writerows(self.jobs)


def genai(traces: Path) -> Case:
    """Short GPU requests in bursts: 40 minutes of a day of Alibaba's trace of image generation.

    The day is cut into such stretches, and the one taken is as busy as the median request found
    its own to be.
    """
    converter = traces / "convert.py"
    if not converter.is_file():
        raise InvalidInputError(
            f"the genai workload needs {converter}; name its folder with --traces, or leave the "
            "workload out with --workloads batch-inference"
        )
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, converter, "genai", folder], check=True, capture_output=True
        )
        rows = list(csv.DictReader(Path(folder, "jobs.csv").read_text().splitlines()))
        config = json.loads(Path(folder, "cluster.yaml").read_text())
    stretches: defaultdict[float, list[Row]] = defaultdict(list)
    for row in rows:
        stretch, at_s = divmod(float(row["at_s"]), _GENAI_ARRIVALS_S)
        resources = {name: float(row[name]) for name in ("CPU", "GPU", "memory")}
        stretches[stretch].append(_row(at_s, float(row["runs_s"]), "task", resources))
    usual = statistics.median_low(len(jobs) for jobs in stretches.values() for _ in jobs)
    prices = config["provider"]["heliostat"]["prices"]
    types = {
        name: WorkerType(each["resources"], prices[name], _GPU_BOOT_S)
        for name, each in config["available_node_types"].items()
        if name != config["head_node_type"]
    }
    chosen = next(jobs for jobs in stretches.values() if len(jobs) == usual)
    return Case("genai", types, chosen, 48 * 60 / COMPRESSION)


def batch_inference() -> Case:
    """The example of that name, with so few shards that `MAX_WORKERS` seldom matters."""
    return _batches("batch-inference", 6, (2, 3))


def batch_at_maximum() -> Case:
    """The same with more shards than `MAX_WORKERS` of the cheapest nodes can hold."""
    return _batches("batch-at-maximum", 3, (4, 8))


def _batches(name: str, batches: int, shards: tuple[int, int]) -> Case:
    """A task reads each shard on a CPU, and then an actor scores it on a GPU."""
    types = {
        "cpu-4": WorkerType({"CPU": 4, "memory": 16 * _GIB}, 0.19, _CPU_BOOT_S),
        "a10g-1": WorkerType({"CPU": 8, "GPU": 1, "memory": 32 * _GIB}, 1.21, _GPU_BOOT_S),
        "a10g-4": WorkerType({"CPU": 48, "GPU": 4, "memory": 192 * _GIB}, 5.67, _GPU_BOOT_S),
    }
    duration_s = (batches * _S_PER_BATCH + 15 * 60) / COMPRESSION
    return Case(name, types, list(_shards(batches, shards)), duration_s)


def _shards(batches: int, shards: tuple[int, int]) -> Iterator[Row]:
    random = stream(0, "batch-inference")
    to_read = {"CPU": 1, "GPU": 0, "memory": 2 * _GIB}
    to_score = {"CPU": 3, "GPU": 1, "memory": 12 * _GIB}
    # The first batch opens the run, and the others arrive at random.
    later_s = sorted(random.uniform(0, batches * _S_PER_BATCH) for _ in range(batches - 1))
    for batch, at_s in enumerate([0.0, *later_s]):
        for shard in range(random.randint(*shards)):
            read = f"read-{batch}-{shard}"
            yield _row(at_s, Span(40, 90).draw(random), "task", to_read, name=read)
            yield _row(at_s, Span(240, 420).draw(random), "actor", to_score, after=read)


def _row(
    at_s: float,
    runs_s: float,
    kind: str,
    resources: Mapping[str, float],
    name: str = "",
    after: str = "",
) -> Row:
    times = {"at_s": round(at_s / COMPRESSION, 3), "runs_s": round(runs_s / COMPRESSION, 3)}
    return {**times, "kind": kind, "id": name, "after": after, **resources}
