"""The cost by job, team, app, node type, cluster or namespace, as a table and as CSV."""

import itertools
from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.segment import Segments

from heliostat.api.hub.v1 import hub_pb2
from heliostat.api.telemetry.v1 import cost_pb2
from heliostat.wire.hub_words import ClusterLabels
from heliostat_cli.commands.cost.command import By
from heliostat_cli.commands.cost.notes import LEAST_SHOWN, cost_heading, ends, gap_rows
from heliostat_cli.render.columns import Columns, natural_widths, total_width
from heliostat_cli.render.reports import line, table
from heliostat_cli.render.text import as_spreadsheet_text

_AMOUNTS = (
    *("cost", "node_hours", "cpu_hours", "gpu_hours"),
    *("estimated_cost", "sampled_cost", "shared_cost"),
)
# CSV columns, with the fields of `ClusterInfo` and of `Budget` that they hold.
_CLUSTER_COLUMNS = {
    "namespace": "namespace",
    "cluster_name": "name",
    "cluster_uid": "uid",
    "owner_kind": "owner_kind",
    "owner_name": "owner_name",
    "cluster_team": "team",
}
_BUDGET_COLUMNS = {"month_budget": "budget", "month_spent": "spent", "month_forecast": "forecast"}


def csv_rows(answer: cost_pb2.GetCostResponse, by: By) -> Iterator[list[str]]:
    yield ["start", "end", by.replace("-", "_"), "kind", *_AMOUNTS, "currency"]
    for group in answer.groups:
        kind = cost_pb2.GroupKind.Name(group.kind).removeprefix("GROUP_KIND_").lower()
        name = as_spreadsheet_text(group.name) if kind == "named" else group.name
        amounts = (f"{getattr(group, each):.6f}" for each in _AMOUNTS)
        yield [*ends(answer.range), name, kind, *amounts, answer.currency]
    for start, end, remark in gap_rows(answer):
        yield [start, end, remark, "unrecorded", *("" for _ in _AMOUNTS), ""]


def hub_csv_rows(
    answer: cost_pb2.GetCostResponse, by: By, budgets: Sequence[hub_pb2.Budget]
) -> Iterator[list[str]]:
    """The same, and then the cluster of a cluster or a job, or the budget of a team."""
    more = {By.CLUSTER: _CLUSTER_COLUMNS, By.JOB: _CLUSTER_COLUMNS, By.TEAM: _BUDGET_COLUMNS}
    columns, by_team = more.get(by, {}), {each.team: each for each in budgets}

    def cells(group: cost_pb2.CostGroup) -> list[str]:
        if by is not By.TEAM:
            return [as_spreadsheet_text(getattr(group.cluster, x)) for x in columns.values()]
        budget = by_team.get(group.name) if group.kind == cost_pb2.GROUP_KIND_NAMED else None
        return [f"{getattr(budget, x):.6f}" if budget else "" for x in columns.values()]

    added = itertools.chain([[*columns]], map(cells, answer.groups))
    for row in csv_rows(answer, by):
        yield row + next(added, [""] * len(columns))


def tables(answer: cost_pb2.GetCostResponse, by: By) -> Iterator[RenderableType]:
    yield table(*_cells(answer, by))
    yield from _rest(answer)


def hub_tables(answer: cost_pb2.GetCostResponse, by: By, width: int) -> Iterator[RenderableType]:
    """Names with a namespace are long, so they get the room before the hours do."""
    headings, rows = _cells(answer, by)
    if by is By.JOB:
        label = ClusterLabels(each.cluster for each in answer.groups)
        where = [label(each.cluster) for each in answer.groups if _shows(each)]
        for row, cell in zip([headings, *rows], ["Cluster", *where, ""], strict=True):
            row.insert(1, cell)

    def is_too_wide() -> bool:
        return total_width(natural_widths(headings, rows)) > width

    if is_too_wide() and not answer.currency:
        headings[headings.index(cost_heading(answer))] = ">Cost"
    for heading in (">CPU-hours", ">Node-hours", ">GPU-hours"):
        if is_too_wide():
            column = headings.index(heading)
            for row in (headings, *rows):
                del row[column]
    columns = Columns.fitting(headings, rows, width)
    yield Segments([*columns.heading(), *(part for row in rows for part in columns.row(row))])
    yield from _rest(answer)


def _cells(answer: cost_pb2.GetCostResponse, by: By) -> tuple[list[str], list[list[str]]]:
    title = by.replace("-", " ").capitalize()
    headings = [title, cost_heading(answer), ">Share", ">Node-hours", ">CPU-hours", ">GPU-hours"]
    label = ClusterLabels(each.cluster for each in answer.groups)
    rows = [_row(_label(x, by, label), [x], answer.cost) for x in answer.groups if _shows(x)]
    return headings, [*rows, _row("Total", answer.groups, answer.cost)]


def _rest(answer: cost_pb2.GetCostResponse) -> Iterator[RenderableType]:
    if any(each.kind == cost_pb2.GROUP_KIND_SMALLER for each in answer.groups):
        from heliostat.cost.groups import MAX_GROUPS

        yield ""
        yield line(f"`--output csv` names up to {MAX_GROUPS:,}.")


def _shows(group: cost_pb2.CostGroup) -> bool:
    return group.kind != cost_pb2.GROUP_KIND_UNATTRIBUTED or group.cost >= LEAST_SHOWN


def _label(group: cost_pb2.CostGroup, by: By, label: ClusterLabels) -> str:
    """Quotes tell a job that is called `(idle)` or `Total` from the row of that name."""
    name = label(group.cluster) if by is By.CLUSTER and group.HasField("cluster") else group.name
    is_like_ours = name.startswith("(") or name == "Total"
    is_named = group.kind == cost_pb2.GROUP_KIND_NAMED
    return f'"{name}"' if is_named and is_like_ours else name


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
