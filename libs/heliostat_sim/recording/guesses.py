"""The jobs that a replay infers from a recording."""

import math
from dataclasses import dataclass

from heliostat.errors import LimitExceededError
from heliostat.model.demand import Bundle
from heliostat.model.resources import Shape, to_shape
from heliostat_sim.ray.jobs import Work
from heliostat_sim.workloads.workload import MAX_JOBS

# Ray's reports of a queue and of a node's use may be this far apart.
LAG_S = 3.0


@dataclass(eq=False, slots=True)
class Guess:
    work: Work
    submit_s: float
    start_s: float | None = None
    end_s: float | None = None
    node: str = ""
    was_queued: bool = False
    """Otherwise its size is a guess too, and it may really be several jobs."""

    @property
    def bundle(self) -> Bundle:
        return self.work.bundles[0]

    @property
    def length_s(self) -> float:
        """Work whose end was not seen, or that never started, runs for as long as it is let."""
        if self.start_s is None or self.end_s is None:
            return math.inf
        return self.end_s - self.start_s


class Guesses(list[Guess]):
    def add(self, work: Work, submit_s: float, copies: int = 1) -> list[Guess]:
        if len(self) + copies > MAX_JOBS:
            raise LimitExceededError(f"it holds more than {MAX_JOBS:,} jobs")
        added = [Guess(work, submit_s) for _ in range(copies)]
        self.extend(added)
        return added


def take(amounts: dict[str, int], shape: Shape) -> bool:
    """Subtracts a shape that is not empty, if all of it is there."""
    if not shape or any(amounts.get(name, 0) < units for name, units in shape):
        return False
    for name, units in shape:
        amounts[name] -= units
    return True


def take_overlap(amounts: dict[str, int], others: dict[str, int]) -> Shape:
    """Subtracts from both what they have in common, and returns that."""
    common = to_shape({name: min(units, others.get(name, 0)) for name, units in amounts.items()})
    take(amounts, common)
    take(others, common)
    return common
