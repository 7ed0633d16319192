"""A small stand-in for a GCS, for what a real one cannot be made to do on demand.

These were tested only here, and not on real Ray: a state over 4 MiB, lists too long for one reply,
a hanging GCS, polling back-off, a v1 autoscaler that scales, token files, and label selectors in
the `request_resources` key.
"""

import asyncio
import contextlib
import json
import os

import grpc

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1 import autoscaler_service_pb2_grpc, gcs_pb2, gcs_service_pb2_grpc
from heliostat.api.ray.v1.gcs_pb2 import TaskStateUpdate
from heliostat.model.resources import HEAD_RESOURCE
from tests.support.waiting import eventually

HEAD, WORKER = b"h" * 28, b"w" * 28


def node(node_id, status=ray_pb.RUNNING, **resources):
    return ray_pb.NodeState(
        node_id=node_id, status=status, total_resources=resources, available_resources=resources
    )


def v1_status(node_type, time_s, **report):
    empty = {"active_nodes": {node_type: 1}, "pending_nodes": [], "pending_launches": {}}
    return json.dumps({"time": time_s, "autoscaler_report": empty | report}).encode()


def want_cpus(gcs, count):
    gcs.state.ClearField("pending_resource_requests")
    gcs.state.pending_resource_requests.add(count=count).request.resources_bundle["CPU"] = 4


