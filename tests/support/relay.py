"""A TCP relay whose connections can die with no reset, as when a load balancer forgets them."""

import asyncio
import contextlib


class Relay:
    def __init__(self, host, port):
        self.port = None
        self.is_silent = False
        """Whether new connections are dead from their start."""
        self._target = host, port
        self._alive = set()
        self._tasks = set()
        self._asked = None

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._carry, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def forget_connections(self):
        """Those that are open now carry nothing more, and neither end is told."""
        self._alive.clear()

    async def forget_watches(self):
        """As `forget_connections`, but spare the next one to carry anything."""
        self._asked = asyncio.get_running_loop().create_future()
        self._alive &= {await self._asked}

    async def _carry(self, from_client, to_client):
        connection = asyncio.current_task()
        self._tasks.add(connection)
        if not self.is_silent:
            self._alive.add(connection)
        with contextlib.closing(to_client), contextlib.suppress(asyncio.CancelledError):
            from_server, to_server = await asyncio.open_connection(*self._target)
            with contextlib.closing(to_server):
                await asyncio.gather(
                    self._copy(connection, from_client, to_server),
                    self._copy(connection, from_server, to_client),
                )

    async def _copy(self, connection, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                if self._asked and not self._asked.done():
                    self._asked.set_result(connection)
                if connection in self._alive:
                    writer.write(data)
        if connection in self._alive:
            writer.close()
