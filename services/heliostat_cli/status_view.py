"""`heliostat status` for people."""

import math
import time
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Table

from heliostat.api.autoscaler.v1 import autoscaler_pb2, plan_pb2
from heliostat.api.instances.v1 import instances_pb2
from heliostat.model.reason import duration
from heliostat.model.resources import BYTE_RESOURCES
from heliostat.wire.times import seconds
from heliostat_cli.plan_view import DEMAND_KINDS, notes, notices
from heliostat_cli.reports import line, table
from heliostat_cli.shadow_view import totals_lines
from heliostat_cli.standing_view import standing_lines

MAX_ROWS = 12


def status_view(status: autoscaler_pb2.Status) -> RenderableType:
    return Group(*_sections(status))


def nodes_table(status: autoscaler_pb2.Status) -> Table:
    headings = ["Node type", ">Busy", ">Idle", ">Starting", ">Leaving", ">Lost", ">Min", ">Max"]
    rows = (
        [
            each.name or "(none)",
            *map(str, (each.busy, each.idle, each.starting, each.leaving, each.lost)),
            *(map(str, (each.min_workers, each.max_workers)) if each.configured else "--"),
            f"{each.price_per_hour:,.2f}" if each.HasField("price_per_hour") else "-",
        ]
        for each in status.node_types
    )
    return table([*headings, ">Price/h"], rows)


def _sections(status: autoscaler_pb2.Status) -> Iterator[RenderableType]:
    name = status.cluster_name or "The cluster"
    provider = f" ({status.provider_type} provider)" if status.provider_type else ""
    verdict = ("healthy", "green") if status.healthy else (f"unhealthy: {status.problem}", "red")
    yield line((name, "bold"), f"{provider} is ", verdict)
    yield from standing_lines(status.standing)
    if status.HasField("plan"):
        label = "If it acted: " if status.standing.HasField("hold") else "Now: "
        yield line(label if status.healthy else "Last plan: ", status.plan.summary.message)
    if status.HasField("shadow"):
        yield from totals_lines(status.shadow)
    if status.node_types:
        yield ""
        yield nodes_table(status)
    if status.usage:
        yield ""
        yield line("In use: ", ", ".join(_usage(status)))
    if totals := [each for each in status.plan.kept_totals if each.price_per_hour]:
        kept = (
            f"{x.hosts:,} {x.code.lower().replace('_', ' ')} ({x.price_per_hour:,.2f}/h)"
            for x in totals
        )
        label = "Kept, at estimated prices: " if status.plan.prices_estimated else "Kept: "
        yield line(label, ", ".join(kept))
    if status.demand:
        yield ""
        yield table([">Count", "Pending", "Shape", "Why it waits"], _demand(status))
    if status.waiting:
        yield ""
        yield table([">Hosts", "Of type", ">For", "Wait because"], map(_waiting, status.waiting))
    yield from notes(status.plan)
    if status.backoffs or status.warnings:
        yield ""
    yield from notices(status.backoffs, status.warnings)


def _waiting(hosts: autoscaler_pb2.WaitingHosts) -> list[str]:
    name = instances_pb2.Hindrance.Name(hosts.hindrance).removeprefix("HINDRANCE_")
    waited = duration(max(round(time.time() - seconds(hosts.since_time)), 0))
    outlook = ""
    if (left_s := seconds(hosts.stall_time) - time.time()) > 0:
        outlook = f"; other types are tried in {duration(math.ceil(left_s))}"
    return [f"{hosts.hosts:,}", hosts.node_type, waited, (hosts.detail or name) + outlook]


def _usage(status: autoscaler_pb2.Status) -> Iterator[str]:
    for name, usage in sorted(status.usage.items()):
        if name in BYTE_RESOURCES:
            yield f"{usage.used / 2**30:.1f}/{usage.total / 2**30:.1f} GiB {name}"
        else:
            yield f"{usage.used:.12g}/{usage.total:.12g} {name}"


def _demand(status: autoscaler_pb2.Status) -> Iterator[list[str]]:
    unmet: dict[tuple[int, str], list[plan_pb2.Unmet]] = {}
    for each in status.plan.unmet:
        unmet.setdefault((each.kind, each.description), []).append(each)
    # What is stuck matters most, so it is never among the rows that are cut.
    entries = sorted(status.demand, key=lambda each: (each.kind, each.description) not in unmet)
    for entry in entries[:MAX_ROWS]:
        why = "it fits on nodes that are running or on their way" if status.healthy else "unknown"
        if status.plan.launches and status.standing.HasField("hold"):
            why = "it fits on nodes that are running, on their way, or would be launched"
        if stuck := unmet.get((entry.kind, entry.description)):
            count = sum(each.count for each in stuck)
            some = f"{count:,} of them: " if count < entry.count else ""
            why = some + "; ".join(dict.fromkeys(each.reason.message for each in stuck))
        yield [f"{entry.count:,}", DEMAND_KINDS.get(entry.kind, ""), entry.description, why]
    if len(entries) > MAX_ROWS:
        yield ["", "", f"and {len(entries) - MAX_ROWS:,} more shapes", "see --output json"]
