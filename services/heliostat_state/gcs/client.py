"""Calls to a GCS, with its credentials, its cluster id and its own forms of error."""

import dataclasses
import functools

import grpc

from heliostat import errors
from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1 import autoscaler_service_pb2_grpc, gcs_pb2, gcs_service_pb2_grpc
from heliostat.rpc.address import Address
from heliostat.rpc.auth import Security
from heliostat.rpc.channel import DEFAULT_TIMEOUT_S, Metadata, Peer, RequestT, ResponseT
from heliostat_state import keys
from heliostat_state.gcs.credentials import find_tls, find_token, is_token_mode


class ClusterReplacedError(errors.UnavailableError):
    """Another cluster now answers at the address."""


class TokenRefusedError(errors.UnavailableError):
    """To our callers the GCS is unavailable: nothing is wrong with their own credentials."""


_ABORTS: dict[str, type[errors.HeliostatError]] = {
    "Invalid": errors.InvalidInputError,
    "InvalidArgument": errors.InvalidInputError,
    "NotFound": errors.NotFoundError,
    "TimedOut": errors.TimedOutError,
}
_READS = (
    ray_pb.GetClusterStatusRequest,
    gcs_pb2.InternalKVGetRequest,
    gcs_pb2.InternalKVKeysRequest,
    gcs_pb2.CheckAliveRequest,
    gcs_pb2.GetAllNodeInfoRequest,
    gcs_pb2.GetDrainingNodesRequest,
    gcs_pb2.GetAllActorInfoRequest,
    gcs_pb2.GetNamedActorInfoRequest,
    gcs_pb2.GetAllJobInfoRequest,
    gcs_pb2.GetAllWorkerInfoRequest,
    gcs_pb2.GetPlacementGroupRequest,
    gcs_pb2.GetTaskEventsRequest,
)


