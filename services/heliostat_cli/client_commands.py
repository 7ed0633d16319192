"""The commands that ask a running Heliostat."""

from typing import Annotated

import typer

from heliostat_cli.options import ClientOptions, Output, OutputOption, gathered


@gathered
def status(client: ClientOptions, output: OutputOption = Output.TEXT) -> None:
    """Show whether scaling is healthy, what runs, and what waits and why. Exits 1 if unhealthy."""
    from heliostat_cli import queries, reports
    from heliostat_cli.status_view import status_view

    answer = queries.ask(client, "the autoscaler service", queries.status)
    reports.report(answer, output, status_view)
    raise typer.Exit(0 if answer.healthy else 1)


@gathered
def why(
    client: ClientOptions,
    subject: Annotated[
        str,
        typer.Argument(
            metavar="[SUBJECT]",
            help="A node type, instance id, Ray node id or IP. Without one, the whole cluster.",
        ),
    ] = "",
    output: OutputOption = Output.TEXT,
) -> None:
    """Explain why nodes are launched, kept or removed, and why demand waits.

    \b
    Examples:
      heliostat why
      heliostat why gpu
    """
    from heliostat_cli import queries, reports
    from heliostat_cli.why_view import why_view

    answer = queries.ask(client, "the autoscaler service", lambda p: queries.explain(p, subject))
    reports.report(answer, output, why_view)


@gathered
def shadow(client: ClientOptions, output: OutputOption = Output.TEXT) -> None:
    """Show where a Heliostat in shadow mode would have acted otherwise than Ray's autoscaler."""
    from heliostat_cli import queries, reports
    from heliostat_cli.shadow_view import shadow_view

    reports.report(
        queries.ask(client, "the autoscaler service", queries.shadow), output, shadow_view
    )


@gathered
def snapshot(
    client: ClientOptions,
    output: Annotated[
        Output, typer.Option("--output", "-o", help="It is JSON either way.")
    ] = Output.JSON,
) -> None:
    """Print the cluster's nodes and demand, as `heliostat plan --state` reads them.

    \b
    Example:
      heliostat snapshot > state.json
    """
    from google.protobuf.json_format import MessageToJson

    from heliostat_cli import queries

    print(MessageToJson(queries.ask(client, "the state service", queries.state), sort_keys=True))
