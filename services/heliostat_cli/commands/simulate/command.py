"""`heliostat simulate`."""

import gc
from pathlib import Path
from typing import Annotated

import typer

from heliostat_cli.options import ClusterName, Output, OutputOption
from heliostat_server.numpy_threads import load_numpy


def simulate(
    workload: Annotated[
        Path,
        typer.Argument(
            metavar="WORKLOAD", help="A workload file, or a recording of `run --record`."
        ),
    ],
    config: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="A KubeRay manifest or a Ray cluster-launcher file. Repeat it to compare. By "
            "default, the RayCluster that this pod scales.",
        ),
    ] = None,
    policy: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="A policy in place of each config's own. Repeat it to try each config with each.",
        ),
    ] = None,
    against_ray: Annotated[
        bool,
        typer.Option(
            "--against-ray",
            help="Also run Ray's own autoscaler on each config. It needs the `ray` extra.",
        ),
    ] = False,
    name: ClusterName = None,
    seed: Annotated[
        int, typer.Option(metavar="N", help="Decides arrivals, run times, boots and pre-emptions.")
    ] = 0,
    boot: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="How long every machine takes to start, such as 2m."),
    ] = None,
    round_interval: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Plan only this often, such as 10s; or 0, on every change. By default it is 0 "
            "unless that would be slow.",
        ),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a report with charts.")
    ] = None,
    output: OutputOption = Output.TEXT,
) -> None:
    """Run a workload on a model cluster in virtual time, and report its cost and its waiting.

    \b
    Example:
      heliostat simulate examples/workloads/spot-shortage.yaml \\
        --config examples/workloads/configs/spot-shortage.yaml --html report.html
    """
    load_numpy()
    from heliostat_cli.commands.simulate.run import compare, read_inputs

    # A run makes few cycles and keeps many objects, which the collector would scan over and over.
    gc.set_threshold(200_000, 50, 100)
    inputs = read_inputs(workload, config or [], policy or [], name, boot, against_ray=against_ray)
    compare(inputs, seed, round_interval, html, output)