class GcsClient(Peer):
    """It retries only a refused token: polls repeat anyway, and writers have their own retries."""

    # A GCS hangs up on a client that pings while it is busy. Polls find a dead connection anyway.
    keepalive = ()

    def __init__(self, address: str, *, read_only: bool = False) -> None:
        self.read_only = read_only
        self._search = find_token()
        security = Security(self._search.token if is_token_mode() else None, find_tls())
        super().__init__("the GCS", str(Address.parse(address)), security)
        self.autoscaler = autoscaler_service_pb2_grpc.AutoscalerStateServiceStub(self.channel)
        self.actors = gcs_service_pb2_grpc.ActorInfoGcsServiceStub(self.channel)
        self.jobs = gcs_service_pb2_grpc.JobInfoGcsServiceStub(self.channel)
        self.groups = gcs_service_pb2_grpc.PlacementGroupInfoGcsServiceStub(self.channel)
        self._nodes = gcs_service_pb2_grpc.NodeInfoGcsServiceStub(self.channel)
        self._store = gcs_service_pb2_grpc.InternalKVGcsServiceStub(self.channel)
        self.cluster_id = b""
        self.wants_token: bool | None = None
        """None until the GCS has answered."""

    async def call(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[RequestT, ResponseT]",
        request: RequestT,
        *,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        metadata: Metadata = (),
    ) -> ResponseT:
        """After a refusal it tries once more: with the token as it is now, or else without.

        The token's file may have been rotated, or written since we looked. And a GCS with
        authentication off refuses every token, such as one that another cluster left behind.
        """
        once = functools.partial(super().call, method, timeout_s=timeout_s, metadata=metadata)
        sent = self.security.token
        try:
            reply = await once(request)
        except TokenRefusedError:
            self.wants_token, self._search = True, find_token()
            sent = None if self._search.token == sent else self._search.token
            self.security = dataclasses.replace(self.security, token=sent)
            reply = await once(request)
        self.wants_token = sent is not None
        return reply

    async def identify(self) -> None:
        """Learn the cluster id, which every later call carries."""
        # This call alone is refused if it carries an id, even the right one.
        reply = await self.call(self._nodes.GetClusterId, gcs_pb2.GetClusterIdRequest())
        self.check(reply.status)
        self.cluster_id = reply.cluster_id

    async def send(
        self, method: "grpc.aio.UnaryUnaryMultiCallable[RequestT, ResponseT]", request: RequestT
    ) -> ResponseT:
        if self.read_only and not isinstance(request, _READS):
            raise errors.RefusedError("in shadow mode nothing is written to the GCS")
        try:
            if not self.cluster_id:
                await self.identify()
            header = ("ray_cluster_id", self.cluster_id.hex())
            return await self.call(method, request, metadata=[header])
        except grpc.aio.UsageError:
            # The channel closes a moment before the server stops taking calls.
            raise errors.UnavailableError("the state service is shutting down") from None

    async def takes(self, token: str) -> bool:
        """Whether the GCS answers a caller with this token."""
        headers = [("ray_cluster_id", self.cluster_id.hex()), ("authorization", f"Bearer {token}")]
        request = gcs_pb2.InternalKVGetRequest(key=keys.AUTOSCALER_V2.name)
        async with self._connection.in_use():
            try:
                await self._store.InternalKVGet(
                    request, metadata=headers, timeout=DEFAULT_TIMEOUT_S
                )
            except grpc.aio.AioRpcError as failure:
                if failure.code() is grpc.StatusCode.UNAUTHENTICATED:
                    return False
                raise self.translate(failure) from None
        return True

    async def ray_version(self) -> str:
        # It is in no stub, since our own server would then have to answer it too.
        method = self.channel.unary_unary(
            "/ray.rpc.NodeInfoGcsService/CheckAlive",
            request_serializer=gcs_pb2.CheckAliveRequest.SerializeToString,
            response_deserializer=gcs_pb2.CheckAliveReply.FromString,
        )
        reply: gcs_pb2.CheckAliveReply = await self.send(method, gcs_pb2.CheckAliveRequest())
        self.check(reply.status)
        return reply.ray_version

    async def get(self, key: keys.Key) -> bytes | None:
        request = gcs_pb2.InternalKVGetRequest(key=key.name, namespace=key.namespace)
        reply = await self.send(self._store.InternalKVGet, request)
        if reply.status.code == keys.NOT_FOUND:
            return None
        self.check(reply.status)
        return reply.value

    async def list_keys(self, prefix: keys.Key) -> list[bytes]:
        # Like `CheckAlive`, it is in no stub.
        method = self.channel.unary_unary(
            "/ray.rpc.InternalKVGcsService/InternalKVKeys",
            request_serializer=gcs_pb2.InternalKVKeysRequest.SerializeToString,
            response_deserializer=gcs_pb2.InternalKVKeysReply.FromString,
        )
        request = gcs_pb2.InternalKVKeysRequest(prefix=prefix.name, namespace=prefix.namespace)
        reply: gcs_pb2.InternalKVKeysReply = await self.send(method, request)
        self.check(reply.status)
        return list(reply.results)

    async def put(self, key: keys.Key, value: bytes, *, overwrite: bool = True) -> bool:
        """Returns whether the key is new."""
        request = gcs_pb2.InternalKVPutRequest(
            key=key.name, namespace=key.namespace, value=value, overwrite=overwrite
        )
        reply = await self.send(self._store.InternalKVPut, request)
        self.check(reply.status)
        return reply.added

    async def delete(self, key: keys.Key) -> None:
        request = gcs_pb2.InternalKVDelRequest(key=key.name, namespace=key.namespace)
        self.check((await self.send(self._store.InternalKVDel, request)).status)

    def translate(self, failure: grpc.aio.AioRpcError) -> errors.HeliostatError:
        code, details, reason = failure.code(), failure.details() or "", _reason(failure)
        where = f"{self.name} at {self.address}"
        # Ray 2.47 says this in the trailer of an ABORTED, and later versions in the details.
        if "WrongClusterID" in details + reason:
            return ClusterReplacedError(f"{where} now belongs to another cluster")
        if code is grpc.StatusCode.UNAUTHENTICATED:
            return TokenRefusedError(f"{where} wants the cluster's token; {self._search.account}")
        if code is grpc.StatusCode.ABORTED:
            # ABORTED is how a GCS reports any failure, including that of a call to a raylet.
            return _ABORTS.get(details, errors.UnavailableError)(f"{where}: {reason or details}")
        return super().translate(failure)

    def check(self, status: gcs_pb2.GcsStatus) -> None:
        """Raise the failure that a GCS reports in the body of a reply, if there is one."""
        if status.code:
            raise errors.UnavailableError(
                f"{self.name} at {self.address} failed with status {status.code}: {status.message}"
            )


def _reason(failure: grpc.aio.AioRpcError) -> str:
    """A GCS puts plain text in the trailer where other servers put a `google.rpc.Status`."""
    value = dict(tuple(failure.trailing_metadata() or ())).get("grpc-status-details-bin", b"")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
