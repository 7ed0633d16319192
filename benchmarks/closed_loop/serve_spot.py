"""Two days of Serve replicas on spot machines, put together from two public traces.

The replicas follow eight times the load of the `genai` trace. The spot capacity is that of a real
AWS zone, and machines beyond it are pre-empted.
"""

import json
import math
import runpy
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from heliostat.model.provider import Phase
from heliostat_sim.engine import Simulation
from heliostat_sim.workloads.workload import Workload

MINUTES = 2 * 24 * 60
LOAD_FACTOR = 8
MEAN_OVER_MINUTES = 15
DOWNSCALE_DELAY_MINUTES = 10
NOTICE_S = 120.0
# A `p3.2xlarge`.
RESOURCES = {"CPU": 8, "memory": 61 * 2**30, "GPU": 1}
PRICES = {"head": 0.19, "spot": 0.3 * 3.06, "on-demand": 3.06}


def write(traces: Path, window: int, folder: Path) -> None:
    zones = sorted((traces / "spot-aws-2023").glob("*.json"))
    zone = json.loads(zones[(window - 1) % len(zones)].read_text())
    step_s = zone["metadata"]["gap_seconds"]
    steps = pairwise([None, *zone["data"][: MINUTES * 60 // step_s]])
    changes = [{"at": f"{n * step_s}s", "capacity": b} for n, (a, b) in enumerate(steps) if a != b]
    replicas = {
        "name": "model",
        "kind": "replicas",
        "resources": {"CPU": 6, "memory": "48Gi", "GPU": 1},
        "every": "1m",
        "levels": _replicas(traces, window),
    }
    provider = {
        "boot": {"median": "150s", "p95": "240s"},
        "delete": "10s",
        "node_types": {"spot": {"capacity": zone["data"][0], "capacity_changes": changes}},
    }
    work = {"version": 1, "duration": f"{MINUTES}m", "provider": provider, "work": [replicas]}
    (folder / "work.yaml").write_text(json.dumps(work))
    worker = {"resources": RESOURCES, "max_workers": 300}
    types = {"head": {"resources": {"CPU": 0}}, "spot": worker, "on-demand": worker}
    cluster = {
        "cluster_name": "serve-spot",
        "max_workers": 1000,
        "upscaling_speed": 1000,
        "head_node_type": "head",
        "provider": {"type": "process", "heliostat": {"prices": PRICES}},
        "available_node_types": types,
    }
    (folder / "cluster.yaml").write_text(json.dumps(cluster))


def with_preemptions(workload: Workload) -> Workload:
    """A workload file's `capacity` takes no machine away when it falls."""

    def schedule(simulation: Simulation) -> int:
        for after_s, capacity in workload.supplies["spot"].capacity_changes:
            simulation.timeline.after(after_s, _preempt_beyond, simulation, capacity)
        return workload.schedule(simulation)

    return replace(workload, schedule=schedule)


def _preempt_beyond(simulation: Simulation, capacity: int) -> None:
    hosted = [
        each
        for each in simulation.provider.machines.values()
        if each.node_type == "spot" and each.host_s is not None
        if not each.preempted and each.phase is not Phase.DELETING
    ]
    for machine in hosted[capacity:]:
        simulation.provider.preempt(machine.id, NOTICE_S)


def _replicas(traces: Path, window: int) -> list[int]:
    """For each minute, as Serve's autoscaler would set them."""
    genai = runpy.run_path(str(traces / "convert.py"))["TRACES"]["genai"]
    running = [0.0] * MINUTES
    for job in genai.read(genai.windows[window - 1]):
        if 0 <= job.at_s < MINUTES * 60:
            running[int(job.at_s // 60)] += job.runs_s / 60
    wanted = [
        math.ceil(LOAD_FACTOR * fmean(running[max(end - MEAN_OVER_MINUTES, 0) : end]))
        for end in range(1, MINUTES + 1)
    ]
    return [
        max(wanted[max(end - DOWNSCALE_DELAY_MINUTES, 0) : end]) for end in range(1, MINUTES + 1)
    ]
