"""One cluster: whether it is healthy, what waits, its nodes and jobs, and its timeline."""

import asyncio
import time

from starlette.requests import Request
from starlette.responses import Response

from heliostat.api.autoscaler.v1.explanation_pb2 import WORK_KIND_SERVE_APP
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.wire import hub_words
from heliostat.wire.times import seconds, timestamp
from heliostat.words import status as words
from heliostat.words.events import happenings
from heliostat.words.troubles import troubles_of
from heliostat_web.links import Links
from heliostat_web.pages.timeline import timeline_charts
from heliostat_web.queries import Queries, part
from heliostat_web.rendering import render
from heliostat_web.time_range import TimeRange

MAX_EVENTS = 200
TIMELINE_POINTS = 360


async def page(request: Request) -> Response:
    queries = Queries(request)
    reported = await queries.choose_cluster()
    status = reported.status if reported else await queries.status()
    cluster = queries.cluster
    is_past = bool(cluster and cluster.condition in hub_words.NOT_REPORTING)
    as_of_s = seconds(cluster.last_report_time) if cluster else time.time()
    # A cluster that has ended shows its last hours, and not the empty ones since.
    shown = TimeRange.of(request.query_params, "3h", as_of_s + 1 if is_past else None)
    times = {"start_time": timestamp(shown.start_s), "end_time": timestamp(shown.end_s)}
    jobs, timeline, events, launches, removals = await asyncio.gather(
        part(queries.jobs()),
        part(queries.timeline(max_points=TIMELINE_POINTS, **times)),
        *(
            part(queries.events(page_size=MAX_EVENTS, kind=kind, **times))
            for kind in (0, telemetry_pb2.EVENT_KIND_LAUNCH, telemetry_pb2.EVENT_KIND_REMOVAL)
        ),
    )
    pages = [each.answer for each in (launches, removals) if each.answer]
    decisions = [each for page in pages for each in happenings(reversed(page.events))]
    return render(
        request,
        "cluster.html",
        words=words,
        SERVE_APP=WORK_KIND_SERVE_APP,
        cluster=cluster,
        reported=reported,
        status=status,
        is_past=is_past,
        troubles=troubles_of(status, now_s=as_of_s),
        jobs=jobs,
        shown=shown,
        timeline=timeline,
        charts=timeline_charts(timeline.answer, shown, decisions, Links(request)),
        has_unmarked=any(page.next_page_token for page in pages),
        events=events,
        history=list(happenings(reversed(events.answer.events)))[::-1] if events.answer else [],
    )
