"""The relay's RPCs. They only exchange what is in memory, and so never wait for the hub."""

import time
from collections.abc import Callable

from heliostat.api.autoscaler.v1.autoscaler_pb2 import HubReporting, Status
from heliostat.api.hub.v1 import relay_pb2, relay_pb2_grpc
from heliostat.errors import InvalidInputError, UnavailableError
from heliostat.model.reason import duration
from heliostat.wire.report_limits import MAX_EXPLANATIONS_BYTES, MAX_SAVINGS_BYTES, MAX_STATUS_BYTES
from heliostat.wire.times import checked_seconds

# Three of the autoscaler's longest pauses.
STALE_AFTER_S = 60.0


class Relay(relay_pb2_grpc.HubRelayServiceServicer):
    def __init__(self, address: str, on_news: Callable[[], None]) -> None:
        """`on_news` is called when the cluster's identity or health changes."""
        self.reporting = HubReporting(address=_encodable(address))
        self.default_policy: str | None = None
        self.pushed = relay_pb2.RecordStatusRequest()
        self._pushed_s = time.monotonic()
        self._on_news = on_news

    def show_problem(self, problem: str) -> None:
        self.reporting.problem = _encodable(problem)

    def is_stopped(self, uid: str) -> bool:
        """Whether that RayCluster is suspended or gone. One that was never found has no uid."""
        is_recent = time.monotonic() - self._pushed_s <= STALE_AFTER_S
        return is_recent and self.pushed.cluster_stopped and self.pushed.cluster.uid in ("", uid)

    def status(self) -> Status:
        status, silent_s = Status(), time.monotonic() - self._pushed_s
        status.CopyFrom(self.pushed.status)
        if not self.pushed.HasField("status") or silent_s > STALE_AFTER_S:
            status.healthy = False
            status.problem = (
                f"no autoscaler service has given its status for {duration(silent_s)}, so the "
                "cluster may not be scaling"
            )
        return status

    async def RecordStatus(
        self, request: relay_pb2.RecordStatusRequest, context: object
    ) -> relay_pb2.RecordStatusResponse:
        if not request.HasField("status"):
            raise InvalidInputError("status is required")
        limits = {"cluster": 8 * 2**10, "status": MAX_STATUS_BYTES, "savings": MAX_SAVINGS_BYTES}
        for field, most in limits.items():
            if getattr(request, field).ByteSize() > most:
                raise InvalidInputError(f"{field} is larger than {most // 2**10} KiB")
        if request.explanations.ByteSize() > MAX_EXPLANATIONS_BYTES:
            request.ClearField("explanations")
        since_s = checked_seconds(request.since_time, "since_time")
        # Otherwise all later time would be charged to the cluster before this one.
        if since_s > time.time():
            request.since_time.FromMicroseconds(round(time.time() * 1e6))
        before, self.pushed, self._pushed_s = self.pushed, request, time.monotonic()
        if _news_in(request) != _news_in(before):
            self._on_news()
        return relay_pb2.RecordStatusResponse(hub=self.reporting)

    async def GetDefaultPolicy(
        self, request: relay_pb2.GetDefaultPolicyRequest, context: object
    ) -> relay_pb2.GetDefaultPolicyResponse:
        if self.default_policy is None:
            cause = f": {self.reporting.problem}" if self.reporting.problem else ""
            raise UnavailableError(f"the hub has not answered yet{cause}")
        return relay_pb2.GetDefaultPolicyResponse(
            policy=self.default_policy, hub_address=self.reporting.address
        )


def _news_in(pushed: relay_pb2.RecordStatusRequest) -> object:
    return pushed.cluster, pushed.status.healthy, pushed.cluster_stopped


def _encodable(text: str) -> str:
    """A variable or a file's name can hold bytes that are not UTF-8, which protobuf refuses."""
    return text.encode(errors="backslashreplace").decode()
