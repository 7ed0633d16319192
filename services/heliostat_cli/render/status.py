"""`heliostat status` for people. `top` shows the same sections."""

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.wire.hub_words import span
from heliostat.wire.times import seconds
from heliostat.words import status as words
from heliostat.words.troubles import troubles_of
from heliostat_cli.render.reports import EXEC_WIDTH, line, one_line, styled, table
from heliostat_cli.render.screen import Screen, ScreenSection

# A terminal of 24 lines keeps one for the prompt.
HEIGHT = 23

_MUCH_IDLE = 0.25
_HEADINGS = ("Node type", *map(str.capitalize, words.NODE_STATES), "Min-max", "Price/h", "Cost/h")
_ONLY_IF_USED = ("Pending", "Lost")
_GAP = 2
_SETTINGS_NAMED = 3


class Reported(NamedTuple):
    """About a status that comes from a hub."""

    time_s: float
    is_past: bool
    """The cluster has ended or is silent, so the status no longer holds."""


def status_view(status: autoscaler_pb2.Status, height: int | None = HEIGHT) -> RenderableType:
    """With no `height`, nothing is cut."""
    return Screen(status_sections(status, height is None), height, "--all shows them.")


def status_sections(
    status: autoscaler_pb2.Status, is_whole: bool, reported: Reported | None = None
) -> list[ScreenSection]:
    hub = [_hub_line(status.hub)] if status.HasField("hub") and not reported else []
    return [
        *summary_sections(status, reported),
        ScreenSection(hub, gap=False, can_be_cut=False),
        ScreenSection(nodes_table(status, whole_names=is_whole), "node types"),
        *trouble_sections(status, is_whole=is_whole, now_s=reported.time_s if reported else None),
        ScreenSection(list(_settings(status, is_whole)), "sources of settings", row_lines=2),
    ]


def summary_sections(
    status: autoscaler_pb2.Status, reported: Reported | None = None
) -> list[ScreenSection]:
    return [
        verdict_section(status, reported),
        ScreenSection(list(_totals(status)), row_lines=1, gap=False, can_be_cut=False),
    ]


def verdict_section(status: autoscaler_pb2.Status, reported: Reported | None) -> ScreenSection:
    return ScreenSection(list(_verdict(status, reported)), gap=False, can_be_cut=False)


def trouble_sections(
    status: autoscaler_pb2.Status, *, is_whole: bool = False, now_s: float | None = None
) -> list[ScreenSection]:
    found = troubles_of(status, is_whole=is_whole, now_s=now_s)
    pending = [styled(each.remark) for each in found.pending]
    held_up = [*map(styled, found.held_up)]
    return [
        ScreenSection(
            pending, "causes of pending work", line(("Pending work", "bold")), row_lines=4
        ),
        ScreenSection(held_up, "hold-ups", line(("Nodes that are held up", "bold")), row_lines=4),
        ScreenSection([*map(styled, found.idle_pools)], "idle pools", row_lines=5),
        # One may end in a command to run.
        ScreenSection([*map(styled, found.warnings)], "warnings", row_lines=5),
    ]


def _hub_line(hub: autoscaler_pb2.HubReporting) -> Text:
    last = "no report yet"
    if hub.HasField("last_report_time"):
        last = f"last report {span(time.time() - seconds(hub.last_report_time))} ago"
    if hub.problem:
        # The problem comes last, since its end may be cut.
        return line(("Hub: not reporting", "yellow"), f" ({last}; scaling goes on): {hub.problem}")
    verb = "reporting" if hub.HasField("last_report_time") else "connecting"
    return line(f"Hub: {verb} to {hub.address} ({last})")


