"""What a host waits for as it stops."""

import asyncio

import grpc
import pytest
from google.protobuf.empty_pb2 import Empty

from tests.support.hosting import hosted

pytestmark = pytest.mark.real_time


class Lingering:
    """Has one watch, which runs `tidy_up` once it is cut off."""

    def __init__(self, tidy_up):
        self.tidy_up = tidy_up
        self.ended = False

    def register(self, server):
        watch = grpc.unary_stream_rpc_method_handler(
            self.watch, Empty.FromString, Empty.SerializeToString
        )
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler("test.Lingering", {"Watch": watch})]
        )
        return []

    async def watch(self, request, context):
        try:
            yield Empty()
            await asyncio.Event().wait()
        finally:
            await self.tidy_up()
            self.ended = True

    async def run(self):
        await asyncio.Event().wait()

    def is_healthy(self):
        return True

    is_alive = is_healthy


async def stop_while_watched(service):
    async with hosted(lambda _: [service]) as peer:
        call = peer.channel.unary_stream("/test.Lingering/Watch")(b"")
        await call.read()


async def test_call_that_was_cut_off_has_ended_before_the_host_has(monkeypatch):
    monkeypatch.setattr("heliostat.rpc.server.CALLS_END_S", 60)
    service = Lingering(lambda: asyncio.sleep(0.3))
    await stop_while_watched(service)
    assert service.ended


async def test_call_that_will_not_end_does_not_keep_the_host_running():
    release = asyncio.Event()
    service = Lingering(release.wait)
    await asyncio.wait_for(stop_while_watched(service), 60)
    assert not service.ended
    release.set()
