"""The charts of one cluster's nodes, waiting work and cost, with its decisions marked."""

import functools
from collections.abc import Callable, Sequence

from heliostat.api.telemetry.v1.telemetry_pb2 import EVENT_KIND_LAUNCH
from heliostat.api.telemetry.v1.timeline_pb2 import GetTimelineResponse, TimelinePoint
from heliostat.wire.times import seconds, timestamp
from heliostat.words.events import Happening
from heliostat_web.charts import Chart, Marker, Series
from heliostat_web.links import Links
from heliostat_web.queries import Queries
from heliostat_web.time_range import TimeRange

POINTS = 360


async def read_timeline(queries: Queries, shown: TimeRange) -> GetTimelineResponse:
    ask = functools.partial(queries.timeline, max_points=POINTS, end_time=timestamp(shown.end_s))
    found = await ask(start_time=timestamp(shown.start_s))
    # A record that is much shorter than the range has room for finer steps.
    if found.points and seconds(found.points[0].start_time) > (shown.start_s + shown.end_s) / 2:
        return await ask(start_time=found.points[0].start_time)
    return found


def timeline_charts(
    timeline: GetTimelineResponse | None,
    shown: TimeRange,
    decisions: Sequence[Happening],
    links: Links,
) -> list[Chart]:
    if not (timeline and timeline.points):
        return []
    x, points = _with_gaps(timeline)

    def series(name: str, colour: str, value: Callable[[TimelinePoint], float]) -> Series:
        return Series(name, colour, [round(value(each), 4) if each else None for each in points])

    # A young cluster's few minutes fill the chart.
    x_range = (
        max(shown.start_s, min([x[0], *(seconds(d.event.time) for d in decisions)])),
        shown.end_s,
    )
    chart = functools.partial(Chart, kind="areas", x=x, x_range=x_range, can_zoom=True)
    markers = [
        Marker(
            seconds(event.time),
            remark.lead,
            event.kind == EVENT_KIND_LAUNCH,
            links.to("/decision", id=event.decision_id),
        )
        for event, remark in decisions
        if event.decision_id
    ]
    nodes = [
        series("Busy", "busy", lambda each: each.busy_nodes),
        series("Idle", "idle", lambda each: each.idle_nodes),
        series("Starting", "starting", lambda each: each.starting_nodes),
    ]
    waiting = [
        series("No node on its way", "unmet", lambda each: each.unmet),
        series("Has a node coming", "starting", lambda each: max(each.pending - each.unmet, 0)),
    ]
    cost = [
        series("In use", "busy", lambda each: each.cost_per_hour - each.idle_per_hour),
        series("Idle", "idle", lambda each: each.idle_per_hour),
    ]
    is_estimated = any(each.estimated for each in timeline.points)
    return [
        chart("Nodes", "nodes", series=nodes, is_count=True, markers=markers),
        chart("Waiting work", "requests", series=waiting, is_count=True),
        chart("Cost" + " (estimated)" * is_estimated, "cost an hour", series=cost),
    ]


def _with_gaps(timeline: GetTimelineResponse) -> tuple[list[float], list[TimelinePoint | None]]:
    """Each run of points ends with its last one again, and then with None."""
    step_s, starts = seconds(timeline.step), [seconds(x.start_time) for x in timeline.points]
    x: list[float] = []
    points: list[TimelinePoint | None] = []
    for point, start_s, next_s in zip(timeline.points, starts, [*starts[1:], None], strict=True):
        x.append(start_s)
        points.append(point)
        if next_s is None or next_s - start_s > 1.5 * step_s:
            x += [start_s + step_s] * 2
            points += [point, None]
    return x, points
