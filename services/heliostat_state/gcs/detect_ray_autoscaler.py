"""Whether Ray's own autoscaler runs, judged by the traces that it leaves in the GCS.

A trace does not say how old it is, so one that we have not seen before counts as fresh. Ray has
gone once none has changed for several turns of its loop.

The GCS discards a restarted v2 autoscaler's reports until their version passes the last one. If
that restart comes while we wait, Ray seems to have gone, and we take over. If it comes after we
took over, we go by how often the state is read, and may notice its end up to a minute late.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from heliostat_state.gcs.ray_reports import read_v1

# Ray's loop takes 5 s by default. One that is seen to be slower is waited for longer.
MIN_SILENCE_S = 20.0
MAX_SILENCE_S = 300.0
TURNS_OF_SILENCE = 3
# Ray's autoscaler reads the cluster's state once a turn, and so does the head's dashboard agent.
RAY_READS_PER_S = 0.2
READS_WINDOW_S = 30.0

_ADVICE = "stop it, or start the head with --no-monitor"
_RUNS = "Ray's own autoscaler ({}) has reported on this cluster lately; " + _ADVICE
_STARTED = "Ray's own autoscaler (v2) has been started on this cluster; " + _ADVICE
_READ_ONLY = "Ray's monitor runs without a config and scales nothing; " + _ADVICE


class Traces(NamedTuple):
    v2_mark: str = ""
    v2_started: bool = False
    """The key that a v2 monitor sets as it starts. We delete it when we take over."""
    v1_status: bytes = b""
    stored_version: int = 0
    """The GCS discards a report with a lower one, as that of a restarted v2 would be."""
    others_reads: int = 0
    """How often anyone but us has read the cluster's state."""
    epoch: int = 0


class Detection(NamedTuple):
    rival: str = ""
    warning: str = ""


@dataclass(slots=True)
class _Pulse:
    value: object = None
    changed_s: float | None = None
    gaps_s: deque[float] = field(default_factory=lambda: deque(maxlen=3))

    def see(self, value: object, now_s: float) -> bool:
        """Returns whether `value` is a sign of life."""
        is_sign, self.value = bool(value) and value != self.value, value
        if is_sign:
            if self.changed_s is not None and now_s - self.changed_s < MAX_SILENCE_S:
                self.gaps_s.append(now_s - self.changed_s)
            self.changed_s = now_s
        return is_sign

    def beats(self, now_s: float) -> bool:
        turns_s = TURNS_OF_SILENCE * max(self.gaps_s, default=0)
        silence_s = min(max(turns_s, MIN_SILENCE_S), MAX_SILENCE_S)
        return self.changed_s is not None and now_s - self.changed_s < silence_s


class _Reads(NamedTuple):
    time_s: float
    total: int

    def rate_since(self, earlier: "_Reads") -> float:
        return (self.total - earlier.total) / (self.time_s - earlier.time_s)


class RayAutoscalerDetector:
    def __init__(self) -> None:
        self._v1, self._v2, self._start = _Pulse(), _Pulse(), _Pulse()
        self._v1_is_read_only = False
        self._epoch = 0
        self._looked_s = 0.0
        self._window: _Reads | None = None
        self._usual_rate: float | None = None
        self._is_hidden = False

    def look(self, traces: Traces, now_s: float) -> Detection:
        if traces.epoch != self._epoch:
            # Silence while the GCS was away proves nothing.
            self._epoch, self._window = traces.epoch, None
            for pulse in (self._v1, self._v2, self._start):
                if pulse.beats(self._looked_s):
                    pulse.changed_s = now_s
        self._looked_s = now_s
        if self._v1.see(traces.v1_status, now_s):
            self._v1_is_read_only = read_v1(traces.v1_status).read_only
        if self._start.see(traces.v2_started, now_s):
            self._is_hidden, self._window = self._usual_rate is not None, None
            self._start.gaps_s.clear()
        if self._v2.see(traces.v2_mark, now_s) or not traces.stored_version:
            self._is_hidden = False
        self._follow_reads(_Reads(now_s, traces.others_reads))
        if self._v2.beats(now_s):
            return Detection(_RUNS.format("v2"))
        if self._is_hidden or self._start.beats(now_s):
            return Detection(_STARTED)
        if self._v1.beats(now_s):
            return (
                Detection(warning=_READ_ONLY)
                if self._v1_is_read_only
                else Detection(_RUNS.format("v1"))
            )
        return Detection()

    def _follow_reads(self, reads: _Reads) -> None:
        """A v2 whose reports are discarded shows only in how much more often the state is read."""
        if self._window is None or self._v2.beats(reads.time_s):
            self._window = reads
            if self._usual_rate is None and not self._start.value:
                self._usual_rate = RAY_READS_PER_S
        elif reads.time_s - self._window.time_s >= READS_WINDOW_S:
            rate, self._window = reads.rate_since(self._window), reads
            if self._is_hidden and self._usual_rate is not None:
                self._is_hidden = rate > self._usual_rate + RAY_READS_PER_S / 2
            else:
                self._usual_rate = rate
