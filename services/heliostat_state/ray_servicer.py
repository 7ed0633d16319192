"""Ray's own services: the autoscaler's, and as much of the rest as `ray status` needs."""

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1 import autoscaler_service_pb2_grpc, gcs_pb2, gcs_service_pb2_grpc
from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat.errors import RefusedError, UnavailableError
from heliostat_state import keys, validation
from heliostat_state.source import Source

# We always answer in the v2 form, whatever the cluster's own flag says.
_FIXED_VALUES = {keys.AUTOSCALER_V2: b"1", keys.V1_STATUS: None}
# The store also holds users' secrets, so nothing else is read on a caller's behalf.
_READABLE_KEYS = (keys.CLUSTER_METADATA, keys.AUTOSCALING_ERROR)


class AutoscalerStateServicer(autoscaler_service_pb2_grpc.AutoscalerStateServiceServicer):
    def __init__(self, source: Source) -> None:
        self._source = source

    async def GetClusterResourceState(
        self, request: ray_pb.GetClusterResourceStateRequest, context: object
    ) -> ray_pb.GetClusterResourceStateReply:
        return ray_pb.GetClusterResourceStateReply(cluster_resource_state=self._fresh_state())

    async def GetClusterStatus(
        self, request: ray_pb.GetClusterStatusRequest, context: object
    ) -> ray_pb.GetClusterStatusReply:
        return ray_pb.GetClusterStatusReply(
            autoscaling_state=self._source.autoscaling_state(),
            cluster_resource_state=self._fresh_state(),
        )

    async def ReportAutoscalingState(
        self, request: ray_pb.ReportAutoscalingStateRequest, context: object
    ) -> ray_pb.ReportAutoscalingStateReply:
        validation.check_report(request.autoscaling_state)
        await self._source.publish(request)
        return ray_pb.ReportAutoscalingStateReply()

    async def ReportClusterConfig(
        self, request: ray_pb.ReportClusterConfigRequest, context: object
    ) -> ray_pb.ReportClusterConfigReply:
        validation.check_config(request.cluster_config)
        await self._source.report_config(request)
        return ray_pb.ReportClusterConfigReply()

    async def RequestClusterResourceConstraint(
        self, request: ray_pb.RequestClusterResourceConstraintRequest, context: object
    ) -> ray_pb.RequestClusterResourceConstraintReply:
        validation.check_floor(request)
        await self._source.set_floor(request)
        return ray_pb.RequestClusterResourceConstraintReply()

    async def DrainNode(
        self, request: ray_pb.DrainNodeRequest, context: object
    ) -> ray_pb.DrainNodeReply:
        validation.check_drain(request)
        return await self._source.drain(request)

    async def ResizeRayletResourceInstances(
        self, request: ray_pb.ResizeRayletResourceInstancesRequest, context: object
    ) -> ray_pb.ResizeRayletResourceInstancesReply:
        validation.check_resize(request)
        return await self._source.resize(request)

    def _fresh_state(self) -> ray_pb.ClusterResourceState:
        # Ray's replies have no way to say that they are out of date.
        reading = self._source.reading()
        if reading.freshness != state_pb.FRESHNESS_FRESH:
            raise UnavailableError(f"there is no fresh snapshot: {reading.problem}")
        return self._source.state()


class NodeInfoServicer(gcs_service_pb2_grpc.NodeInfoGcsServiceServicer):
    def __init__(self, source: Source) -> None:
        self._source = source

    async def GetClusterId(
        self, request: gcs_pb2.GetClusterIdRequest, context: object
    ) -> gcs_pb2.GetClusterIdReply:
        reading = self._source.reading()
        if not reading.cluster_id:
            raise UnavailableError(f"the cluster's id is not known yet: {reading.problem}")
        return gcs_pb2.GetClusterIdReply(status=gcs_pb2.GcsStatus(), cluster_id=reading.cluster_id)


class KeyValueServicer(gcs_service_pb2_grpc.InternalKVGcsServiceServicer):
    def __init__(self, source: Source) -> None:
        self._source = source

    async def InternalKVGet(
        self, request: gcs_pb2.InternalKVGetRequest, context: object
    ) -> gcs_pb2.InternalKVGetReply:
        key = keys.Key(request.key, request.namespace)
        if key in _FIXED_VALUES:
            value = _FIXED_VALUES[key]
        elif key in _READABLE_KEYS:
            value = await self._source.read_key(key)
        else:
            raise RefusedError("this is not a GCS: it has only the keys that `ray status` reads")
        status = gcs_pb2.GcsStatus(code=keys.NOT_FOUND if value is None else 0)
        return gcs_pb2.InternalKVGetReply(status=status, value=value or b"")

    async def InternalKVPut(
        self, request: gcs_pb2.InternalKVPutRequest, context: object
    ) -> gcs_pb2.InternalKVPutReply:
        raise RefusedError("this is not a GCS: keys cannot be written through it")

    async def InternalKVDel(
        self, request: gcs_pb2.InternalKVDelRequest, context: object
    ) -> gcs_pb2.InternalKVDelReply:
        raise RefusedError("this is not a GCS: keys cannot be deleted through it")
