"""The model of Ray behind the GCS's own RPCs, for the real state service to poll."""

import grpc

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1 import autoscaler_service_pb2_grpc as autoscaler_grpc
from heliostat.api.ray.v1 import gcs_pb2
from heliostat.api.ray.v1 import gcs_service_pb2_grpc as gcs_grpc
from heliostat.errors import UnavailableError
from heliostat_sim.ray_autoscaler.gcs import ModelGcs
from heliostat_state.keys import NOT_FOUND
from tests.faults.actors import live_actors

ADDRESS = "gcs.invalid:6379"


class Gcs(
    autoscaler_grpc.AutoscalerStateServiceServicer,
    gcs_grpc.NodeInfoGcsServiceServicer,
    gcs_grpc.InternalKVGcsServiceServicer,
):
    def __init__(self, simulation, trace):
        self.outages = self.key_losses = 0
        self.before_drain = []
        """Called with the node, whether it is free to refuse, and the deadline or 0."""
        self._simulation = simulation
        self._trace = trace
        self._model = ModelGcs(simulation)
        self._keys = {}
        self._published = ray_pb.AutoscalingState()
        self._reads = 0
        self._known = None, 0.0, None

    def register(self, server):
        autoscaler_grpc.add_AutoscalerStateServiceServicer_to_server(self, server)
        gcs_grpc.add_NodeInfoGcsServiceServicer_to_server(self, server)
        gcs_grpc.add_InternalKVGcsServiceServicer_to_server(self, server)
        alive = grpc.unary_unary_rpc_method_handler(
            self.CheckAlive,
            gcs_pb2.CheckAliveRequest.FromString,
            gcs_pb2.CheckAliveReply.SerializeToString,
        )
        server.add_registered_method_handlers("ray.rpc.NodeInfoGcsService", {"CheckAlive": alive})
        for service, name in (
            ("ActorInfo", "GetAllActorInfo"),
            ("ActorInfo", "GetNamedActorInfo"),
            ("JobInfo", "GetAllJobInfo"),
            ("InternalKV", "InternalKVKeys"),
            ("PlacementGroupInfo", "GetPlacementGroup"),
            ("TaskInfo", "GetTaskEvents"),
        ):
            request, reply = (getattr(gcs_pb2, name + part) for part in ("Request", "Reply"))
            handler = grpc.unary_unary_rpc_method_handler(
                getattr(self, name), request.FromString, reply.SerializeToString
            )
            server.add_registered_method_handlers(f"ray.rpc.{service}GcsService", {name: handler})

    async def GetAllActorInfo(self, request, context):
        self._require_up()
        is_asked_for = request.filters.state == gcs_pb2.ActorTableData.ALIVE
        actors = list(live_actors(self._simulation.ray)) if is_asked_for else []
        return gcs_pb2.GetAllActorInfoReply(actor_table_data=actors, total=len(actors))

    async def GetNamedActorInfo(self, request, context):
        self._require_up()
        spread = {"scheduling_strategy": {"spread_scheduling_strategy": {}}}
        return gcs_pb2.GetNamedActorInfoReply(task_spec=spread)

    async def GetAllJobInfo(self, request, context):
        self._require_up()
        return gcs_pb2.GetAllJobInfoReply()

    async def GetPlacementGroup(self, request, context):
        self._require_up()
        return gcs_pb2.GetPlacementGroupReply()

    async def GetTaskEvents(self, request, context):
        self._require_up()
        return gcs_pb2.GetTaskEventsReply()

    def restart(self, keeps_keys):
        self._published, self._reads = ray_pb.AutoscalingState(), 0
        if not keeps_keys:
            self._keys.clear()
            self.key_losses += 1

    async def GetClusterId(self, request, context):
        self._require_up()
        return gcs_pb2.GetClusterIdReply(cluster_id=b"simulated")

    async def CheckAlive(self, request, context):
        self._require_up()
        return gcs_pb2.CheckAliveReply(ray_version="2.61.0")

    async def GetClusterStatus(self, request, context):
        self._require_up()
        ray, now_s = self._simulation.ray, self._simulation.now_s
        if self._known[0] != ray.version:
            data = self._model.get_cluster_resource_state()
            self._known = ray.version, now_s, ray_pb.GetClusterResourceStateReply.FromString(data)
        _, known_s, known = self._known
        reply = ray_pb.GetClusterStatusReply(
            autoscaling_state=self._published, cluster_resource_state=known.cluster_resource_state
        )
        self._reads += 1
        reply.cluster_resource_state.cluster_resource_state_version = self._reads
        for node in reply.cluster_resource_state.node_states:
            if node.status == ray_pb.IDLE:
                node.idle_duration_ms += int((now_s - known_s) * 1000)
        return reply

    async def ReportAutoscalingState(self, request, context):
        self._require_up()
        state = request.autoscaling_state
        if state.autoscaler_state_version >= self._published.autoscaler_state_version:
            self._published = state
        return ray_pb.ReportAutoscalingStateReply()

    async def DrainNode(self, request, context):
        self._require_up()
        ray = self._simulation.ray
        node = next((each for each in ray.nodes.values() if each.id == request.node_id.hex()), None)
        if node is None:
            return ray_pb.DrainNodeReply(is_accepted=True)
        if node.stopped or node.hidden:
            raise UnavailableError("the raylet cannot be reached")
        may_refuse = request.reason == ray_pb.DRAIN_NODE_REASON_IDLE_TERMINATION
        for call in self.before_drain:
            call(node, may_refuse, request.deadline_timestamp_ms / 1000)
        refusal = ray.drain(node.instance_id, preemption=not may_refuse)
        self._trace.note("drain refused" if refusal else "drain accepted", node.instance_id)
        return ray_pb.DrainNodeReply(is_accepted=not refusal, rejection_reason_message=refusal)

    async def InternalKVGet(self, request, context):
        self._require_up()
        value = self._keys.get((request.namespace, request.key))
        status = gcs_pb2.GcsStatus(code=NOT_FOUND if value is None else 0)
        return gcs_pb2.InternalKVGetReply(status=status, value=value)

    async def InternalKVKeys(self, request, context):
        self._require_up()
        names = (key for namespace, key in self._keys if namespace == request.namespace)
        return gcs_pb2.InternalKVKeysReply(
            results=[x for x in names if x.startswith(request.prefix)]
        )

    async def InternalKVPut(self, request, context):
        self._require_up()
        key = request.namespace, request.key
        added = key not in self._keys
        if added or request.overwrite:
            self._keys[key] = request.value
        return gcs_pb2.InternalKVPutReply(added=added)

    def _require_up(self):
        if self.outages:
            raise UnavailableError("the GCS is down")
