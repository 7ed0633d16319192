"""The life of the site's process."""

import asyncio
import os
import sys

import structlog

from heliostat.errors import InvalidInputError, UnavailableError
from heliostat.observability.logs import LogOptions, configure_logging
from heliostat.rpc.address import address_of
from heliostat_cli.discovery import service_address
from heliostat_cli.hub_choice import named_hub, possible_hub
from heliostat_cli.query_options import ServerOptions
from heliostat_cli.signals import stop_on_signals
from heliostat_server import tuning
from heliostat_web.server import Site, serving
from heliostat_web.settings import SiteSettings
from heliostat_web.upstream import Target

log = structlog.get_logger()

_TELEMETRY_VARIABLE = "HELIOSTAT_TELEMETRY_ADDRESS"


def run_site(client: ServerOptions, settings: SiteSettings) -> None:
    target = target_of(client)
    has_token = target.has_token()
    if settings.proxy_secret and not has_token:
        raise InvalidInputError(
            "--proxy-secret-file needs a token for the site to read with, such as the read-only "
            "one: give --token-file, or for a hub --hub-token-file"
        )
    tuning.allow_many_files()
    # On a terminal, log lines would bury the link.
    configure_logging(LogOptions(level="warning" if sys.stdout.isatty() else "info"))
    asyncio.run(_serve(target, settings, with_link=has_token and not _is_output_a_log(settings)))


def target_of(client: ServerOptions) -> Target:
    if hub := named_hub(client, is_default=True):
        target = Target(hub=hub)
    else:
        telemetry = os.environ.get(_TELEMETRY_VARIABLE)
        target = Target(
            str(service_address(client.address, "the autoscaler service")),
            client.security(),
            possible_hub(client),
            str(address_of(telemetry, _TELEMETRY_VARIABLE)) if telemetry else None,
        )
    if target.hub:
        # A file that cannot be used is an error now, and not on the first page.
        target.hub.tls()
        target.hub.token()
    return target


def _is_output_a_log(settings: SiteSettings) -> bool:
    """In a pod even a terminal's output is logged. systemd sets the second variable."""
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return True
    is_service = "JOURNAL_STREAM" in os.environ or not settings.address.is_loopback
    return is_service and not sys.stdout.isatty()


async def _serve(target: Target, settings: SiteSettings, *, with_link: bool) -> None:
    stop = stop_on_signals()
    async with serving(target, settings) as site:
        log.info("listening", url=site.url, reads=target.addresses)
        if with_link:
            print(f"Open this link, which signs you in:\n\n  {site.link}\n", flush=True)
        else:
            print(f"Open {site.url} and sign in with a token.", flush=True)
        check = asyncio.create_task(_warn_if_nothing_answers(site))
        await stop.wait()
        check.cancel()


async def _warn_if_nothing_answers(site: Site) -> None:
    try:
        await site.find_server()
    except UnavailableError as error:
        warning = f"Warning: there is nothing to show yet, and each page will try again: {error}"
        print(warning, file=sys.stderr, flush=True)
