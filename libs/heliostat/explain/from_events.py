"""Stored events as the steps of a chain."""

from collections.abc import Iterator, Sequence

from heliostat.api.autoscaler.v1 import chain_pb2
from heliostat.api.autoscaler.v1.autoscaler_pb2 import ExplainResponse
from heliostat.api.autoscaler.v1.chain_pb2 import STAGE_HELIOSTAT, STAGE_PROVIDER, STAGE_RAY, Step
from heliostat.api.instances.v1 import instances_pb2
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.api.telemetry.v1.telemetry_pb2 import Event
from heliostat.model.reason import Code, Reason, nodes_of
from heliostat.wire.reason import write_reason
from heliostat.wire.times import seconds, timestamp

# An instance that is being removed keeps the reason of its removal, so the state is the news.
_PROGRESS = {
    instances_pb2.INSTANCE_STATE_DRAINING: (STAGE_RAY, "the node is draining"),
    instances_pb2.INSTANCE_STATE_STOPPED: (STAGE_RAY, "the node has stopped"),
    instances_pb2.INSTANCE_STATE_DELETING: (STAGE_PROVIDER, "the instance is being deleted"),
    instances_pb2.INSTANCE_STATE_GONE: (STAGE_PROVIDER, "the instance is gone"),
}
_STAGES = {
    **dict.fromkeys(
        (Code.ACCEPTED, Code.ALLOCATED, Code.ADOPTED, Code.LAUNCH_FAILED, Code.DELETED_BY_OTHERS),
        STAGE_PROVIDER,
    ),
    **dict.fromkeys((Code.RESIZED, Code.CANNOT_RESIZE), STAGE_PROVIDER),
    **dict.fromkeys(
        (Code.JOINED, Code.NODE_MISSING, Code.NODE_DEAD, Code.DRAINED_BY_OTHERS, Code.DRAIN_FAILED),
        STAGE_RAY,
    ),
}


def step(
    stage: chain_pb2.Stage.ValueType, message: str, time_s: float | None = None, code: str = ""
) -> Step:
    return Step(stage=stage, time=timestamp(time_s), reason=write_reason(Reason(code, message)))


def purpose(reason: str) -> str:
    """A launch's reason, as it follows the words that say what was launched."""
    return f" {reason}" if reason.startswith("for ") else f": {reason}"


def launch_step(event: Event, why: str) -> Step:
    message = f"launched {nodes_of(event.count, event.node_type)}{why}"
    launch = step(STAGE_HELIOSTAT, message, seconds(event.time), event.reason.code)
    launch.decision_id = event.decision_id
    return launch


def told(events: Sequence[Event], *, name_instances: bool) -> Iterator[Step]:
    """With `name_instances`, all those to which the same thing happened share one step."""
    alike: dict[object, tuple[Step, list[str]]] = {}
    for number, (event, each) in enumerate(_steps(events)):
        key: object = number
        if name_instances and event.instance_id:
            key = event.kind, event.node_type, event.to_state, event.reason.code, each.stage
        alike.setdefault(key, (each, []))[1].append(event.instance_id)
    for each, ids in alike.values():
        if name_instances and ids[0]:
            each.reason.message = f"{some_of(ids)}: {each.reason.message}"
        yield each


def of_decision(decision_id: str, events: Sequence[Event]) -> ExplainResponse:
    return ExplainResponse(
        decision_id=decision_id,
        summary=f"decision {decision_id}",
        history=events,
        chains=[chain_pb2.Chain(steps=told(events, name_instances=True))],
    )


def instance_named(answer: ExplainResponse) -> str:
    return answer.instance_id + (f" ({answer.node_type})" if answer.node_type else "")


def gone(answer: ExplainResponse) -> str:
    """The summary for an instance that only the history knows."""
    last = f": {answer.history[-1].reason.message}" if answer.history else ""
    return f"{instance_named(answer)} is gone{last}"


def some_of(ids: Sequence[str]) -> str:
    return f"{ids[0]} and {len(ids) - 1:,} more" if ids[1:] else ids[0]


def _steps(events: Sequence[Event]) -> Iterator[tuple[Event, Step]]:
    last_reasons: dict[str, str] = {}
    announced = {x.decision_id for x in events if x.kind == telemetry_pb2.EVENT_KIND_LAUNCH}
    for event in events:
        code, message, time_s = event.reason.code, event.reason.message, seconds(event.time)
        is_news = last_reasons.get(event.instance_id) != message
        last_reasons[event.instance_id] = message
        if event.kind == telemetry_pb2.EVENT_KIND_LAUNCH:
            yield from ((event, each) for each in _launch_steps(event))
        elif event.kind == telemetry_pb2.EVENT_KIND_REMOVAL:
            removal = step(STAGE_HELIOSTAT, f"decided to remove the node: {message}", time_s, code)
            removal.decision_id = event.decision_id
            yield event, removal
        elif event.kind == telemetry_pb2.EVENT_KIND_RESIZE and event.decision_id:
            resize = step(STAGE_HELIOSTAT, f"decided to grow the node {message}", time_s, code)
            resize.decision_id = event.decision_id
            yield event, resize
        elif event.to_state == instances_pb2.INSTANCE_STATE_QUEUED:
            if event.decision_id not in announced:
                yield event, step(STAGE_HELIOSTAT, f"queued the launch: {message}", time_s, code)
        elif code == Code.ALLOCATED and event.from_state != instances_pb2.INSTANCE_STATE_DELETING:
            yield event, step(STAGE_PROVIDER, "the instance was created", time_s, code)
        elif is_news:
            end = (
                "; the instance is gone"
                if event.to_state == instances_pb2.INSTANCE_STATE_GONE
                else ""
            )
            stage = _STAGES[Code(code)] if code in _STAGES else STAGE_HELIOSTAT
            yield event, step(stage, message + end, time_s, code)
        elif event.to_state in _PROGRESS:
            yield event, step(*_PROGRESS[event.to_state], time_s)


def _launch_steps(event: Event) -> Iterator[Step]:
    """Only the launch's own sentence records what Ray was asking for at the time."""
    wanted, comma, rest = event.reason.message.partition(", at ")
    if comma and event.reason.code in (Code.DEMAND, Code.REQUESTED_RESOURCES):
        asked = f"asked for room {wanted}"
        yield step(STAGE_RAY, asked, seconds(event.time))
        yield launch_step(event, comma + rest)
    else:
        yield launch_step(event, purpose(event.reason.message))
