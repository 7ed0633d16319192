"""`heliostat status` for people. `top` shows the same sections."""

import math
import time
from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from heliostat.api.autoscaler.v1 import autoscaler_pb2, plan_pb2
from heliostat.api.instances.v1 import instances_pb2
from heliostat.model.reason import counted, duration
from heliostat.model.resources import BYTE_RESOURCES
from heliostat.wire.times import seconds
from heliostat_cli.render.plan import DEMAND_KINDS, notes, notices
from heliostat_cli.render.reports import line, one_line, table
from heliostat_cli.render.screen import Screen, ScreenSection
from heliostat_cli.render.shadow import totals_lines
from heliostat_cli.render.write_status import standing_lines

# A terminal of 24 lines keeps one for the prompt.
HEIGHT = 23
# Beside a longer name, 80 columns have no room for the price of one host.
MAX_SHORT_NAME = 16

_STANDINGS = ("busy", "idle", "starting", "leaving", "lost")
_FIRST_RESOURCES = ("CPU", "GPU", "TPU", "memory")


def status_view(status: autoscaler_pb2.Status, height: int | None = HEIGHT) -> RenderableType:
    """With no `height`, nothing is cut."""
    sections = [
        *summary_sections(status),
        ScreenSection(nodes_table(status, whole_names=height is None), "node types"),
        *trouble_sections(status),
    ]
    return Screen(sections, height, "--all shows them.")


def summary_sections(status: autoscaler_pb2.Status) -> list[ScreenSection]:
    return [
        ScreenSection(list(_verdict(status)), gap=False, can_be_cut=False),
        ScreenSection(list(_totals(status)), row_lines=1, gap=False, can_be_cut=False),
    ]


def trouble_sections(status: autoscaler_pb2.Status) -> list[ScreenSection]:
    hosts = sorted(status.waiting, key=lambda each: -each.hosts)
    remarks = [*notices(status.backoffs, status.warnings), *notes(status.plan)]
    return [
        ScreenSection(
            list(_demand(status)), "pending shapes", line(("Pending", "bold")), row_lines=2
        ),
        ScreenSection([_waiting(each) for each in hosts], "hold-ups", gap=not status.demand),
        ScreenSection([_idle_pool(each) for each in status.idle_pools], "idle pools", row_lines=5),
        ScreenSection(remarks, "warnings"),
    ]


def nodes_table(status: autoscaler_pb2.Status, *, whole_names: bool = False) -> Table:
    """The types that cost most come first, and so are the last to be cut."""
    types = sorted(status.node_types, key=lambda each: (-each.cost_per_hour, -_hosts(each)))
    standings = [x for x in _STANDINGS if x != "lost" or any(each.lost for each in types)]
    priced = whole_names or all(len(each.name) <= MAX_SHORT_NAME for each in types)
    headings = [*map(str.capitalize, standings), "Min-max", *["Price/h"] * priced, "Cost/h"]
    grid = table(["Node type", *(f">{heading}" for heading in headings)], [])
    for column in grid.columns[1:]:
        column.no_wrap = True
    for each in types:
        price = f"{each.price_per_hour:,.2f}" if each.HasField("price_per_hour") else "-"
        mark = "*" if each.cost_estimated and each.cost_per_hour else ""
        grid.add_row(
            (line if whole_names else one_line)(each.name or "(none)"),
            *(f"{getattr(each, standing):,}" for standing in standings),
            f"{each.min_workers}-{each.max_workers}" if each.configured else "-",
            *[price] * priced,
            f"{mark}{each.cost_per_hour:,.2f}",
        )
    return grid


def _hosts(node_type: autoscaler_pb2.NodeTypeStatus) -> int:
    return sum(getattr(node_type, standing) for standing in _STANDINGS)


def _verdict(status: autoscaler_pb2.Status) -> Iterator[Text]:
    name = status.cluster_name or "The cluster"
    provider = f" ({status.provider_type} provider)" if status.provider_type else ""
    verdict = ("healthy", "green") if status.healthy else (f"unhealthy: {status.problem}", "red")
    yield line((name, "bold"), f"{provider} is ", verdict)
    standing = [*standing_lines(status.standing)]
    if status.HasField("plan"):
        label = "If it acted: " if status.standing.HasField("hold") else "Now: "
        label = label if status.healthy else "Last plan: "
        standing.append(line(label, status.plan.summary.message))
    if status.HasField("shadow"):
        standing += totals_lines(status.shadow)
    yield from (each for each in standing if isinstance(each, Text))


