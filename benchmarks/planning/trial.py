"""One case on one seed: both planners, each in a new process, and the referee's word on both."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.planning.bound import demand_of, lower_bound
from benchmarks.planning.case import Case, Json, load_case
from benchmarks.planning.cases import build
from benchmarks.planning.referee import verify


@dataclass(frozen=True)
class Outcome:
    seconds: float
    valid: bool
    complete: bool
    price: float
    requests: int
    gangs: int
    neglected: int
    nodes: int


@dataclass(frozen=True)
class Trial:
    case: str
    seed: int
    bound: float | None
    """None where not all demand fits."""
    ours: Outcome
    rays: Outcome | None
    """None if it ran out of time, or was not run."""

    def gap(self, outcome: Outcome | None) -> float | None:
        """The price over the bound, in percent, for a plan that the bound applies to."""
        if not (self.bound and outcome and outcome.valid and outcome.complete):
            return None
        return max(outcome.price / self.bound - 1, 0) * 100


def run_trial(name: str, seed: int, folder: Path, repeats: int, cap_s: float) -> Trial:
    """With a `cap_s` of 0, Ray's scheduler is not run."""
    build(name, seed).write(folder)
    case = load_case(folder)
    files = ["--config", str(folder / "cluster.yaml"), "--state", str(folder / "state.json")]
    plans = [_answer("heliostat_cli", "plan", *files, "--output", "json") for _ in range(repeats)]
    seconds = statistics.median(plan.pop("plan_seconds") for plan in plans)
    if any(plan != plans[0] for plan in plans):
        raise SystemExit(f"{name}, seed {seed}: the same input gave different plans")
    rays = _answer("benchmarks.planning.peer", str(folder), str(cap_s)) if cap_s else None
    with _silenced():
        bound = lower_bound(case, demand_of(case))["dollars_per_hour"]
    judged = _judge(case, rays, rays["plan_seconds"]) if rays else None
    return Trial(name, seed, bound, _judge(case, plans[0], seconds), judged)


def _answer(module: str, *arguments: str) -> Json:
    done = subprocess.run(
        [sys.executable, "-m", module, *arguments], capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"{module} failed:\n{done.stderr}")
    answer: Json = json.loads(done.stdout)
    return answer


def _judge(case: Case, plan: Json, seconds: float) -> Outcome:
    verdict = verify(case, plan)
    return Outcome(
        seconds=seconds,
        valid=verdict["valid"],
        complete=verdict.get("complete", False),
        price=verdict.get("dollars_per_hour", 0.0),
        requests=verdict.get("requests_placed_of", [0])[0],
        gangs=verdict.get("gangs_placed_of", [0])[0],
        neglected=verdict.get("neglected_requests", 0),
        nodes=verdict.get("nodes_launched", 0),
    )


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """SciPy's copy of HiGHS writes debugging lines to standard output."""
    saved = os.dup(1)
    with Path(os.devnull).open("w") as sink:
        os.dup2(sink.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(saved, 1)
            os.close(saved)
