"""A client of the cluster service. This module is public.

    with ClusterClient("127.0.0.1:7460") as clusters:
        operation = clusters.create(Cluster(process={"config": text}))
        clusters.wait(operation, on_progress=print)
        print(clusters.get(operation.ref).endpoints)

Calls take and return the API's messages, and raise the classes of `heliostat.errors`.
"""

import asyncio
import builtins
import json
import uuid
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import grpc
from google.protobuf.field_mask_pb2 import FieldMask

from heliostat.api.clusters.v1 import clusters_pb2 as pb
from heliostat.api.clusters.v1.clusters_pb2 import Cluster, ClusterRef, Operation
from heliostat.api.clusters.v1.clusters_pb2_grpc import ClusterServiceStub
from heliostat.client.blocking import Blocking, blocking
from heliostat.client.connection import OUTAGE_S, ServiceConnection
from heliostat.client.environment import TlsFiles, security_of, target_of
from heliostat.errors import HeliostatError, InvalidInputError, UnavailableError, UnsupportedError
from heliostat.rpc.channel import Peer
from heliostat.rpc.errors import error_of
from heliostat.wire.times import duration

__all__ = ["AsyncClusterClient", "Cluster", "ClusterClient", "ClusterRef", "Operation"]

# The service may have to call a provider several times.
_CALL_TIMEOUT_S = 180.0
_FIRST_POLL_S, _SLOWEST_POLL_S = 0.1, 5.0
_MAX_TIMEOUT_S = 86_400


class _ClusterPeer(Peer):
    def translate(self, failure: grpc.aio.AioRpcError) -> HeliostatError:
        """What the service itself says is about a cluster, and needs no address before it."""
        code, details = failure.code(), failure.details() or ""
        if code is grpc.StatusCode.UNIMPLEMENTED and "not found" in details.lower():
            return UnsupportedError(
                f"{self.address} has no cluster service; it is part of `heliostat run` and "
                "`heliostat serve instances`, where it may need --cluster-service"
            )
        is_grpcs_own = details.startswith(("failed to connect", "Deadline Exceeded"))
        if is_grpcs_own or code is grpc.StatusCode.CANCELLED:
            return super().translate(failure)
        return error_of(code, details)


