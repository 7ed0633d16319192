"""The `heliostat llm` commands that ask a running model registry."""

from pathlib import Path
from typing import Annotated

import typer

from heliostat_cli.options import ClusterName, Output, OutputOption, gathered
from heliostat_cli.query_options import EndedOption, OwnClusterOptions, QueryOptions

ModelDirs = Annotated[
    list[str] | None,
    typer.Option(metavar="ID=DIR", help="The folder with a model's config.json. Repeatable."),
]
LoraDirs = Annotated[
    list[str] | None,
    typer.Option(metavar="ID=DIR", help="A copy of a model's LoRA folder. Repeatable."),
]
ListBuckets = Annotated[
    bool, typer.Option("--list-buckets", help="Count LoRA adapters in their buckets.")
]


@gathered
def list_models(
    client: QueryOptions, ended: EndedOption = False, output: OutputOption = Output.TEXT
) -> None:
    """Show the registry's models, the GPUs that they need and Ray's usage tags.

    \b
    Examples:
      heliostat llm list --output json
      heliostat llm list --hub hub.example.com:7464 --namespace search
    """
    from heliostat_cli.commands.llm.hub_list import print_hub_models
    from heliostat_cli.commands.llm.registry import print_models
    from heliostat_cli.hub_choice import chosen_hub

    if hub := chosen_hub(client, "--ended" * ended):
        print_hub_models(hub, output, with_ended=ended)
    else:
        print_models(client, output)


@gathered
def record(
    client: OwnClusterOptions,
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="A Serve config or a RayService. - is standard input."),
    ],
    model_dir: ModelDirs = None,
    lora_dir: LoraDirs = None,
    list_buckets: ListBuckets = False,
    name: ClusterName = None,
    output: OutputOption = Output.TEXT,
) -> None:
    """Put a file's models in the registry, in place of earlier ones of the same applications.

    \b
    Example:
      heliostat llm record examples/llm/serve.yaml
    """
    from heliostat_cli.commands.llm.registry import record_file
    from heliostat_cli.commands.llm.report import local_files

    files = local_files(file, model_dir or [], lora_dir or [], list_buckets)
    record_file(client, file, files, name, output)


@gathered
def remove(
    client: OwnClusterOptions,
    application: Annotated[str, typer.Argument(metavar="APPLICATION")],
    deployment: Annotated[
        str | None,
        typer.Argument(metavar="[DEPLOYMENT]", help="Without one, all of the application's."),
    ] = None,
    output: OutputOption = Output.TEXT,
) -> None:
    """Take models out of the registry. Exits with 1 if there are none of that name.

    \b
    Example:
      heliostat llm remove my-app
    """
    from heliostat_cli.commands.llm.registry import remove_models

    remove_models(client, application, deployment, output)
