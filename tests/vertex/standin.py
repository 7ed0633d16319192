"""A stateful stand-in for Vertex AI's persistent resources, served on loopback from threads.

It follows the API reference. Where that is silent, as on exact error codes, it is a guess.
"""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
from google.cloud import aiplatform_v1beta1 as aiplatform
from google.cloud import resourcemanager_v3 as resourcemanager
from google.longrunning import operations_pb2
from google.protobuf import empty_pb2, json_format

PROJECT, NUMBER, LOCATION = "demo-project", "123456789", "us-central1"
PARENT = f"projects/{NUMBER}/locations/{LOCATION}"
ACCESS_URIS = {
    "RAY_DASHBOARD_URI": "abc-dot-us-central1.aiplatform-training.googleusercontent.com",
    "RAY_HEAD_NODE_INTERNAL_IP": "10.0.0.5:10001",
    "RAY_CLIENT_ENDPOINT": "abc.us-central1.ray.vertexai.goog:443",
}
QUOTA = "aiplatform.googleapis.com/custom_model_training_cpus"

CREATE, UPDATE, DELETE = (f"{verb}PersistentResource" for verb in ("Create", "Update", "Delete"))
GET, LIST = "GetPersistentResource", "ListPersistentResources"
WRITES = (CREATE, UPDATE, DELETE)

Code = grpc.StatusCode
Resource = aiplatform.PersistentResource.pb()
State = Resource.State
_METADATA = {
    CREATE: aiplatform.CreatePersistentResourceOperationMetadata.pb(),
    UPDATE: aiplatform.UpdatePersistentResourceOperationMetadata.pb(),
    DELETE: aiplatform.DeleteOperationMetadata.pb(),
}


class _Refusal(Exception):
    """Its arguments are a code and a message."""


@dataclass
class Pending:
    rpc: str
    name: str
    operation: operations_pb2.Operation
    before: dict
    after: dict


