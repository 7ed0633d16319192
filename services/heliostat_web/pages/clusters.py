"""A hub's clusters: which need attention, what each costs now, and who owns it."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from heliostat.api.hub.v1.hub_pb2 import HubCluster
from heliostat.wire import hub_words as words
from heliostat_web.parameters import choice, page_of
from heliostat_web.queries import Queries
from heliostat_web.rendering import render

MAX_ENDED = 1000

_SHOWN = {
    "attention": words.IN_TROUBLE,
    "healthy": (words.HEALTHY,),
    "ended": (words.ENDED,),
    "all": (*words.IN_TROUBLE, words.HEALTHY, words.ENDED),
}
_SORTS: dict[str, Callable[[HubCluster], Any]] = {
    "name": lambda each: words.full_name(each.info).casefold(),
    "team": lambda each: each.info.team.casefold(),
    "nodes": lambda each: each.nodes * (each.condition != words.ENDED),
    "waiting": lambda each: each.pending * (each.condition != words.ENDED),
    "cost": lambda each: each.cost.per_hour,
    "idle": lambda each: each.cost.idle_share,
    "total": lambda each: each.total_cost,
    "savings": lambda each: each.savings_per_month,
}


async def page(request: Request) -> Response:
    text, team = request.query_params.get("q", "").strip(), request.query_params.get("team", "")
    show = choice(request, "show", _SHOWN)
    sort = choice(request, "sort", [*_SORTS, *(f"-{each}" for each in _SORTS)])
    queries, most_ended = Queries(request), MAX_ENDED * (show in ("ended", "all"))
    listing = await queries.clusters(text, most_ended)
    # The tiles are about these. The hub takes a week of silence for an end, and leaves those out.
    current = (await queries.clusters("", 0) if text or most_ended else listing).clusters
    going_on = {(x.info.namespace, x.info.uid) for x in current}

    def is_shown(each: HubCluster) -> bool:
        is_gone = (
            each.condition == words.SILENT and (each.info.namespace, each.info.uid) not in going_on
        )
        return not show or (words.ENDED if is_gone else each.condition) in _SHOWN[show]

    found = [each for each in listing.clusters if is_shown(each) and team in ("", each.info.team)]
    # The hub's own order has those in trouble first.
    if sort:
        found.sort(key=_SORTS[sort.removeprefix("-")], reverse=sort.startswith("-"))
    return render(
        request,
        "clusters.html",
        words=words,
        listing=listing,
        counts=words.counts_of(listing),
        current=Counter(each.condition for each in current),
        page=page_of(request, found),
        label=words.ClusterLabels(each.info for each in found),
        teams=sorted({team, *(each.info.team for each in listing.clusters)} - {""}),
        savings=sum(x.savings_per_month for x in current if x.condition not in words.NOT_REPORTING),
        text=text,
        team=team,
        show=show,
    )
