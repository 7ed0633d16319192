"""What the servicers need from the place that snapshots come from."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.state.v1 import drains_pb2, holders_pb2
from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat.notify import Version
from heliostat_state.keys import Key

# A loop that has not turned for this long is stuck. No wait inside one is half as long.
STALL_S = 30.0


class SnapshotHeader(NamedTuple):
    """All about a snapshot but its content."""

    freshness: state_pb.Freshness.ValueType
    cluster_id: bytes
    observe_time_s: float = 0.0
    age_s: float = 0.0
    problem: str = ""
    ray_version: str = ""


class Source(Protocol):
    """Requests have passed the form checks in `validation` before they get here."""

    kind: state_pb.Source.ValueType
    version: Version
    """It is advanced with the ids, in hex, of the nodes that have changed."""

    async def run(self) -> None: ...

    def is_healthy(self) -> bool: ...

    async def refresh(self) -> None:
        """Return once the content is no older than this call."""

    def is_alive(self) -> bool: ...

    async def access(self, token: str) -> state_pb.GetGcsAccessResponse: ...

    def reading(self) -> SnapshotHeader: ...

    def state(self, node_ids: Collection[str] | None = None) -> ray_pb.ClusterResourceState:
        """A copy of the content, with those of these nodes that are listed, or else with all."""

    async def nodes_with_actors(
        self, request: state_pb.ListNodesWithActorsRequest
    ) -> state_pb.ListNodesWithActorsResponse: ...

    async def activity(self) -> state_pb.GetActivityResponse: ...

    async def holders(
        self, request: holders_pb2.ListHoldersRequest
    ) -> holders_pb2.ListHoldersResponse: ...

    async def usage_by_owner(
        self, request: holders_pb2.GetUsageByOwnerRequest
    ) -> holders_pb2.GetUsageByOwnerResponse: ...

    async def job_totals(
        self, request: holders_pb2.ListJobTotalsRequest
    ) -> holders_pb2.ListJobTotalsResponse: ...

    def autoscaling_state(self) -> ray_pb.AutoscalingState: ...

    def heartbeat_ages_s(self) -> Mapping[bytes, float]:
        """The time since each live node was heard from."""

    def heartbeat(self, request: state_pb.HeartbeatRequest) -> state_pb.HeartbeatResponse: ...

    async def publish(self, request: ray_pb.ReportAutoscalingStateRequest) -> None: ...

    async def report_config(self, request: ray_pb.ReportClusterConfigRequest) -> None: ...

    async def set_floor(self, request: ray_pb.RequestClusterResourceConstraintRequest) -> None: ...

    async def drain(self, request: ray_pb.DrainNodeRequest) -> ray_pb.DrainNodeReply: ...

    async def drains(self, node_ids: Collection[str]) -> drains_pb2.ListDrainsResponse: ...

    async def resize(
        self, request: ray_pb.ResizeRayletResourceInstancesRequest
    ) -> ray_pb.ResizeRayletResourceInstancesReply: ...

    async def read_key(self, key: Key) -> bytes | None: ...

    async def advertise_metrics(self, address: str) -> None: ...

    async def write_usage_tags(self, tags: Mapping[str, str]) -> list[str]: ...

    async def tell_drivers(self, lines: Sequence[str]) -> None: ...

    async def claim(
        self, request: state_pb.ClaimClusterRequest
    ) -> state_pb.ClaimClusterResponse: ...

    async def ray_launches(self) -> state_pb.GetRayLaunchesResponse: ...


def match_version(state: ray_pb.AutoscalingState, stored: ray_pb.AutoscalingState) -> None:
    """Make `state` as new as `stored`, since a GCS discards an older one without a word.

    An equal version is taken. A higher one would hide the reports of Ray's own autoscaler.
    """
    versions = state.autoscaler_state_version, stored.autoscaler_state_version
    state.autoscaler_state_version = max(versions)