class VertexStandIn:
    """A resource is named in full, or by its id if it is under `PARENT`."""

    def __init__(self):
        self.hold = False
        """Operations wait for `finish` or `fail`."""
        self.outage = False
        self.counts_show_early = False
        """New replica counts show during UPDATING, and not only after it."""
        self.page_size = 100
        self.quota_nodes = None
        """The most nodes that all resources together may have."""
        self.on_counts = lambda name, counts: None
        """Called with `{pool id: replicas}` as an operation succeeds; `{}` for a deletion."""
        self.projects = {PROJECT: NUMBER}
        self.requests = []
        """Each `(rpc, message)` that came, also those that were then lost or refused."""
        self.resources = {}
        self.pending = []
        self._operations = {}
        self._faults = []
        self._serials = itertools.count(1)
        self._lock = threading.RLock()
        self._threads = ThreadPoolExecutor(4)
        self._server = grpc.server(
            self._threads, self._services(), None, [("grpc.so_reuseport", 0)]
        )
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def close(self):
        self._server.stop(None).wait()
        self._threads.shutdown()

    def store(self, data):
        """Put a resource in place. It is proto JSON, and RUNNING unless it says otherwise."""
        resource = json_format.ParseDict({"state": "RUNNING", **data}, Resource())
        with self._lock:
            resource.name = self._full(resource.name)
            self.resources[resource.name] = resource
        return resource

    def resource(self, name):
        """As proto JSON, or None."""
        with self._lock:
            found = self.resources.get(self._full(name))
            return found and json_format.MessageToDict(found, preserving_proto_field_name=True)

    def counts(self, name):
        with self._lock:
            return _counts(self.resources[self._full(name)])

    def remove(self, name):
        with self._lock:
            del self.resources[self._full(name)]

    def sent(self, *rpcs):
        return [message for rpc, message in self.requests if rpc in rpcs]

    def refuse(self, code, message, rpcs=WRITES):
        """The next of these calls fails and has no effect."""
        self._faults.append((rpcs, False, code, message))

    def lose_request(self, rpcs=WRITES):
        self.refuse(Code.UNAVAILABLE, "the connection was reset", rpcs)

    def lose_reply(self, rpcs=WRITES, code=Code.UNAVAILABLE):
        """The next of these calls has its effect, and then fails."""
        self._faults.append((rpcs, True, code, "the connection was reset"))

    def forget_operations(self):
        """`GetOperation` no longer knows them. Those that are held can still be finished."""
        with self._lock:
            self._operations.clear()

    def report(self, progress):
        """This, `finish` and `fail` act on the oldest operation that is held."""
        with self._lock:
            held = self.pending[0]
            held.operation.metadata.Pack(_METADATA[held.rpc](progress_message=progress))

    def finish(self):
        with self._lock:
            self._succeed(self.pending.pop(0))

    def fail(self, code=Code.INTERNAL, message="the operation failed"):
        """A failed update leaves the resource as it was. Anything else leaves it in ERROR."""
        with self._lock:
            held = self.pending.pop(0)
            _end(held.operation, code, message)
            resource = self.resources[held.name]
            if held.rpc == UPDATE:
                _set_counts(resource, held.before)
                resource.state = State.RUNNING
            else:
                resource.state = State.ERROR
                resource.error.CopyFrom(held.operation.error)

    def _succeed(self, held):
        resource = self.resources[held.name]
        self.on_counts(held.name, held.after)
        if held.rpc == DELETE:
            del self.resources[held.name]
        else:
            _set_counts(resource, held.after)
            resource.state = State.RUNNING
        if held.rpc == CREATE and resource.resource_runtime_spec.HasField("ray_spec"):
            resource.resource_runtime.access_uris.update(ACCESS_URIS)
        held.operation.done = True
        held.operation.response.Pack(empty_pb2.Empty() if held.rpc == DELETE else resource)

    def _begin(self, rpc, name, before, after):
        operation = operations_pb2.Operation(name=f"{name}/operations/{next(self._serials)}")
        operation.metadata.Pack(_METADATA[rpc]())
        self._operations[operation.name] = operation
        held = Pending(rpc, name, operation, before, after)
        if self.hold:
            self.pending.append(held)
        else:
            self._succeed(held)
        return operation

    def _create(self, request):
        name = self._full(f"{request.parent}/persistentResources/{request.persistent_resource_id}")
        if name in self.resources:
            raise _Refusal(Code.ALREADY_EXISTS, f"{name} already exists")
        resource = Resource()
        resource.CopyFrom(request.persistent_resource)
        if resource.network and not resource.network.split("/")[1].isdigit():
            raise _Refusal(Code.INVALID_ARGUMENT, "the network must name its project by number")
        self._check_quota(name, _counts(resource))
        resource.name, resource.state = name, State.PROVISIONING
        resource.create_time.GetCurrentTime()
        self.resources[name] = resource
        return self._begin(CREATE, name, {}, _counts(resource))

    def _update(self, request):
        resource = self._get(request.persistent_resource)
        before, after = _counts(resource), _counts(request.persistent_resource)
        if list(request.update_mask.paths) != ["resource_pools.replica_count"]:
            raise _Refusal(Code.INVALID_ARGUMENT, "only replica counts can be updated")
        if before.keys() != after.keys() or any(after[p] < min(before[p], 1) for p in before):
            raise _Refusal(Code.INVALID_ARGUMENT, "pools cannot be added, removed or emptied")
        if resource.state != State.RUNNING:
            raise _Refusal(Code.FAILED_PRECONDITION, f"{resource.name} is not running")
        self._check_quota(resource.name, after)
        resource.state = State.UPDATING
        if self.counts_show_early:
            _set_counts(resource, after)
        return self._begin(UPDATE, resource.name, before, after)

    def _delete(self, request):
        resource = self._get(request)
        if resource.state == State.STOPPING:
            raise _Refusal(Code.FAILED_PRECONDITION, f"{resource.name} is being deleted")
        for held in [each for each in self.pending if each.name == resource.name]:
            self.pending.remove(held)
            _end(held.operation, Code.CANCELLED, "the resource is being deleted")
        resource.state = State.STOPPING
        return self._begin(DELETE, resource.name, _counts(resource), {})

    def _get(self, request):
        if (name := self._full(request.name)) not in self.resources:
            raise _Refusal(Code.NOT_FOUND, f"{name} does not exist")
        return self.resources[name]

    def _list(self, request):
        if request.page_token and not request.page_token.isdigit():
            raise _Refusal(Code.INVALID_ARGUMENT, "the page token is not valid")
        prefix = f"{self._full(request.parent)}/"
        found = [each for name, each in sorted(self.resources.items()) if name.startswith(prefix)]
        start = int(request.page_token or 0)
        end = start + min(request.page_size or self.page_size, self.page_size)
        return aiplatform.ListPersistentResourcesResponse.pb()(
            persistent_resources=found[start:end],
            next_page_token=str(end) if end < len(found) else "",
        )

    def _get_operation(self, request):
        if request.name not in self._operations:
            raise _Refusal(Code.NOT_FOUND, f"{request.name} does not exist")
        return self._operations[request.name]

    def _get_project(self, request):
        return resourcemanager.Project.pb()(name=self._full(request.name))

    def _full(self, name):
        if "/" not in name:
            return f"{PARENT}/persistentResources/{name}"
        _, project, *rest = name.split("/")
        if project not in self.projects and project not in self.projects.values():
            raise _Refusal(Code.PERMISSION_DENIED, f"permission denied on project {project}")
        return "/".join(["projects", self.projects.get(project, project), *rest])

    def _check_quota(self, name, counts):
        others = (_counts(each) for key, each in self.resources.items() if key != name)
        nodes = sum(sum(each.values()) for each in (counts, *others))
        if self.quota_nodes is not None and nodes > self.quota_nodes:
            raise _Refusal(Code.RESOURCE_EXHAUSTED, f"quota exceeded: {QUOTA}")

    def _services(self):
        vertex = {
            rpc: (method, getattr(aiplatform, f"{rpc}Request").pb())
            for rpc, method in (
                (CREATE, self._create),
                (UPDATE, self._update),
                (DELETE, self._delete),
                (GET, self._get),
                (LIST, self._list),
            )
        }
        services = {
            "google.cloud.aiplatform.v1beta1.PersistentResourceService": vertex,
            "google.longrunning.Operations": {
                "GetOperation": (self._get_operation, operations_pb2.GetOperationRequest)
            },
            "google.cloud.resourcemanager.v3.Projects": {
                "GetProject": (self._get_project, resourcemanager.GetProjectRequest.pb())
            },
        }
        return [
            grpc.method_handlers_generic_handler(
                service, {rpc: self._handler(rpc, *each) for rpc, each in methods.items()}
            )
            for service, methods in services.items()
        ]

    def _handler(self, rpc, method, request_type):
        def handle(request, context):
            try:
                with self._lock:
                    return self._serve(rpc, method, request).SerializeToString()
            except _Refusal as refusal:
                context.abort(*refusal.args)

        return grpc.unary_unary_rpc_method_handler(handle, request_type.FromString)

    def _serve(self, rpc, method, request):
        self.requests.append((rpc, request))
        if self.outage:
            raise _Refusal(Code.UNAVAILABLE, "the service is down")
        fault = next((each for each in self._faults if rpc in each[0]), None)
        if fault is None:
            return method(request)
        self._faults.remove(fault)
        _, takes_effect, code, message = fault
        if takes_effect:
            method(request)
        raise _Refusal(code, message)


def _counts(resource):
    pools = resource.resource_pools
    return {pool.id: pool.replica_count for pool in pools if not pool.HasField("autoscaling_spec")}


def _set_counts(resource, counts):
    for pool in resource.resource_pools:
        if pool.id in counts:
            pool.replica_count = counts[pool.id]


def _end(operation, code, message):
    operation.done = True
    operation.error.code, operation.error.message = code.value[0], message
