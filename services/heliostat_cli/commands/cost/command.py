"""`heliostat cost`."""

from enum import StrEnum
from typing import Annotated

import typer

from heliostat_cli.options import gathered
from heliostat_cli.query_options import QueryOptions

_TIME_HELP = "A time ago such as 90m or 7d, or an ISO date or time, which is UTC unless it says."


class CostOutput(StrEnum):
    TEXT = "text"
    JSON = "json"
    CSV = "csv"


class By(StrEnum):
    JOB = "job"
    TEAM = "team"
    APP = "app"
    NODE_TYPE = "node-type"
    CLUSTER = "cluster"
    NAMESPACE = "namespace"


@gathered
def cost(
    client: QueryOptions,
    since: Annotated[str | None, typer.Option(metavar="TIME", help=_TIME_HELP)] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="The same. It is not included.")
    ] = None,
    node_type: Annotated[str, typer.Option(metavar="NAME", help="Only this node type.")] = "",
    by: Annotated[
        By | None, typer.Option(help="One row for each of these, charged for what its work held.")
    ] = None,
    share_idle: Annotated[
        bool, typer.Option("--share-idle", help="Spread what no work held over the rows of --by.")
    ] = False,
    output: Annotated[
        CostOutput, typer.Option("--output", "-o", help="The form of the report.")
    ] = CostOutput.TEXT,
) -> None:
    """Show where the money went: by node type, or by job, team or app. By default, all on record.

    A hub has the costs of all clusters, ended ones included, and the teams' budgets.

    \b
    Examples:
      heliostat cost --since 24h
      heliostat cost --since 30d --by team --share-idle
      heliostat cost --since 2026-11-01 --until 2026-12-01 --output csv > november.csv
      heliostat cost --since 30d --by namespace --hub hub.example.com:7464
    """
    from heliostat_cli.commands.cost.report import print_cost

    print_cost(client, since, until, node_type, output, by, share_idle=share_idle)
