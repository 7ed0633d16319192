"""A hosted state service, as a caller sees it."""

import contextlib

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1 import autoscaler_service_pb2_grpc, gcs_pb2, gcs_service_pb2_grpc
from heliostat.api.state.v1 import holders_pb2, state_pb2_grpc
from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat.feeds.holders import list_holders
from heliostat_state.service import StateService
from tests.support.hosting import hosted
from tests.support.waiting import eventually

IDLE_TERMINATION = ray_pb.DRAIN_NODE_REASON_IDLE_TERMINATION
PREEMPTION = ray_pb.DRAIN_NODE_REASON_PREEMPTION


class Caller:
    def __init__(self, peer, service):
        self.service = service
        self.peer, self.address = peer, peer.address
        self.call = peer.call
        self.ours = state_pb2_grpc.StateServiceStub(peer.channel)
        self.rays = autoscaler_service_pb2_grpc.AutoscalerStateServiceStub(peer.channel)
        self.store = gcs_service_pb2_grpc.InternalKVGcsServiceStub(peer.channel)

    async def snapshot(self, **fields):
        request = state_pb.GetSnapshotRequest(**fields)
        return (await self.call(self.ours.GetSnapshot, request)).snapshot

    async def until(self, holds, what):
        async def probe():
            snapshot = await self.snapshot()
            return snapshot if holds(snapshot) else None

        return await eventually(probe, what)

    async def fresh(self):
        return await self.until(lambda s: s.freshness == state_pb.FRESHNESS_FRESH, "a snapshot")

    async def node(self, node_id):
        nodes = (await self.snapshot()).state.node_states
        return next((node for node in nodes if node.node_id == node_id), None)

    def watch(self, **fields):
        return self.ours.WatchSnapshot(state_pb.WatchSnapshotRequest(**fields), timeout=60)

    async def heartbeat(self, node_id, **fields):
        request = state_pb.HeartbeatRequest(node_id=node_id, **fields)
        return await self.call(self.ours.Heartbeat, request)

    async def summary(self):
        return (await self.call(self.ours.GetLoadSummary, state_pb.GetLoadSummaryRequest())).summary

    async def holders(self, **filters):
        return await list_holders(self.peer, **filters)

    async def usage(self, **fields):
        request = holders_pb2.GetUsageByOwnerRequest(**fields)
        return await self.call(self.ours.GetUsageByOwner, request)

    async def status(self):
        return await self.call(self.rays.GetClusterStatus, ray_pb.GetClusterStatusRequest())

    async def publish(self, node_type):
        """Publish one pending launch, with version 0 as the autoscaler does."""
        request = ray_pb.ReportAutoscalingStateRequest()
        request.autoscaling_state.pending_instance_requests.add(
            ray_node_type_name=node_type, count=1
        )
        await self.call(self.rays.ReportAutoscalingState, request)

    async def request_cpus(self, count, amount=1):
        request = ray_pb.RequestClusterResourceConstraintRequest()
        request.cluster_resource_constraint.resource_requests.add(
            request=ray_pb.ResourceRequest(resources_bundle={"CPU": amount}), count=count
        )
        await self.call(self.rays.RequestClusterResourceConstraint, request)

    async def drain(self, node_id, reason=IDLE_TERMINATION, **fields):
        request = ray_pb.DrainNodeRequest(node_id=node_id, reason=reason, **fields)
        return await self.call(self.rays.DrainNode, request)

    async def resize(self, node_id, resources):
        request = ray_pb.ResizeRayletResourceInstancesRequest(node_id=node_id, resources=resources)
        return await self.call(self.rays.ResizeRayletResourceInstances, request)

    async def key(self, name, namespace=b""):
        request = gcs_pb2.InternalKVGetRequest(key=name, namespace=namespace)
        return await self.call(self.store.InternalKVGet, request)


@contextlib.asynccontextmanager
async def state_service(gcs_address=None, security=None, **options):
    service = StateService(gcs_address, **options)
    async with hosted(lambda _: [service], security) as peer:
        yield Caller(peer, service)


def floor_of(snapshot):
    return [
        (dict(entry.request.resources_bundle), entry.count)
        for constraint in snapshot.state.cluster_resource_constraints
        for entry in constraint.resource_requests
    ]


def pending_types(autoscaling_state):
    return [each.ray_node_type_name for each in autoscaling_state.pending_instance_requests]
