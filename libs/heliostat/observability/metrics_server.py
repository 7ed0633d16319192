"""The metrics port: Prometheus's own WSGI app, behind a token check and a limit on connections.

The server in `prometheus_client` has neither, and keeps a thread for each idle connection.
"""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Protocol

import h11
import structlog
from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.registry import Collector

from heliostat.rpc.address import Address

log = structlog.get_logger()

MAX_CONNECTIONS = 64
_REQUEST_TIMEOUT_S = 30.0

_Answer = tuple[int, list[tuple[str, str]], bytes]
Refresh = Callable[[], Awaitable[None]]


class MetricsGuard(Protocol):
    async def refusal(self, authorization: str) -> str | None:
        """Why a caller with this `Authorization` header may not scrape, or None if it may."""


@contextlib.asynccontextmanager
async def serving(
    address: Address, guard: MetricsGuard, *collectors: Collector, refresh: Refresh | None = None
) -> AsyncIterator[None]:
    """Raises `OSError` if the port cannot be had.

    For each scrape, `refresh` runs in the event loop, and then the collectors on another thread.
    """
    host = address.host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    bound = socket.create_server((host, address.port), family=family, dualstack_ipv6=host == "::")
    scrapes = _Scrapes(guard, collectors, refresh)
    server = await asyncio.start_server(scrapes.accept, sock=bound, backlog=MAX_CONNECTIONS)
    log.info("serving_metrics", address=str(address))
    try:
        yield
    finally:
        server.close()
        await scrapes.close()


class _Scrapes:
    def __init__(
        self, guard: MetricsGuard, collectors: Sequence[Collector], refresh: Refresh | None
    ) -> None:
        registry = CollectorRegistry()
        for collector in collectors:
            registry.register(collector)
        self._app = make_wsgi_app(registry)
        self._guard = guard
        self._refresh = refresh
        self._one_at_a_time = asyncio.Lock()
        self._open: dict[asyncio.Task[None], None] = {}

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """The oldest connection makes room, so idle ones cannot keep Prometheus out."""
        if len(self._open) >= MAX_CONNECTIONS:
            oldest = next(iter(self._open))
            del self._open[oldest]
            oldest.cancel()
        task = asyncio.create_task(self._serve(reader, writer))
        self._open[task] = None
        task.add_done_callback(lambda _: self._open.pop(task, None))
        task.add_done_callback(lambda _: writer.transport.abort())

    async def close(self) -> None:
        for task in self._open:
            task.cancel()
        await asyncio.gather(*self._open, return_exceptions=True)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        http = h11.Connection(h11.SERVER)
        with contextlib.suppress(OSError, h11.ProtocolError):
            async with asyncio.timeout(_REQUEST_TIMEOUT_S):
                while (request := http.next_event()) is h11.NEED_DATA:
                    http.receive_data(await reader.read(2**14))
                if not isinstance(request, h11.Request):
                    return
                status, headers, body = await self._answer(request)
                headers = [*headers, ("Content-Length", str(len(body))), ("Connection", "close")]
                writer.write(http.send(h11.Response(status_code=status, headers=headers)))
                if request.method != b"HEAD":
                    writer.write(http.send(h11.Data(body)))
                writer.close()
                await writer.wait_closed()

    async def _answer(self, request: h11.Request) -> _Answer:
        environ = {
            f"HTTP_{name.decode().upper().replace('-', '_')}": value.decode("latin-1")
            for name, value in request.headers
        }
        # Ray takes its own header too, for proxies that use the usual one themselves.
        offered = environ.get("HTTP_AUTHORIZATION") or environ.get("HTTP_X_RAY_AUTHORIZATION", "")
        if refusal := await self._guard.refusal(offered):
            return 401, [("WWW-Authenticate", "Bearer")], f"{refusal}\n".encode()
        path, _, query = request.target.decode().partition("?")
        environ.update(REQUEST_METHOD=request.method.decode(), PATH_INFO=path, QUERY_STRING=query)
        started: list[tuple[str, list[tuple[str, str]]]] = []
        if self._refresh is not None:
            await self._refresh()
        async with self._one_at_a_time:
            parts = await asyncio.to_thread(self._app, environ, lambda *head: started.append(head))
        status, headers = started[0]
        return int(status.split()[0]), [each for each in headers if each[0]], b"".join(parts)
