"""Asks for the cost of a range of time, and prints it in one of three forms.

A table by team should come from a hub within a second, start-up included. So what only the other
forms need, above all the planner's model behind `Activity`, is imported where it is used.
"""

import csv
import sys
import time
from collections.abc import Iterable, Iterator

from rich.console import Group, RenderableType

from heliostat.api.hub.v1 import hub_pb2
from heliostat.api.telemetry.v1 import cost_pb2, cost_pb2_grpc
from heliostat.errors import InvalidInputError, NotFoundError
from heliostat.model.reason import counted, duration
from heliostat.rpc.channel import Peer
from heliostat.wire.times import seconds, timestamp
from heliostat.words import cost_csv
from heliostat.words.cost import ends, has_stopped, length_s, notes
from heliostat.words.text import plain, sendable
from heliostat.words.times import read_time
from heliostat_cli import hub_queries
from heliostat_cli.commands.cost import by_group
from heliostat_cli.commands.cost.command import By, CostOutput
from heliostat_cli.hub_choice import Hub, chosen_hub
from heliostat_cli.query_options import QueryOptions
from heliostat_cli.render import reports
from heliostat_cli.render.budgets import budget_sections
from heliostat_cli.render.hub_source import source_line
from heliostat_cli.render.plan import notices
from heliostat_cli.render.reports import line

GROUPS_IN_A_TABLE = 40
MAX_GAPS_SHOWN = 5
# A year by job reads far more than any report of one cluster.
HUB_TIMEOUT_S = 60.0
_HOW_TO_SHARE = "--share-idle adds each cluster's idle cost to those who used that cluster."


def print_cost(
    client: QueryOptions,
    since: str | None,
    until: str | None,
    node_type: str,
    output: CostOutput,
    by: By | None,
    *,
    share_idle: bool,
) -> None:
    if share_idle and by is None:
        raise InvalidInputError(
            "--share-idle needs --by, as in: heliostat cost --by team --share-idle"
        )
    now_s = time.time()
    start_s, end_s = read_time(since, "--since", now_s), read_time(until, "--until", now_s)
    if start_s is not None and end_s is not None and start_s >= end_s:
        raise InvalidInputError("--since must be before --until")
    if start_s is not None and start_s >= now_s:
        raise InvalidInputError("--since must be before now")
    end_s = None if end_s is None or end_s > now_s else end_s
    request = cost_pb2.GetCostRequest(
        start_time=timestamp(start_s),
        end_time=timestamp(end_s),
        node_type=sendable(node_type),
        group_by=cost_pb2.GroupBy.Value(f"GROUP_BY_{by.name if by else 'UNSPECIFIED'}"),
        share_idle=share_idle,
        max_groups=GROUPS_IN_A_TABLE if output is CostOutput.TEXT else 0,
    )
    if hub := chosen_hub(client, "--by namespace" * (by is By.NAMESPACE), "telemetry"):
        _print_from_hub(hub, request, output, by)
        return

    async def ask(peer: Peer) -> cost_pb2.GetCostResponse:
        method = cost_pb2_grpc.CostServiceStub(peer.channel).GetCost
        answer = await peer.call_idempotent(method, request)
        if end_s is None and has_stopped(answer):
            request.end_time.FromMicroseconds(round(now_s * 1e6))
            answer = await peer.call_idempotent(method, request)
        await _check_node_type(peer, request, answer)
        return answer

    from heliostat_cli import queries

    answer = queries.ask(client, "the telemetry service", ask)
    if output is CostOutput.JSON:
        _print_json(answer)
    elif output is CostOutput.CSV:
        _print_csv(answer, cost_csv.csv_rows(answer, by) if by else None)
    else:
        reports.console().print(_view(answer, by_group.tables(answer, by) if by else None))


