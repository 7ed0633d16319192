"""Submits the jobs of a job list, each at its time and once those that it waits for have ended."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from heliostat_sim.engine import Simulation
from heliostat_sim.ray.jobs import Job, Work


class ListedJob(NamedTuple):
    at_s: float
    runs_s: float
    work: Work
    """Shared by all jobs of its kind and size, so it has no duration."""
    after: tuple[int, ...]
    """Positions in the list."""


def schedule_listed(jobs: Sequence[ListedJob], duration_s: float, simulation: Simulation) -> int:
    """Returns the number of jobs that are due within the duration."""
    # A job waits for its own time too.
    awaited = [len(job.after) + 1 for job in jobs]
    followers: defaultdict[int, list[int]] = defaultdict(list)

    def count_down(position: int) -> None:
        awaited[position] -= 1
        if not awaited[position]:
            work = replace(jobs[position].work, duration_s=jobs[position].runs_s)
            on_end = partial(ended, position) if position in followers else None
            simulation.ray.submit(work, on_end=on_end)

    def ended(position: int, _: Job) -> None:
        for follower in followers.pop(position):
            count_down(follower)

    due = [position for position, job in enumerate(jobs) if job.at_s < duration_s]
    for position in due:
        simulation.timeline.after(jobs[position].at_s, count_down, position)
        for leader in jobs[position].after:
            followers[leader].append(position)
    return len(due)
