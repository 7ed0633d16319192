"""`heliostat llm`."""

import typer

llm = typer.Typer(
    help="What Serve LLM deployments need, and whether a cluster can hold them.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
