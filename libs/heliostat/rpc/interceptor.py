"""Around every incoming call: the token, the limits, the trace and the error's status."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
import structlog

from heliostat.errors import (
    HeliostatError,
    InvalidInputError,
    LimitExceededError,
    PermissionDeniedError,
)
from heliostat.observability import tracing
from heliostat.rpc.concurrency import SERVICE_HEADER, SMALL_UPDATE_BYTES, Quota, Quotas
from heliostat.rpc.errors import code_of
from heliostat.rpc.permissions import Access
from heliostat.rpc.request_size import parse_request

log = structlog.get_logger()

Context = grpc.aio.ServicerContext[Any, Any]

# gRPC drops a status whose headers are too large, and a message may quote the caller's text.
_MAX_DETAILS_CHARS = 600
# A call that never sends its request must not keep its place.
_SEND_TIMEOUT_S = 30.0
_HEALTH_SEND_TIMEOUT_S = 2.0
MAX_HEALTH_REQUEST_BYTES = 2**10


class Interceptor(grpc.aio.ServerInterceptor):
    def __init__(self, access: Access) -> None:
        self._access = access
        self._quotas = Quotas()

    async def intercept_service(
        self,
        continuation: "Callable[[grpc.HandlerCallDetails], Awaitable[Any]]",
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method = handler_call_details.method
        # A kubelet's gRPC probe cannot send a token.
        is_health = method.startswith("/grpc.health.v1.")
        headers = dict(handler_call_details.invocation_metadata)
        handler = await continuation(handler_call_details)
        try:
            if not is_health:
                await self._access.check(method, str(headers.get("authorization", "")))
        except PermissionDeniedError as error:
            # No other token would help with a method that the server lacks.
            return handler and _refusal(error)
        except HeliostatError as error:
            return _refusal(error)
        if handler is None or handler.request_streaming:
            return handler
        quotas = self._quotas
        if is_health:
            return _health(method, handler, quotas)
        if handler.response_streaming:
            watchers = quotas.service_watchers if SERVICE_HEADER in headers else quotas.watchers
            return _watch(method, handler, watchers, quotas.unread)
        quota = quotas.by_method.get(method.rpartition("/")[2])
        return _unary(method, handler, quota, str(headers.get("traceparent", "")))


def _unary(method: str, handler: Any, quota: Quota | None, traceparent: str) -> Any:
    async def answer(raw: bytes, context: Context) -> object:
        async with reporting(method, context):
            with tracing.continued(method.lstrip("/"), traceparent, serving=True):
                request = await parse_request(raw, handler.request_deserializer)
                return await handler.unary_unary(request, context)

    if quota is None:
        return grpc.unary_unary_rpc_method_handler(answer, None, handler.response_serializer)

    async def answer_if_room(_: object, context: Context) -> object:
        async with reporting(method, context):
            with quota.holding():
                return await answer(await received(context, _SEND_TIMEOUT_S), context)

    # The same on the wire, but as a stream the request is not taken in until there is room.
    return grpc.stream_unary_rpc_method_handler(answer_if_room, None, handler.response_serializer)


async def received(context: Context, timeout_s: float) -> bytes:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            if isinstance(raw := await context.read(), bytes):
                return raw
    raise InvalidInputError("no request came with the call")


def _watch(method: str, handler: Any, watchers: Quota, unread: Quota) -> Any:
    async def follow(raw: bytes, context: Context) -> None:
        async with reporting(method, context):
            with watchers.holding():
                request = await parse_request(raw, handler.request_deserializer)
                async with contextlib.aclosing(handler.unary_stream(request, context)) as updates:
                    async for update in updates:
                        # Only the bytes are kept while a slow reader is waited for.
                        update = handler.response_serializer(update)
                        with unread.holding(len(update) * (len(update) > SMALL_UPDATE_BYTES)):
                            await context.write(update)
                        del update

    return grpc.unary_stream_rpc_method_handler(follow)


def _health(method: str, handler: Any, quotas: Quotas) -> Any:
    """Anyone may call it, and gRPC tells a request's size only after taking all of it in."""

    async def answer(_: object, context: Context) -> None:
        async with reporting(method, context):
            with quotas.health_requests.holding():
                async with quotas.health_reads:
                    request = await _health_request(context, handler.request_deserializer)
            if handler.response_streaming:
                with quotas.health_watchers.holding():
                    await handler.unary_stream(request, context)
            else:
                await context.write(await handler.unary_unary(request, context))

    return grpc.stream_stream_rpc_method_handler(answer, None, handler.response_serializer)


async def _health_request(context: Context, parse: Any) -> object:
    raw = await received(context, _HEALTH_SEND_TIMEOUT_S)
    if len(raw) <= MAX_HEALTH_REQUEST_BYTES:
        return await parse_request(raw, parse)
    # The error's traceback would keep the bytes until the caller has been told.
    del raw
    raise LimitExceededError(f"a health check can have at most {MAX_HEALTH_REQUEST_BYTES:,} bytes")


def _refusal(error: HeliostatError) -> Any:
    """As a stream, it answers without reading the request."""

    async def refuse(_: object, context: Context) -> None:
        await context.abort(code_of(error), str(error)[:_MAX_DETAILS_CHARS])

    return grpc.stream_stream_rpc_method_handler(refuse)


@contextlib.asynccontextmanager
async def reporting(method: str, context: Context) -> AsyncIterator[None]:
    try:
        yield
    except HeliostatError as error:
        await context.abort(code_of(error), str(error)[:_MAX_DETAILS_CHARS])
    except grpc.aio.AbortError:
        raise
    except grpc.aio.InternalError:
        # A write to a caller who has gone. gRPC would log it with a traceback.
        raise asyncio.CancelledError from None
    except Exception:
        log.exception("rpc_failed", method=method)
        await context.abort(grpc.StatusCode.INTERNAL, "internal error; the server's log has more")
