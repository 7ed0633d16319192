"""The options that the cluster commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from heliostat_cli.options import Output, OutputOption, SecurityOptions


@dataclass(frozen=True)
class Where(SecurityOptions):
    provider: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="process or vertex. The default is process, or vertex with --project.",
        ),
    ] = None
    project: Annotated[
        str, typer.Option(metavar="ID", help="Vertex AI: the project's id or number.")
    ] = ""
    location: Annotated[
        str, typer.Option(metavar="REGION", help="Vertex AI: the region, such as us-central1.")
    ] = ""
    output: OutputOption = Output.TEXT
    # Not HELIOSTAT_ADDRESS, which after `create` names the new cluster's own Heliostat.
    address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            envvar="HELIOSTAT_CLUSTER_ADDRESS",
            help="A server with the cluster service. Without one, this command does the work.",
        ),
    ] = None
    state_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            envvar="HELIOSTAT_STATE_DIR",
            help="Holds operations and local clusters. By default ~/.local/state/heliostat.",
        ),
    ] = None


@dataclass(frozen=True)
class ChangeOptions(Where):
    wait: Annotated[
        bool, typer.Option(help="Wait for the end. If not, `get --wait` picks it up later.")
    ] = True
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="The operation's deadline, such as 90s or 2h.")
    ] = "1h"
    request_id: Annotated[
        str, typer.Option(metavar="ID", help="A command that repeats an id takes effect only once.")
    ] = ""
