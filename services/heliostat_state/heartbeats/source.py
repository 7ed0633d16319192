"""Stands in for a GCS: gives the table of nodes a clock, and keeps what callers write.

All of it is in memory, so a restart forgets the nodes, their drains and `request_resources`.
"""

import asyncio
import hashlib
import time
from collections.abc import Collection, Mapping, Sequence

import structlog

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.state.v1 import drains_pb2, holders_pb2
from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat.errors import InvalidInputError, RefusedError
from heliostat.notify import Version
from heliostat.wire.times import duration
from heliostat_state import keys
from heliostat_state.gcs.detect_ray_autoscaler import Traces
from heliostat_state.gcs.ray_reports import v2_launches
from heliostat_state.gcs.shadowed_autoscaler import ShadowedAutoscaler
from heliostat_state.heartbeats.node_table import DrainRequest, NodeTable
from heliostat_state.heartbeats.render import SESSION_NAME, render
from heliostat_state.heartbeats.report import read_report
from heliostat_state.node_drain import node_drain
from heliostat_state.source import STALL_S, SnapshotHeader, match_version
from heliostat_state.writer_lease import MemoryStore, WriterLease

log = structlog.get_logger()

# Fixed, because the nodes are the same cluster after this service restarts.
CLUSTER_ID = hashlib.sha224(SESSION_NAME.encode()).digest()
MAX_TIMEOUT_S = 86_400


