"""What a run cost and how long its work waited, from the model's records and no autoscaler's."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from heliostat.model.prices import prices_of
from heliostat_sim.cloud.supply import SimulatedMachine
from heliostat_sim.engine import Simulation
from heliostat_sim.ray.jobs import Job

POINTS = 240


class Split(NamedTuple):
    """A billed machine is starting until its node joins, then busy while that holds anything.

    Otherwise it is idle, which includes the time from its node's exit until it is deleted.
    """

    starting: float = 0.0
    busy: float = 0.0
    idle: float = 0.0

    @property
    def total(self) -> float:
        return self.starting + self.busy + self.idle


class Usage(NamedTuple):
    hours: Split
    cost: Split
    launched: int
    """Machines that got a host."""
    preempted: int


class Waits(NamedTuple):
    """Work that never ran counts with the time that it waited, so the figures are then too low."""

    jobs: int
    never_ran: int
    unfinished: int
    """Still running or waiting at the end."""
    interrupted: int
    lost_s: float
    """Running time that had to be repeated."""
    median_s: float
    p95_s: float
    max_s: float
    mean_s: float


class Point(NamedTuple):
    """Averages over one step of time."""

    after_s: float
    """When the step begins, counted from the start."""
    nodes: Split
    cost_per_hour: float
    waiting: float


@dataclass(frozen=True, slots=True)
class Outcome:
    duration_s: float
    cost: Split
    """Of the workers."""
    head_cost: float
    prices_estimated: bool
    by_type: Mapping[str, Usage]
    peak_nodes: int
    waits: Waits
    waits_by_name: Mapping[str, Waits]
    series: tuple[Point, ...]


def measure(simulation: Simulation) -> Outcome:
    """The outcome from the start until now."""
    start_s, now_s = simulation.start_s, simulation.now_s
    head, *others = simulation.provider.history
    workers = [machine for machine in others if machine.host_s is not None]
    of_type, of_name = defaultdict(list), defaultdict(list)
    for machine in workers:
        of_type[machine.node_type].append(machine)
    for job in simulation.ray.jobs:
        of_name[job.work.name].append(job)
    by_type = {name: _usage(machines, now_s) for name, machines in sorted(of_type.items())}
    return Outcome(
        duration_s=now_s - start_s,
        cost=Split(*map(math.fsum, zip(*(each.cost for each in by_type.values()), strict=True))),
        head_cost=_usage([head], now_s).cost.total,
        prices_estimated=bool(prices_of(simulation.spec).estimated),
        by_type=by_type,
        peak_nodes=_peak(workers),
        waits=_waits(simulation.ray.jobs, now_s),
        waits_by_name={name: _waits(jobs, now_s) for name, jobs in of_name.items()},
        series=_series(workers, simulation.ray.queue_lengths, start_s, now_s),
    )


def _stretches(machine: SimulatedMachine, now_s: float) -> Iterator[tuple[int, float, float]]:
    """Each is an index into `Split`, a beginning and an end."""
    assert machine.host_s is not None
    end_s = now_s if machine.gone_s is None else machine.gone_s
    yield 0, machine.host_s, end_s if machine.join_s is None else machine.join_s
    if machine.join_s is not None:
        turns_s = [time_s for node in machine.nodes for time_s in node.turns_s]
        for index, (from_s, to_s) in enumerate(pairwise([machine.join_s, *turns_s, end_s])):
            yield 1 if index % 2 else 2, from_s, to_s


def _usage(machines: Sequence[SimulatedMachine], now_s: float) -> Usage:
    hours, cost = [0.0] * 3, [0.0] * 3
    for machine in machines:
        for part, from_s, to_s in _stretches(machine, now_s):
            hours[part] += (to_s - from_s) / 3600
            cost[part] += (to_s - from_s) / 3600 * machine.price_per_hour
    return Usage(Split(*hours), Split(*cost), len(machines), sum(m.preempted for m in machines))


def _peak(machines: Sequence[SimulatedMachine]) -> int:
    changes = [(each.host_s, 1) for each in machines if each.host_s is not None]
    changes += [(each.gone_s, -1) for each in machines if each.gone_s is not None]
    peak = count = 0
    for _, change in sorted(changes):
        count += change
        peak = max(peak, count)
    return peak


def _waits(jobs: Sequence[Job], now_s: float) -> Waits:
    waits = sorted(job.waited_s(now_s) for job in jobs) or [0.0]
    return Waits(
        jobs=len(jobs),
        never_ran=sum(job.start_s is None for job in jobs),
        unfinished=sum(job.end_s is None for job in jobs),
        interrupted=sum(job.interruptions > 0 for job in jobs),
        lost_s=math.fsum(job.lost_s for job in jobs),
        median_s=waits[math.ceil(0.5 * len(waits)) - 1],
        p95_s=waits[math.ceil(0.95 * len(waits)) - 1],
        max_s=waits[-1],
        mean_s=math.fsum(waits) / len(waits),
    )


def _series(
    machines: Sequence[SimulatedMachine],
    lengths: Iterable[tuple[float, int]],
    start_s: float,
    now_s: float,
) -> tuple[Point, ...]:
    if now_s <= start_s:
        return ()
    step_s = (now_s - start_s) / POINTS
    starting, busy, idle, price, waiting = ([0.0] * POINTS for _ in range(5))

    def add(sums: list[float], from_s: float, to_s: float, weight: float) -> None:
        low, high = (from_s - start_s) / step_s, (to_s - start_s) / step_s
        for index in range(int(low), min(math.ceil(high), POINTS)):
            sums[index] += weight * (min(high, index + 1) - max(low, index))

    for machine in machines:
        for part, from_s, to_s in _stretches(machine, now_s):
            add((starting, busy, idle)[part], from_s, to_s, 1.0)
            add(price, from_s, to_s, machine.price_per_hour)
    for (from_s, jobs), (to_s, _) in pairwise([*lengths, (now_s, 0)]):
        add(waiting, from_s, to_s, jobs)
    return tuple(
        Point(i * step_s, Split(starting[i], busy[i], idle[i]), price[i], waiting[i])
        for i in range(POINTS)
    )
