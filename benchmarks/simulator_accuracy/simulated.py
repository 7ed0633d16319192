"""Runs a workload in the simulator, which is told only the job list and the boot times."""

import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.rig.contenders import Contender, Heliostat, Scenario, heliostat_config
from benchmarks.simulator_accuracy.cases import Case
from benchmarks.simulator_accuracy.run import Instance, Job, Run
from heliostat.config.loading import parse_config
from heliostat_sim.controller import HeliostatController
from heliostat_sim.engine import Controller, Simulation
from heliostat_sim.ray_autoscaler.controller import RayController
from heliostat_sim.workloads.file import VERSION, parse_workload
from heliostat_sim.workloads.workload import Workload


def simulate(case: Case, contender: Contender, scenario: Scenario, real: Run, seed: int) -> Run:
    """Of the `real` run, only the boot times are used."""
    spec = parse_config(json.dumps(heliostat_config(scenario)), "the rig's config").spec
    simulation, _ = _workload(case, real).begin(spec, _controller(contender), seed)
    simulation.run_for(case.duration_s)
    return _as_run(simulation)


def _controller(contender: Contender) -> Controller:
    if isinstance(contender, Heliostat):
        return HeliostatController()
    return RayController(interval_s=contender.loop_s)


def _workload(case: Case, real: Run) -> Workload:
    """From the files that a user would write."""
    node_types = {}
    for name, each in case.worker_types.items():
        boots_s = real.boots_s(name) or [each.boot_s]
        boot = {"median": f"{statistics.median(boots_s):.2f}s", "p95": f"{max(boots_s):.2f}s"}
        node_types[name] = {"boot": boot}
    document = {
        "version": VERSION,
        "duration": f"{case.duration_s:g}s",
        "provider": {"node_types": node_types},
        "jobs": "jobs.csv",
    }
    with tempfile.TemporaryDirectory() as folder:
        case.write_jobs(Path(folder, "jobs.csv"))
        return parse_workload(json.dumps(document), str(Path(folder, f"{case.name}.yaml")))


def _as_run(simulation: Simulation) -> Run:
    start_s = simulation.start_s

    def since_start(*times_s: float | None) -> list[float | None]:
        return [None if time_s is None else time_s - start_s for time_s in times_s]

    instances = [
        Instance(
            each.node_type,
            each.price_per_hour,
            each.create_s - start_s,
            *since_start(each.join_s, each.gone_s),
        )
        for each in simulation.provider.history
        if not each.is_head
    ]
    jobs = [
        Job(job.submit_s - start_s, *since_start(job.start_s, job.end_s))
        for job in simulation.ray.jobs
    ]
    return Run(simulation.now_s - start_s, instances, jobs)
