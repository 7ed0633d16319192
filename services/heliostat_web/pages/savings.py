"""What to change, what it is worth, and the line to copy."""

from starlette.requests import Request
from starlette.responses import Response

from heliostat.api.hub.v1 import hub_pb2
from heliostat.wire import hub_words
from heliostat.words import savings as words
from heliostat_web.parameters import choice
from heliostat_web.queries import Queries
from heliostat_web.rendering import render


async def page(request: Request) -> Response:
    queries = Queries(request)
    warnings = await queries.check_scope()
    if queries.is_hub:
        of_all = await queries.hub_savings(with_ended=bool(choice(request, "show", ["all"])))
        totals, omitted = list(words.hub_total(of_all)), of_all.omitted
        savings = [(each, list(hub_words.steps_from_outside(each))) for each in of_all.savings]
    else:
        own = await queries.savings()
        totals, omitted, warnings = [words.total(own)], own.omitted, own.warnings
        savings = [(hub_pb2.HubSaving(saving=each), list(each.steps)) for each in own.savings]
    return render(
        request,
        "savings.html",
        words=words,
        cluster=queries.cluster,
        totals=totals,
        savings=savings,
        omitted=omitted,
        warnings=warnings,
        label=hub_words.ClusterLabels(each.cluster for each, _ in savings),
    )
