"""The metrics port: Prometheus's own WSGI app, behind a token check and a limit on connections.

The server in `prometheus_client` has neither, and keeps a thread for each idle connection.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

import h11
import structlog
from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.registry import Collector

from heliostat.feeds.gcs_access import GcsAccess
from heliostat.rpc.address import Address
from heliostat.rpc.permissions import carries

log = structlog.get_logger()

MAX_CONNECTIONS = 64
_REQUEST_TIMEOUT_S = 30.0

_Answer = tuple[int, list[tuple[str, str]], bytes]
_REFUSAL: _Answer = (
    401,
    [("WWW-Authenticate", "Bearer")],
    b"Ray's token authentication is on. Send `Authorization: Bearer TOKEN` with Ray's token, "
    b"or with one of Heliostat's.\n",
)


@dataclass(frozen=True, slots=True)
class MetricsGuard:
    """Wants a token whenever Ray 2.61's own metrics ports do."""

    gcs: GcsAccess
    known_tokens: Callable[[], Sequence[str | None]]

    async def admits(self, authorization: str) -> bool:
        if os.environ.get("RAY_AUTH_SKIP_METRICS", "").lower() in ("1", "true"):
            return True
        if any(carries(authorization, token) for token in self.known_tokens()):
            return True
        is_on_here = os.environ.get("RAY_AUTH_MODE", "").lower() == "token"
        if not (is_on_here or await self.gcs.wants_token()):
            return True
        scheme, _, token = authorization.partition(" ")
        return scheme == "Bearer" and await self.gcs.takes(token)


@contextlib.asynccontextmanager
async def serving(
    advertised: Address, guard: MetricsGuard, *collectors: Collector
) -> AsyncIterator[None]:
    """Serve on the advertised port. As in Ray, any address but loopback means all interfaces."""
    everywhere = "::" if ":" in advertised.host else "0.0.0.0"
    host = advertised.host if advertised.is_loopback else everywhere
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    bound = socket.create_server(
        (host, advertised.port), family=family, dualstack_ipv6=host == "::"
    )
    scrapes = _Scrapes(guard, collectors)
    server = await asyncio.start_server(scrapes.accept, sock=bound, backlog=MAX_CONNECTIONS)
    log.info("serving_metrics", address=str(advertised))
    try:
        yield
    finally:
        server.close()
        await scrapes.close()


class _Scrapes:
    def __init__(self, guard: MetricsGuard, collectors: Sequence[Collector]) -> None:
        registry = CollectorRegistry()
        for collector in collectors:
            registry.register(collector)
        self._app = make_wsgi_app(registry)
        self._guard = guard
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
        if not await self._guard.admits(offered):
            return _REFUSAL
        path, _, query = request.target.decode().partition("?")
        environ.update(REQUEST_METHOD=request.method.decode(), PATH_INFO=path, QUERY_STRING=query)
        started: list[tuple[str, list[tuple[str, str]]]] = []
        async with self._one_at_a_time:
            parts = await asyncio.to_thread(self._app, environ, lambda *head: started.append(head))
        status, headers = started[0]
        return int(status.split()[0]), [each for each in headers if each[0]], b"".join(parts)
