"""For shadow mode: whether any autoscaler scales the cluster, be it Ray's or another Heliostat."""

from collections import deque

from heliostat_state.gcs.detect_ray_autoscaler import (
    MIN_SILENCE_S,
    RAY_READS_PER_S,
    READS_WINDOW_S,
    RayAutoscalerDetector,
    Traces,
)

# Added to the silence that `RayAutoscalerDetector` allows, so that one slow turn of Ray's loop
# raises no alarm.
GRACE_S = 10.0
# Above this rate, Ray's few reads cannot be told from the changes in other readers' pace.
_MAX_TELLING_READS_PER_S = 2.0

_NO_CONFIG = "Ray's monitor was started without an autoscaling config, so it only reports"


class ShadowedAutoscaler:
    def __init__(self) -> None:
        self._ray = RayAutoscalerDetector()
        self._epoch: int | None = None
        self._claim: bytes | None = None
        self._reported_s = self._expected_until_s = 0.0
        self._marks: tuple[str, bytes] = "", b""
        self._reads: deque[tuple[float, int]] = deque()
        # Until it is measured: Ray's autoscaler and the head's dashboard agent.
        self._rate_with_v2 = 2 * RAY_READS_PER_S

    def absence(
        self,
        traces: Traces,
        claim: bytes | None,
        now_s: float,
        *,
        head_has_instance_id: bool = True,
    ) -> str:
        """Why nothing scales the cluster, or "" if something does or it is too early to say.

        `claim` is the record that an active Heliostat keeps rewriting.
        """
        if traces.epoch != self._epoch:
            # We have just started, or the GCS was away. An autoscaler needs time to show itself.
            self._epoch, self._reported_s = traces.epoch, now_s
            self._expected_until_s = now_s + MIN_SILENCE_S
            self._reads.clear()
        finding = self._ray.look(traces, now_s)
        # Ray's v2 autoscaler cannot scale a cluster whose head lacks RAY_CLOUD_INSTANCE_ID.
        has_no_config = bool(finding.warning) or (traces.v2_started and not head_has_instance_id)
        reads_unheard = self._v2_still_reads(traces, now_s)
        if (marks := (traces.v2_mark, traces.v1_status)) != self._marks:
            self._marks, self._reported_s = marks, now_s
        if claim != self._claim:
            self._claim = claim
            self._expected_until_s = now_s + MIN_SILENCE_S
        if (finding.rival or reads_unheard) and not has_no_config:
            self._expected_until_s = max(self._expected_until_s, now_s)
        if now_s - self._expected_until_s < GRACE_S:
            return ""
        if has_no_config and (finding.rival or finding.warning):
            return _NO_CONFIG
        return "no other autoscaler is reporting"

    def _v2_still_reads(self, traces: Traces, now_s: float) -> bool:
        """The GCS discards the reports of a v2 that has restarted, but its reads still count."""
        self._reads.append((now_s, traces.others_reads))
        while len(self._reads) > 1 and now_s - self._reads[1][0] >= READS_WINDOW_S:
            self._reads.popleft()
        since_s, reads = self._reads[0]
        if not traces.v2_mark or now_s - since_s < READS_WINDOW_S - GRACE_S:
            return False
        rate = (traces.others_reads - reads) / (now_s - since_s)
        if traces.v2_mark != self._marks[0]:
            self._rate_with_v2 = rate
            return False
        is_silent = now_s - self._reported_s >= READS_WINDOW_S - 1
        is_the_same = abs(rate - self._rate_with_v2) < RAY_READS_PER_S / 2
        return is_silent and is_the_same and 0 < rate < _MAX_TELLING_READS_PER_S
