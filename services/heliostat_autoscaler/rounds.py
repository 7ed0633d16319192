"""What the loop knows after its latest round. The RPCs and the metrics read only this."""

from dataclasses import dataclass

from heliostat.client.fleets import FleetView
from heliostat.client.snapshots import Reading
from heliostat.model.plan import Plan

# With no good round for this long, the health check fails.
STALLED_AFTER_S = 60.0


@dataclass(frozen=True, slots=True)
class Decision:
    plan: Plan
    time_s: float
    cpu_s: float
    id: str = ""
    """Set once the plan has been applied."""


@dataclass(slots=True)
class Rounds:
    start_time_s: float
    view: FleetView | None = None
    reading: Reading | None = None
    decision: Decision | None = None
    count: int = 0
    failed: int = 0
    last_good_s: float | None = None
    problem: str | None = "no round has finished yet"

    def since_good_s(self, now_s: float) -> float:
        return now_s - (self.start_time_s if self.last_good_s is None else self.last_good_s)

    def is_stalled(self, now_s: float) -> bool:
        return self.since_good_s(now_s) > STALLED_AFTER_S
