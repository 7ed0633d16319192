"""The cluster service that a command talks to: a server's, or one in this process."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from typing import Literal

from heliostat.client import AsyncClusterClient, TlsFiles
from heliostat.observability.logs import LogOptions, configure_logging
from heliostat.rpc.address import Address, address_of
from heliostat.rpc.auth import Security
from heliostat_cli.commands.cluster.options import Where
from heliostat_server.settings import clusters_folder


@contextlib.asynccontextmanager
async def connect(where: Where) -> AsyncIterator[AsyncClusterClient]:
    async with contextlib.AsyncExitStack() as stack:
        if where.address is None:
            # The token keeps the machine's other users from acting in our name meanwhile.
            token = secrets.token_hex(32)
            address = await stack.enter_async_context(_embedded(where, Security(token)))
            client = AsyncClusterClient(str(address), token=token, tls=False)
        else:
            address, security = address_of(where.address, "--address"), where.security()
            files = [path for path in (where.tls_cert, where.tls_key, where.tls_ca) if path]
            tls: TlsFiles | Literal[False] = TlsFiles(*files) if files else False
            client = AsyncClusterClient(str(address), token=security.token, tls=tls)
        yield await stack.enter_async_context(client)


@contextlib.asynccontextmanager
async def _embedded(where: Where, security: Security) -> AsyncIterator[Address]:
    from heliostat.rpc.server import Server
    from heliostat_instances.clusters.service import ClusterService

    configure_logging(LogOptions(level="error"))
    stop = asyncio.Event()
    async with Server(Address("127.0.0.1", 0), security) as host:
        service = ClusterService(clusters_folder(where.state_dir))
        serving = asyncio.create_task(host.serve([service], stop))
        try:
            await host.own_peer().channel.channel_ready()
            yield host.address
        finally:
            stop.set()
            await serving