class AsyncClusterClient:
    """By default the address is in HELIOSTAT_CLUSTER_ADDRESS, else that of `heliostat run`.

    The token and the TLS files default to the variables that the command line reads, and
    `tls=False` turns TLS off. A change returns once it is accepted. It is retried under one request
    id, so it takes effect once; give your own `request_id` to repeat it later. `timeout_s` is the
    operation's deadline.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        tls: TlsFiles | Literal[False] | None = None,
    ) -> None:
        target, security = target_of(address, "HELIOSTAT_CLUSTER_ADDRESS"), security_of(token, tls)
        self._link = ServiceConnection(
            "the cluster service", target, security, _CALL_TIMEOUT_S, _ClusterPeer
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._link.close()

    async def create(
        self, cluster: Cluster, *, request_id: str = "", timeout_s: float | None = None
    ) -> Operation:
        request = pb.CreateClusterRequest(cluster=cluster, **_once(request_id, timeout_s))
        answer: pb.CreateClusterResponse = await self._call("CreateCluster", request)
        return answer.operation

    async def get(self, ref: ClusterRef) -> Cluster:
        request = pb.GetClusterRequest(ref=ref)
        answer: pb.GetClusterResponse = await self._call("GetCluster", request)
        return answer.cluster

    async def list(
        self, provider: str = "process", *, project: str = "", location: str = ""
    ) -> builtins.list[Cluster]:
        """All pages."""
        request = pb.ListClustersRequest(provider=provider, project=project, location=location)
        clusters: builtins.list[Cluster] = []
        while True:
            page: pb.ListClustersResponse = await self._call("ListClusters", request)
            clusters += page.clusters
            if not page.next_page_token:
                return clusters
            request.page_token = page.next_page_token

    async def update(
        self,
        cluster: Cluster,
        *,
        fields: Sequence[str] = (),
        request_id: str = "",
        timeout_s: float | None = None,
    ) -> Operation:
        """`fields` are the paths of the spec to read; by default, all that are set."""
        request = pb.UpdateClusterRequest(
            cluster=cluster, update_mask=FieldMask(paths=fields), **_once(request_id, timeout_s)
        )
        answer: pb.UpdateClusterResponse = await self._call("UpdateCluster", request)
        return answer.operation

    async def delete(
        self,
        ref: ClusterRef,
        *,
        etag: str = "",
        request_id: str = "",
        timeout_s: float | None = None,
    ) -> Operation:
        request = pb.DeleteClusterRequest(ref=ref, etag=etag, **_once(request_id, timeout_s))
        answer: pb.DeleteClusterResponse = await self._call("DeleteCluster", request)
        return answer.operation

    async def dry_run(
        self, cluster: Cluster, *, update: bool = False
    ) -> tuple[dict[str, Any], builtins.list[str]]:
        """What the provider would be sent for a creation or an update, and the warnings."""
        kind = pb.UpdateClusterRequest if update else pb.CreateClusterRequest
        method = "UpdateCluster" if update else "CreateCluster"
        answer = await self._call(method, kind(cluster=cluster, validate_only=True))
        return json.loads(answer.provider_request), [*answer.operation.warnings]

    async def operation(self, which: str | ClusterRef) -> Operation:
        """By its id, or the latest on a cluster."""
        request = (
            pb.GetOperationRequest(id=which)
            if isinstance(which, str)
            else pb.GetOperationRequest(ref=which)
        )
        answer: pb.GetOperationResponse = await self._call("GetOperation", request)
        return answer.operation

    async def wait(
        self, operation: Operation, *, on_progress: Callable[[str], object] | None = None
    ) -> Operation:
        """Return once it has succeeded, or raise its error. To stop waiting does not stop it."""
        clock = asyncio.get_running_loop().time
        wait_s, answered_s, said = _FIRST_POLL_S, clock(), ""
        while not operation.done:
            if on_progress is not None and operation.progress not in ("", said):
                on_progress(said := operation.progress)
            await asyncio.sleep(wait_s)
            wait_s = min(wait_s * 1.2, _SLOWEST_POLL_S)
            try:
                operation, answered_s = await self.operation(operation.id), clock()
            except UnavailableError:
                if clock() > answered_s + OUTAGE_S:
                    raise
        if operation.HasField("error"):
            code = getattr(grpc.StatusCode, operation.error.code, grpc.StatusCode.UNKNOWN)
            raise error_of(code, operation.error.message)
        return operation

    async def _call(self, method: str, request: object) -> Any:
        call = getattr(ClusterServiceStub(self._link.channel), method)
        return await self._link.call(call, request)


class ClusterClient(Blocking[AsyncClusterClient]):
    """`AsyncClusterClient` with methods that block."""

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        tls: TlsFiles | Literal[False] | None = None,
    ) -> None:
        client = AsyncClusterClient(address, token=token, tls=tls)
        super().__init__(client, client.close)

    create = blocking(AsyncClusterClient.create)
    get = blocking(AsyncClusterClient.get)
    list = blocking(AsyncClusterClient.list)
    update = blocking(AsyncClusterClient.update)
    delete = blocking(AsyncClusterClient.delete)
    dry_run = blocking(AsyncClusterClient.dry_run)
    operation = blocking(AsyncClusterClient.operation)
    wait = blocking(AsyncClusterClient.wait)


def _once(request_id: str, timeout_s: float | None) -> dict[str, Any]:
    if timeout_s is not None and not 0 < timeout_s <= _MAX_TIMEOUT_S:
        raise InvalidInputError("the timeout must be above zero and at most a day")
    return {"request_id": request_id or uuid.uuid4().hex, "timeout": duration(timeout_s)}
