"""`heliostat why` for people."""

import time
from collections.abc import Iterator

from rich.console import Group, RenderableType

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.api.instances.v1 import instances_pb2
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.model.reason import Code, duration
from heliostat.wire.times import seconds
from heliostat_cli.plan_view import notices, plan_sections
from heliostat_cli.reports import line, table
from heliostat_cli.standing_view import standing_lines


def why_view(answer: autoscaler_pb2.ExplainResponse) -> RenderableType:
    return Group(*_sections(answer))


def _sections(answer: autoscaler_pb2.ExplainResponse) -> Iterator[RenderableType]:
    plan = answer.plan
    yield from standing_lines(answer.standing)
    if answer.instance_id:
        kind = f" ({answer.node_type})" if answer.node_type else ""
        yield line((answer.instance_id, "bold"), f"{kind} {_standing(answer)}")
    else:
        if not answer.node_type:
            label = "If it acted: " if answer.standing.HasField("hold") else "Now: "
            yield line((label, "bold"), plan.summary.message)
        else:
            yield line((answer.node_type, "bold"), f" {_type_standing(answer)}")
        yield from plan_sections(plan)
    if answer.history:
        yield ""
        yield table([">Ago", "Event", "Reason", ""], map(_event_row, answer.history))
    if answer.backoffs or answer.warnings:
        yield ""
    yield from notices(answer.backoffs, answer.warnings)


def _type_standing(answer: autoscaler_pb2.ExplainResponse) -> str:
    plan, name = answer.plan, answer.node_type
    if plan.launches or plan.unmet:
        return "is wanted by the demand below"
    if any(seconds(each.retry_time) > time.time() for each in answer.backoffs):
        return "rests after a failed launch, and other types take its work"
    if any(x.code == Code.UNDERSIZED and x.message.startswith(f"{name} ") for x in plan.notes):
        return "came up smaller than it declares, and is bought only for work that still fits it"
    return "gets no further launch: nothing needs more of it than is running or on its way"


def _standing(answer: autoscaler_pb2.ExplainResponse) -> str:
    instance = answer.instance
    state = f"is {_state(instance.state)}" if answer.HasField("instance") else "is a node"
    detail = f"; the provider says: {instance.provider_detail}" if instance.provider_detail else ""
    if answer.plan.removals:
        verb = "would be" if answer.standing.HasField("hold") else "is being"
        return f"{state}, and {verb} removed: {answer.plan.removals[0].reason.message}"
    if answer.plan.kept:
        return f"{state}, and stays: {answer.plan.kept[0].reason.message}{detail}"
    if answer.HasField("instance"):
        return f"{state}: {instance.reason.message}{detail}"
    return f"is gone: {answer.history[-1].reason.message}"


def _event_row(event: telemetry_pb2.Event) -> list[str]:
    what = f"now {_state(event.to_state)}"
    if event.kind == telemetry_pb2.EVENT_KIND_LAUNCH:
        what = f"launch {event.count:,} x {event.node_type}"
    elif event.kind == telemetry_pb2.EVENT_KIND_REMOVAL:
        what = f"remove {event.instance_id}"
    elif event.kind == telemetry_pb2.EVENT_KIND_SHADOW:
        what = "differ from Ray"
    ago = duration(max(time.time() - seconds(event.time), 0))
    return [ago, what, event.reason.code, event.reason.message]


def _state(state: instances_pb2.InstanceState.ValueType) -> str:
    return instances_pb2.InstanceState.Name(state).removeprefix("INSTANCE_STATE_")
