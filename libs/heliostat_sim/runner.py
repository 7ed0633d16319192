"""Runs a workload under Heliostat or Ray's autoscaler, at a pace that suits its size."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from heliostat.model.demand import Bundle
from heliostat.model.spec import ClusterSpec
from heliostat_sim.controller import HeliostatController, PacedController
from heliostat_sim.engine import Controller
from heliostat_sim.results import Outcome, measure
from heliostat_sim.workloads.workload import Workload

INTERVALS_S = (2.0, 5.0, 10.0, 15.0, 20.0, 30.0, 45.0, 60.0, 90.0)
PROGRESS_STEPS = 200
# A round's effort is counted in nodes, not by a clock, so that every machine picks the same pace.
_EFFORT_PER_ROUND = 60
_EFFORT_PER_DAY = 1_100_000
_ROUNDS_PER_JOB = 4
# Nodes are also starting, idle or partly used.
_NODES_PER_FULL_NODE = 1.4


class Trial(NamedTuple):
    outcome: Outcome
    not_submitted: int
    """Jobs that were still held back at the end, behind others that had not finished."""
    unmet: tuple[str, ...]
    """Why the last plan left demand waiting."""
    rounds: int
    cpu_s: float


def fitting_interval_s(workload: Workload, specs: Sequence[ClusterSpec]) -> float:
    """0 if each change can have its round. Otherwise one interval, so that all fare alike."""
    effort = _EFFORT_PER_ROUND + max(_mean_nodes(workload, spec) for spec in specs)
    rounds = _EFFORT_PER_DAY * max(workload.duration_s / 86_400, 1) / effort
    if _ROUNDS_PER_JOB * workload.jobs <= rounds or workload.duration_s <= rounds:
        return 0.0
    return next((s for s in INTERVALS_S if s * rounds >= workload.duration_s), INTERVALS_S[-1])


def run_trial(
    workload: Workload,
    spec: ClusterSpec,
    seed: int,
    interval_s: float,
    on_progress: Callable[[float], object] = lambda part: None,
) -> Trial:
    """With an `interval_s` of 0, only rounds on unchanged input are left out."""
    began = time.process_time()
    controller = PacedController(interval_s) if interval_s else HeliostatController()
    controller.quiet_interval_s = math.inf

    def after_step(part: float) -> None:
        # Nothing here reads them, and a long run would fill the memory.
        controller.moves.clear()
        controller.decisions.clear()
        on_progress(part)

    outcome, not_submitted = _run(workload, spec, controller, seed, after_step)
    unmet = controller.plan.unmet if controller.plan else ()
    return Trial(
        outcome,
        not_submitted,
        tuple(dict.fromkeys(f"{each.description}: {each.reason.message}" for each in unmet)),
        controller.rounds,
        time.process_time() - began,
    )


def run_ray_trial(
    workload: Workload,
    spec: ClusterSpec,
    seed: int,
    on_progress: Callable[[float], object] = lambda part: None,
) -> Trial:
    """Under Ray's own autoscaler, which needs the `ray` extra and gives no reasons."""
    from heliostat_sim.ray_autoscaler.controller import RayController

    began, controller = time.process_time(), RayController()
    outcome, not_submitted = _run(workload, spec, controller, seed, on_progress)
    return Trial(outcome, not_submitted, (), controller.rounds, time.process_time() - began)


def _run(
    workload: Workload,
    spec: ClusterSpec,
    controller: Controller,
    seed: int,
    after_step: Callable[[float], object],
) -> tuple[Outcome, int]:
    """Also returns the number of jobs that were never submitted."""
    simulation, jobs = workload.begin(spec, controller, seed)
    for step in range(1, PROGRESS_STEPS + 1):
        simulation.run_until(simulation.start_s + workload.duration_s * step / PROGRESS_STEPS)
        after_step(step / PROGRESS_STEPS)
    outcome = measure(simulation)
    return outcome, jobs - outcome.waits.jobs


def _mean_nodes(workload: Workload, spec: ClusterSpec) -> float:
    types = [each for each in spec.node_types.values() if each.max_workers]

    def share_of_node(bundle: Bundle) -> float:
        shares = [
            max(
                (units / (each.resources.get(name) or 0.5) for name, units in bundle.shape),
                default=0,
            )
            for each in types
        ]
        return statistics.median_high([share for share in shares if share <= 1] or [0.0])

    busy = sum(seconds * share_of_node(bundle) for bundle, seconds in workload.load_s.items())
    most = min(spec.max_workers, sum(each.max_workers for each in types))
    least = sum(each.min_workers for each in types)
    return max(min(_NODES_PER_FULL_NODE * busy / workload.duration_s, most), least)
