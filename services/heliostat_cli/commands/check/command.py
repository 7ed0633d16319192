"""`heliostat check`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from heliostat_cli.discovery import own_raycluster
from heliostat_cli.options import ClusterName, Output, OutputOption, PolicyFile


def check(
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="[FILE]",
            help="A KubeRay manifest or a Ray cluster-launcher file. - is standard input. By "
            "default, the RayCluster that this pod scales, or else what is piped in.",
        ),
    ] = None,
    policy: PolicyFile = None,
    name: ClusterName = None,
    output: OutputOption = Output.TEXT,
) -> None:
    """Show how a config is read, and what is wrong with it. A file needs no cluster.

    A file with several clusters gets a summary of each. Exits with 1 if a group is faulty, a node
    type cannot be sized, or Kubernetes, the operator or Kueue would reject a cluster, and with 2 if
    the file cannot be read at all.

    \b
    Examples:
      heliostat check
      kubectl get rayclusters -A -o yaml | heliostat check -
      kubectl get raycluster demo -o yaml | heliostat check -
    """
    if file is None and own_raycluster() is None and sys.stdin and not sys.stdin.isatty():
        file = Path("-")
    from heliostat_cli.commands.check.report import print_check

    if not print_check(file, policy, name, output):
        raise typer.Exit(1)
