"""The five commands. What they do is in `actions`, which is imported only when one runs."""

from pathlib import Path
from typing import Annotated

import typer

from heliostat_cli.commands.cluster.options import ChangeOptions, Where
from heliostat_cli.options import gathered

cluster = typer.Typer(
    help="""Create, read, resize and delete clusters, locally and on Vertex AI.

    \b
    Example:
      heliostat cluster create --file examples/cluster.yaml
    """,
    no_args_is_help=True,
)

Name = Annotated[
    str,
    typer.Argument(metavar="NAME", help="The cluster's name, or Vertex AI's projects/... name."),
]
NameOrFiles = Annotated[
    str, typer.Argument(metavar="[NAME]", help="The cluster's name, in place of the file's.")
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Print what the provider would be sent, as JSON.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask on a terminal.")]
_FILE_FLAGS = ("--file", "-f", "--config")


@cluster.command()
@gathered
def create(
    change: ChangeOptions,
    file: Annotated[
        Path,
        typer.Option(*_FILE_FLAGS, metavar="FILE", help="A launcher file, or a Vertex AI spec."),
    ],
    name: NameOrFiles = "",
    dry_run: DryRun = False,
) -> None:
    """Create a cluster, and say how to connect to it.

    \b
    Examples:
      heliostat cluster create --file examples/cluster.yaml
      heliostat cluster create --file spec.yaml --project my-project --location us-central1
    """
    from heliostat_cli.commands.cluster import actions, inputs

    actions.create(change, inputs.new_cluster(change, name, file), dry_run=dry_run)


@cluster.command()
@gathered
def get(
    where: Where,
    name: Name,
    wait: Annotated[bool, typer.Option("--wait", help="First wait for a change to end.")] = False,
    env: Annotated[
        bool, typer.Option("--env", help="Print only the variables for a shell to export.")
    ] = False,
) -> None:
    """Show one cluster.

    \b
    Examples:
      heliostat cluster get demo --wait
      eval "$(heliostat cluster get demo --env)"
    """
    from heliostat_cli.commands.cluster import actions, inputs

    actions.get(where, inputs.ref_of(where, name), wait=wait, env=env)


@cluster.command("list")
@gathered
def list_clusters(where: Where) -> None:
    """List a provider's Ray clusters.

    \b
    Example:
      heliostat cluster list --project my-project --location us-central1
    """
    from heliostat_cli.commands.cluster import actions, inputs

    actions.list_all(where, inputs.ref_of(where, ""))


@cluster.command()
@gathered
def update(
    change: ChangeOptions,
    name: NameOrFiles = "",
    file: Annotated[
        Path | None,
        typer.Option(
            *_FILE_FLAGS, metavar="FILE", help="The cluster's file, or `get -o json`, as edited."
        ),
    ] = None,
    count: Annotated[
        list[str] | None,
        typer.Option(metavar="POOL=N", help="Vertex AI: a pool's workers. It can be repeated."),
    ] = None,
    least: Annotated[
        list[str] | None,
        typer.Option("--min", metavar="TYPE=N", help="Local: a node type's min_workers."),
    ] = None,
    most: Annotated[
        list[str] | None,
        typer.Option("--max", metavar="TYPE=N", help="Local: a node type's max_workers."),
    ] = None,
    max_workers: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, max=2**31 - 1, help="Local: the cluster's maximum."),
    ] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Resize a cluster on Vertex AI, or change a local one's limits.

    On a terminal it asks before it lowers a count or a limit.

    \b
    Examples:
      heliostat cluster update demo --max-workers 8 --min small=1
      heliostat cluster update demo --count worker-pool1=4 --project my-project --location us-east4
    """
    from heliostat_cli.commands.cluster import actions, inputs

    sizes = inputs.Sizes(count or [], least or [], most or [], max_workers)
    changed = inputs.changed_cluster(change, name, file, sizes)
    actions.update(change, changed, dry_run=dry_run, is_sure=yes)


@cluster.command()
@gathered
def delete(change: ChangeOptions, name: Name, yes: Yes = False) -> None:
    """Delete a cluster, with all that runs on it.

    \b
    Example:
      heliostat cluster delete demo
    """
    from heliostat_cli.commands.cluster import actions, inputs

    actions.delete(change, inputs.ref_of(change, name), is_sure=yes)
