"""The virtual clock, and that gRPC in memory behaves as real gRPC does."""

import asyncio
import contextlib
import threading
import time

import grpc
import pytest

from tests.support import virtual_time
from tests.support.ports import free_address

BOUND_AT_IMPORT = time.time


@pytest.mark.virtual_time
async def test_a_day_passes_at_once_on_both_clocks():
    clocks = time.monotonic, time.time, BOUND_AT_IMPORT
    before = [clock() for clock in clocks]
    await asyncio.sleep(86_400)
    passed = [clock() - then for clock, then in zip(clocks, before, strict=True)]
    assert passed == pytest.approx([86_400] * 3, abs=0.01)


@pytest.mark.virtual_time
async def test_slow_thread_misses_no_deadline(monkeypatch):
    monkeypatch.setattr(virtual_time, "THREAD_PATIENCE_S", 600)
    await asyncio.wait_for(asyncio.to_thread(time.sleep, 0.05), 0.01)


@pytest.mark.virtual_time
async def test_slow_thread_is_not_overtaken(monkeypatch):
    monkeypatch.setattr(virtual_time, "THREAD_PATIENCE_S", 600)
    finished = []

    async def work(seconds):
        await asyncio.to_thread(time.sleep, seconds)
        finished.append(seconds)

    await asyncio.gather(work(0.05), work(0))
    assert finished == [0.05, 0]


@pytest.mark.virtual_time
async def test_thread_that_waits_for_a_timer_is_released(monkeypatch):
    monkeypatch.setattr(virtual_time, "THREAD_PATIENCE_S", 0.01)
    due = threading.Event()
    asyncio.get_running_loop().call_later(0.01, due.set)
    assert await asyncio.to_thread(due.wait, 60)


def test_clocks_are_real_again_once_the_loop_is_closed():
    with asyncio.Runner(loop_factory=virtual_time.VirtualTimeLoop) as runner:
        runner.run(asyncio.sleep(86_400))
    assert time.time() == pytest.approx(time.time_ns() / 1e9, abs=600)


class Echo:
    def __init__(self):
        self.watch_ended = asyncio.Event()

    async def answer(self, request, context):
        if request == b"abort":
            await context.abort(grpc.StatusCode.ABORTED, "refused")
        if request == b"raise":
            raise ValueError
        if request == b"hang":
            await asyncio.Event().wait()
        return request + dict(context.invocation_metadata())["suffix"].encode()

    async def watch(self, request, context):
        try:
            await context.write(request)
            await asyncio.Event().wait()
        finally:
            self.watch_ended.set()


@contextlib.asynccontextmanager
async def serving(echo):
    server = grpc.aio.server()
    methods = {
        "Answer": grpc.unary_unary_rpc_method_handler(echo.answer),
        "Watch": grpc.unary_stream_rpc_method_handler(echo.watch),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Echo", methods)])
    server.add_insecure_port(address := free_address())
    await server.start()
    channel = grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
    try:
        yield server, channel
    finally:
        await channel.close()
        await server.stop(None)


async def code_of(call):
    with pytest.raises(grpc.aio.AioRpcError) as failure:
        await call
    return failure.value.code().name


class TransportContract:
    async def test_call_is_answered_or_fails_with_its_status(self):
        async with serving(Echo()) as (_, channel):
            answer = channel.unary_unary("/Echo/Answer")
            assert await answer(b"a", metadata=[("suffix", "b")]) == b"ab"
            assert await code_of(answer(b"abort")) == "ABORTED"
            assert await code_of(answer(b"raise")) == "UNKNOWN"
            assert await code_of(answer(b"hang", timeout=0.01)) == "DEADLINE_EXCEEDED"
            assert await code_of(channel.unary_unary("/Echo/Absent")(b"")) == "UNIMPLEMENTED"

    async def test_cancelled_watch_ends_its_handler(self):
        async with serving(echo := Echo()) as (_, channel):
            watch = channel.unary_stream("/Echo/Watch")(b"a")
            assert await watch.read() == b"a"
            watch.cancel()
            await asyncio.wait_for(echo.watch_ended.wait(), 60)

    async def test_stopped_server_breaks_its_watches_and_refuses_calls(self):
        async with serving(Echo()) as (server, channel):
            watch = channel.unary_stream("/Echo/Watch")(b"a")
            await watch.read()
            await server.stop(None)
            assert await code_of(watch.read()) in ("UNAVAILABLE", "CANCELLED")
            assert await code_of(channel.unary_unary("/Echo/Answer")(b"")) == "UNAVAILABLE"


class TestRealGrpc(TransportContract):
    pass


@pytest.mark.virtual_time
class TestGrpcInMemory(TransportContract):
    pass
