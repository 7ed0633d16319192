"""What happened in one run, in the same terms for real Ray and for the simulator.

Times count from the start of the run. None means that it had not happened by the end.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class Instance:
    node_type: str
    price_per_hour: float
    launch_s: float
    join_s: float | None = None
    delete_s: float | None = None


@dataclass(frozen=True)
class Job:
    submit_s: float
    start_s: float | None
    end_s: float | None


@dataclass(frozen=True)
class Run:
    duration_s: float
    instances: Sequence[Instance]
    """The workers. The head costs the same in every run, and would only hide a difference."""
    jobs: Sequence[Job]
    """Those that were submitted."""

    @property
    def node_s(self) -> float:
        return sum(map(self._billed_s, self.instances))

    @property
    def bill(self) -> float:
        return sum(self._billed_s(each) / 3600 * each.price_per_hour for each in self.instances)

    @property
    def mean_wait_s(self) -> float:
        """A job that never started counts with the time that it waited."""
        return statistics.fmean(self._or_end(job.start_s) - job.submit_s for job in self.jobs)

    def boots_s(self, node_type: str) -> list[float]:
        return [
            each.join_s - each.launch_s
            for each in self.instances
            if each.node_type == node_type and each.join_s is not None
        ]

    def _billed_s(self, instance: Instance) -> float:
        return self._or_end(instance.delete_s) - instance.launch_s

    def _or_end(self, time_s: float | None) -> float:
        return self.duration_s if time_s is None else time_s
