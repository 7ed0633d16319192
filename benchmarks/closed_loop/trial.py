"""One contender on one window of a workload."""

import math
import time
from dataclasses import replace
from typing import NamedTuple

from benchmarks.closed_loop.bound import lower_bound
from benchmarks.closed_loop.workloads import Case, load_case
from heliostat.model.optimize_for import OptimizeFor
from heliostat_sim.controller import HeliostatController
from heliostat_sim.engine import Controller
from heliostat_sim.ray_autoscaler.controller import RayController
from heliostat_sim.results import measure

Contender = OptimizeFor | float
"""Heliostat with this `optimize_for`, or Ray's autoscaler with this idle timeout in seconds."""


class Run(NamedTuple):
    bill: float
    """Of every machine, the head too."""
    idle_bill: float
    bound: float
    mean_wait_s: float
    """Work that never ran counts with the time that it waited."""
    p95_wait_s: float
    unfinished: float
    """Running, waiting or not yet submitted at the end."""
    cpu_s: float


def run_trial(case: Case, contender: Contender) -> Run:
    began_s = time.process_time()
    workload, spec = load_case(case)
    controller: Controller
    if isinstance(contender, str):
        spec = replace(spec, policy=replace(spec.policy, optimize_for=contender))
        controller = HeliostatController()
        # This leaves out only the rounds whose input is unchanged.
        controller.quiet_interval_s = math.inf
    else:
        spec, controller = replace(spec, idle_timeout_s=contender), RayController()
    simulation, jobs = workload.begin(spec, controller, case.seed)
    simulation.run_for(workload.duration_s)
    outcome = measure(simulation)
    return Run(
        bill=outcome.head_cost + outcome.cost.total,
        idle_bill=outcome.cost.idle,
        bound=outcome.head_cost + lower_bound(simulation),
        mean_wait_s=outcome.waits.mean_s,
        p95_wait_s=outcome.waits.p95_s,
        unfinished=outcome.waits.unfinished + jobs - outcome.waits.jobs,
        cpu_s=time.process_time() - began_s,
    )
