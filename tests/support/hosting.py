"""Run services in the test's own event loop, on a free loopback port."""

import asyncio
import contextlib

from heliostat.rpc.address import Address
from heliostat.rpc.auth import Security
from heliostat.rpc.channel import Peer
from heliostat.rpc.server import Server


@contextlib.asynccontextmanager
async def hosted(make_services, security=None, port=0):
    """Serve `make_services(peer)`, and yield that peer. `peer.address` is the server's."""
    stop = asyncio.Event()
    security = security or Security()
    async with (
        Server(Address("127.0.0.1", port), security) as host,
        Peer("Heliostat", str(host.address), security, of_service=True) as peer,
    ):
        serving = asyncio.create_task(host.serve(make_services(peer), stop))
        try:
            await asyncio.wait_for(peer.channel.channel_ready(), 30)
            yield peer
        finally:
            stop.set()
            await serving
