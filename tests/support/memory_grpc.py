"""gRPC servers and asyncio channels without sockets, for tests in virtual time.

Only the transport is replaced. Messages are still serialized, and they pass through the product's
own server, interceptors, retries and deadlines. TLS, keepalive, flow control and the limits that
gRPC itself enforces are absent, so tests of those use real gRPC.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import itertools
from types import SimpleNamespace
from unittest import mock

import grpc
from grpc import StatusCode

from tests.support.ports import free_port

# How long a message takes to arrive.
LATENCY_S = 0.0002
_CONNECT_RETRY_S = 0.01
_REFUSED = "failed to connect to all addresses; last error: Connection refused"
_client_ports = itertools.count(1)


@contextlib.contextmanager
def grpc_in_memory():
    listening = {}
    with (
        mock.patch("grpc.aio.server", functools.partial(_Server, listening)),
        mock.patch("grpc.server", functools.partial(_BlockingServer, listening)),
        mock.patch("grpc.aio.insecure_channel", functools.partial(_Channel, listening)),
    ):
        yield


class _Server:
    def __init__(self, listening, interceptors=(), options=()):
        self._listening = listening
        self._interceptors = interceptors
        self._addresses = []
        self._handlers = []
        self._calls = {}

    def add_generic_rpc_handlers(self, handlers):
        self._handlers += handlers

    def add_registered_method_handlers(self, service, handlers):
        """Generated code adds each of them as a generic handler too."""

    def add_insecure_port(self, address):
        host, _, port = address.rpartition(":")
        port = int(port) or free_port()
        if f"{host}:{port}" in self._listening:
            raise RuntimeError(f"Failed to bind to address {address}")
        self._addresses.append(f"{host}:{port}")
        return port

    async def start(self):
        self._listen()

    async def stop(self, grace):
        """As in gRPC, it cancels the handlers that are left and does not wait for them."""
        self._stop_listening()
        if grace and self._calls:
            await asyncio.wait(self._calls, timeout=grace)
        for call in list(self._calls.values()):
            call.end(StatusCode.UNAVAILABLE, "Cancelling all calls")

    def accept(self, call):
        # A handler sees none of its caller's context variables, such as the current trace.
        task = asyncio.create_task(self._serve(call), context=contextvars.Context())
        self._calls[task] = call
        task.add_done_callback(self._calls.pop)
        return task

    def _listen(self):
        self._listening |= dict.fromkeys(self._addresses, self)

    def _stop_listening(self):
        while self._addresses:
            self._listening.pop(self._addresses.pop(), None)

    async def _serve(self, call):
        context = _Context(call)
        try:
            if handler := await self._find_handler(self._interceptors, call.details):
                await _run_handler(handler, context)
            else:
                context.abort(StatusCode.UNIMPLEMENTED, "Method not found!")
        except grpc.aio.AbortError:
            pass
        except asyncio.CancelledError:
            call.end(StatusCode.CANCELLED, "Cancelled by the server")
            raise
        except Exception as error:
            if context.code is StatusCode.OK:
                context.code = StatusCode.UNKNOWN
            context.details = f"Unexpected {type(error)}: {error}"
        call.end(context.code, context.details, context.trailing_metadata)

    async def _find_handler(self, interceptors, details):
        if interceptors:
            rest = functools.partial(self._find_handler, interceptors[1:])
            return await interceptors[0].intercept_service(rest, details)
        return next(filter(None, (each.service(details) for each in self._handlers)), None)


class _BlockingServer(_Server):
    """For `grpc.server`. Its handlers run in the event loop, and so must return at once."""

    def __init__(self, listening, threads, handlers=(), interceptors=None, options=()):
        super().__init__(listening)
        self.add_generic_rpc_handlers(handlers)

    def start(self):
        self._listen()

    def stop(self, grace):
        self._stop_listening()
        return SimpleNamespace(wait=lambda: True)


async def _run_handler(handler, context):
    context.deserialize = handler.request_deserializer
    context.serialize = handler.response_serializer
    behaviour = (
        handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream
    )
    result = behaviour(None if handler.request_streaming else await context.read(), context)
    if inspect.isasyncgen(result):
        async with contextlib.aclosing(result):
            async for response in result:
                await context.write(response)
        return
    if inspect.isawaitable(result):
        result = await result
    if not handler.response_streaming:
        await context.write(result)


class _Context:
    """The server's end of a call."""

    def __init__(self, call):
        self.code, self.details, self.trailing_metadata = StatusCode.OK, "", ()
        self.deserialize = self.serialize = None
        self._call = call
        self._requests = [call.request]

    async def read(self):
        return _convert(self.deserialize, self._requests.pop()) if self._requests else grpc.aio.EOF

    async def write(self, response):
        data = _convert(self.serialize, response)
        await asyncio.sleep(LATENCY_S)
        self._call.responses.put_nowait(data)

    def abort(self, code, details="", trailing_metadata=()):
        """It raises at once, which suits both the handlers that await it and those that do not."""
        self.code, self.details, self.trailing_metadata = code, details, trailing_metadata
        raise grpc.aio.AbortError

    def set_code(self, code):
        self.code = code

    def set_details(self, details):
        self.details = details

    def invocation_metadata(self):
        return self._call.details.invocation_metadata

    def time_remaining(self):
        deadline_s = self._call.deadline_s
        return deadline_s and max(deadline_s - asyncio.get_running_loop().time(), 0)

    def peer(self):
        return f"ipv4:127.0.0.1:{self._call.port}"

    def peer_identities(self):
        return None