def _totals(status: autoscaler_pb2.Status) -> Iterator[Text]:
    counts = {x: sum(getattr(each, x) for each in status.node_types) for x in _STANDINGS}
    if any(counts.values()):
        yield line(
            "Nodes, with the head: ", ", ".join(f"{n:,} {name}" for name, n in counts.items() if n)
        )
    if status.usage:
        yield line("In use: ", ", ".join(_usage(status)))
    if status.HasField("cost"):
        cost, estimated = status.cost, ""
        if cost.estimated_per_hour:
            is_all = cost.estimated_per_hour >= cost.per_hour
            estimated = f"; *{'all' if is_all else f'{cost.estimated_per_hour:,.2f}'} estimated"
        idle = f", of which {cost.idle_share:.0%} ({cost.idle_per_hour:,.2f}) is idle"
        yield line("Cost: ", (f"{cost.per_hour:,.2f} an hour", "bold"), idle, estimated)


def _waiting(hosts: autoscaler_pb2.WaitingHosts) -> Text:
    name = instances_pb2.Hindrance.Name(hosts.hindrance).removeprefix("HINDRANCE_")
    waited = duration(max(round(time.time() - seconds(hosts.since_time)), 0))
    outlook = ""
    if (left_s := seconds(hosts.stall_time) - time.time()) > 0:
        outlook = f"; other types are tried in {duration(math.ceil(left_s))}"
    held = f"{hosts.hosts:,} x {hosts.node_type} held up for {waited}: "
    return line((held, "yellow"), hosts.detail or name, outlook)


def _idle_pool(pool: autoscaler_pb2.IdlePool) -> Text:
    estimated = "an estimated " if pool.estimated else ""
    cost = f"{estimated}{pool.cost_per_hour:,.2f} an hour"
    has = f"{pool.node_type} has {counted(pool.idle_nodes, 'idle node')}, at {cost}"
    saving = f"{pool.saving_per_hour:,.2f} an hour"
    removing = f"Removing {counted(pool.removable_nodes, 'node')} would save {saving}"
    return line(("Idle: ", "yellow"), f"{has}. {removing}. {pool.advice}")


def _usage(status: autoscaler_pb2.Status) -> Iterator[str]:
    first = [name for name in _FIRST_RESOURCES if name in status.usage]
    for name in [*first, *sorted(set(status.usage) - set(first))]:
        usage = status.usage[name]
        if name in BYTE_RESOURCES:
            yield f"{usage.used / 2**30:.1f}/{usage.total / 2**30:.1f} GiB {name}"
        else:
            yield f"{usage.used:.12g}/{usage.total:.12g} {name}"


def _demand(status: autoscaler_pb2.Status) -> Iterator[Text]:
    unmet: dict[tuple[int, str], list[plan_pb2.Unmet]] = {}
    for each in status.plan.unmet:
        unmet.setdefault((each.kind, each.description), []).append(each)
    # What is stuck matters most, so it is the last to be cut.
    for entry in sorted(status.demand, key=lambda each: (each.kind, each.description) not in unmet):
        why = "it fits on nodes that are running or on their way" if status.healthy else "unknown"
        if status.plan.launches and status.standing.HasField("hold"):
            why = "it fits on nodes that are running, on their way, or would be launched"
        if stuck := unmet.get((entry.kind, entry.description)):
            count = sum(each.count for each in stuck)
            some = f"{count:,} of them: " if count < entry.count else ""
            why = some + "; ".join(dict.fromkeys(each.reason.message for each in stuck))
        is_plain = entry.kind in (plan_pb2.DEMAND_KIND_REQUEST, plan_pb2.DEMAND_KIND_GANG)
        kind = "" if is_plain else f" ({DEMAND_KINDS.get(entry.kind, '')})"
        what = f"{entry.count:,} x {entry.description}{kind}: "
        yield line((what, "yellow" if stuck else "cyan"), why)
