"""A simulated GCS, since a thousand real Ray nodes do not fit on one machine."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grpc

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1 import gcs_pb2
from heliostat.model.resources import HEAD_RESOURCE

NODE_CPUS = 4
NODE_MEMORY_BYTES = 16 * 2**30
_NOT_FOUND = 17


class SimulatedGcs:
    """Each task fills a node, and never ends."""

    def __init__(self) -> None:
        self.port = 0
        self._lock = threading.Lock()
        self._cluster_id = os.urandom(28)
        self._status = ray_pb.GetClusterStatusReply()
        self._state = self._status.cluster_resource_state
        self._store: dict[tuple[bytes, bytes], bytes] = {}

    def add_head(self, pod: str, group: str) -> None:
        with self._lock:
            self._add_node(pod, group, "127.0.0.1", {HEAD_RESOURCE: 1})

    def submit(self, tasks: int) -> None:
        with self._lock:
            pending = self._state.pending_resource_requests.add(count=tasks)
            pending.request.resources_bundle["CPU"] = NODE_CPUS

    def join(self, group: str, pods: Iterable[str]) -> None:
        """Each new node takes a pending task."""
        with self._lock:
            (pending,) = self._state.pending_resource_requests
            for pod in pods:
                ip = "127.1.{}.{}".format(*divmod(len(self._state.node_states), 256))
                self._add_node(pod, group, ip, {"CPU": NODE_CPUS}).available_resources["CPU"] = 0
                pending.count -= 1
            if not pending.count:
                self._state.ClearField("pending_resource_requests")

    def _add_node(self, pod: str, group: str, ip: str, own: dict[str, float]) -> ray_pb.NodeState:
        node_id = os.urandom(28)
        resources = {"memory": NODE_MEMORY_BYTES, "object_store_memory": 5e9, f"node:{ip}": 1} | own
        return self._state.node_states.add(
            node_id=node_id,
            instance_id=pod,
            ray_node_type_name=group,
            node_ip_address=ip,
            status=ray_pb.RUNNING,
            node_activity=["Resource: CPU currently in use.", "Busy workers on node."],
            total_resources=resources,
            available_resources=resources,
            labels={"ray.io/node-id": node_id.hex(), "ray.io/node-group": group},
        )

    def answer(self, method: str, request: bytes) -> bytes:
        """Both are serialized. A report that needs no action gets the empty reply."""
        with self._lock:
            match method:
                case "GetClusterId":
                    return gcs_pb2.GetClusterIdReply(
                        cluster_id=self._cluster_id
                    ).SerializeToString()
                case "GetClusterStatus":
                    self._state.cluster_resource_state_version += 1
                    return self._status.SerializeToString()
                case "ReportAutoscalingState":
                    report = ray_pb.ReportAutoscalingStateRequest.FromString(request)
                    self._status.autoscaling_state.CopyFrom(report.autoscaling_state)
                case "InternalKVPut":
                    put = gcs_pb2.InternalKVPutRequest.FromString(request)
                    added = (put.namespace, put.key) not in self._store
                    if added or put.overwrite:
                        self._store[put.namespace, put.key] = put.value
                    return gcs_pb2.InternalKVPutReply(added=added).SerializeToString()
                case "InternalKVGet":
                    get = gcs_pb2.InternalKVGetRequest.FromString(request)
                    value = self._store.get((get.namespace, get.key))
                    status = gcs_pb2.GcsStatus(code=_NOT_FOUND if value is None else 0)
                    return gcs_pb2.InternalKVGetReply(
                        status=status, value=value or b""
                    ).SerializeToString()
        return b""


GcsT = TypeVar("GcsT", bound=SimulatedGcs)


class _Handler(grpc.GenericRpcHandler):
    def __init__(self, gcs: SimulatedGcs) -> None:
        self._gcs = gcs

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any]":
        method = details.method.rpartition("/")[2]
        return grpc.unary_unary_rpc_method_handler(lambda body, _: self._gcs.answer(method, body))


@contextlib.contextmanager
def serving(gcs: GcsT) -> Iterator[GcsT]:
    server = grpc.server(ThreadPoolExecutor(2), [_Handler(gcs)])
    gcs.port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield gcs
    finally:
        server.stop(None).wait()
