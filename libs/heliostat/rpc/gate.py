"""What happens around every incoming call: the token check, the trace and the error's status."""

import contextlib
import hmac
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
import structlog

from heliostat.errors import HeliostatError
from heliostat.observability import tracing
from heliostat.rpc.security import Security
from heliostat.rpc.status import code_of

log = structlog.get_logger()

Context = grpc.aio.ServicerContext[Any, Any]

# gRPC drops a status whose headers are too large, and a message may quote the caller's text.
_MAX_DETAILS_CHARS = 600


class Gate(grpc.aio.ServerInterceptor):
    def __init__(self, security: Security) -> None:
        self._authorization = security.authorization

    async def intercept_service(
        self,
        continuation: "Callable[[grpc.HandlerCallDetails], Awaitable[Any]]",
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method = handler_call_details.method
        # A kubelet's gRPC probe cannot send a token.
        if method.startswith("/grpc.health.v1."):
            return await continuation(handler_call_details)
        headers = dict(handler_call_details.invocation_metadata)
        if not self._admits(headers.get("authorization", "")):
            return grpc.stream_stream_rpc_method_handler(_refuse)
        handler = await continuation(handler_call_details)
        if handler is None or handler.request_streaming:
            return handler
        traceparent = str(headers.get("traceparent", ""))
        coding = handler.request_deserializer, handler.response_serializer

        async def unary(request: object, context: Context) -> object:
            async with _reporting(method, context):
                with tracing.continued(method.lstrip("/"), traceparent, serving=True):
                    return await handler.unary_unary(request, context)

        async def stream(request: object, context: Context) -> AsyncIterator[object]:
            async with _reporting(method, context):
                async for response in handler.unary_stream(request, context):
                    yield response

        if handler.response_streaming:
            return grpc.unary_stream_rpc_method_handler(stream, *coding)
        return grpc.unary_unary_rpc_method_handler(unary, *coding)

    def _admits(self, offered: str | bytes) -> bool:
        if self._authorization is None:
            return True
        return hmac.compare_digest(str(offered).encode(), self._authorization.encode())


async def _refuse(_: object, context: Context) -> None:
    await context.abort(
        grpc.StatusCode.UNAUTHENTICATED,
        "the token is missing or wrong: send the header `authorization: Bearer TOKEN`, "
        "or set HELIOSTAT_TOKEN",
    )


@contextlib.asynccontextmanager
async def _reporting(method: str, context: Context) -> AsyncIterator[None]:
    try:
        yield
    except HeliostatError as error:
        await context.abort(code_of(error), str(error)[:_MAX_DETAILS_CHARS])
    except grpc.aio.AbortError:
        raise
    except Exception:
        log.exception("rpc_failed", method=method)
        await context.abort(grpc.StatusCode.INTERNAL, "internal error; the server's log has more")
