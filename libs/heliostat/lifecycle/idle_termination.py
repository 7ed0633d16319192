"""Decides when a cluster has been unused for long enough to be suspended or deleted.

The wait counts only time during which Heliostat has watched the cluster and was free to act. So it
begins again after a restart, a pause, a change of the options, or a GCS that did not answer.
"""

from datetime import UTC, datetime
from typing import NamedTuple

from heliostat.model.reason import Code, Reason, duration
from heliostat.model.spec import IdleTermination
from heliostat.model.write_status import NEVER_DRAINS, Mode, WriteStatus

# Each look lists all jobs and actors, so a long timeout gets few.
SHORTEST_LOOK_S, LONGEST_LOOK_S = 1.0, 30.0
# After a longer silence, as when the process was frozen or the clock jumped, the wait begins again.
LONGEST_GAP_S = 3 * LONGEST_LOOK_S


class IdleSpell(NamedTuple):
    """An unbroken time in which nobody has used the cluster."""

    options: IdleTermination
    jobs_version: str
    since_s: float
    seen_s: float

    @property
    def due_s(self) -> float:
        return self.since_s + self.options.timeout_s

    @property
    def is_over(self) -> bool:
        """It takes two looks even with no timeout, since one could miss a job that is starting."""
        return self.seen_s > self.since_s and self.seen_s >= self.due_s

    @property
    def outlook(self) -> Reason:
        return Reason(
            Code.CLUSTER_IDLE,
            f"nobody has used the cluster since {_utc(self.since_s)}, so it will be "
            f"{self.options.outcome} at {_utc(self.due_s)} (idleTerminationOptions)",
        )

    @property
    def decision(self) -> Reason:
        options = self.options
        undo = "" if options.deletes else "; set spec.idleSuspend to false to start it again"
        return Reason(
            Code.CLUSTER_DELETED if options.deletes else Code.CLUSTER_SUSPENDED,
            f"the cluster is {options.outcome}, since nobody has used it for "
            f"{duration(options.timeout_s)} (idleTerminationOptions){undo}",
        )


def seen_idle(
    spell: IdleSpell | None, options: IdleTermination, jobs_version: str, now_s: float
) -> IdleSpell:
    if (
        spell is None
        or (spell.options, spell.jobs_version) != (options, jobs_version)
        or not 0 <= now_s - spell.seen_s <= LONGEST_GAP_S
    ):
        return IdleSpell(options, jobs_version, now_s, now_s)
    return spell._replace(seen_s=now_s)


def next_look_s(options: IdleTermination, spell: IdleSpell | None) -> float:
    """How long to wait before the next look."""
    wait_s = min(options.timeout_s / 10, LONGEST_LOOK_S)
    if spell is not None and not spell.is_over:
        wait_s = min(wait_s, spell.due_s - spell.seen_s)
    return max(wait_s, SHORTEST_LOOK_S)


def forbidden_by(standing: WriteStatus) -> str:
    """Why this Heliostat may not end the cluster. Empty if it may."""
    hold = standing.hold or (NEVER_DRAINS if standing.mode is Mode.SCALE_UP_ONLY else None)
    return hold.message if hold else ""


def in_use(options: IdleTermination, user: str) -> Reason:
    return Reason(
        Code.CLUSTER_IN_USE,
        f"the cluster will be {options.outcome} after {duration(options.timeout_s)} without use "
        f"(idleTerminationOptions), but {user}",
    )


def held(options: IdleTermination, cause: str) -> Reason:
    return Reason(
        Code.IDLE_TERMINATION_HELD,
        f"the cluster will not be {options.outcome} for being idle while this lasts: {cause}",
    )


def failed(options: IdleTermination, cause: str) -> Reason:
    return Reason(
        Code.IDLE_TERMINATION_FAILED,
        f"the cluster cannot be {options.outcome} for being idle (idleTerminationOptions): {cause}",
    )


def _utc(time_s: float) -> str:
    return f"{datetime.fromtimestamp(time_s, UTC):%Y-%m-%d %H:%M:%S} UTC"
