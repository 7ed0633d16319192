"""Asks for the cost of a range of time, and prints it in one of three forms."""

import csv
import sys
import time
from typing import Any

from rich.console import Group

from heliostat.api.telemetry.v1 import cost_pb2, cost_pb2_grpc
from heliostat.cost.accounts import Activity
from heliostat.errors import InvalidInputError, NotFoundError
from heliostat.rpc.channel import Peer
from heliostat.wire.cost import read_group_by
from heliostat.wire.times import seconds, timestamp
from heliostat_cli import queries
from heliostat_cli.commands.cost import by_group, by_state
from heliostat_cli.commands.cost.command import By, CostOutput
from heliostat_cli.commands.cost.notes import ends, length_s, notes
from heliostat_cli.options import ClientOptions
from heliostat_cli.render import reports
from heliostat_cli.render.reports import line
from heliostat_cli.render.text import sendable
from heliostat_cli.times import read_time

# The autoscaler sends its figures every 10 s.
UP_TO_DATE_S = 30
GROUPS_IN_A_TABLE = 40


def print_cost(
    client: ClientOptions,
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
        group_by=read_group_by(by or ""),
        share_idle=share_idle,
        max_groups=GROUPS_IN_A_TABLE if output is CostOutput.TEXT else 0,
    )

    async def ask(peer: Peer) -> cost_pb2.GetCostResponse:
        method = cost_pb2_grpc.CostServiceStub(peer.channel).GetCost
        answer = await peer.call_idempotent(method, request)
        # A record that stopped long ago must show as a gap, and not as the end of the range.
        if end_s is None and seconds(answer.range.end_time) < now_s - UP_TO_DATE_S:
            request.end_time.FromMicroseconds(round(now_s * 1e6))
            answer = await peer.call_idempotent(method, request)
        if request.node_type and not answer.entries:
            whole = await peer.call_idempotent(method, cost_pb2.GetCostRequest())
            if names := sorted({each.node_type for each in whole.entries}):
                _check_known(request.node_type, names)
        return answer

    answer = queries.ask(client, "the telemetry service", ask)
    if output is CostOutput.JSON:
        reports.print_json(cost_data(answer))
    elif output is CostOutput.CSV:
        rows = by_group.csv_rows(answer, by) if by else by_state.csv_rows(answer)
        csv.writer(sys.stdout, lineterminator="\n").writerows(rows)
    elif answer.HasField("range"):
        tables = by_group.tables(answer, by) if by else by_state.tables(answer)
        title = line("From {} to {}".format(*ends(answer.range)))
        reports.console().print(Group(title, "", *tables, "", *notes(answer)))
    else:
        reports.console().print(line("Nothing is on record for that time."))


def _check_known(node_type: str, names: list[str]) -> None:
    if node_type not in names:
        raise NotFoundError(f"{node_type!r} is not on record; there are: {', '.join(names)}")


def cost_data(answer: cost_pb2.GetCostResponse) -> dict[str, Any]:
    """The message, with each activity also in the words of the CSV and the metrics."""
    data = reports.as_data(answer)
    for entry, shown in zip(answer.entries, data["entries"], strict=True):
        shown |= {"state": Activity(entry.activity).state, "cause": Activity(entry.activity).cause}
    if length_s(answer.range) - seconds(answer.unrecorded) < 1e-3:
        data |= dict.fromkeys(("node_hours", "cost", "estimated_cost", "prorated_cost"))
        data |= dict.fromkeys(("sampled_cost", "unattributed_cost"))
    return data | {"unrecorded_hours": seconds(answer.unrecorded) / 3600}