class HeartbeatSource:
    kind = state_pb.SOURCE_HEARTBEATS

    def __init__(self, timeout_s: float) -> None:
        if not 0 < timeout_s <= MAX_TIMEOUT_S:
            raise InvalidInputError(
                f"the heartbeat timeout is {timeout_s} s; it must be above 0 and at most a day"
            )
        self.version = Version()
        self._table = NodeTable(timeout_s)
        self._state_version = 0
        self._floor: list[ray_pb.ClusterResourceConstraint] = []
        self._autoscaling_state = ray_pb.AutoscalingState()
        self._lease = WriterLease(MemoryStore())
        self._shadowed_autoscaler = ShadowedAutoscaler()
        self._turned_s = time.monotonic()

    async def run(self) -> None:
        while True:
            now_s = self._turned_s = time.monotonic()
            for member in self._table.prune(now_s):
                log.info(
                    "node_pruned",
                    node_id=member.report.node_id.hex(),
                    ip=member.report.ip,
                    drained=member.drain_delivered,
                )
            self._announce_changes()
            await asyncio.sleep(min(self._table.next_prune_s(now_s) - now_s, STALL_S / 3))

    def is_healthy(self) -> bool:
        return time.monotonic() - self._turned_s < STALL_S

    async def refresh(self) -> None:
        """Each heartbeat is taken in as it arrives, so there is nothing to read."""

    is_alive = is_healthy

    async def access(self, token: str) -> state_pb.GetGcsAccessResponse:
        return state_pb.GetGcsAccessResponse()

    def reading(self) -> SnapshotHeader:
        if not self._table.changes:
            problem = "no node has sent a heartbeat yet"
            return SnapshotHeader(state_pb.FRESHNESS_NO_DATA, CLUSTER_ID, problem=problem)
        # Silent nodes are pruned, so what is left always holds as of now.
        return SnapshotHeader(state_pb.FRESHNESS_FRESH, CLUSTER_ID, time.time())

    def state(self, node_ids: Collection[str] | None = None) -> ray_pb.ClusterResourceState:
        state = render(self._table, node_ids, time.monotonic())
        state.cluster_resource_state_version = self._state_version
        state.cluster_resource_constraints.extend(self._floor)
        return state

    async def nodes_with_actors(
        self, request: state_pb.ListNodesWithActorsRequest
    ) -> state_pb.ListNodesWithActorsResponse:
        raise RefusedError("only a GCS knows where actors run")

    async def activity(self) -> state_pb.GetActivityResponse:
        raise RefusedError("only a GCS knows of drivers and actors")

    async def holders(
        self, request: holders_pb2.ListHoldersRequest
    ) -> holders_pb2.ListHoldersResponse:
        raise RefusedError("only a GCS knows of jobs, actors and tasks")

    async def usage_by_owner(
        self, request: holders_pb2.GetUsageByOwnerRequest
    ) -> holders_pb2.GetUsageByOwnerResponse:
        raise RefusedError("only a GCS knows of jobs, actors and tasks")

    async def job_totals(
        self, request: holders_pb2.ListJobTotalsRequest
    ) -> holders_pb2.ListJobTotalsResponse:
        raise RefusedError("only a GCS knows of jobs, actors and tasks")

    def autoscaling_state(self) -> ray_pb.AutoscalingState:
        return self._autoscaling_state

    def heartbeat_ages_s(self) -> Mapping[bytes, float]:
        now_s = time.monotonic()
        return {node_id: now_s - member.heard_s for node_id, member in self._table.live.items()}

    def heartbeat(self, request: state_pb.HeartbeatRequest) -> state_pb.HeartbeatResponse:
        report = read_report(request)
        drain = self._table.hear(report, time.monotonic())
        self._announce_changes()
        response = state_pb.HeartbeatResponse(
            node_id=report.node_id, timeout=duration(self._table.timeout_s)
        )
        if drain is not None:
            response.drain.reason = (
                ray_pb.DRAIN_NODE_REASON_PREEMPTION
                if drain.is_preemption
                else ray_pb.DRAIN_NODE_REASON_IDLE_TERMINATION
            )
            response.drain.message = drain.message
            if drain.deadline_ms:
                response.drain.deadline.FromMilliseconds(drain.deadline_ms)
        return response

    async def publish(self, request: ray_pb.ReportAutoscalingStateRequest) -> None:
        match_version(request.autoscaling_state, self._autoscaling_state)
        self._autoscaling_state = request.autoscaling_state

    async def report_config(self, request: ray_pb.ReportClusterConfigRequest) -> None:
        """Only Ray's libraries read the config, and they read it from a GCS."""

    async def set_floor(self, request: ray_pb.RequestClusterResourceConstraintRequest) -> None:
        if (floor := [request.cluster_resource_constraint]) != self._floor:
            self._floor = floor
            self._announce()

    async def drain(self, request: ray_pb.DrainNodeRequest) -> ray_pb.DrainNodeReply:
        is_preemption = request.reason == ray_pb.DRAIN_NODE_REASON_PREEMPTION
        drain = DrainRequest(is_preemption, request.reason_message, request.deadline_timestamp_ms)
        refusal = self._table.drain(request.node_id, drain)
        self._announce_changes()
        return ray_pb.DrainNodeReply(is_accepted=not refusal, rejection_reason_message=refusal)

    async def drains(self, node_ids: Collection[str]) -> drains_pb2.ListDrainsResponse:
        wanted = set(node_ids)
        return drains_pb2.ListDrainsResponse(
            drains=[
                node_drain(key, each.drain.message, deadline_ms=each.drain.deadline_ms)
                for key, each in (*self._table.live.items(), *self._table.dead.items())
                if each.drain and key.hex() in wanted
            ]
        )

    async def resize(
        self, request: ray_pb.ResizeRayletResourceInstancesRequest
    ) -> ray_pb.ResizeRayletResourceInstancesReply:
        raise RefusedError("resizing needs a GCS; here a node's heartbeats set its totals")

    async def read_key(self, key: keys.Key) -> bytes | None:
        # `ray status` needs metadata, and compares versions only if that is not empty.
        return b"{}" if key == keys.CLUSTER_METADATA else None

    async def advertise_metrics(self, address: str) -> None:
        """Without a GCS there is no service discovery to tell."""

    async def write_usage_tags(self, tags: Mapping[str, str]) -> list[str]:
        raise RefusedError("there is no GCS to write usage tags to; give --gcs-address")

    async def tell_drivers(self, lines: Sequence[str]) -> None:
        """Without a GCS there are no drivers."""

    async def claim(self, request: state_pb.ClaimClusterRequest) -> state_pb.ClaimClusterResponse:
        return await self._lease.claim(request)

    async def ray_launches(self) -> state_pb.GetRayLaunchesResponse:
        answer, claim = v2_launches(self._autoscaling_state), await self._lease.latest_record()
        answer.autoscaler_absence = self._shadowed_autoscaler.absence(
            Traces(v2_mark=answer.version), claim, time.monotonic()
        )
        return answer

    def _announce_changes(self) -> None:
        if self._table.unannounced:
            self._announce()

    def _announce(self) -> None:
        changed, self._table.unannounced = self._table.unannounced, []
        self._state_version += 1
        self.version.advance(changed)
