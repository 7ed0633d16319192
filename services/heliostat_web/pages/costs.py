"""Where the money went: by owner over a range of time, with idle cost and budgets."""

import asyncio
import csv
import io
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from heliostat.api.hub.v1 import hub_pb2
from heliostat.api.telemetry.v1 import cost_pb2
from heliostat.cost.accounts import Activity
from heliostat.cost.steps import DAY_S, HOUR_S
from heliostat.wire import hub_words
from heliostat.wire.times import seconds, timestamp
from heliostat.words import cost as words
from heliostat.words import cost_csv
from heliostat_web.charts import COLOURS, Chart, Series
from heliostat_web.links import Links
from heliostat_web.parameters import choice
from heliostat_web.queries import Queries, part
from heliostat_web.rendering import render
from heliostat_web.time_range import TimeRange

MAX_BARS = 60
# A chart zooms in on its costs if they lie in less than this share of the range.
ZOOM_BELOW_SHARE = 0.3
FEW_ROWS, MANY_ROWS = 20, 500

_GROUPINGS = ("team", "job", "app", "cluster", "namespace", "node-type")
_ONLY_ON_A_HUB = ("cluster", "namespace")
_KIND_COLOURS = {
    cost_pb2.GROUP_KIND_IDLE: "unused",
    cost_pb2.GROUP_KIND_OVERHEAD: "overhead",
    cost_pb2.GROUP_KIND_SMALLER: "other",
}
_STEPS = {60: "a minute", HOUR_S: "an hour", DAY_S: "a UTC day"}


class Row(NamedTuple):
    group: cost_pb2.CostGroup
    name: str
    url: str
    colour: str


class _Question:
    def __init__(self, request: Request) -> None:
        self.queries = Queries(request)
        self.groupings = [x for x in _GROUPINGS if self.queries.is_hub or x not in _ONLY_ON_A_HUB]
        self.by = choice(request, "by", _GROUPINGS, "team")
        self.shown = TimeRange.of(request.query_params, "7d")
        self.shares_idle = bool(choice(request, "idle", ["shared"]))
        self.begins_late = False
        self.fields: dict[str, Any] = {
            "start_time": timestamp(self.shown.start_s),
            "end_time": None if self.shown.preset else timestamp(self.shown.end_s),
            "group_by": f"GROUP_BY_{self.by.replace('-', '_').upper()}",
            "share_idle": self.shares_idle,
        }

    async def fit_range(self, *, may_begin_late: bool) -> None:
        """For one Heliostat: begins where its record does, and ends now if that has stopped."""
        if self.queries.is_hub:
            return
        times = {key: self.fields[key] for key in ("start_time", "end_time")}
        found = await self.queries.cost(**times)
        if not times["end_time"] and words.has_stopped(found):
            self.fields["end_time"] = timestamp(self.shown.end_s)
        # The time before the record began is no gap to warn of.
        first = found.gaps[0] if found.gaps and found.entries else None
        if may_begin_late and first and first.start_time == found.range.start_time:
            self.fields["start_time"], self.begins_late = first.end_time, True

    async def series(self, rows: int = 0, **changes: Any) -> cost_pb2.GetCostSeriesResponse:
        fields = self.fields | changes
        return await self.queries.cost_series(MAX_BARS, rows, max_groups=COLOURS - 2, **fields)

    async def zoomed(self, found: cost_pb2.GetCostSeriesResponse) -> cost_pb2.GetCostSeriesResponse:
        """A young hub, or a short job, has costs in only a few steps. Those then fill the chart."""
        used = [
            step for at, step in enumerate(found.steps) if any(x.costs[at] for x in found.series)
        ]
        if not used:
            return found
        start, end = used[0].start_time, used[-1].end_time
        whole_s = seconds(found.steps[-1].end_time) - seconds(found.steps[0].start_time)
        if seconds(end) - seconds(start) > whole_s * ZOOM_BELOW_SHARE:
            return found
        return await self.zoomed(await self.series(start_time=start, end_time=end))

    async def budgets(self) -> hub_pb2.ListBudgetsResponse:
        return await self.queries.budgets() if self.by == "team" else hub_pb2.ListBudgetsResponse()


