"""Whether the service may change the cluster: its mode, any pause, and its claim to be the writer.

A pause and a claim both run out, so the standing is worked out from the clock whenever it is read.
"""

import sqlite3
from collections.abc import Callable
from dataclasses import replace

import structlog

from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.errors import UnavailableError
from heliostat.feeds.events import EventSink
from heliostat.model.provider import Capabilities
from heliostat.model.reason import Code, Reason
from heliostat.model.spec import ClusterSpec
from heliostat.model.write_status import NEVER_DRAINS, Mode, Pause, WriteStatus
from heliostat_instances.journal import Journal

log = structlog.get_logger()

_ACTING = Reason(Code.ACTING, "Heliostat is scaling the cluster")
_UNCONFIRMED = "Heliostat cannot confirm that it is the cluster's only autoscaler"


class WriteGuard:
    def __init__(
        self,
        mode: Mode,
        journal: Journal,
        events: EventSink,
        clock: Callable[[], float],
        on_change: Callable[[], None],
        *,
        can_write: bool = True,
    ) -> None:
        self.mode = mode
        self.can_write = can_write
        self.interrupted = True
        """There has been a hold, and what was decided before it has yet to be withdrawn."""
        self._journal = journal
        self._events = events
        self._clock = clock
        self._on_change = on_change
        self._pause = journal.load_pause()
        self._claim = 0.0, 0.0
        """From when it was asked for, until when it holds."""
        self._rival: Reason | None = None
        self._failure = "the state service has not answered in time"
        self._standing = self._work_out()
        self._announced = _ACTING

    def standing(self) -> WriteStatus:
        current = self._work_out()
        if current != self._standing:
            self._standing = current
            self.interrupted |= current.hold is not None
            self._on_change()
        self._announce(current)
        return current

    @property
    def needs_claim(self) -> bool:
        return self.can_write and self.mode is not Mode.SHADOW

    @property
    def may_act(self) -> bool:
        return self.standing().hold is None and not self.interrupted

    def in_force(self, spec: ClusterSpec) -> ClusterSpec:
        policy = spec.policy
        if self.mode is Mode.SCALE_UP_ONLY:
            # Plans must not count on room that removals would free.
            policy = replace(policy, max_concurrent_drains=0, over_maximum_deadline_s=None)
        elif self.mode is Mode.SHADOW and not spec.traits.readable_in_shadow:
            # From Ray's reports, a slow start cannot be told from a lack of capacity.
            policy = replace(policy, capacity_deadline_s=policy.start_timeout_s)
        return replace(spec, policy=policy)

    def allowed(self, capabilities: Capabilities) -> Capabilities:
        """What the provider can do, less what it must not be asked to do at present."""
        if self.mode is Mode.SCALE_UP_ONLY:
            capabilities = replace(capabilities, remove_unseen=False)
        if self.standing().hold is None:
            return capabilities
        # A pause must not keep a half-drained replica from being made whole, or its work is lost.
        restart = capabilities.restart and self.can_write and self.standing().is_writer
        return replace(capabilities, launch=False, remove=False, shrink=False, restart=restart)

    def set_pause(self, pause: Pause | None) -> None:
        """It takes effect even if it cannot be stored."""
        self._pause = pause
        self.standing()
        try:
            self._journal.write_pause(pause)
        except sqlite3.Error as error:
            raise UnavailableError(
                f"scaling is {'paused' if pause else 'resumed'}, but a restart would undo that, "
                f"since the journal cannot be written: {error}"
            ) from error

    def granted(self, asked_s: float, hold_s: float) -> None:
        # A claim that ran out unnoticed was an interruption all the same.
        self.standing()
        self._claim, self._rival = (asked_s, asked_s + hold_s), None
        self._failure = "the state service has not answered in time"
        self.standing()

    def refused(self, cause: str) -> None:
        self._claim, self._rival = (0.0, 0.0), Reason(Code.OTHER_WRITER, cause)
        self.standing()

    def unanswered(self, cause: str) -> None:
        self._failure = cause
        self.standing()

    def _work_out(self) -> WriteStatus:
        now_s, pause, exclusion = self._clock(), self._pause, None
        if pause is not None and pause.end_s is not None and now_s >= pause.end_s:
            pause = None
        # A clock that is set back must not stretch the claim.
        if self.needs_claim and not self._claim[0] <= now_s < self._claim[1]:
            exclusion = self._rival or Reason(Code.UNCONFIRMED, f"{_UNCONFIRMED}: {self._failure}")
        return WriteStatus(self.mode, pause, exclusion)

    def _announce(self, standing: WriteStatus) -> None:
        """Every start and every outage leaves the claim unconfirmed, and that alone is no news."""
        reason = standing.hold or (NEVER_DRAINS if self.mode is Mode.SCALE_UP_ONLY else _ACTING)
        if reason.code == Code.UNCONFIRMED or reason == self._announced:
            return
        self._announced = reason
        (log.warning if reason.code == Code.OTHER_WRITER else log.info)(
            "standing", code=str(reason.code), detail=reason.message
        )
        self._events.emit(telemetry_pb2.EVENT_KIND_STANDING, reason, self._clock())
