"""The LLM deployments, with their GPUs and replicas."""

from starlette.requests import Request
from starlette.responses import Response

from heliostat.errors import InvalidInputError
from heliostat.wire import hub_words
from heliostat_llm import words
from heliostat_llm.messages import checked_model, read_model
from heliostat_llm.summary import record_data, totals_data
from heliostat_web.parameters import choice, page_of
from heliostat_web.queries import Queries
from heliostat_web.rendering import render


async def page(request: Request) -> Response:
    queries, found = Queries(request), []
    warnings = list(await queries.check_scope())
    usage = await queries.model_usage()
    for each in await queries.models(with_ended=bool(choice(request, "show", ["all"]))):
        try:
            found.append((each, read_model(checked_model(each.record.model, "model"))))
        except InvalidInputError as error:
            warnings.append(words.left_out(hub_words.full_name(each.cluster), error))
    running = [model for each, model in found if each.condition not in hub_words.NOT_REPORTING]
    found.sort(key=lambda pair: -(pair[1].gpus_at_max or 0))
    page = page_of(request, found)
    return render(
        request,
        "models.html",
        words=words,
        cluster=queries.cluster,
        page=page,
        rows=[(each, record_data(model, each.record)) for each, model in page.rows],
        need=words.brief_need(totals_data(running, usage.applications_of_unknown_need)),
        running=len(running),
        warnings=[*warnings, *usage.problems],
        label=hub_words.ClusterLabels(each.cluster for each, _ in found),
    )