def _print_from_hub(
    hub: Hub, request: cost_pb2.GetCostRequest, output: CostOutput, by: By | None
) -> None:
    request.namespace, request.cluster = hub.scope

    async def ask(
        peer: Peer,
    ) -> tuple[
        hub_pb2.ListBudgetsResponse, hub_pb2.ListHubClustersResponse, cost_pb2.GetCostResponse
    ]:
        month = await hub_queries.budgets(peer) if by is By.TEAM else hub_pb2.ListBudgetsResponse()
        # After the budgets, so that the hub's warnings about them are as fresh as they are.
        overview = await hub_queries.overview(peer, hub.scope)
        method = cost_pb2_grpc.CostServiceStub(peer.channel).GetCost
        answer = await peer.call_idempotent(method, request, timeout_s=HUB_TIMEOUT_S)
        await _check_node_type(peer, request, answer)
        return month, overview, answer

    month, overview, answer = hub.ask(ask)
    answer.warnings.extend(overview.warnings)
    if any(hub.scope):
        # Only the teams that spend there.
        teams = {each.name for each in answer.groups if each.kind == cost_pb2.GROUP_KIND_NAMED}
        kept = [each for each in month.budgets if each.team in teams]
        del month.budgets[:]
        month.budgets.extend(kept)
    if output is CostOutput.JSON:
        more = {"budgets": reports.as_data(month)} if by is By.TEAM else {}
        _print_json(answer, hub=hub.address, **more)
    elif output is CostOutput.CSV:
        _print_csv(answer, cost_csv.hub_csv_rows(answer, by, month.budgets) if by else None)
        for warning in answer.warnings:
            print(f"heliostat: warning: {plain(warning)}", file=sys.stderr)
    else:
        source = source_line(hub.address, *hub.scope, sum(x.clusters for x in overview.counts))
        terminal = reports.console()
        tables = by_group.hub_tables(answer, by, terminal.width) if by else None
        remarks = list(notices([], answer.warnings))
        has_idle = any(each.kind == cost_pb2.GROUP_KIND_IDLE for each in answer.groups)
        if has_idle and not request.share_idle:
            remarks.insert(0, line(_HOW_TO_SHARE))
        view = Group(source, _view(answer, tables), *remarks, *budget_sections(month))
        terminal.print(view, crop=False)


def _print_json(answer: cost_pb2.GetCostResponse, **more: object) -> None:
    from heliostat_cli.commands.cost.data import cost_data

    reports.print_json(cost_data(answer) | more)


def _print_csv(answer: cost_pb2.GetCostResponse, rows: Iterable[list[str]] | None) -> None:
    """Without `rows`, it is by node type and state."""
    from heliostat_cli.commands.cost import by_state

    csv.writer(sys.stdout, lineterminator="\n").writerows(rows or by_state.csv_rows(answer))


def _view(
    answer: cost_pb2.GetCostResponse, tables: Iterable[RenderableType] | None
) -> RenderableType:
    """The same for `tables`."""
    if not answer.HasField("range"):
        return line("Nothing is on record for that time.")
    if tables is None:
        from heliostat_cli.commands.cost import by_state

        tables = by_state.tables(answer)
    return Group(
        line("From {} to {}".format(*ends(answer.range))), "", *tables, "", *_notes(answer)
    )


def _notes(answer: cost_pb2.GetCostResponse) -> Iterator[RenderableType]:
    yield from map(line, notes(answer))
    if answer.gaps:
        missing = duration(seconds(answer.unrecorded))
        yield line(("Gap: ", "yellow"), f"nothing is counted for {missing} that is not on record:")
        longest = sorted(answer.gaps, key=length_s, reverse=True)
        yield from (line("  {} to {}".format(*ends(gap))) for gap in longest[:MAX_GAPS_SHOWN])
        if more := len(longest[MAX_GAPS_SHOWN:]):
            yield line(f"  and at least {counted(more, 'shorter gap')}")


async def _check_node_type(
    peer: Peer, request: cost_pb2.GetCostRequest, answer: cost_pb2.GetCostResponse
) -> None:
    if not request.node_type or answer.entries:
        return
    everything = cost_pb2.GetCostRequest(namespace=request.namespace, cluster=request.cluster)
    whole = await peer.call_idempotent(
        cost_pb2_grpc.CostServiceStub(peer.channel).GetCost, everything
    )
    names = sorted({each.node_type for each in whole.entries})
    if names and request.node_type not in names:
        more = f" and {len(rest):,} more" if (rest := names[GROUPS_IN_A_TABLE:]) else ""
        known = ", ".join(names[:GROUPS_IN_A_TABLE])
        raise NotFoundError(f"{request.node_type!r} is not on record; there are: {known}{more}")
