"""Runs `heliostat llm list` against a hub."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.segment import Segment, Segments
from rich.style import Style

from heliostat.api.hub.v1 import hub_pb2
from heliostat.errors import InvalidInputError
from heliostat.model.reason import counted
from heliostat.rpc.channel import Peer
from heliostat.wire import hub_words as words
from heliostat.words.text import plain
from heliostat_cli import hub_queries
from heliostat_cli.hub_choice import Hub
from heliostat_cli.options import Output
from heliostat_cli.render import reports
from heliostat_cli.render.columns import Columns, natural_widths, total_width
from heliostat_cli.render.hub_source import source_line
from heliostat_cli.render.plan import notices
from heliostat_llm.deployment import Deployment
from heliostat_llm.messages import checked_model, read_model
from heliostat_llm.summary import record_data, totals_data
from heliostat_llm.words import brief_need, gpu_cells, left_out, replica_span

_HEADINGS = ("Cluster", "Application", "Deployment", ">Replicas", "GPU type", ">GPUs each", ">GPUs")

_Read = tuple[hub_pb2.HubModel, Deployment]


def print_hub_models(hub: Hub, output: Output, *, with_ended: bool) -> None:
    async def ask(peer: Peer) -> list[hub_pb2.HubModel]:
        if any(hub.scope):
            await hub_queries.overview(peer, hub.scope)
        return await hub_queries.models(peer, hub.scope, with_ended=with_ended)

    found: list[_Read] = []
    warnings = []
    for each in hub.ask(ask):
        try:
            found.append((each, read_model(checked_model(each.record.model, "model"))))
        except InvalidInputError as error:
            warnings.append(left_out(words.full_name(each.cluster), error))
    running = [model for each, model in found if each.condition not in words.NOT_REPORTING]
    data = {
        "hub": hub.address,
        "models": [_data(*each) for each in found if each[1].is_llm],
        "other_deployments": [_data(*each) for each in found if not each[1].is_llm],
        **totals_data(running, []),
        "warnings": warnings,
    }
    if output is Output.JSON:
        reports.print_json(data)
        return
    terminal = reports.console(is_wide=True)
    lines: list[RenderableType] = [source_line(hub.address, *hub.scope)]
    if found:
        lines += _listing(found, len(running), data, terminal.width)
    else:
        hint = "" if with_ended or hub.scope.cluster else " --ended adds those of ended clusters."
        lines.append(reports.line(f"No LLM deployment is reported.{hint}"))
    terminal.print(Group(*lines, *notices([], warnings)), crop=False)


def _data(found: hub_pb2.HubModel, model: Deployment) -> dict[str, Any]:
    return record_data(model, found.record) | {
        "cluster": reports.as_data(found.cluster),
        "condition": hub_pb2.ClusterCondition.Name(found.condition),
    }


def _listing(
    found: Sequence[_Read], running: int, totals: Mapping[str, Any], width: int
) -> Iterator[RenderableType]:
    label, rows = words.ClusterLabels(each.cluster for each, _ in found), []
    for each, model in found:
        data, name = record_data(model, each.record), label(each.cluster)
        if each.condition in words.NOT_REPORTING:
            name += f" ({words.condition_name(each.condition)})"
        rows.append(
            [name, model.application, model.deployment, replica_span(data), *gpu_cells(data)]
        )
    yield Segments(_table(rows, width))
    if running:
        yield ""
        yield reports.line(brief_need(totals))
    if not_counted := len(found) - running:
        which = counted(not_counted, "deployment")
        yield reports.line(f"Not counted: {which} of clusters that have ended or are silent.")


def _table(rows: Sequence[Sequence[str]], width: int) -> Iterator[Segment]:
    """Where a row is too wide, its cluster becomes a title, which leaves room for the names."""
    if total_width(widths := natural_widths(_HEADINGS, rows)) <= width:
        columns = Columns(_HEADINGS, widths)
        yield from columns.heading()
        yield from itertools.chain.from_iterable(map(columns.row, rows))
        return
    joined = [(name, [f"  {app}/{own}", *rest]) for name, app, own, *rest in rows]
    headings = ["  Application/Deployment", *_HEADINGS[3:]]
    columns = Columns.fitting(headings, [cells for _, cells in joined], width)
    yield from columns.heading()
    for name, alike in itertools.groupby(joined, key=lambda each: each[0]):
        yield from (Segment(plain(name), Style(color="cyan")), Segment.line())
        yield from itertools.chain.from_iterable(columns.row(cells) for _, cells in alike)
