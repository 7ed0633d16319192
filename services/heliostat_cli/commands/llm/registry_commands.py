"""The `heliostat llm` commands that ask a running model registry."""

from pathlib import Path
from typing import Annotated

import typer

from heliostat_cli.options import ClientOptions, ClusterName, Output, OutputOption, gathered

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
def list_models(client: ClientOptions, output: OutputOption = Output.TEXT) -> None:
    """Show the registry's models, the GPUs that they need and Ray's usage tags.

    \b
    Example:
      heliostat llm list --output json
    """
    from heliostat_cli.commands.llm.registry import print_models

    print_models(client, output)


@gathered
def record(
    client: ClientOptions,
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
    client: ClientOptions,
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
