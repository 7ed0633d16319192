"""The cost by job, team, app, node type or cluster, as a table and as CSV."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from heliostat.api.telemetry.v1 import cost_pb2
from heliostat.cost.groups import MAX_GROUPS, GroupKind
from heliostat_cli.commands.cost.command import By
from heliostat_cli.commands.cost.notes import LEAST_SHOWN, cost_heading, ends, gap_rows
from heliostat_cli.render.reports import line, table
from heliostat_cli.render.text import as_spreadsheet_text

_AMOUNTS = (
    *("cost", "node_hours", "cpu_hours", "gpu_hours"),
    *("estimated_cost", "sampled_cost", "shared_cost"),
)


def csv_rows(answer: cost_pb2.GetCostResponse, by: By) -> Iterator[list[str]]:
    yield ["start", "end", by.replace("-", "_"), "kind", *_AMOUNTS, "currency"]
    for group in answer.groups:
        kind = GroupKind(group.kind)
        name = as_spreadsheet_text(group.name) if kind is GroupKind.NAMED else group.name
        amounts = (f"{getattr(group, each):.6f}" for each in _AMOUNTS)
        yield [*ends(answer.range), name, kind.name.lower(), *amounts, answer.currency]
    for start, end, remark in gap_rows(answer):
        yield [start, end, remark, "unrecorded", *("" for _ in _AMOUNTS), ""]


def tables(answer: cost_pb2.GetCostResponse, by: By) -> Iterator[RenderableType]:
    title = by.replace("-", " ").capitalize()
    headings = [title, cost_heading(answer), ">Share", ">Node-hours", ">CPU-hours", ">GPU-hours"]
    rows = [_row(_label(each), [each], answer.cost) for each in answer.groups if _shows(each)]
    yield table(headings, [*rows, _row("Total", answer.groups, answer.cost)])
    if any(each.kind == cost_pb2.GROUP_KIND_SMALLER for each in answer.groups):
        yield ""
        yield line(f"`--output csv` names up to {MAX_GROUPS:,}.")


def _shows(group: cost_pb2.CostGroup) -> bool:
    return group.kind != cost_pb2.GROUP_KIND_UNATTRIBUTED or group.cost >= LEAST_SHOWN


def _label(group: cost_pb2.CostGroup) -> str:
    """Quotes tell a job that is called `(idle)` or `Total` from the row of that name."""
    is_like_ours = group.name.startswith("(") or group.name == "Total"
    is_named = group.kind == cost_pb2.GROUP_KIND_NAMED
    return f'"{group.name}"' if is_named and is_like_ours else group.name


def _row(name: str, groups: Sequence[cost_pb2.CostGroup], total: float) -> list[str]:
    cost = sum(each.cost for each in groups)
    mark = "*" if any(each.estimated_cost for each in groups) else ""
    held = (sum(each.cpu_hours for each in groups), sum(each.gpu_hours for each in groups))
    return [
        name,
        f"{mark}{cost:,.2f}",
        f"{cost / total:.1%}" if total else "-",
        f"{sum(each.node_hours for each in groups):,.2f}",
        *(f"{hours:,.2f}" if hours else "-" for hours in held),
    ]
