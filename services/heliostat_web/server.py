"""Serves the site in the caller's event loop.

async with serving(Target("127.0.0.1:7460")) as site:
    print(site.link)
    await stop.wait()
"""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field

import uvicorn

from heliostat.errors import RefusedError
from heliostat.rpc.address import LOOPBACK_FOR, Address
from heliostat.rpc.listener import bound_socket
from heliostat_web.app import build_app
from heliostat_web.cookie import SessionCookie, default_key
from heliostat_web.settings import SiteSettings
from heliostat_web.sign_in import SignIn
from heliostat_web.upstream import Target, Upstream

SHUTDOWN_GRACE_S = 1
# Longer than a load balancer keeps an idle connection, so that it never reuses a closed one.
KEEP_ALIVE_S = 620


@dataclass(frozen=True, slots=True)
class Site:
    url: str
    link: str = field(repr=False)
    """Opening it signs a browser in with the site's own token. Keep it out of logs."""
    find_server: Callable[[], Awaitable[object]] = field(repr=False)
    """Raises `UnavailableError` if the server that the site reads has not answered yet."""


@contextlib.asynccontextmanager
async def serving(target: Target, settings: SiteSettings | None = None) -> AsyncIterator[Site]:
    """Raises `RefusedError` if the port is taken. Signals are left to the caller."""
    settings = settings or SiteSettings()
    with _listener(settings.address) as listener:
        async with Upstream(target) as upstream:
            cookie = SessionCookie(settings.cookie_key or default_key(), target.addresses)
            sign_in = SignIn(upstream, cookie, settings.proxy_secret)
            config = uvicorn.Config(
                build_app(sign_in, [settings.address.host, *settings.allowed_hosts]),
                http="h11",
                ws="none",
                lifespan="off",
                log_config=None,
                log_level=max(logging.root.level, logging.WARNING),
                # It would hold the link's secret.
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=KEEP_ALIVE_S,
                timeout_graceful_shutdown=SHUTDOWN_GRACE_S,
            )
            server, url = _Server(config), _url(settings.address, listener)
            # A task group would wrap the errors of the caller's own block.
            running = asyncio.create_task(server.serve([listener]))
            try:
                yield Site(url, url + sign_in.link_path, upstream.find)
            finally:
                server.should_exit = True
                await running


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def _listener(listen: Address) -> socket.socket:
    try:
        return bound_socket(listen)
    except RefusedError as error:
        raise RefusedError(f"{error}; choose another address with --listen") from error


def _url(listen: Address, listener: socket.socket) -> str:
    host = LOOPBACK_FOR.get(listen.host, listen.host)
    return f"http://{Address(host, listener.getsockname()[1])}"
