"""The life of a hub's process."""

import asyncio
import os

import structlog

from heliostat_cli.commands.serve.options import LoggingOptions
from heliostat_cli.commands.serve.process import server_process
from heliostat_cli.hub_security_options import HubSecurityOptions
from heliostat_cli.signals import stop_on_signals
from heliostat_server import tuning
from heliostat_server.hub import assemble_hub
from heliostat_server.hub_server import HubSecurity
from heliostat_server.hub_settings import HubSettings

log = structlog.get_logger()


def run_hub(settings: HubSettings, security: HubSecurityOptions, logging: LoggingOptions) -> None:
    with server_process(logging, "heliostat-hub"):
        asyncio.run(_serve(settings, security.hub_security()))


async def _serve(settings: HubSettings, security: HubSecurity) -> None:
    stop = stop_on_signals()
    async with assemble_hub(settings, security) as (host, services):
        tuning.settle()
        log.info("starting", pid=os.getpid(), state_folder=str(settings.state_folder()))
        await host.serve(services, stop)
