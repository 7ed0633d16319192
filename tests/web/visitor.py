"""The site in the test's own event loop, and an HTTP client of it that keeps cookies."""

import contextlib

import httpx2

from heliostat.rpc.hub_connection import HubConnection
from heliostat_web.server import serving
from heliostat_web.settings import SiteSettings
from heliostat_web.upstream import Target

REFRESH = {"X-Heliostat-Refresh": "1"}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def of_hub(hub, token_file=None):
    return Target(hub=HubConnection(hub.address, token_file, plaintext=True))


@contextlib.asynccontextmanager
async def visiting(target, **settings):
    """Yields a client that follows no redirect. Its `link` is the one that the command prints."""
    async with (
        serving(target, SiteSettings(**{"listen": "127.0.0.1:0"} | settings)) as site,
        httpx2.AsyncClient(base_url=site.url, trust_env=False, timeout=60) as client,
    ):
        client.link = site.link
        yield client


async def sign_in(client, token, destination="/", **options):
    return await client.post("/sign-in", data={"token": token, "next": destination}, **options)