@grpc.aio.Channel.register
class _Channel:
    def __init__(self, listening, address, options=()):
        self.calls = set()
        self.port = next(_client_ports)
        # Google's client adds its logging here. It is never called.
        self._unary_unary_interceptors = []
        self._listening = listening
        self._address = address

    def server(self):
        return self._listening.get(self._address)

    def unary_unary(self, method, request_serializer=None, response_deserializer=None, **_):
        def begin(request, *, timeout=None, metadata=None, **_):
            details = SimpleNamespace(method=method, invocation_metadata=tuple(metadata or ()))
            data = _convert(request_serializer, request)
            return _Call(self, details, data, response_deserializer, timeout)

        return begin

    unary_stream = unary_unary

    def get_state(self):
        states = grpc.ChannelConnectivity
        return states.READY if self.server() else states.TRANSIENT_FAILURE

    async def channel_ready(self):
        while not self.server():  # noqa: ASYNC110
            await asyncio.sleep(_CONNECT_RETRY_S)

    async def close(self, grace=None):
        for call in list(self.calls):
            call.cancel()


class _Call:
    """The caller's end of a call. Await it for one response, or read a stream from it."""

    def __init__(self, channel, details, request, deserialize, timeout_s):
        self.details, self.request = details, request
        self.port = channel.port
        self.responses = asyncio.Queue()
        self._channel, self._deserialize = channel, deserialize
        self._has_ended, self._failure = False, None
        loop = asyncio.get_running_loop()
        self._pending = [loop.call_later(LATENCY_S, self._arrive)]
        self.deadline_s = None if timeout_s is None else loop.time() + timeout_s
        if timeout_s is not None:
            late = StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded"
            self._pending.append(loop.call_later(timeout_s, self.end, *late))
        channel.calls.add(self)

    def _arrive(self):
        if server := self._channel.server():
            self._pending.append(server.accept(self))
        else:
            self.end(StatusCode.UNAVAILABLE, _REFUSED)

    def end(self, code, details, trailing_metadata=()):
        trailer = grpc.aio.Metadata(*trailing_metadata)
        failure = grpc.aio.AioRpcError(code, grpc.aio.Metadata(), trailer, details)
        self._end_with(None if code is StatusCode.OK else failure)

    def cancel(self):
        self._end_with(asyncio.CancelledError())

    def _end_with(self, failure):
        if self._has_ended:
            return
        self._has_ended, self._failure = True, failure
        self._channel.calls.remove(self)
        self.responses.put_nowait(grpc.aio.EOF)
        for each in self._pending:
            if each is not asyncio.current_task():
                each.cancel()

    async def read(self):
        try:
            has_more = not (self._has_ended and self.responses.empty())
            data = await self.responses.get() if has_more else grpc.aio.EOF
        except asyncio.CancelledError:
            self.cancel()
            raise
        if data is not grpc.aio.EOF:
            return _convert(self._deserialize, data)
        if self._failure:
            raise self._failure
        return data

    async def __aiter__(self):
        while (response := await self.read()) is not grpc.aio.EOF:
            yield response

    def __await__(self):
        return self._only_response().__await__()

    async def _only_response(self):
        (response,) = [each async for each in self]
        return response


def _convert(codec, value):
    return codec(value) if codec else value
