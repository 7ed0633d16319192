"""A node, a job or a decision: what `heliostat why` says of it."""

from starlette.requests import Request
from starlette.responses import Response

from heliostat.api.autoscaler.v1 import autoscaler_pb2, explanation_pb2
from heliostat.api.telemetry.v1 import cost_pb2, telemetry_pb2
from heliostat.cost.steps import DAY_S
from heliostat.errors import InvalidInputError, NotFoundError
from heliostat.wire.times import seconds, timestamp
from heliostat.words import status as words
from heliostat.words.events import ID_DIGITS, happenings
from heliostat.words.explanation import STAGES
from heliostat.words.notices import notices
from heliostat_web.queries import Queries, part
from heliostat_web.rendering import render

_GROUPINGS = {
    explanation_pb2.WORK_KIND_JOB: cost_pb2.GROUP_BY_JOB,
    explanation_pb2.WORK_KIND_SERVE_APP: cost_pb2.GROUP_BY_APP,
}


async def page(request: Request) -> Response:
    queries, is_job = Queries(request), request.url.path == "/job"
    if not (subject := request.query_params.get("name" if is_job else "id", "")):
        raise InvalidInputError(f"it lacks the {'name' if is_job else 'id'} of what to explain")
    await queries.choose_cluster()
    spent = None
    try:
        answer = await queries.explain(subject)
    except NotFoundError:
        # Ray forgets a job long before the ledger does.
        if not (is_job and (spent := await _spent(queries, subject, cost_pb2.GROUP_BY_JOB))):
            raise
        answer = autoscaler_pb2.ExplainResponse()
    if not (is_job or answer.instance_id) and answer.holders:
        # The head's instance has the name of its node type, so only Ray's id stands for it.
        answer = await queries.explain(answer.holders[0].holder.node_id)
    if is_job and answer.work:
        # A node or a node type may have the same name.
        answer = autoscaler_pb2.ExplainResponse(
            work=answer.work,
            standing=answer.standing,
            backoffs=answer.backoffs,
            warnings=answer.warnings,
        )
        if by := _GROUPINGS.get((work := answer.work[0]).kind):
            spent = (
                await part(_spent(queries, work.name, by, seconds(work.job.start_time)))
            ).answer
    history = list(happenings(answer.history))
    return render(
        request,
        "explanation.html",
        words=words,
        stages=STAGES,
        ID_DIGITS=ID_DIGITS,
        cluster=queries.cluster,
        report_time=queries.report_time,
        as_of=queries.as_of,
        why_outdated=queries.why_outdated,
        subject=subject,
        kind=_kind(answer),
        answer=answer,
        spent=spent,
        remarks=[
            *words.restraints(answer.standing),
            *notices(answer.backoffs, answer.warnings, is_held=answer.standing.HasField("hold")),
        ],
        history=history[::-1],
        decided=[x for x in history if x.event.kind != telemetry_pb2.EVENT_KIND_INSTANCE],
    )


def _kind(answer: autoscaler_pb2.ExplainResponse) -> str:
    if answer.decision_id:
        return "Decision"
    if answer.instance_id or answer.HasField("node"):
        return "Node"
    if answer.node_type:
        return "Node type"
    if not answer.work or answer.work[0].kind not in explanation_pb2.WorkKind.values():
        return "Job"
    name = explanation_pb2.WorkKind.Name(answer.work[0].kind)
    return name.removeprefix("WORK_KIND_").replace("_", " ").capitalize()


async def _spent(
    queries: Queries, name: str, by: cost_pb2.GroupBy.ValueType, since_s: float = 0
) -> cost_pb2.CostGroup | None:
    # From midnight, since the ledger would prorate a step that the range cuts.
    start_time = timestamp(since_s // DAY_S * DAY_S or None)
    groups = (await queries.cost(group_by=by, start_time=start_time)).groups
    return next((x for x in groups if x.kind == cost_pb2.GROUP_KIND_NAMED and x.name == name), None)
