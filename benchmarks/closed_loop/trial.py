"""One contender on one workload and seed, and what several such runs add up to."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from heliostat.config.loading import load_config
from heliostat.model.prices import prices_of
from heliostat.model.spec import ClusterSpec
from heliostat_sim.controller import HeliostatController
from heliostat_sim.engine import Controller
from heliostat_sim.ray_autoscaler.controller import RayController
from heliostat_sim.results import measure
from heliostat_sim.workloads.file import load_workload

WORKLOADS = Path(__file__).parents[2] / "examples" / "workloads"


class Contender(StrEnum):
    RAY = "Ray"
    RAY_RANKED = "Ray with priorities"
    """Ray knows no prices, so it is told their order: a cheaper type has a higher `priority`."""
    RAY_UNLAGGED = "Ray without lag"
    """Its load reports are never late, so it never buys for work that has just started."""
    HELIOSTAT = "Heliostat"
    HELIOSTAT_UNPRICED = "Heliostat without prices"
    """It estimates them, and is billed the real ones."""


class Run(NamedTuple):
    workload: str
    seed: int
    contender: Contender
    cost: float
    """Of every machine, the head too."""
    idle_cost: float
    waits_s: list[float]
    """Work that never ran counts with the time that it waited."""
    unfinished: int
    """Running, waiting or not yet submitted at the end."""
    cpu_s: float


class Score(NamedTuple):
    """Costs and unfinished work are means over the seeds. Waits are of all their jobs together."""

    cost: float
    idle_cost: float
    median_s: float
    p95_s: float
    unfinished: float


def run_trial(name: str, seed: int, contender: Contender) -> Run:
    began_s = time.process_time()
    workload = load_workload(WORKLOADS / f"{name}.yaml")
    spec = load_config(WORKLOADS / "configs" / f"{name}.yaml").spec
    simulation, jobs = workload.begin(_as_told(spec, contender), _controller(contender), seed)
    if contender is Contender.RAY_UNLAGGED:
        simulation.ray.load_lag_s = 0.0
    simulation.run_for(workload.duration_s)
    outcome, prices = measure(simulation), prices_of(spec).per_host
    hours = [(usage.hours, prices[kind]) for kind, usage in outcome.by_type.items()]
    head_cost = prices[spec.head_node_type] * workload.duration_s / 3600
    return Run(
        name,
        seed,
        contender,
        cost=head_cost + math.fsum(split.total * price for split, price in hours),
        idle_cost=math.fsum(split.idle * price for split, price in hours),
        waits_s=[job.waited_s(simulation.now_s) for job in simulation.ray.jobs],
        unfinished=outcome.waits.unfinished + jobs - outcome.waits.jobs,
        cpu_s=time.process_time() - began_s,
    )


def score(runs: Sequence[Run]) -> Score:
    waits_s = sorted(wait_s for run in runs for wait_s in run.waits_s) or [0.0]
    return Score(
        cost=statistics.fmean(run.cost for run in runs),
        idle_cost=statistics.fmean(run.idle_cost for run in runs),
        median_s=waits_s[math.ceil(0.5 * len(waits_s)) - 1],
        p95_s=waits_s[math.ceil(0.95 * len(waits_s)) - 1],
        unfinished=statistics.fmean(run.unfinished for run in runs),
    )


def _controller(contender: Contender) -> Controller:
    if contender not in (Contender.HELIOSTAT, Contender.HELIOSTAT_UNPRICED):
        return RayController()
    controller = HeliostatController()
    # This leaves out only the rounds whose input is unchanged.
    controller.quiet_interval_s = math.inf
    return controller


def _as_told(spec: ClusterSpec, contender: Contender) -> ClusterSpec:
    types, prices = dict(spec.node_types), prices_of(spec).per_host
    for name, each in spec.node_types.items():
        if contender is Contender.HELIOSTAT_UNPRICED:
            types[name] = replace(each, price_per_hour=None)
        elif contender is Contender.RAY_RANKED:
            types[name] = replace(each, priority=sum(p > prices[name] for p in prices.values()))
    return replace(spec, node_types=types)