class StandInGcs(autoscaler_service_pb2_grpc.AutoscalerStateServiceServicer):
    def __init__(self):
        self.address = None
        self.cluster_id = os.urandom(28)
        self.state = ray_pb.ClusterResourceState(
            node_states=[node(HEAD, **{HEAD_RESOURCE: 1}), node(WORKER, CPU=2)]
        )
        self.autoscaling_state = ray_pb.AutoscalingState()
        self.store = {}
        self.writes = []
        self.polls = 0
        self.token = None
        self.ray_version = "2.47.1"
        self.like_ray_2_47 = False
        self.drain_failure = None
        self.drains = {}
        """The accepted requests, by node id."""
        self.node_table_reads = 0
        self.jobs, self.actors, self.tasks = [], [], []
        """`tests.state.work` fills these, and `groups`."""
        self.dropped_tasks = 0
        self.list_requests = []
        self.list_delay_s = 0
        self.failing = set()
        """The names of those of its lists that it refuses to give."""
        self.creations = {}
        """The calls that created the actors, by the actors' names."""
        self.groups = {}
        """The placement groups that have not been removed, by id."""
        self.place_groups_on = None
        """A node id that overrides a group's target. With an unknown one, groups stay pending."""
        self.poll_delay_s = 0
        self.answering = asyncio.Event()
        self.answering.set()

    def restart(self, *, keeping_storage):
        self.state.cluster_resource_state_version = 0
        self.state.ClearField("cluster_resource_constraints")
        self.autoscaling_state = ray_pb.AutoscalingState()
        if not keeping_storage:
            self.cluster_id, self.store = os.urandom(28), {}

    async def polled(self):
        """Return once the service has taken in a poll that began after this call."""
        goal = self.polls + 2
        await eventually(lambda: self.polls >= goal, "two more polls")

    async def _admit(self, context):
        await self.answering.wait()
        headers = dict(context.invocation_metadata())
        if self.token and headers.get("authorization") != f"Bearer {self.token}":
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "InvalidAuthToken: refused")
        if headers.get("ray_cluster_id", self.cluster_id.hex()) != self.cluster_id.hex():
            if self.like_ray_2_47:
                await _abort_as_ray(context, "AuthError", "WrongClusterID")
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "WrongClusterID: refused")

    async def GetClusterId(self, request, context):
        await self._admit(context)
        return gcs_pb2.GetClusterIdReply(cluster_id=self.cluster_id)

    async def CheckAlive(self, request, context):
        await self._admit(context)
        return gcs_pb2.CheckAliveReply(ray_version=self.ray_version).SerializeToString()

    async def InternalKVGet(self, request, context):
        await self._admit(context)
        if (value := self.store.get((request.key, request.namespace))) is None:
            return gcs_pb2.InternalKVGetReply(status=gcs_pb2.GcsStatus(code=17))
        return gcs_pb2.InternalKVGetReply(value=value)

    async def InternalKVKeys(self, request, context):
        await self._admit(context)
        asked = gcs_pb2.InternalKVKeysRequest.FromString(request)
        found = [k for k, ns in self.store if ns == asked.namespace and k.startswith(asked.prefix)]
        return gcs_pb2.InternalKVKeysReply(results=found).SerializeToString()

    async def InternalKVPut(self, request, context):
        await self._write(request, context)
        added = (request.key, request.namespace) not in self.store
        if added or request.overwrite:
            self.store[request.key, request.namespace] = request.value
        return gcs_pb2.InternalKVPutReply(added=added)

    async def InternalKVDel(self, request, context):
        await self._write(request, context)
        self.store.pop((request.key, request.namespace), None)
        return gcs_pb2.InternalKVDelReply()

    async def GetClusterStatus(self, request, context):
        await self._admit(context)
        await asyncio.sleep(self.poll_delay_s)
        self.polls += 1
        self.state.cluster_resource_state_version += 1
        return ray_pb.GetClusterStatusReply(
            autoscaling_state=self.autoscaling_state, cluster_resource_state=self.state
        )

    async def ReportAutoscalingState(self, request, context):
        await self._write(request, context)
        state = request.autoscaling_state
        if state.autoscaler_state_version >= self.autoscaling_state.autoscaler_state_version:
            self.autoscaling_state = state
        return ray_pb.ReportAutoscalingStateReply()

    async def ReportClusterConfig(self, request, context):
        await self._write(request, context)
        return ray_pb.ReportClusterConfigReply()

    async def RequestClusterResourceConstraint(self, request, context):
        await self._write(request, context)
        self.state.ClearField("cluster_resource_constraints")
        self.state.cluster_resource_constraints.append(request.cluster_resource_constraint)
        return ray_pb.RequestClusterResourceConstraintReply()

    async def DrainNode(self, request, context):
        await self._write(request, context)
        if self.drain_failure:
            await _abort_as_ray(context, *self.drain_failure)
        for each in self.state.node_states:
            if each.node_id == request.node_id:
                each.status = ray_pb.DRAINING
                self.drains[each.node_id] = request
        return ray_pb.DrainNodeReply(is_accepted=True)

    async def GetDrainingNodes(self, request, context):
        await self._admit(context)
        nodes = [
            {"node_id": key, "draining_deadline_timestamp_ms": each.deadline_timestamp_ms}
            for key, each in self.drains.items()
        ]
        return gcs_pb2.GetDrainingNodesReply(draining_nodes=nodes).SerializeToString()

    async def GetAllNodeInfo(self, request, context):
        await self._admit(context)
        self.node_table_reads += 1
        reply = gcs_pb2.GetAllNodeInfoReply()
        for each in self.state.node_states:
            info = reply.node_info_list.add(node_id=each.node_id)
            if each.status == ray_pb.DEAD:
                info.state, death = info.DEAD, info.death_info
                death.reason, death.reason_message = death.UNEXPECTED_TERMINATION, "no heartbeats"
                if drain := self.drains.get(each.node_id):
                    death.reason = death.AUTOSCALER_DRAIN_PREEMPTED
                    death.reason_message = drain.reason_message
        return reply.SerializeToString()

    async def ResizeRayletResourceInstances(self, request, context):
        await self._write(request, context)
        if self.like_ray_2_47:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "")
        (found,) = [each for each in self.state.node_states if each.node_id == request.node_id]
        for name, amount in request.resources.items():
            found.available_resources[name] += amount - found.total_resources[name]
            found.total_resources[name] = amount
        return ray_pb.ResizeRayletResourceInstancesReply(total_resources=found.total_resources)

    async def GetAllJobInfo(self, request, context):
        await self._list("jobs", request, context)
        jobs = gcs_pb2.GetAllJobInfoReply(job_info_list=self.jobs).job_info_list
        if name := request.job_or_submission_id:
            jobs = [
                job
                for job in jobs
                if name in (job.job_id.hex(), job.config.metadata.get("job_submission_id"))
            ]
        return gcs_pb2.GetAllJobInfoReply(job_info_list=jobs[: request.limit or None])

    async def GetAllWorkerInfo(self, request, context):
        await self._list("workers", request, context)
        assert request.filters.is_alive
        reply = gcs_pb2.GetAllWorkerInfoReply()
        for actor in self.actors:
            reply.worker_table_data.add(worker_address=actor.address)
        for job in (each for each in self.jobs if not each.is_dead):
            address = {
                "node_id": job.driver_address.node_id,
                "worker_id": job.job_id + b"\xff" * 24,
            }
            reply.worker_table_data.add(worker_address=address, worker_type=gcs_pb2.DRIVER)
        del reply.worker_table_data[request.limit :]
        return reply

    async def GetAllActorInfo(self, request, context):
        is_alive = request.filters.state == gcs_pb2.ActorTableData.ALIVE
        await self._list("actors", request, context)
        if is_alive and "live actors" in self.failing:
            await context.abort(grpc.StatusCode.INTERNAL, "no live actors today")
        wanted = request.filters
        actors = [each for each in self.actors if each.state == wanted.state]
        if wanted.HasField("job_id"):
            assert len(wanted.job_id) == 4, "a GCS would abort"
            actors = [each for each in actors if each.job_id == wanted.job_id]
        return gcs_pb2.GetAllActorInfoReply(
            actor_table_data=actors[: request.limit or None],
            total=len(self.actors),
            num_filtered=len(self.actors) - len(actors),
        )

    async def GetTaskEvents(self, request, context):
        await self._list("tasks", request, context)
        tasks = [each for each in reversed(self.tasks) if _passes(each, request.filters)]
        tasks.sort(key=lambda each: TaskStateUpdate.FINISHED not in each.state_updates.state_ts_ns)
        listed = tasks[: request.limit or None]
        return gcs_pb2.GetTaskEventsReply(
            events_by_task=listed,
            num_total_stored=len(self.tasks),
            num_truncated=len(tasks) - len(listed),
            num_status_task_events_dropped=self.dropped_tasks + len(tasks) - len(listed),
        )

    async def GetNamedActorInfo(self, request, context):
        await self._admit(context)
        if request.name not in self.creations:
            return gcs_pb2.GetNamedActorInfoReply(status=gcs_pb2.GcsStatus(code=17))
        return gcs_pb2.GetNamedActorInfoReply(task_spec=self.creations[request.name])

    async def CreatePlacementGroup(self, request, context):
        await self._write(request, context)
        spec = request.placement_group_spec
        group = ray_pb.PlacementGroupTableData(bundles=spec.bundles)
        group_id, target = spec.placement_group_id, self.place_groups_on or spec.soft_target_node_id
        self.groups[group_id] = group
        host = next((each for each in self.state.node_states if each.node_id == target), None)
        if host is None:
            self.state.pending_gang_resource_requests.add(
                details=f"{group_id.hex()}:STRICT_PACK|PENDING"
            )
        else:
            group.state, group.bundles[0].node_id = group.CREATED, target
            _reserve(host, group_id.hex(), spec.bundles[0].unit_resources)
        return gcs_pb2.CreatePlacementGroupReply()

    async def GetPlacementGroup(self, request, context):
        await self._list("groups", request, context)
        assert len(request.placement_group_id) == 18, "a GCS would abort"
        group = self.groups.get(request.placement_group_id)
        return gcs_pb2.GetPlacementGroupReply(placement_group_table_data=group)

    async def RemovePlacementGroup(self, request, context):
        await self._write(request, context)
        group_id, gangs = request.placement_group_id, self.state.pending_gang_resource_requests
        for gang in [each for each in gangs if each.details.startswith(group_id.hex())]:
            gangs.remove(gang)
        group = self.groups.pop(group_id, None)
        for each in self.state.node_states:
            if f"_PG_{group_id.hex()}" in each.dynamic_labels:
                _release(each, group_id.hex(), group.bundles[0].unit_resources)
        return gcs_pb2.RemovePlacementGroupReply()

    async def _write(self, request, context):
        await self._admit(context)
        self.writes.append(request)

    async def _list(self, name, request, context):
        await self._admit(context)
        self.list_requests.append(request)
        await asyncio.sleep(self.list_delay_s)
        if name in self.failing:
            await context.abort(grpc.StatusCode.INTERNAL, f"no {name} today")


