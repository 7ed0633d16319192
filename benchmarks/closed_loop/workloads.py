"""The twelve workloads: six examples with three seeds, and six public traces with three windows."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.closed_loop import serve_spot
from heliostat.config.loading import load_config
from heliostat.model.spec import ClusterSpec
from heliostat_sim.workloads.file import load_workload
from heliostat_sim.workloads.workload import Workload

EXAMPLES = Path(__file__).parents[2] / "examples" / "workloads"
# `thousand-nodes` is left out, since Ray's scheduler takes far too long over a day of it.
EXAMPLE_NAMES = (
    "batch-inference",
    "cpu-gpu-pipeline",
    "diurnal-serving",
    "spot-shortage",
    "training-gangs",
    "tuning-sweep",
)
TRACE_NAMES = ("openb", "philly", "genai", "dlrm", "wf", "serve-spot")
WINDOWS = (1, 2, 3)


class Case(NamedTuple):
    name: str
    window: int
    traces: Path
    """The folder with the public traces and their `convert.py`."""

    @property
    def seed(self) -> int:
        return 10 + self.window


def load_case(case: Case) -> tuple[Workload, ClusterSpec]:
    if case.name in EXAMPLE_NAMES:
        config = EXAMPLES / "configs" / f"{case.name}.yaml"
        return load_workload(EXAMPLES / f"{case.name}.yaml"), load_config(config).spec
    with _converted(case) as folder:
        workload = load_workload(folder / "work.yaml")
        if case.name == "serve-spot":
            workload = serve_spot.with_preemptions(workload)
        return workload, load_config(folder / "cluster.yaml").spec


@contextmanager
def _converted(case: Case) -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        if case.name == "serve-spot":
            serve_spot.write(case.traces, case.window, Path(folder))
        else:
            arguments = case.traces / "convert.py", case.name, folder, f"--window={case.window}"
            subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
        yield Path(folder)
