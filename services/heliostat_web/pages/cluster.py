"""One cluster: whether it is healthy, what waits, its nodes and jobs, and its timeline."""

import asyncio
import time
from collections.abc import Sequence

from starlette.requests import Request
from starlette.responses import Response

from heliostat.api.autoscaler.v1.explanation_pb2 import WORK_KIND_SERVE_APP
from heliostat.api.instances.v1 import instances_pb2
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.wire import hub_words
from heliostat.wire.timeline import point_of
from heliostat.wire.times import seconds, timestamp
from heliostat.words import status as words
from heliostat.words.events import Happening, happenings
from heliostat.words.troubles import troubles_of
from heliostat_web.links import Links
from heliostat_web.pages.timeline import read_timeline, timeline_charts
from heliostat_web.queries import Queries, part
from heliostat_web.rendering import render
from heliostat_web.time_range import TimeRange

MAX_EVENTS = 200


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
        part(read_timeline(queries, shown)),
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
        counts=point_of(status),
        is_past=is_past,
        troubles=troubles_of(status, now_s=as_of_s),
        jobs=jobs,
        jobs_time=queries.report_time,
        shown=shown,
        timeline=timeline,
        charts=timeline_charts(timeline.answer, shown, decisions, Links(request)),
        has_unmarked=any(page.next_page_token for page in pages),
        events=events,
        history=_news(events.answer.events if events.answer else ()),
    )


def _news(events: Sequence[telemetry_pb2.Event]) -> list[Happening]:
    """Newest first. An instance that only does what was decided is on that decision's page."""
    removals = {
        x.instance_id: x.reason for x in events if x.kind == telemetry_pb2.EVENT_KIND_REMOVAL
    }

    def is_routine(event: telemetry_pb2.Event) -> bool:
        is_joining = event.from_state < event.to_state <= instances_pb2.INSTANCE_STATE_RUNNING
        is_going = event.to_state and removals.get(event.instance_id) == event.reason
        return bool(event.decision_id and (is_joining or is_going))

    return list(happenings(x for x in reversed(events) if not is_routine(x)))[::-1]
