"""Events of the history, with those that are alike as one."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from heliostat.api.instances.v1 import instances_pb2
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.api.telemetry.v1.telemetry_pb2 import Event
from heliostat.model.reason import Code
from heliostat.wire.times import seconds
from heliostat.words.remark import Remark, Tone

ID_DIGITS = 8
ALIKE_WITHIN_S = 60

_LABELS: dict[int, tuple[str, Tone]] = {
    telemetry_pb2.EVENT_KIND_UNMET: ("no node for", "bad"),
    telemetry_pb2.EVENT_KIND_CONFIG: ("config", "info"),
    telemetry_pb2.EVENT_KIND_GAP: ("gap", "bad"),
    telemetry_pb2.EVENT_KIND_STANDING: ("standing", "info"),
    telemetry_pb2.EVENT_KIND_SHADOW: ("differ from Ray", "info"),
    telemetry_pb2.EVENT_KIND_IDLE_TERMINATION: ("idle cluster", "warning"),
}


class Happening(NamedTuple):
    event: Event
    """The first of those that are alike."""
    remark: Remark


def state_name(state: instances_pb2.InstanceState.ValueType) -> str:
    """A hub may pass on a state that a later release added."""
    known = instances_pb2.InstanceState.DESCRIPTOR.values_by_number.get(state)
    return known.name.removeprefix("INSTANCE_STATE_") if known else f"state {state}"


def _news(events: Iterable[Event]) -> Iterator[Event]:
    """Leave out the changes of state that only repeat a decision, up to the instance's end."""
    launched: set[tuple[str, ...]] = set()
    last_reasons: dict[tuple[str, ...], str] = {}
    for event in events:
        decision = (*_cluster(event), event.decision_id)
        instance = (*_cluster(event), event.instance_id)
        if event.kind == telemetry_pb2.EVENT_KIND_LAUNCH:
            launched.add(decision)
        is_repeat = last_reasons.get(instance) == event.reason.message
        last_reasons[instance] = event.reason.message
        if event.to_state == instances_pb2.INSTANCE_STATE_QUEUED:
            is_repeat = decision in launched
        if not (is_repeat and 0 < event.to_state < instances_pb2.INSTANCE_STATE_GONE):
            yield event


def _cluster(event: Event) -> tuple[str, str]:
    """On a hub, two clusters' ids can be the same."""
    return event.cluster.namespace, event.cluster.uid


def happenings(events: Iterable[Event]) -> Iterator[Happening]:
    """Both are in order of time."""
    groups: list[list[Event]] = []
    latest: dict[object, list[Event]] = {}
    for event in _news(events):
        what = event.kind, event.decision_id, event.node_type, event.to_state, event.reason.code
        key = _cluster(event), what
        group = latest.get(key) if event.instance_id else None
        if group is None or seconds(event.time) - seconds(group[0].time) > ALIKE_WITHIN_S:
            latest[key] = group = []
            groups.append(group)
        group.append(event)
    for group in groups:
        first = group[0]
        # Its own sentence names the stand-in id of one launch, which says nothing of the others.
        is_made = first.reason.code == Code.ALLOCATED and group[1:]
        why = "the provider created the instances" if is_made else first.reason.message
        # That of unmet demand begins with what is asked for, as in "{1 GPU}: ...".
        joint = f" {first.count:,} x " if first.kind == telemetry_pb2.EVENT_KIND_UNMET else ": "
        yield Happening(first, Remark(*_what(group), joint + why))


def _what(group: Sequence[Event]) -> tuple[str, Tone]:
    first = group[0]
    who = f"{len(group):,} x {first.node_type}" if group[1:] else first.instance_id
    if first.kind == telemetry_pb2.EVENT_KIND_LAUNCH:
        return f"launch {first.count:,} x {first.node_type}", "good"
    if first.kind == telemetry_pb2.EVENT_KIND_REMOVAL:
        return f"remove {who}", "warning"
    if first.kind == telemetry_pb2.EVENT_KIND_RESIZE:
        return (f"grow {who}", "good") if first.decision_id else (who, "plain")
    if first.kind == telemetry_pb2.EVENT_KIND_INSTANCE:
        # The API's STARTING begins when a pod exists, which may be long before it has a host.
        is_new = first.from_state < first.to_state == instances_pb2.INSTANCE_STATE_STARTING
        what = f"{who} {'created' if is_new else state_name(first.to_state)}"
        return what, "bad" if first.reason.code == Code.LAUNCH_FAILED else "plain"
    return _LABELS.get(first.kind, ("event", "plain"))
