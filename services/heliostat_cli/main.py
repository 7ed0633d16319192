"""The command tree, and the one place where an error becomes a message and an exit status.

Commands import what they need when they run, so that `--help` is quick and each service's
process holds only its own code.
"""

import io
import os
import sys
from typing import Annotated

import typer

from heliostat.errors import HeliostatError, InvalidInputError
from heliostat.words.text import plain
from heliostat_cli.commands import pause, status
from heliostat_cli.commands.adopt.command import adopt, unadopt
from heliostat_cli.commands.check.command import check
from heliostat_cli.commands.cluster.commands import cluster
from heliostat_cli.commands.cost.command import cost
from heliostat_cli.commands.fill_secrets.command import fill_secrets
from heliostat_cli.commands.hub.commands import hub
from heliostat_cli.commands.llm.commands import llm
from heliostat_cli.commands.plan.command import plan
from heliostat_cli.commands.savings import savings
from heliostat_cli.commands.serve.commands import run, serve
from heliostat_cli.commands.simulate.command import simulate
from heliostat_cli.commands.token import token
from heliostat_cli.commands.ui.command import ui

app = typer.Typer(
    help="""A replacement for Ray's cluster autoscaler.

    \b
    Examples:
      heliostat run --gcs-address 127.0.0.1:6379 --config cluster.yaml
      heliostat status
      heliostat why --help
    """,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"heliostat {version('heliostat')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    with_ui: Annotated[
        bool,
        typer.Option(
            "--ui",
            help="Keep a cluster with a few teams' jobs running until Ctrl-C, and print a link to "
            "its web page.",
        ),
    ] = False,
) -> None:
    """Watch a private Ray cluster grow for real work and shrink again. Needs the `ray` extra.

    \b
    Examples:
      heliostat demo
      heliostat demo --ui
    """
    if with_ui:
        from heliostat_cli.commands.demo.ui import run_ui_demo

        run_ui_demo()
        return
    from heliostat_cli.commands.demo.run import run_demo

    raise typer.Exit(run_demo())


app.command()(run)
app.add_typer(serve, name="serve")
app.add_typer(hub, name="hub")
app.command()(status.status)
app.command()(status.why)
app.command()(status.top)
app.command()(ui)
app.command()(cost)
app.command()(savings)
app.command()(status.snapshot)
app.command()(status.shadow)
app.command()(pause.pause)
app.command()(pause.resume)
app.command()(token)
app.command()(check)
app.command()(adopt)
app.command()(unadopt)
app.command()(plan)
app.command()(simulate)
app.add_typer(llm, name="llm")
app.add_typer(cluster, name="cluster")
app.command()(fill_secrets)


def main() -> None:
    # gRPC's C core would write to standard error what our own messages already say.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # If a node provider plugin forks, gRPC's fork handlers can abort the child before its exec.
    # `putenv` leaves `os.environ` as it is, so local Ray nodes and their jobs keep gRPC's default.
    os.putenv("GRPC_ENABLE_FORK_SUPPORT", "0")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            app(prog_name="heliostat")
        finally:
            # Left to the interpreter's exit, a closed pipe would be reported on standard error.
            if sys.stdout is not None:
                sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except HeliostatError as error:
        print(f"heliostat: {plain(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidInputError) else 1)
