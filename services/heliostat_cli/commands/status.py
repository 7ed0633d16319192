"""The commands that ask a running Heliostat."""

from typing import Annotated

import typer

from heliostat_cli.options import ClientOptions, Output, OutputOption, gathered
from heliostat_cli.times import read_range, seconds_given


@gathered
def status(
    client: ClientOptions,
    everything: Annotated[
        bool, typer.Option("--all", "-a", help="Cut nothing to fit the screen.")
    ] = False,
    output: OutputOption = Output.TEXT,
) -> None:
    """Show health, what runs, what waits and why, and the cost. Exits with 1 if unhealthy.

    \b
    Examples:
      heliostat status
      heliostat status --output json | jq .cost.per_hour
    """
    from heliostat_cli import queries
    from heliostat_cli.render import reports
    from heliostat_cli.render.status import HEIGHT, status_view

    answer = queries.ask(client, "the autoscaler service", queries.status)
    terminal = reports.console()
    height = max(terminal.height - 1, HEIGHT) if terminal.is_terminal else HEIGHT
    reports.report(answer, output, lambda each: status_view(each, None if everything else height))
    raise typer.Exit(0 if answer.healthy else 1)


@gathered
def why(
    client: ClientOptions,
    subject: Annotated[
        str,
        typer.Argument(
            metavar="[SUBJECT]",
            help="A node type; a node's instance id, Ray node id or IP; a job's submission id or "
            "Ray job id; the name of an actor, a placement group, or a Serve app or deployment; "
            "or the start of a decision id. Without one, the whole cluster.",
        ),
    ] = "",
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="List what happened from then on: a time ago such as 90m, a time of day "
            "such as 03:20, or an ISO time.",
        ),
    ] = None,
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help="List what led up to then.")
    ] = None,
    output: OutputOption = Output.TEXT,
) -> None:
    """Say why work waits, what keeps a node, or what a job holds, and what happens next.

    Times are UTC. With --since or --at it asks the telemetry service.

    \b
    Examples:
      heliostat why
      heliostat why gpu
      heliostat why 10.0.3.7
      heliostat why train-7
      heliostat why 3f9a1c2e
      heliostat why --at 03:20
    """
    from heliostat_cli import queries
    from heliostat_cli.render import reports
    from heliostat_cli.render.why import LINES_BEFORE_A_TIME, past_view, why_view

    if since is None and at is None:
        answer = queries.ask(
            client, "the autoscaler service", lambda p: queries.explain(p, subject)
        )
        reports.report(answer, output, why_view)
        return
    times = read_range(since, at)
    page = queries.ask(client, "the telemetry service", lambda p: queries.past(p, subject, *times))
    most = LINES_BEFORE_A_TIME if since is None else None
    reports.report(page, output, lambda each: past_view(each, most))


@gathered
def top(
    client: ClientOptions,
    window: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="How far back the charts go.  [default: 10m]"),
    ] = None,
    once: Annotated[
        bool, typer.Option("--once", help="Print one frame, as when the output is no terminal.")
    ] = False,
    output: OutputOption = Output.TEXT,
) -> None:
    """Watch the cluster live: health, cost, nodes, demand and the latest events. q quits.

    \b
    Examples:
      heliostat top
      heliostat top --window 1h --once
    """
    from heliostat_cli.commands.top.run import WINDOW_S, run_top

    window_s = WINDOW_S if window is None else seconds_given(window, "--window")
    run_top(client, window_s, once, output)


@gathered
def shadow(client: ClientOptions, output: OutputOption = Output.TEXT) -> None:
    """Show where a Heliostat in shadow mode would have acted otherwise than Ray's autoscaler.

    \b
    Example:
      heliostat shadow --address 127.0.0.1:7460
    """
    from heliostat_cli import queries
    from heliostat_cli.render import reports
    from heliostat_cli.render.shadow import shadow_view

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