def _passes(task, filters):
    info, reached = task.task_info, task.state_updates.state_ts_ns
    state = TaskStateUpdate.TaskStatus.Name(max(reached, default=TaskStateUpdate.NIL))
    compared = [
        *((x.predicate, x.job_id, info.job_id) for x in filters.job_filters),
        *((x.predicate, x.actor_id, info.actor_id or b"\xff" * 16) for x in filters.actor_filters),
        *((x.predicate, x.state, state) for x in filters.state_filters),
    ]
    return all((asked == found) == (how == gcs_pb2.EQUAL) for how, asked, found in compared)


def _reserve(host, group, resources):
    """The names and the wording are those of Ray 2.61."""
    host.dynamic_labels[f"_PG_{group}"] = ""
    for name, amount in resources.items():
        host.available_resources[name] -= amount
        host.node_activity.append(f"Resource: {name} currently in use.")
    for name, amount in {**resources, "bundle": 1000}.items():
        for added in (f"{name}_group_{group}", f"{name}_group_0_{group}"):
            host.total_resources[added] = host.available_resources[added] = amount


def _release(host, group, resources):
    for name, amount in resources.items():
        host.available_resources[name] += amount
        host.node_activity.remove(f"Resource: {name} currently in use.")
    for names in (host.total_resources, host.available_resources, host.dynamic_labels):
        for name in [each for each in names if each.endswith(group)]:
            del names[name]


