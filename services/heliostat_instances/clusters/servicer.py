"""The RPCs of the cluster service."""

import json
import uuid

from google.protobuf import json_format
from google.protobuf.duration_pb2 import Duration

from heliostat.api.clusters.v1 import clusters_pb2 as pb
from heliostat.api.clusters.v1 import clusters_pb2_grpc
from heliostat.errors import InvalidInputError
from heliostat.providers import PROCESS_PROVIDER
from heliostat.rpc.paging import page_size
from heliostat.wire.times import seconds, timestamp
from heliostat_instances.clusters.backend import ManagedCluster, Ref, Spec, State
from heliostat_instances.clusters.manager import ClusterRequest, Manager, etag_of
from heliostat_instances.clusters.operations import Operation

DEFAULT_TIMEOUT_S = 3600
MAX_TIMEOUT_S = 86_400
MAX_ID_CHARS = 128
MAX_REQUEST_BYTES = 2**20

_CHANGING = (State.PROVISIONING, State.UPDATING, State.REBOOTING, State.STOPPING)


class ClusterServicer(clusters_pb2_grpc.ClusterServiceServicer):
    def __init__(self, manager: Manager) -> None:
        self._manager = manager

    async def CreateCluster(
        self, request: pb.CreateClusterRequest, context: object
    ) -> pb.CreateClusterResponse:
        operation = await self._manager.create(_read_change(request, request.cluster))
        return pb.CreateClusterResponse(
            operation=_write_operation(operation), provider_request=_dry_run(operation)
        )

    async def GetCluster(
        self, request: pb.GetClusterRequest, context: object
    ) -> pb.GetClusterResponse:
        found = await self._manager.get(_read_ref(request.ref))
        return pb.GetClusterResponse(cluster=_write_cluster(*found))

    async def ListClusters(
        self, request: pb.ListClustersRequest, context: object
    ) -> pb.ListClustersResponse:
        scope = Ref(request.provider or PROCESS_PROVIDER, request.project, request.location, "")
        size = page_size(request.page_size)
        found, token = await self._manager.list(scope, size, request.page_token)
        return pb.ListClustersResponse(
            clusters=[_write_cluster(*each) for each in found], next_page_token=token
        )

    async def UpdateCluster(
        self, request: pb.UpdateClusterRequest, context: object
    ) -> pb.UpdateClusterResponse:
        operation = await self._manager.update(_read_change(request, _masked(request)))
        return pb.UpdateClusterResponse(
            operation=_write_operation(operation), provider_request=_dry_run(operation)
        )

    async def DeleteCluster(
        self, request: pb.DeleteClusterRequest, context: object
    ) -> pb.DeleteClusterResponse:
        request_id, timeout_s = _read_id(request.request_id), _read_timeout(request.timeout)
        asked = ClusterRequest(_read_ref(request.ref), {}, request_id, timeout_s, request.etag)
        operation = await self._manager.delete(asked)
        return pb.DeleteClusterResponse(operation=_write_operation(operation))

    async def GetOperation(
        self, request: pb.GetOperationRequest, context: object
    ) -> pb.GetOperationResponse:
        if request.HasField("ref") == bool(request.id):
            raise InvalidInputError("give either id or ref")
        if request.id:
            operation = await self._manager.operation(_read_id(request.id))
        else:
            operation = await self._manager.latest_operation(_read_ref(request.ref))
        return pb.GetOperationResponse(operation=_write_operation(operation))


def _read_change(
    request: pb.CreateClusterRequest | pb.UpdateClusterRequest, cluster: pb.Cluster
) -> ClusterRequest:
    if request.ByteSize() > MAX_REQUEST_BYTES:
        raise InvalidInputError(f"the request is larger than {MAX_REQUEST_BYTES // 2**20} MiB")
    given = cluster.WhichOneof("spec")
    ref = _read_ref(cluster.ref, given)
    if given not in (None, ref.provider):
        raise InvalidInputError(f"the provider is {ref.provider!r}, but the spec is for {given!r}")
    spec: Spec = {}
    if given is not None:
        spec = json_format.MessageToDict(getattr(cluster, given), preserving_proto_field_name=True)
    request_id, timeout_s = _read_id(request.request_id), _read_timeout(request.timeout)
    return ClusterRequest(ref, spec, request_id, timeout_s, cluster.etag, request.validate_only)


def _masked(request: pb.UpdateClusterRequest) -> pb.Cluster:
    cluster, mask = request.cluster, request.update_mask
    if list(mask.paths) in ([], ["*"]):
        return cluster
    given = cluster.WhichOneof("spec")
    for path in mask.paths:
        is_known = type(mask)(paths=[path]).IsValidForDescriptor(pb.Cluster.DESCRIPTOR)
        if not is_known or path.partition(".")[0] != given:
            raise InvalidInputError(
                f"update_mask has {path!r}, which is no field of the given spec"
            )
    masked = pb.Cluster(ref=cluster.ref, etag=cluster.etag)
    mask.MergeMessage(cluster, masked)
    # Merging sets a named field that the request left unset, to its zero.
    for field, _ in getattr(masked, str(given)).ListFields():
        if field.has_presence and not getattr(cluster, str(given)).HasField(field.name):
            getattr(masked, str(given)).ClearField(field.name)
    return masked


def _read_ref(ref: pb.ClusterRef, provider: str | None = None) -> Ref:
    return Ref(ref.provider or provider or PROCESS_PROVIDER, ref.project, ref.location, ref.name)


def _read_id(given: str) -> str:
    if len(given) > MAX_ID_CHARS:
        raise InvalidInputError(f"an id can have at most {MAX_ID_CHARS} characters")
    return given or uuid.uuid4().hex


def _read_timeout(given: Duration) -> float:
    if not 0 <= (timeout_s := seconds(given)) <= MAX_TIMEOUT_S:
        raise InvalidInputError("timeout must be above zero and at most a day")
    return timeout_s or DEFAULT_TIMEOUT_S


def _dry_run(operation: Operation) -> str:
    return "" if operation.id else json.dumps(operation.order.request)


def _write_operation(operation: Operation) -> pb.Operation:
    order = operation.order
    message = pb.Operation(
        id=operation.id,
        kind=pb.OperationKind.ValueType(order.kind),
        ref=pb.ClusterRef(**order.ref._asdict()),
        done=operation.done,
        progress=operation.progress,
        start_time=timestamp(operation.start_s or None),
        deadline_time=timestamp(operation.deadline_s or None),
        warnings=order.warnings,
    )
    if operation.error_code:
        message.error.code, message.error.message = operation.error_code, operation.error_message
    return message


def _write_cluster(cluster: ManagedCluster, operation: Operation | None) -> pb.Cluster:
    message = pb.Cluster(
        ref=pb.ClusterRef(**cluster.ref._asdict()),
        state=pb.ClusterState.ValueType(cluster.state),
        detail=cluster.detail,
        reconciling=cluster.state in _CHANGING or not (operation is None or operation.done),
        operation=_write_operation(operation) if operation else None,
        etag=etag_of(cluster),
        create_time=timestamp(cluster.create_time_s),
        endpoints=cluster.endpoints,
        environment=cluster.environment,
        warnings=cluster.warnings,
    )
    return json_format.ParseDict({cluster.ref.provider: dict(cluster.spec)}, message)
