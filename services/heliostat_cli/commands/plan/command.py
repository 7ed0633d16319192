"""`heliostat plan`."""

from pathlib import Path
from typing import Annotated

import typer

from heliostat_cli.options import ClusterName, Output, OutputOption, PolicyFile
from heliostat_server.numpy_threads import load_numpy


def plan(
    config: Annotated[
        Path,
        typer.Option(metavar="FILE", help="A KubeRay manifest or a Ray cluster-launcher file."),
    ],
    state: Annotated[
        Path,
        typer.Option(
            metavar="FILE", help="What `heliostat snapshot` printed. - is standard input."
        ),
    ],
    policy: PolicyFile = None,
    name: ClusterName = None,
    output: OutputOption = Output.TEXT,
) -> None:
    """Make one plan from files. It needs no cluster, and changes nothing.

    \b
    Example:
      heliostat plan --config examples/cluster.yaml --state examples/state.json
    """
    load_numpy()
    from heliostat_cli.commands.plan.offline import print_plan

    print_plan(config, policy, name, Path("/dev/stdin") if str(state) == "-" else state, output)