async def page(request: Request) -> Response:
    question, links = _Question(request), Links(request)
    queries, by = question.queries, question.by
    has_many = bool(choice(request, "rows", ["more"]))
    warnings = await queries.check_scope()
    await question.fit_range(may_begin_late=True)
    series, month = await asyncio.gather(
        question.series(MANY_ROWS if has_many else FEW_ROWS), part(question.budgets())
    )
    answer = series.table
    label = hub_words.ClusterLabels(each.cluster for each in answer.groups)
    rows = [
        Row(each, words.group_name(each, by, label), _url(each, by, links), _colour(each, number))
        for number, each in enumerate(answer.groups)
        if words.is_shown(each)
    ]
    teams = {each.name for each in answer.groups}
    is_narrowed = any(queries.scope.values())
    return render(
        request,
        "costs.html",
        words=words,
        cluster=queries.cluster,
        question=question,
        answer=answer,
        gaps=sorted(answer.gaps, key=words.length_s, reverse=True),
        warnings=[*answer.warnings, *warnings],
        rows=rows,
        is_cut=any(each.kind == cost_pb2.GROUP_KIND_SMALLER for each in answer.groups),
        has_many=has_many,
        label=label,
        chart=_chart(await question.zoomed(series), by, answer.currency, label),
        idle=_idle_by_cause(answer.entries),
        month=month,
        budgets=[
            each
            for each in (month.answer.budgets if month.answer else ())
            if not is_narrowed or each.team in teams
        ],
    )


async def as_csv(request: Request) -> Response:
    """The same file as `heliostat cost --output csv` writes."""
    question = _Question(request)
    await question.queries.check_scope()
    await question.fit_range(may_begin_late=False)
    answer = await question.queries.cost(**question.fields)
    if question.queries.is_hub:
        rows = cost_csv.hub_csv_rows(answer, question.by, (await question.budgets()).budgets)
    else:
        rows = cost_csv.csv_rows(answer, question.by)
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    saved_as = {"Content-Disposition": f'attachment; filename="cost-by-{question.by}.csv"'}
    return Response(text.getvalue(), headers=saved_as, media_type="text/csv")


def _colour(group: cost_pb2.CostGroup, rank: int) -> str:
    if group.kind == cost_pb2.GROUP_KIND_NAMED:
        return f"c{rank}" if rank < COLOURS - 2 else "other"
    last = COLOURS - 1 - (group.kind == cost_pb2.GROUP_KIND_NONE)
    return _KIND_COLOURS.get(group.kind, f"c{last}")


def _url(group: cost_pb2.CostGroup, by: str, links: Links) -> str:
    if group.kind != cost_pb2.GROUP_KIND_NAMED:
        return ""
    cluster = group.cluster
    times = {key: links.query.get(key) for key in ("since", "until")}
    if by == "job":
        return links.to("/job", cluster, name=group.job or group.name)
    if by == "cluster" and cluster.name:
        return links.to("/costs", cluster, by="job", **times)
    return (
        links.to("/costs", namespace=group.name, by="cluster", **times) if by == "namespace" else ""
    )


def _chart(
    answer: cost_pb2.GetCostSeriesResponse,
    by: str,
    currency: str,
    label: hub_words.ClusterLabels,
) -> Chart | None:
    if not answer.steps:
        return None
    # The range may cut the first step and the last. Their bars are drawn whole.
    step_s = round(max(map(words.length_s, answer.steps)))
    if len(answer.steps) <= 2:
        step_s = next((each for each in _STEPS if each >= step_s), step_s)
    x = [seconds(each.start_time) for each in answer.steps]
    x[0] = x[1] - step_s if x[1:] else x[0] // step_s * step_s
    series = [
        Series(
            words.group_name(each.group, by, label),
            _colour(each.group, number),
            [round(cost, 4) for cost in each.costs],
        )
        for number, each in enumerate(answer.series)
        if each.group.cost and words.is_shown(each.group)
    ]
    return Chart(
        f"Cost by {by.replace('-', ' ')}",
        f"{currency or 'cost'} {_STEPS.get(step_s, f'in {hub_words.span(step_s)}')}",
        "bars",
        series,
        x=x,
        x_range=(x[0], x[-1] + step_s),
        step_s=step_s,
        is_by_utc_day=step_s >= DAY_S,
        can_zoom=True,
    )


def _idle_by_cause(entries: Sequence[cost_pb2.CostEntry]) -> list[tuple[str, float]]:
    costs = Counter[str]()
    for each in entries:
        if (activity := Activity(each.activity)).state == "idle":
            costs[words.IDLE_CAUSES[activity.cause]] += each.cost  # type: ignore[assignment]
    return list(costs.most_common())
