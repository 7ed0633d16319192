"""`heliostat hub`, `heliostat hub backup` and `heliostat hub restore`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from heliostat.errors import InvalidInputError
from heliostat_cli.commands.serve.options import HealthListen, LoggingOptions
from heliostat_cli.hub_options import HUB_VARIABLE, HubOptions
from heliostat_cli.hub_security_options import HubSecurityOptions
from heliostat_cli.options import SecurityOptions, TokenFile, gathered
from heliostat_server.hub_settings import HubSettings

hub = typer.Typer()

StateDir = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        envvar="HELIOSTAT_STATE_DIR",
        help="For all that the hub stores. By default ~/.local/state/heliostat/hub.",
    ),
]


@dataclass(frozen=True)
class HubProcessOptions(LoggingOptions, HubSecurityOptions):
    pass


@hub.callback(invoke_without_command=True)
@gathered
def serve_hub(
    process: HubProcessOptions,
    context: typer.Context,
    listen: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT",
            envvar="HELIOSTAT_LISTEN",
            help="Where to serve. Any address but loopback needs a token.",
        ),
    ] = HubSettings.listen,
    state_dir: StateDir = None,
    health_listen: HealthListen = None,
    metrics_listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            envvar="HELIOSTAT_METRICS_LISTEN",
            help="Serve Prometheus metrics here.",
        ),
    ] = None,
    policy: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            envvar="HELIOSTAT_DEFAULT_POLICY",
            help="Defaults under each cluster's own policy. Read again when it changes.",
        ),
    ] = None,
    budgets: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            envvar="HELIOSTAT_BUDGETS",
            help="Monthly budgets by team. Read again when it changes.",
        ),
    ] = None,
    history_events: Annotated[
        int,
        typer.Option(
            metavar="COUNT",
            min=1,
            max=10**12,
            envvar="HELIOSTAT_HISTORY_EVENTS",
            help="The most events to keep, of all clusters together.",
        ),
    ] = HubSettings.history_events,
    history_days: Annotated[
        float,
        typer.Option(
            metavar="DAYS",
            envvar="HELIOSTAT_HISTORY_DAYS",
            help="How long to keep an event, and the last status of a cluster that has ended.",
        ),
    ] = HubSettings.history_days,
    report_interval: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            envvar="HELIOSTAT_REPORT_INTERVAL",
            help="How often clusters report. One that misses four reports is silent.",
        ),
    ] = HubSettings.report_interval_s,
) -> None:
    """Keep the status, events and costs of many clusters, also after they end.

    \b
    Examples:
      heliostat hub
      heliostat run --hub 127.0.0.1:7464 --gcs-address 127.0.0.1:6379 --config cluster.yaml
      heliostat status --all-clusters
    """
    if context.invoked_subcommand is not None:
        _refuse_flags_before(context)
        return
    from heliostat_cli.commands.hub.process import run_hub

    settings = HubSettings(
        listen=listen,
        state_dir=state_dir,
        health_listen=health_listen,
        metrics_listen=metrics_listen,
        policy=policy,
        budgets=budgets,
        history_events=history_events,
        history_days=history_days,
        report_interval_s=report_interval,
    )
    run_hub(settings, process, process)


def _refuse_flags_before(context: typer.Context) -> None:
    """Otherwise `hub --state-dir DIR restore` would stage the backup in another folder."""
    for name in context.params:
        source = context.get_parameter_source(name)
        if source is not None and source.name == "COMMANDLINE":
            raise InvalidInputError(
                f"give --{name.replace('_', '-')} after `{context.invoked_subcommand}`, if that "
                "command takes it"
            )


@hub.command()
@gathered
def backup(
    options: HubOptions,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="`-` is standard output.")],
    address: Annotated[
        str,
        typer.Option("--hub", metavar="HOST:PORT", envvar=HUB_VARIABLE, help="The hub to copy."),
    ] = HubSettings.listen,
    token_file: TokenFile = None,
) -> None:
    """Copy all that a running hub has stored. It needs the full token.

    \b
    Examples:
      heliostat hub backup hub.sqlite.gz
      kubectl exec HUB-POD -- heliostat hub backup - > hub.sqlite.gz
    """
    from heliostat_cli.commands.hub.backup import save_backup

    save_backup(options.hub_connection(address, SecurityOptions(token_file)), file)


@hub.command()
def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="`-` is standard input.")],
    state_dir: StateDir = None,
) -> None:
    """Check a backup, and stage it for the hub's next start. The replaced file is kept.

    \b
    Examples:
      heliostat hub restore hub.sqlite.gz
      kubectl exec -i HUB-POD -- heliostat hub restore - < hub.sqlite.gz
    """
    from heliostat_cli.commands.hub.backup import stage_backup

    stage_backup(file, HubSettings(state_dir=state_dir).state_folder())
