"""The flags of `heliostat adopt` and `heliostat unadopt`."""

import re
from typing import Annotated

import typer

from heliostat.errors import InvalidInputError
from heliostat.words.times import seconds_given
from heliostat_server.settings import object_name

_Cluster = Annotated[str, typer.Argument(metavar="NAMESPACE/NAME", help="The RayCluster.")]
_DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Check the cluster and show the changes, but make none.")
]
_Context = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The kubeconfig's context. By default, the current one."),
]
_Timeout = Annotated[
    str, typer.Option(metavar="DURATION", help="The longest wait for each step, such as a pull.")
]
_TIMEOUT = "3m"


def adopt(
    cluster: _Cluster,
    image: Annotated[str, typer.Option("--image", metavar="IMAGE", help="Heliostat's image.")],
    dry_run: _DryRun = False,
    context: _Context = None,
    timeout: _Timeout = _TIMEOUT,
) -> None:
    """Make Heliostat the autoscaler of a running RayCluster, or upgrade it. No pod restarts.

    It tests the image on the head pod's node, changes the RayCluster and the head pod's autoscaler
    container, and waits until Heliostat scales. If that fails, it puts the earlier image back.

    \b
    Examples:
      heliostat adopt default/demo --image registry.example.com/heliostat:0.2.0 --dry-run
      heliostat adopt default/demo --image registry.example.com/heliostat:0.2.0
    """
    _swap(cluster, image, dry_run, context, timeout, to_heliostat=True, waits_for_drains=False)


def unadopt(
    cluster: _Cluster,
    image: Annotated[
        str | None,
        typer.Option(
            "--image", metavar="IMAGE", help="A Ray image, in place of the one from before `adopt`."
        ),
    ] = None,
    now: Annotated[
        bool, typer.Option("--now", help="Do not wait for nodes that Heliostat is removing.")
    ] = False,
    dry_run: _DryRun = False,
    context: _Context = None,
    timeout: _Timeout = _TIMEOUT,
) -> None:
    """Give a running RayCluster back to Ray's own autoscaler. No pod restarts.

    \b
    Example:
      heliostat unadopt default/demo
    """
    _swap(cluster, image, dry_run, context, timeout, to_heliostat=False, waits_for_drains=not now)


def _swap(
    cluster: str,
    image: str | None,
    dry_run: bool,
    context: str | None,
    timeout: str,
    *,
    to_heliostat: bool,
    waits_for_drains: bool,
) -> None:
    from heliostat_cli.commands.adopt.swap import Request, run_swap

    namespace, name = object_name(cluster, "the cluster") or ("", "")
    if image is not None and not re.fullmatch(r"[a-zA-Z0-9\[][\w.:/@\[\]-]*", image, re.ASCII):
        raise InvalidInputError(f"--image is {image!r}, which is not the name of an image")
    timeout_s = seconds_given(timeout, "--timeout")
    request = Request(to_heliostat, image, dry_run, waits_for_drains, timeout_s)
    run_swap(namespace, name, context, request)