def _settings(status: autoscaler_pb2.Status, is_whole: bool) -> Iterator[Text]:
    """One line for each source. A rate card can have hundreds of settings."""
    by_source: defaultdict[str, list[str]] = defaultdict(list)
    for each in sorted(status.settings, key=lambda each: (each.from_hub, "." in each.key)):
        source = f"the hub at {each.source}" if each.from_hub else each.source
        # The hub's row `rates` is a remark, such as why they are not used.
        by_source[source].append(f"{each.key}{' ' if each.key == 'rates' else '='}{each.value}")
    for source, settings in by_source.items():
        named = settings if is_whole else settings[:_SETTINGS_NAMED]
        more = f" and {rest:,} more (--all)" if (rest := len(settings) - len(named)) else ""
        yield line((f"Set by {source}: ", "dim"), ", ".join(named), more)


def nodes_table(status: autoscaler_pb2.Status, *, whole_names: bool = False) -> Table:
    """The types that cost most come first, and so are the last to be cut."""
    types = sorted(status.node_types, key=lambda x: (-x.cost_per_hour, -words.hosts(x).total()))
    rows, totals = list(map(_cells, types)), words.total_hosts(status)
    empty = [name.capitalize() for name, count in totals.items() if not count]
    headings = [x for x in _HEADINGS if not (x in empty and x in _ONLY_IF_USED)]

    def width() -> int:
        cells = [[heading, *(row[heading] for row in rows)] for heading in headings]
        return sum(max(map(len, column)) + _GAP for column in cells) - _GAP

    # Long names need the room more than these do.
    for heading in () if whole_names else ("Price/h", *reversed(empty)):
        if heading in headings and width() > EXEC_WIDTH:
            headings.remove(heading)
    grid = table([headings[0], *(f">{heading}" for heading in headings[1:])], [])
    for column in grid.columns[1:]:
        column.no_wrap = True
    for row in rows:
        name = (line if whole_names else one_line)(row["Node type"])
        grid.add_row(name, *(row[heading] for heading in headings[1:]))
    return grid


def _cells(each: autoscaler_pb2.NodeTypeStatus) -> dict[str, str]:
    mark = "*" if each.cost_estimated and each.cost_per_hour else ""
    return {
        "Node type": each.name or "(none)",
        **{name.capitalize(): f"{count:,}" for name, count in words.hosts(each).items()},
        "Min-max": words.limits(each),
        "Price/h": words.price(each),
        "Cost/h": f"{mark}{each.cost_per_hour:,.2f}",
    }


def _verdict(status: autoscaler_pb2.Status, reported: Reported | None) -> Iterator[Text]:
    is_past = bool(reported and reported.is_past)
    name = status.cluster_name or "The cluster"
    provider = f" ({status.provider_type} provider)" if status.provider_type else ""
    verdict = ("healthy", "green") if status.healthy else (f"unhealthy: {status.problem}", "red")
    if is_past:
        yield line(f"At its last report, its Heliostat{provider} was ", verdict)
    elif reported:
        # The line above names the cluster, and may call it stuck.
        yield line(f"Its Heliostat{provider} is ", verdict)
    else:
        yield line((name, "bold"), f"{provider} is ", verdict)
    yield from map(styled, words.outlook(status, is_past=is_past))


def _totals(status: autoscaler_pb2.Status) -> Iterator[Text]:
    counts = words.total_hosts(status)
    if any(counts.values()):
        yield line(
            "Nodes (head included): ", ", ".join(f"{n:,} {name}" for name, n in counts.items() if n)
        )
    if status.usage:
        yield line("In use: ", ", ".join(words.usage(status.usage)))
    if status.HasField("cost"):
        cost, estimated = status.cost, ""
        if cost.estimated_per_hour:
            is_all = cost.estimated_per_hour >= cost.per_hour
            estimated = f"; *{'all' if is_all else f'{cost.estimated_per_hour:,.2f}'} estimated"
        elif any(each.HasField("estimated_price_per_hour") for each in status.node_types):
            estimated = "; * marks an estimate"
        idle = f", of which {cost.idle_share:.0%} ({cost.idle_per_hour:,.2f}) is idle"
        advice = "; see `heliostat savings`" if cost.idle_share >= _MUCH_IDLE else ""
        yield line("Cost: ", (f"{cost.per_hour:,.2f} an hour", "bold"), idle, estimated, advice)
