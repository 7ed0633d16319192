"""`heliostat plan`."""

from pathlib import Path
from typing import Annotated

import typer

from heliostat.errors import InvalidInputError
from heliostat_cli.options import (
    ClusterName,
    Output,
    OutputOption,
    PolicyFile,
    gathered,
)
from heliostat_cli.query_options import OwnClusterOptions
from heliostat_server.numpy_threads import load_numpy


@gathered
def plan(
    client: OwnClusterOptions,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A KubeRay manifest or a Ray cluster-launcher file. By default, the running "
            "cluster's config.",
        ),
    ] = None,
    state: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="What `heliostat snapshot` printed. - is standard input. By default, the running "
            "cluster's nodes and demand.",
        ),
    ] = None,
    policy: PolicyFile = None,
    name: ClusterName = None,
    output: OutputOption = Output.TEXT,
) -> None:
    """Make one plan, and change nothing. With --config and --state it needs no cluster.

    \b
    Examples:
      heliostat plan
      heliostat plan --policy cheaper.yaml
      heliostat plan --config examples/cluster.yaml --state examples/state.json
    """
    if name is not None and config is None:
        raise InvalidInputError("--name chooses among the clusters of --config, which is not given")
    if state is None:
        from heliostat_cli.commands.plan.live import plan_live

        plan_live(client, config, policy, name, output)
        return
    load_numpy()
    from heliostat_cli.commands.plan.offline import plan_offline

    plan_offline(config, policy, name, Path("/dev/stdin") if str(state) == "-" else state, output)
