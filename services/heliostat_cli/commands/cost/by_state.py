"""The cost by node type and by what the nodes were doing, as tables and as CSV."""

from collections.abc import Iterator

from rich.console import RenderableType

from heliostat.api.telemetry.v1 import cost_pb2
from heliostat.cost.accounts import Activity
from heliostat.words.cost import IDLE_CAUSES, cost_heading, ends
from heliostat.words.cost_csv import gap_rows
from heliostat.words.text import as_spreadsheet_text
from heliostat_cli.render.reports import table

_STATES = ("starting", "busy", "idle", "head")


def csv_rows(answer: cost_pb2.GetCostResponse) -> Iterator[list[str]]:
    yield ["start", "end", "node_type", "state", "cause", "node_hours", "cost", "estimated"]
    for entry in answer.entries:
        activity, name = Activity(entry.activity), as_spreadsheet_text(entry.node_type)
        amounts = f"{entry.node_hours:.6f}", f"{entry.cost:.6f}", str(entry.estimated).lower()
        yield [*ends(answer.range), name, activity.state, activity.cause, *amounts]
    for start, end, remark in gap_rows(answer):
        yield [start, end, "", "unrecorded", remark, "", "", ""]


def tables(answer: cost_pb2.GetCostResponse) -> Iterator[RenderableType]:
    names = list(dict.fromkeys(each.node_type for each in answer.entries))
    rows = [
        _row(name or "(none)", [x for x in answer.entries if x.node_type == name]) for name in names
    ]
    amounts = [">Node-hours", f">{cost_heading(answer)}"]
    headings = ["Node type", *amounts, *(f">{state.title()}" for state in _STATES)]
    yield table(headings, [*rows, _row("Total", list(answer.entries))])
    if idle := [each for each in answer.entries if Activity(each.activity).state == "idle"]:
        yield ""
        yield table(["Idle for", "Node type", *amounts], _idle_rows(idle))


def _row(name: str, entries: list[cost_pb2.CostEntry]) -> list[str]:
    by_state = ([x for x in entries if Activity(x.activity).state == state] for state in _STATES)
    hours = f"{sum(each.node_hours for each in entries):,.2f}"
    return [name, hours, _money(entries), *map(_money, by_state)]


def _idle_rows(entries: list[cost_pb2.CostEntry]) -> Iterator[list[str]]:
    for entry in sorted(entries, key=lambda each: -each.cost):
        cause = IDLE_CAUSES[Activity(entry.activity).cause]
        yield [cause, entry.node_type, f"{entry.node_hours:,.2f}", _money([entry])]


def _money(entries: list[cost_pb2.CostEntry]) -> str:
    mark = "*" if any(each.estimated for each in entries) else ""
    return f"{mark}{sum(each.cost for each in entries):,.2f}" if entries else "-"
