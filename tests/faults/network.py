"""gRPC without sockets. Real stubs call real servicers, over links that lose and repeat things."""

import asyncio
import contextvars
from dataclasses import dataclass
from types import SimpleNamespace

import grpc

from heliostat.errors import HeliostatError
from heliostat.rpc.errors import code_of
from tests.faults.random_streams import SOUND
from tests.faults.virtual_time import current_process, settle

# Scaling never waits for that service, so its stand-in takes whatever it is sent.
TELEMETRY_ADDRESS = "telemetry.invalid:1"

_LINKS = {
    "ApplyPlan": "plan",
    "DrainNode": "drain",
    "GetSnapshot": "snapshot",
    "GetFleet": "fleet",
    "ClaimCluster": "claim",
    "GetClusterStatus": "gcs read",
    "InternalKVGet": "gcs read",
    "InternalKVPut": "gcs write",
}
_CONTEXT = SimpleNamespace(peer=lambda: "ipv4:127.0.0.1:1", peer_identities=tuple)
_NEVER_AT_ONCE = ("GetClusterStatus", "DrainNode")


class Process:
    """One life of one service."""

    def __init__(self, name, site=None):
        self.name = name
        self.site = site
        self.journal = self.mode = None
        """Only an instances service has these."""
        self.alive = True
        self.tasks = {}
        self.methods = {}
        self.on_death = {}
        self._context = contextvars.Context()
        self._context.run(current_process.set, self)

    def spawn(self, coroutine, loop=None):
        loop = loop or asyncio.get_running_loop()
        return loop.create_task(coroutine, context=self._context.copy())

    def kill(self):
        """As SIGKILL: no task gets past its await, and nothing that unwinds reaches anyone."""
        self.alive = False
        for task in list(self.tasks):
            task.cancel()
        for call in list(self.on_death.values()):
            call(_failure(grpc.StatusCode.UNAVAILABLE, "the connection was reset"))

    def require_alive(self):
        if not self.alive:
            raise asyncio.CancelledError

    def add_generic_rpc_handlers(self, handlers):
        pass

    def add_registered_method_handlers(self, service, handlers):
        self.methods |= {f"/{service}/{name}": each for name, each in handlers.items()}


@dataclass(eq=False)
class Call:
    caller: Process
    method: str
    request: object
    response: object = None
    server: Process = None
    as_of_s: float = 0.0
    """When the facts in the response were read at their source."""


class Network:
    def __init__(self, chance, trace):
        self.listening = {}
        self.nearby = set()
        """Stand-ins that answer in no time unless a fault strikes, which halves the events."""
        self.telemetry_replies = {}
        """By method. Any other gets an empty reply."""
        self.on_sent, self.on_served, self.on_answered = [], [], []
        self._chance = chance
        self._trace = trace

    def channel(self, address, options=None):
        return _Channel(self, address)

    async def call(self, address, path, request, read, timeout_s):
        caller, loop = current_process.get(), asyncio.get_running_loop()
        caller.require_alive()
        if address == TELEMETRY_ADDRESS:
            return read(self.telemetry_replies.get(path.rpartition("/")[2], b""))
        method = path.rpartition("/")[2]
        data = request.SerializeToString()
        for listener in self.on_sent:
            listener(Call(caller, method, request))
        fate = self._chance.fate(_LINKS.get(method, "other"), caller, timeout_s)
        if fate is SOUND and address in self.nearby and method not in _NEVER_AT_ONCE:
            response = await self._call_at_once(self.listening[address].methods[path], data)
            return response.SerializeToString() if read is bytes else response
        answer = loop.create_future()

        def send(there_s, future):
            loop.call_later(there_s, self._arrive, caller, address, path, data, future, fate)

        if fate.arrives:
            send(fate.there_s, answer)
        if fate.again_s is not None:
            send(fate.again_s, loop.create_future())
        if fate.breaks_s is not None:
            broken = _failure(grpc.StatusCode.UNAVAILABLE, "the link broke")
            loop.call_later(fate.breaks_s, settle, answer, broken)
        deadline = loop.call_later(timeout_s, _expire, answer)
        try:
            call = await answer
        finally:
            deadline.cancel()
        for listener in self.on_answered:
            listener(call)
        return read(call.response.SerializeToString())

    async def _call_at_once(self, handler, data):
        try:
            return await handler.unary_unary(handler.request_deserializer(data), _CONTEXT)
        except HeliostatError as error:
            raise _failure(code_of(error), str(error)) from None

    def _arrive(self, caller, address, path, data, answer, fate):
        server = self.listening.get(address)
        if server is None or not server.alive:
            settle(answer, _failure(grpc.StatusCode.UNAVAILABLE, "nothing listens there"))
            return
        handler = server.methods[path]
        call = Call(caller, path.rpartition("/")[2], handler.request_deserializer(data))
        call.server = server
        server.on_death[call] = lambda failure: settle(answer, failure)
        server.spawn(self._serve(handler, call, answer, fate))

    async def _serve(self, handler, call, answer, fate):
        try:
            call.response, outcome = await handler.unary_unary(call.request, _CONTEXT), call
        except HeliostatError as error:
            outcome = _failure(code_of(error), str(error))
            if call.method in ("ApplyPlan", "DrainNode"):
                self._trace.note(f"{call.method} fails: {type(error).__name__}", error)
        except Exception as error:
            outcome = _failure(grpc.StatusCode.INTERNAL, repr(error))
            self._trace.violate("error", f"{call.method} raised {error!r}")
        else:
            for listener in self.on_served:
                listener(call)
        del call.server.on_death[call]
        if fate.back_s == 0:
            settle(answer, outcome)
        elif fate.back_s is not None:
            asyncio.get_running_loop().call_later(fate.back_s, settle, answer, outcome)

    def stream(self, address, path, request, timeout_s):
        caller = current_process.get()
        caller.require_alive()
        is_mute = self._chance.strikes("watch: silent")
        return _Stream(self.listening.get(address), path, request, timeout_s, is_mute)


class _Channel:
    def __init__(self, network, address):
        self._network = network
        self._address = address

    def unary_unary(self, path, request_serializer=None, response_deserializer=bytes, **_):
        def call(request, timeout, metadata):
            return self._network.call(self._address, path, request, response_deserializer, timeout)

        return call

    def unary_stream(self, path, **_):
        return lambda request, timeout, metadata: self._network.stream(
            self._address, path, request, timeout
        )

    def get_state(self):
        return grpc.ChannelConnectivity.READY

    async def close(self):
        pass


class _Stream:
    def __init__(self, server, path, request, timeout_s, is_mute):
        self._server = server
        self._items = asyncio.Queue()
        self._pump = None
        put, late = self._items.put_nowait, _failure(grpc.StatusCode.DEADLINE_EXCEEDED, "")
        self._deadline = asyncio.get_running_loop().call_later(timeout_s, put, late)
        if server is None or not server.alive:
            put(_failure(grpc.StatusCode.UNAVAILABLE, "nothing listens there"))
        elif not is_mute:
            server.on_death[self] = put
            self._pump = server.spawn(self._follow(server.methods[path], request))

    async def _follow(self, handler, request):
        async for response in handler.unary_stream(request, None):
            self._items.put_nowait(response)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if isinstance(item := await self._items.get(), Exception):
            raise item
        return item

    def cancel(self):
        self._deadline.cancel()
        if self._pump is not None:
            self._pump.cancel()
            self._server.on_death.pop(self, None)


def _expire(answer):
    settle(answer, _failure(grpc.StatusCode.DEADLINE_EXCEEDED, ""))


def _failure(code, details):
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)
