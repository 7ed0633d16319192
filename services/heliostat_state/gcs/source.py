"""Answers reads from the mirror of a GCS, and passes writes on to it."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence

import structlog

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.state.v1 import drains_pb2, holders_pb2
from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat.errors import HeliostatError, RefusedError, UnavailableError
from heliostat_state import keys, validation
from heliostat_state.gcs.activity import read_activity
from heliostat_state.gcs.actor_list import list_nodes_with_actors
from heliostat_state.gcs.client import GcsClient
from heliostat_state.gcs.detect_ray_autoscaler import RayAutoscalerDetector, Traces
from heliostat_state.gcs.drains import DrainReader
from heliostat_state.gcs.driver_log import publish_lines
from heliostat_state.gcs.event_log import EventLog
from heliostat_state.gcs.holders.answers import Holders
from heliostat_state.gcs.placeholders.cleanup import PlaceholderCleanup
from heliostat_state.gcs.placeholders.groups import place_on
from heliostat_state.gcs.placeholders.visibility import hide_placeholders
from heliostat_state.gcs.poller import Poller
from heliostat_state.gcs.ray_reports import read_v1, v2_launches, v2_mark
from heliostat_state.gcs.shadowed_autoscaler import ShadowedAutoscaler
from heliostat_state.gcs.starting_actors import REFUSAL, StartingActors
from heliostat_state.gcs.tables import Tables
from heliostat_state.gcs.usage_tags import write_tags
from heliostat_state.source import SnapshotHeader, match_version
from heliostat_state.writer_lease import WriterLease

log = structlog.get_logger()

# A raylet answers first and tells the GCS afterwards, at worst in its report of each second.
SETTLE_TIMEOUT_S = 1.5


class GcsSource:
    kind = state_pb.SOURCE_GCS

    def __init__(self, client: GcsClient) -> None:
        self._client = client
        self._poller = Poller(client)
        self.version = self._poller.version
        self._drains = DrainReader(client, self._poller)
        self._publishing = asyncio.Lock()
        self._announced_epoch: int | None = None
        self._metrics_address = ""
        self._lease = WriterLease(client, lambda: self._poller.epoch)
        self._ray_detector = RayAutoscalerDetector()
        self._event_log = EventLog(client)
        self._shadowed_autoscaler = ShadowedAutoscaler()
        # Long lists have a connection of their own, so that no poll waits behind one.
        self._list_client = GcsClient(client.address, read_only=True)
        self._last_tables = Tables(self._list_client)
        self._holders = Holders(self._tables, self._poller)
        self._starting_actors = StartingActors(self._tables)

    async def run(self) -> None:
        async with self._client, self._list_client, asyncio.TaskGroup() as tasks:
            tasks.create_task(self._holders.run())
            if not self._client.read_only:
                tasks.create_task(PlaceholderCleanup(self._client, self._poller).run())
            await self._poller.run()

    def is_healthy(self) -> bool:
        return self._poller.is_healthy()

    async def refresh(self) -> None:
        await self._poller.poll()

    def is_alive(self) -> bool:
        return self._poller.is_alive()

    async def access(self, token: str) -> state_pb.GetGcsAccessResponse:
        if (wants_token := self._client.wants_token) is None:
            raise UnavailableError(f"the GCS at {self._client.address} has not answered yet")
        return state_pb.GetGcsAccessResponse(
            is_open=not wants_token and self._client.security.tls is None,
            wants_token=wants_token,
            takes_token=wants_token and bool(token) and await self._client.takes(token),
        )

    def reading(self) -> SnapshotHeader:
        return self._poller.reading()

    def state(self, node_ids: Collection[str] | None = None) -> ray_pb.ClusterResourceState:
        state = self._poller.mirror.state(node_ids)
        hide_placeholders(state)
        return state

    async def nodes_with_actors(
        self, request: state_pb.ListNodesWithActorsRequest
    ) -> state_pb.ListNodesWithActorsResponse:
        return await list_nodes_with_actors(self._tables(), self._poller.mirror, request)

    async def activity(self) -> state_pb.GetActivityResponse:
        return await read_activity(self._tables(), self._poller)

    async def holders(
        self, request: holders_pb2.ListHoldersRequest
    ) -> holders_pb2.ListHoldersResponse:
        return await self._holders.list_holders(request)

    async def usage_by_owner(
        self, request: holders_pb2.GetUsageByOwnerRequest
    ) -> holders_pb2.GetUsageByOwnerResponse:
        return await self._holders.usage_by_owner(request)

    async def job_totals(
        self, request: holders_pb2.ListJobTotalsRequest
    ) -> holders_pb2.ListJobTotalsResponse:
        return await self._holders.job_totals(request)

    def autoscaling_state(self) -> ray_pb.AutoscalingState:
        return self._poller.autoscaling_state

    def heartbeat_ages_s(self) -> Mapping[bytes, float]:
        return dict.fromkeys(
            map(bytes.fromhex, self._poller.mirror.positions), self.reading().age_s
        )

    def heartbeat(self, request: state_pb.HeartbeatRequest) -> state_pb.HeartbeatResponse:
        raise RefusedError(
            f"this service mirrors the GCS at {self._client.address}, so it takes no heartbeats"
        )

    async def publish(self, request: ray_pb.ReportAutoscalingStateRequest) -> None:
        async with self._publishing:
            # Not every time: news leads to a publish, so that would undo the polls' back-off.
            if not self._poller.is_in_touch:
                await self._poller.poll()
            match_version(request.autoscaling_state, self._poller.autoscaling_state)
            await self._client.send(self._client.autoscaler.ReportAutoscalingState, request)
            self._poller.note_published(request.autoscaling_state)
            if (epoch := self._poller.epoch) != self._announced_epoch:
                # Without this key, `ray status` does not look at what was published.
                await self._client.put(keys.AUTOSCALER_V2, b"1")
                if self._metrics_address:
                    await self.advertise_metrics(self._metrics_address)
                self._announced_epoch = epoch

    async def report_config(self, request: ray_pb.ReportClusterConfigRequest) -> None:
        await self._client.send(self._client.autoscaler.ReportClusterConfig, request)

    async def set_floor(self, request: ray_pb.RequestClusterResourceConstraintRequest) -> None:
        # Otherwise an earlier write to the key could be seen later, and win.
        await self._poller.poll(with_key=True)
        await self._client.send(self._client.autoscaler.RequestClusterResourceConstraint, request)
        self._poller.floor.prefer_constraint()
        await self._poller.poll()

    async def drain(self, request: ray_pb.DrainNodeRequest) -> ray_pb.DrainNodeReply:
        node = await self._look_up(request.node_id)
        if node.node_id.hex() in self._poller.mirror.heads:
            raise validation.head_refusal(node.node_id)
        if node.status == ray_pb.DEAD:
            return ray_pb.DrainNodeReply(is_accepted=True)
        if not node.total_resources:
            raise RefusedError(
                f"node {node.node_id.hex()} lists no resources yet, so it could be the head"
            )
        if _waits_for_work(request) and node.status != ray_pb.DRAINING:
            await place_on(self._client, node)
        if (
            request.reason == ray_pb.DRAIN_NODE_REASON_IDLE_TERMINATION
            and node.status != ray_pb.DRAINING
            and await self._starting_actors.are_on(node.node_id)
        ):
            return ray_pb.DrainNodeReply(is_accepted=False, rejection_reason_message=REFUSAL)
        reply = await self._client.send(self._client.autoscaler.DrainNode, request)
        log.info(
            "drain_forwarded",
            node_id=request.node_id.hex(),
            reason=ray_pb.DrainNodeReason.Name(request.reason),
            accepted=reply.is_accepted,
        )
        if reply.is_accepted:
            leaving = (ray_pb.DRAINING, ray_pb.DEAD)
            await self._settle(request.node_id, lambda now: now.status in leaving)
        return reply

    async def drains(self, node_ids: Collection[str]) -> drains_pb2.ListDrainsResponse:
        return await self._drains.read(node_ids)

    async def resize(
        self, request: ray_pb.ResizeRayletResourceInstancesRequest
    ) -> ray_pb.ResizeRayletResourceInstancesReply:
        if (await self._look_up(request.node_id)).status == ray_pb.DEAD:
            raise RefusedError(f"node {request.node_id.hex()} is dead")
        method = self._client.autoscaler.ResizeRayletResourceInstances
        reply = await self._client.send(method, request)

        def is_resized(node: ray_pb.NodeState) -> bool:
            return all(
                math.isclose(node.total_resources.get(name, 0), reply.total_resources.get(name, 0))
                for name in request.resources
            )

        await self._settle(request.node_id, is_resized)
        return reply

    async def read_key(self, key: keys.Key) -> bytes | None:
        return await self._client.get(key)

    async def advertise_metrics(self, address: str) -> None:
        self._metrics_address = address
        await self._client.put(keys.METRICS_ADDRESS, address.encode())

    async def write_usage_tags(self, tags: Mapping[str, str]) -> list[str]:
        return await write_tags(self._client, tags)

    async def tell_drivers(self, lines: Sequence[str]) -> None:
        mirror = self._poller.mirror
        heads = filter(None, map(mirror.node, mirror.heads))
        head = next((each for each in heads if each.status != ray_pb.DEAD), ray_pb.NodeState())
        try:
            await publish_lines(self._client, lines, head.node_ip_address)
        finally:
            if not self._client.read_only:
                await self._event_log.write(lines, mirror.header.cluster_session_name, head.node_id)

    async def claim(self, request: state_pb.ClaimClusterRequest) -> state_pb.ClaimClusterResponse:
        if request.release:
            return await self._lease.claim(request)
        traces = await self._traces()
        finding = self._ray_detector.look(traces, time.monotonic())
        if finding.rival:
            return state_pb.ClaimClusterResponse(rival=state_pb.RIVAL_RAY, detail=finding.rival)
        answer = await self._lease.claim(request)
        if answer.HasField("hold"):
            answer.warning = finding.warning
            # Otherwise our own next start would wait for them, and Ray's would go unnoticed.
            if traces.v2_started:
                await self._client.delete(keys.V2_STARTED)
            if traces.v1_status and not finding.warning:
                await self._client.delete(keys.V1_STATUS)
        return answer

    async def ray_launches(self) -> state_pb.GetRayLaunchesResponse:
        claim, traces = await self._lease.latest_record(), await self._traces()
        answer, mirror = state_pb.GetRayLaunchesResponse(), self._poller.mirror
        if v2_mark(self._poller.autoscaling_state):
            answer.CopyFrom(v2_launches(self._poller.autoscaling_state))
        elif traces.v1_status:
            answer.CopyFrom(read_v1(traces.v1_status).launches)
        has_id = any(each.instance_id for each in filter(None, map(mirror.node, mirror.heads)))
        answer.autoscaler_absence = self._shadowed_autoscaler.absence(
            traces, claim, time.monotonic(), head_has_instance_id=has_id
        )
        return answer

    def _tables(self) -> Tables:
        """Those of the cluster that is polled. Nothing is kept from a cluster that it replaced."""
        if self._list_client.cluster_id != self._client.cluster_id:
            self._list_client.cluster_id = self._client.cluster_id
            self._last_tables = Tables(self._list_client)
        return self._last_tables

    async def _traces(self) -> Traces:
        poller = self._poller
        if not poller.is_in_touch:
            await poller.poll()
        v2_started = bool(await self._client.get(keys.V2_STARTED))
        v1_status = await self._client.get(keys.V1_STATUS) or b""
        version = poller.autoscaling_state.autoscaler_state_version
        return Traces(
            poller.v2_mark, v2_started, v1_status, version, poller.others_reads, poller.epoch
        )

    async def _look_up(self, node_id: bytes) -> ray_pb.NodeState:
        await self._poller.poll()
        if (node := self._poller.mirror.node(node_id.hex())) is None:
            raise validation.unknown_node(node_id)
        return node

    async def _settle(self, node_id: bytes, shows: Callable[[ray_pb.NodeState], bool]) -> None:
        """Wait for the mirror to show a write. The write stands even if it never does."""
        with contextlib.suppress(TimeoutError, HeliostatError):
            async with asyncio.timeout(SETTLE_TIMEOUT_S):
                await self._poller.poll()
                async for _ in self.version.follow():
                    node = self._poller.mirror.node(node_id.hex())
                    if node is None or shows(node):
                        return


def _waits_for_work(request: ray_pb.DrainNodeRequest) -> bool:
    """Such a drain promises that the node's work can finish, however long that takes."""
    is_preemption = request.reason == ray_pb.DRAIN_NODE_REASON_PREEMPTION
    return is_preemption and not request.deadline_timestamp_ms
