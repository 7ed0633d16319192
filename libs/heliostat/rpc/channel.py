"""The client side of a connection: the one layer that sets deadlines and retries."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import ClassVar, Self, TypeVar, cast

import grpc
import tenacity

from heliostat.errors import HeliostatError, TimedOutError, UnavailableError
from heliostat.observability.tracing import current_traceparent
from heliostat.rpc.auth import Security
from heliostat.rpc.concurrency import SERVICE_HEADER
from heliostat.rpc.connection_problems import Mismatch, connection_problem
from heliostat.rpc.errors import error_of
from heliostat.rpc.reconnect import ReplaceableChannel

RequestT = TypeVar("RequestT")
ResponseT = TypeVar("ResponseT")
Metadata = Sequence[tuple[str, str]]

# Ray's own limit. A large cluster's state passes gRPC's default of 4 MiB.
MAX_MESSAGE_BYTES = 512 * 2**20
DEFAULT_TIMEOUT_S = 10.0
# A watch has a deadline like any call, and is then renewed.
WATCH_TIMEOUT_S = 60.0
ATTEMPTS = 3

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    # gRPC's default would leave a peer that started late unnoticed for up to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Despite its name, this is how long an attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 10_000),
    # Otherwise a new channel would share the dead connection of the one that it replaces.
    ("grpc.use_local_subchannel_pool", 1),
)


def retrying_briefly(within_s: float) -> tenacity.AsyncRetrying:
    """Repeats a call that is safe to repeat, while the other side is unavailable."""
    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(UnavailableError),
        wait=tenacity.wait_random_exponential(multiplier=0.1, max=1),
        stop=tenacity.stop_after_attempt(ATTEMPTS) | tenacity.stop_after_delay(within_s),
        reraise=True,
    )


class Peer:
    """A channel to one server. Calls raise `HeliostatError`, never `grpc.RpcError`."""

    keepalive: ClassVar[Sequence[tuple[str, int]]] = (
        ("grpc.keepalive_time_ms", 5_000),
        ("grpc.keepalive_timeout_ms", 10_000),
        ("grpc.http2.ping_timeout_ms", 10_000),
        ("grpc.http2.max_pings_without_data", 0),
    )
    """Only pings tell a quiet watch from one whose connection has died."""

    advice: ClassVar[Mapping[Mismatch, str]] = {}
    """What to do when the two sides' TLS settings do not match."""

    def __init__(
        self, name: str, address: str, security: Security, *, of_service: bool = False
    ) -> None:
        """`name` is how errors refer to the server, such as "the state service".

        The watches of a peer `of_service` have room on the server that clients cannot use up.
        """
        self._watch_metadata = ((SERVICE_HEADER, "1"),) if of_service else ()
        self.name = name
        self.address = address
        self.security = security
        self._connection = ReplaceableChannel(self._open_channel)
        self.channel = cast("grpc.aio.Channel", self._connection)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.channel.close()

    async def call(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[RequestT, ResponseT]",
        request: RequestT,
        *,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        metadata: Metadata = (),
    ) -> ResponseT:
        """Call once."""
        async with self._connection.in_use() as replace_channel:
            try:
                return await method(request, timeout=timeout_s, metadata=self._metadata(metadata))
            except grpc.aio.AioRpcError as failure:
                if failure.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                    replace_channel()
                raise self.translate(failure) from None

    async def reconnect(self) -> None:
        """For a caller that gives up on a call before its deadline."""
        async with self._connection.in_use() as replace_channel:
            replace_channel()

    async def call_idempotent(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[RequestT, ResponseT]",
        request: RequestT,
        *,
        timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> ResponseT:
        """Call a method that is safe to repeat, retrying briefly while the peer is unavailable."""
        retrying = retrying_briefly(timeout_s)
        return await retrying(self.call, method, request, timeout_s=timeout_s)

    async def stream(
        self,
        method: "grpc.aio.UnaryStreamMultiCallable[RequestT, ResponseT]",
        request: RequestT,
        *,
        timeout_s: float,
    ) -> AsyncGenerator[ResponseT]:
        """Read a stream that has an end, once."""
        async with self._connection.in_use():
            stream = method(request, timeout=timeout_s, metadata=self._metadata(()))
            try:
                async for response in stream:
                    yield response
            except grpc.aio.AioRpcError as failure:
                raise self.translate(failure) from None
            finally:
                stream.cancel()

    async def watch(
        self,
        method: "grpc.aio.UnaryStreamMultiCallable[RequestT, ResponseT]",
        request: RequestT,
    ) -> AsyncGenerator[ResponseT | HeliostatError]:
        """Follow a latest-value stream for ever. Each break is yielded, and then retried."""
        pause = tenacity.wait_random(0.1, 0.5)
        async for attempt in tenacity.AsyncRetrying(wait=pause):
            metadata = self._metadata(self._watch_metadata)
            async with self._connection.in_use():
                stream = method(request, timeout=WATCH_TIMEOUT_S, metadata=metadata)
                try:
                    async for response in stream:
                        yield response
                except grpc.aio.AioRpcError as failure:
                    error = self.translate(failure)
                    if not isinstance(error, TimedOutError):
                        yield error
                finally:
                    stream.cancel()
            with attempt:
                raise tenacity.TryAgain

    def translate(self, failure: grpc.aio.AioRpcError) -> HeliostatError:
        code, details = failure.code(), failure.details() or failure.code().name
        where = f"{self.name} at {self.address}"
        if code is grpc.StatusCode.DEADLINE_EXCEEDED:
            return TimedOutError(f"{where} did not answer in time")
        if code is grpc.StatusCode.CANCELLED:
            return UnavailableError(f"{where} is shutting down")
        if code is grpc.StatusCode.UNAVAILABLE and "failed to connect" in details:
            uses_tls = self.security.tls is not None
            problem = connection_problem(details, uses_tls=uses_tls, advice=self.advice)
            return UnavailableError(f"cannot reach {where}: {problem}")
        if code is grpc.StatusCode.UNIMPLEMENTED and "not found" in details.lower():
            return error_of(code, f"{self.address} is not {self.name}: it lacks the method called")
        return error_of(code, f"{where}: {details}")

    def _open_channel(self) -> grpc.aio.Channel:
        options = (*_OPTIONS, *self.keepalive)
        if self.security.tls is None:
            return grpc.aio.insecure_channel(self.address, options)
        credentials = self.security.tls.renewed().channel_credentials()
        return grpc.aio.secure_channel(self.address, credentials, options)

    def _metadata(self, extra: Metadata) -> tuple[tuple[str, str], ...]:
        headers = {
            "authorization": self.security.authorization(self.address),
            "traceparent": current_traceparent(),
        }
        return (*((key, value) for key, value in headers.items() if value), *extra)
