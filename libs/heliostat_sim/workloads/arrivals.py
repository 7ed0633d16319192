"""Turns a workload file's entries into submissions.

Every number is drawn from the entry's name and the seed, and never from how a run goes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from random import Random

from heliostat.model.demand import Request
from heliostat_sim.engine import Simulation
from heliostat_sim.random_streams import stream
from heliostat_sim.ray.jobs import Job
from heliostat_sim.workloads.entries import Batches, ReplicasEntry, RequestResourcesEntry, WorkEntry

DAY_S = 86_400.0
# How often the number of replicas is reconsidered, and how much of its noise lasts that long.
REVIEW_S = 60.0
NOISE_KEPT = 0.9


def schedule(entries: Sequence[WorkEntry], duration_s: float, simulation: Simulation) -> int:
    """Returns the number of jobs."""
    jobs = 0
    batches: dict[str, list[_Batch]] = {}
    floors: dict[str, Request] = {}

    def set_floor(entry: RequestResourcesEntry, count: int) -> None:
        floors[entry.name] = Request(entry.bundle(), count)
        simulation.ray.request_resources(each for each in floors.values() if each.copies)

    for entry in entries:
        random = stream(simulation.seed, "work", entry.name)
        if isinstance(entry, RequestResourcesEntry):
            simulation.timeline.after(entry.at, set_floor, entry, entry.count)
            simulation.timeline.after(entry.until, set_floor, entry, 0)
        elif isinstance(entry, ReplicasEntry):
            deployment, before = _Deployment(entry, simulation), 0
            for after_s, level in _levels(entry, duration_s, random):
                if level != before:
                    simulation.timeline.after(after_s, deployment.scale_to, level)
                jobs, before = jobs + max(level - before, 0), level
        elif isinstance(entry, Batches):
            made = batches[entry.name] = list(
                _batches(entry, batches, duration_s, simulation, random)
            )
            jobs += sum(batch.size for batch in made)
    return jobs


class _Batch:
    def __init__(self, entry: Batches, size: int, simulation: Simulation, random: Random) -> None:
        self.size = size
        self.after_each: list[tuple[_Batch, int]] = []
        self.after_all: list[_Batch] = []
        self._entry = entry
        self._ray = simulation.ray
        self._durations_s = [entry.runs.draw(random) for _ in range(size)]
        self._released = self._submitted = self._ended = 0

    def release(self, jobs: int) -> None:
        self._released += jobs
        most = min(self._released, self._ended + (self._entry.concurrency or self.size))
        work = self._entry.template
        while self._submitted < most:
            duration_s = self._durations_s[self._submitted]
            self._submitted += 1
            self._ray.submit(replace(work, duration_s=duration_s), on_end=self._job_ended)
        for batch in self.after_all if self._ended == self.size else ():
            batch.release(batch.size)
        for batch, _ in () if self.size else self.after_each:
            batch.release(0)

    def _job_ended(self, job: Job) -> None:
        self._ended += 1
        self.release(0)
        for batch, jobs in self.after_each:
            if jobs or self._ended == self.size:
                batch.release(jobs)


def _batches(
    entry: Batches,
    earlier: dict[str, list[_Batch]],
    duration_s: float,
    simulation: Simulation,
    random: Random,
) -> Iterator[_Batch]:
    make = partial(_Batch, entry, simulation=simulation, random=random)
    if entry.follows is None:
        times = stream(simulation.seed, "arrivals", entry.name)
        for after_s in _times(entry, duration_s, times):
            batch = make(random.randint(*entry.count))
            simulation.timeline.after(after_s, batch.release, batch.size)
            yield batch
        return
    for leader in earlier[entry.follows]:
        count = random.randint(*entry.count)
        batch = make(count * leader.size if entry.after_each else count)
        if entry.after_each:
            leader.after_each.append((batch, count))
        else:
            leader.after_all.append(batch)
        yield batch


def _times(entry: Batches, duration_s: float, random: Random) -> Iterator[float]:
    end_s = min(entry.until, duration_s)
    if entry.per_hour is None:
        step_s = entry.every or end_s
        yield from (entry.at + n * step_s for n in range(math.ceil((end_s - entry.at) / step_s)))
        return
    weights, time_s = entry.daily or [1.0], entry.at
    peak = max(weights)
    while (time_s := time_s + random.expovariate(entry.per_hour) * 3600) < end_s:
        if random.random() * peak < _curve(weights, time_s / DAY_S * len(weights)):
            yield time_s


def _curve(levels: Sequence[float], position: float) -> float:
    """Straight lines from each level to the next, and from the last to the first."""
    index, part = int(position), position % 1
    return levels[index % len(levels)] * (1 - part) + levels[(index + 1) % len(levels)] * part


def _levels(entry: ReplicasEntry, duration_s: float, random: Random) -> Iterator[tuple[float, int]]:
    noise, time_s = 0.0, entry.at
    while time_s < min(entry.until, duration_s):
        noise = NOISE_KEPT * noise + random.gauss(0, entry.noise * math.sqrt(1 - NOISE_KEPT**2))
        level = _curve(entry.levels, (time_s - entry.at) / entry.every)
        yield time_s, max(round(level * (1 + noise)), 0)
        time_s += REVIEW_S
    if entry.until < duration_s:
        yield entry.until, 0


class _Deployment:
    def __init__(self, entry: ReplicasEntry, simulation: Simulation) -> None:
        self._work = entry.template
        self._ray = simulation.ray
        self._jobs: list[Job] = []

    def scale_to(self, level: int) -> None:
        """Like Serve, it stops replicas that wait first, and then those on the emptiest nodes."""
        while len(self._jobs) < level:
            self._jobs.append(self._ray.submit(self._work))
        if len(self._jobs) > level:
            ranked = sorted(self._jobs, key=self._worth, reverse=True)
            self._jobs = ranked[:level]
            self._ray.end(*ranked[level:])

    def _worth(self, job: Job) -> tuple[int, str, int]:
        instance_id = job.instances.get(0, "")
        neighbours = len(self._ray.nodes[instance_id].grants) if instance_id else 0
        return neighbours, instance_id, -job.number
