"""The cost by job, team, app, node type, cluster or namespace, as a table."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.segment import Segments

from heliostat.api.telemetry.v1 import cost_pb2
from heliostat.wire.hub_words import ClusterLabels
from heliostat.words.cost import cost_heading, group_name, is_shown
from heliostat_cli.commands.cost.command import By
from heliostat_cli.render.columns import Columns, natural_widths, total_width
from heliostat_cli.render.reports import line, table


def tables(answer: cost_pb2.GetCostResponse, by: By) -> Iterator[RenderableType]:
    yield table(*_cells(answer, by))
    yield from _rest(answer)


def hub_tables(answer: cost_pb2.GetCostResponse, by: By, width: int) -> Iterator[RenderableType]:
    """Names with a namespace are long, so they get the room before the hours do."""
    headings, rows = _cells(answer, by)
    if by is By.JOB:
        label = ClusterLabels(each.cluster for each in answer.groups)
        where = [label(each.cluster) for each in answer.groups if is_shown(each)]
        for row, cell in zip([headings, *rows], ["Cluster", *where, ""], strict=True):
            row.insert(1, cell)

    def is_too_wide() -> bool:
        return total_width(natural_widths(headings, rows)) > width

    if is_too_wide() and not answer.currency:
        headings[headings.index(f">{cost_heading(answer)}")] = ">Cost"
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
    headings = [
        title,
        f">{cost_heading(answer)}",
        ">Share",
        ">Node-hours",
        ">CPU-hours",
        ">GPU-hours",
    ]
    label = ClusterLabels(each.cluster for each in answer.groups)
    rows = [_row(group_name(x, by, label), [x], answer.cost) for x in answer.groups if is_shown(x)]
    return headings, [*rows, _row("Total", answer.groups, answer.cost)]


def _rest(answer: cost_pb2.GetCostResponse) -> Iterator[RenderableType]:
    if any(each.kind == cost_pb2.GROUP_KIND_SMALLER for each in answer.groups):
        from heliostat.cost.groups import MAX_GROUPS

        yield ""
        yield line(f"`--output csv` names up to {MAX_GROUPS:,}.")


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
