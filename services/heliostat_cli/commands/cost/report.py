"""Asks for the cost of a range of time, and prints it in one of three forms."""

import csv
import sys
import time
from collections.abc import Iterator
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp
from rich.console import Group, RenderableType

from heliostat.api.telemetry.v1 import cost_pb2, cost_pb2_grpc
from heliostat.cost.accounts import Activity
from heliostat.errors import InvalidInputError, NotFoundError
from heliostat.model.reason import counted, duration
from heliostat.rpc.channel import Peer
from heliostat.wire.times import seconds, timestamp
from heliostat_cli import queries
from heliostat_cli.commands.cost.command import CostOutput
from heliostat_cli.options import ClientOptions
from heliostat_cli.render import reports
from heliostat_cli.render.reports import line, table
from heliostat_cli.render.text import as_spreadsheet_text, sendable
from heliostat_cli.times import read_time

MAX_GAPS_SHOWN = 5
# The autoscaler sends its figures every 10 s.
UP_TO_DATE_S = 30

_STATES = ("starting", "busy", "idle", "head")
_CAUSES = {
    "minimum": "min_workers",
    "spare": "spare capacity",
    "timeout": "the idle timeout",
    "gang": "waiting for a placement group's other nodes",
    "objects": "holding objects",
    "requested": "request_resources",
    "replica": "other hosts of the replica in use",
    "leaving": "being removed",
    "other": "other causes",
}


def print_cost(
    client: ClientOptions, since: str | None, until: str | None, node_type: str, output: CostOutput
) -> None:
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
        _print_csv(answer)
    else:
        reports.console().print(Group(*_sections(answer)))


def _check_known(node_type: str, names: list[str]) -> None:
    if node_type not in names:
        raise NotFoundError(f"{node_type!r} is not on record; there are: {', '.join(names)}")


def cost_data(answer: cost_pb2.GetCostResponse) -> dict[str, Any]:
    """The message, with each activity also in the words of the CSV and the metrics."""
    data = reports.as_data(answer)
    for entry, shown in zip(answer.entries, data["entries"], strict=True):
        shown |= {"state": Activity(entry.activity).state, "cause": Activity(entry.activity).cause}
    if _length_s(answer.range) - seconds(answer.unrecorded) < 1e-3:
        data |= dict.fromkeys(("node_hours", "cost", "estimated_cost", "prorated_cost"))
    return data | {"unrecorded_hours": seconds(answer.unrecorded) / 3600}


def _print_csv(answer: cost_pb2.GetCostResponse) -> None:
    """A gap is a row with no amounts, so that it cannot be summed as if it had cost nothing."""
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(
        ["start", "end", "node_type", "state", "cause", "node_hours", "cost", "estimated"]
    )
    for entry in answer.entries:
        activity, name = Activity(entry.activity), as_spreadsheet_text(entry.node_type)
        amounts = f"{entry.node_hours:.6f}", f"{entry.cost:.6f}", str(entry.estimated).lower()
        writer.writerow([*_ends(answer.range), name, activity.state, activity.cause, *amounts])
    writer.writerows([*_ends(gap), "", "unrecorded", "", "", "", ""] for gap in answer.gaps)
    if (rest_s := seconds(answer.unrecorded) - sum(map(_length_s, answer.gaps))) >= 1:
        writer.writerow(
            ["", "", "", "unrecorded", f"{duration(rest_s)} in shorter gaps", "", "", ""]
        )


def _sections(answer: cost_pb2.GetCostResponse) -> Iterator[RenderableType]:
    if not answer.HasField("range"):
        yield line("Nothing is on record for that time.")
        return
    yield line("From {} to {}".format(*_ends(answer.range)))
    names = list(dict.fromkeys(each.node_type for each in answer.entries))
    rows = [
        _row(name or "(none)", [x for x in answer.entries if x.node_type == name]) for name in names
    ]
    yield ""
    headings = ["Node type", ">Node-hours", ">Cost", *(f">{state.title()}" for state in _STATES)]
    yield table(headings, [*rows, _row("Total", list(answer.entries))])
    idle = [each for each in answer.entries if Activity(each.activity).state == "idle"]
    if idle:
        yield ""
        yield table(["Idle for", "Node type", ">Node-hours", ">Cost"], _idle_rows(idle))
    yield ""
    if any(each.estimated for each in answer.entries):
        yield line(
            f"* {answer.estimated_cost:,.2f} is from estimated prices; set `prices` in the policy."
        )
    if answer.prorated_cost >= 0.005:
        yield line(f"{answer.prorated_cost:,.2f} is a share of longer steps that the range cuts.")
    if answer.gaps:
        missing = duration(seconds(answer.unrecorded))
        yield line(("Gap: ", "yellow"), f"nothing is counted for {missing} that is not on record:")
        longest = sorted(answer.gaps, key=_length_s, reverse=True)
        yield from (line("  {} to {}".format(*_ends(gap))) for gap in longest[:MAX_GAPS_SHOWN])
        if more := len(longest[MAX_GAPS_SHOWN:]):
            yield line(f"  and at least {counted(more, 'shorter gap')}")


def _row(name: str, entries: list[cost_pb2.CostEntry]) -> list[str]:
    by_state = ([x for x in entries if Activity(x.activity).state == state] for state in _STATES)
    hours = f"{sum(each.node_hours for each in entries):,.2f}"
    return [name, hours, _money(entries), *map(_money, by_state)]


def _idle_rows(entries: list[cost_pb2.CostEntry]) -> Iterator[list[str]]:
    for entry in sorted(entries, key=lambda each: -each.cost):
        cause = _CAUSES[Activity(entry.activity).cause]
        yield [cause, entry.node_type, f"{entry.node_hours:,.2f}", _money([entry])]


def _money(entries: list[cost_pb2.CostEntry]) -> str:
    mark = "*" if any(each.estimated for each in entries) else ""
    return f"{mark}{sum(each.cost for each in entries):,.2f}" if entries else "-"


def _length_s(stretch: cost_pb2.TimeRange) -> float:
    return seconds(stretch.end_time) - seconds(stretch.start_time)


def _ends(stretch: cost_pb2.TimeRange) -> tuple[str, str]:
    return _iso(stretch.start_time), _iso(stretch.end_time)


def _iso(moment: Timestamp) -> str:
    return Timestamp(seconds=moment.seconds).ToJsonString()