async def _abort_as_ray(context, details, reason):
    trailer = (("grpc-status-details-bin", reason.encode()),)
    await context.abort(grpc.StatusCode.ABORTED, details, trailer)


@contextlib.asynccontextmanager
async def stand_in_gcs(port=0):
    gcs, server = StandInGcs(), grpc.aio.server()
    autoscaler_service_pb2_grpc.add_AutoscalerStateServiceServicer_to_server(gcs, server)
    gcs_service_pb2_grpc.add_NodeInfoGcsServiceServicer_to_server(gcs, server)
    gcs_service_pb2_grpc.add_InternalKVGcsServiceServicer_to_server(gcs, server)
    gcs_service_pb2_grpc.add_TaskInfoGcsServiceServicer_to_server(gcs, server)
    gcs_service_pb2_grpc.add_JobInfoGcsServiceServicer_to_server(gcs, server)
    gcs_service_pb2_grpc.add_ActorInfoGcsServiceServicer_to_server(gcs, server)
    gcs_service_pb2_grpc.add_PlacementGroupInfoGcsServiceServicer_to_server(gcs, server)
    gcs_service_pb2_grpc.add_WorkerInfoGcsServiceServicer_to_server(gcs, server)
    for service, name in (
        ("NodeInfo", "CheckAlive"),
        ("NodeInfo", "GetAllNodeInfo"),
        ("NodeResourceInfo", "GetDrainingNodes"),
        ("InternalKV", "InternalKVKeys"),
    ):
        extra = {name: grpc.unary_unary_rpc_method_handler(getattr(gcs, name))}
        handler = grpc.method_handlers_generic_handler(f"ray.rpc.{service}GcsService", extra)
        server.add_generic_rpc_handlers([handler])
    gcs.address = f"127.0.0.1:{server.add_insecure_port(f'127.0.0.1:{port}')}"
    await server.start()
    try:
        yield gcs
    finally:
        await server.stop(None)
