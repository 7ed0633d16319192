"""`heliostat shadow` for people."""

import time
from collections.abc import Iterator

from rich.console import Group, RenderableType

from heliostat.api.autoscaler.v1 import shadow_pb2
from heliostat.model.reason import duration
from heliostat.wire.times import seconds
from heliostat.words.status import shadow_totals
from heliostat_cli.render.reports import line, styled, table

MAX_ROWS = 20


def shadow_view(report: shadow_pb2.ShadowReport) -> RenderableType:
    return Group(*_sections(report))


def _sections(report: shadow_pb2.ShadowReport) -> Iterator[RenderableType]:
    totals = report.totals
    yield from map(styled, shadow_totals(totals))
    if totals.HasField("mean_launch_lead"):
        yield line(f"It would have launched {_lead(seconds(totals.mean_launch_lead))} on average.")
    if totals.HasField("mean_removal_lead"):
        yield line(f"It would have removed {_lead(seconds(totals.mean_removal_lead))} on average.")
    if report.differences:
        yield ""
        rows = map(_row, report.differences[:MAX_ROWS])
        yield table([">Ago", "Difference", ">Price/h", ">Lead", ""], rows)
    if len(report.differences) > MAX_ROWS:
        yield line(f"and {len(report.differences) - MAX_ROWS:,} more; see --output json")
    if report.problem:
        yield line(("Warning: ", "yellow"), f"nothing is being compared: {report.problem}")


def _row(difference: shadow_pb2.Difference) -> list[str]:
    return [
        duration(max(round(time.time() - seconds(difference.time)), 0)),
        difference.reason.code + " (so far)" * difference.open,
        f"{difference.price_per_hour:+,.2f}",
        f"{seconds(difference.lead):,.1f} s" if difference.HasField("lead") else "-",
        difference.reason.message,
    ]


def _lead(lead_s: float) -> str:
    return f"{abs(lead_s):,.1f} s {'later' if lead_s < 0 else 'sooner'}"
