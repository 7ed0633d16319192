"""`heliostat cost`."""

from enum import StrEnum
from typing import Annotated

import typer

from heliostat_cli.options import ClientOptions, gathered

_TIME_HELP = "A time ago such as 90m or 7d, or an ISO date or time, which is UTC unless it says."


class CostOutput(StrEnum):
    TEXT = "text"
    JSON = "json"
    CSV = "csv"


@gathered
def cost(
    client: ClientOptions,
    since: Annotated[str | None, typer.Option(metavar="TIME", help=_TIME_HELP)] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="The same. It is not included.")
    ] = None,
    node_type: Annotated[str, typer.Option(metavar="NAME", help="Only this node type.")] = "",
    output: Annotated[
        CostOutput, typer.Option("--output", "-o", help="The form of the report.")
    ] = CostOutput.TEXT,
) -> None:
    """Show node-hours and money by node type, and why nodes were idle. By default, all on record.

    \b
    Examples:
      heliostat cost --since 24h
      heliostat cost --since 2026-11-01 --until 2026-12-01 --output csv > november.csv
    """
    from heliostat_cli.commands.cost.report import print_cost

    print_cost(client, since, until, node_type, output)
