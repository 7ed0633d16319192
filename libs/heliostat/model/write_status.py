"""What Heliostat may do to a cluster at present."""

from dataclasses import dataclass
from datetime import UTC, datetime
from enum import IntEnum
from typing import NamedTuple

from heliostat.model.reason import Code, Reason

IN_SHADOW = Reason(
    Code.SHADOW_MODE, "in shadow mode, Heliostat only compares its plans with Ray's autoscaler"
)
NEVER_DRAINS = Reason(
    Code.SCALE_UP_ONLY, "in scale-up-only mode, Heliostat removes no running node"
)


class Mode(IntEnum):
    """The numbers are those of the API."""

    ACTIVE = 1
    SCALE_UP_ONLY = 2
    SHADOW = 3


class Pause(NamedTuple):
    note: str
    start_s: float
    end_s: float | None
    requested_by: str = ""

    @property
    def reason(self) -> Reason:
        until = "`heliostat resume`"
        if self.end_s is not None:
            until = f"{datetime.fromtimestamp(self.end_s, UTC):%Y-%m-%d %H:%M:%S} UTC"
        note = f": {self.note}" if self.note else ""
        who = f", at the request of {self.requested_by}" if self.requested_by else ""
        return Reason(Code.PAUSED, f"scaling is paused until {until}{who}{note}")


@dataclass(frozen=True, slots=True)
class WriteStatus:
    mode: Mode = Mode.ACTIVE
    pause: Pause | None = None
    exclusion: Reason | None = None
    """Why it is not the cluster's one writer."""

    @property
    def is_writer(self) -> bool:
        """The cluster is ours to report on, even during a pause."""
        return self.mode is not Mode.SHADOW and self.exclusion is None

    @property
    def hold(self) -> Reason | None:
        """Why nothing may be launched, drained or deleted."""
        if self.mode is Mode.SHADOW:
            return IN_SHADOW
        return self.exclusion or (self.pause.reason if self.pause else None)
