"""The commands that ask a running Heliostat, or a hub."""

from typing import Annotated

import typer

from heliostat.words.times import read_range, seconds_given
from heliostat_cli.options import Output, OutputOption, gathered
from heliostat_cli.query_options import EndedOption, OwnClusterOptions, QueryOptions


@gathered
def status(
    client: QueryOptions,
    everything: Annotated[
        bool, typer.Option("--all", "-a", help="Cut nothing to fit the screen.")
    ] = False,
    ended: EndedOption = False,
    output: OutputOption = Output.TEXT,
) -> None:
    """Show health, what runs, what waits and why, and the cost. Exits with 1 if unhealthy.

    Against a hub, it exits with 1 if any cluster that is asked about is unhealthy or silent. In a
    list of clusters, silence counts for 6 hours.

    \b
    Examples:
      heliostat status
      heliostat status --output json | jq .cost.per_hour
      heliostat status --all-clusters --hub hub.example.com:7464
      heliostat status --cluster vision/train
    """
    from heliostat_cli import queries
    from heliostat_cli.commands import hub_status
    from heliostat_cli.hub_choice import chosen_hub
    from heliostat_cli.render import reports
    from heliostat_cli.render.status import HEIGHT, status_view

    terminal = reports.console()
    height = max(terminal.height - 1, HEIGHT) if terminal.is_terminal else HEIGHT
    hub = chosen_hub(client, "--ended" * ended, is_live=True)
    if hub is None:
        answer = queries.ask(client, "the autoscaler service", queries.status)
        reports.report(answer, output, lambda x: status_view(x, None if everything else height))
        is_well = answer.healthy
    elif hub.scope.cluster and not client.all_clusters:
        is_well = hub_status.print_cluster(hub, output, None if everything else height)
    else:
        is_well = hub_status.print_clusters(hub, output, with_ended=ended, everything=everything)
    raise typer.Exit(0 if is_well else 1)


@gathered
def why(
    client: QueryOptions,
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

    Times are UTC. With --since or --at it asks the telemetry service. With --cluster, a hub
    explains a node, a job, a Serve app or a decision from that cluster's last report. For a node
    type, and without --cluster, it lists events.

    \b
    Examples:
      heliostat why
      heliostat why gpu
      heliostat why 10.0.3.7
      heliostat why train-7
      heliostat why 3f9a1c2e
      heliostat why --at 03:20
      heliostat why --since 2h --cluster vision/train
    """
    from heliostat_cli import queries
    from heliostat_cli.commands import hub_status
    from heliostat_cli.hub_choice import chosen_hub
    from heliostat_cli.render import reports
    from heliostat_cli.render.why import LINES_BEFORE_A_TIME, past_view, why_view

    times, is_about_now = read_range(since, at), since is None and at is None
    service = "autoscaler" if is_about_now else "telemetry"
    if hub := chosen_hub(client, service=service, is_live=is_about_now):
        if is_about_now and not subject:
            hub_status.print_why(hub, output)
        elif is_about_now and hub.scope.cluster:
            hub_status.print_explanation(hub, output, subject)
        else:
            hub_status.print_events(hub, output, subject, *times)
        return
    if is_about_now:
        answer = queries.ask(
            client, "the autoscaler service", lambda p: queries.explain(p, subject)
        )
        reports.report(answer, output, why_view)
        return
    page = queries.ask(client, "the telemetry service", lambda p: queries.past(p, subject, *times))
    most = LINES_BEFORE_A_TIME if since is None else None
    reports.report(page, output, lambda each: past_view(each, most))


@gathered
def top(
    client: OwnClusterOptions,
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
def shadow(client: OwnClusterOptions, output: OutputOption = Output.TEXT) -> None:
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
    client: OwnClusterOptions,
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
