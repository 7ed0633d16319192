"""Builds a hub: its server, its database, and the files that it follows."""

import contextlib
from collections.abc import AsyncIterator

from heliostat.rpc.address import address_of
from heliostat.rpc.server import Service
from heliostat_server.hub_server import HubSecurity, HubServer
from heliostat_server.hub_settings import HubSettings
from heliostat_telemetry.event_store import Retention
from heliostat_telemetry.hub.budgets import BudgetsFile
from heliostat_telemetry.hub.default_policy import DefaultPolicy
from heliostat_telemetry.hub.metrics import serving_metrics
from heliostat_telemetry.hub.service import open_hub


@contextlib.asynccontextmanager
async def assemble_hub(
    settings: HubSettings, security: HubSecurity
) -> AsyncIterator[tuple[HubServer, list[Service]]]:
    folder = settings.state_folder()
    retention = Retention(settings.history_events, settings.history_days * 86_400)
    policy = DefaultPolicy(settings.policy, folder)
    budgets = BudgetsFile(settings.budgets, folder)
    health = settings.health_listen
    # Opened before the server, so that files stay open until the last call has been answered.
    with open_hub(folder, retention, settings.report_interval_s, policy, budgets) as hub:
        async with HubServer(
            address_of(settings.listen, "--listen"),
            security,
            folder,
            health_listen=address_of(health, "--health-listen") if health else None,
            report_interval_s=settings.report_interval_s,
        ) as host:
            hub.warning_sources.append(host.warnings)
            host.hub_access.on_refused_report = hub.report_counts.count_denied
            async with serving_metrics(settings.metrics_listen, security.security, hub):
                yield host, [hub]
