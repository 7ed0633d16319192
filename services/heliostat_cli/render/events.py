"""Events of the history for people, with those that are alike on one line."""

import time
from collections.abc import Iterable, Iterator, Sequence

from rich.table import Table
from rich.text import Text

from heliostat.api.instances.v1 import instances_pb2
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.api.telemetry.v1.telemetry_pb2 import Event
from heliostat.model.reason import Code
from heliostat.wire.hub_words import ClusterLabels
from heliostat.wire.times import seconds
from heliostat_cli.render.reports import line, table

ID_DIGITS = 8
ALIKE_WITHIN_S = 60

_LABELS = {
    telemetry_pb2.EVENT_KIND_UNMET: ("no node for", "red"),
    telemetry_pb2.EVENT_KIND_CONFIG: ("config", "cyan"),
    telemetry_pb2.EVENT_KIND_GAP: ("gap", "red"),
    telemetry_pb2.EVENT_KIND_STANDING: ("standing", "cyan"),
    telemetry_pb2.EVENT_KIND_SHADOW: ("differ from Ray", "cyan"),
    telemetry_pb2.EVENT_KIND_IDLE_TERMINATION: ("idle cluster", "yellow"),
}


def clock(time_s: float) -> str:
    """In UTC, and with the date unless that is today's."""
    moment = time.gmtime(time_s)
    is_today = moment[:3] == time.gmtime()[:3]
    return time.strftime("%H:%M:%S" if is_today else "%Y-%m-%d %H:%M:%S", moment)


def state_name(state: instances_pb2.InstanceState.ValueType) -> str:
    """A hub may pass on a state that a later release added."""
    known = instances_pb2.InstanceState.DESCRIPTOR.values_by_number.get(state)
    return known.name.removeprefix("INSTANCE_STATE_") if known else f"state {state}"


def event_table(events: Iterable[Event], most: int | None = None) -> Table:
    """Of the last `most` lines."""
    grid = table(["Time (UTC)", "Decision", "Event"], [])
    grid.columns[0].no_wrap = grid.columns[1].no_wrap = True
    for cells in list(_rows(events))[-(most or 0) :]:
        grid.add_row(*cells)
    return grid


def event_lines(events: Iterable[Event]) -> list[Text]:
    return [Text("  ").join(cells) for cells in _rows(events)]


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


def _rows(events: Iterable[Event]) -> Iterator[list[Text]]:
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
    label = ClusterLabels(group[0].cluster for group in groups)
    for group in groups:
        first = group[0]
        # A column for it would leave too little of 80 for the event.
        where = f"[{label(first.cluster)}] " if first.HasField("cluster") else ""
        # Its own sentence names the stand-in id of one launch, which says nothing of the others.
        is_made = first.reason.code == Code.ALLOCATED and group[1:]
        why = "the provider created the instances" if is_made else first.reason.message
        # That of unmet demand begins with what is asked for, as in "{1 GPU}: ...".
        joint = " x " if first.kind == telemetry_pb2.EVENT_KIND_UNMET else ": "
        yield [
            line((clock(seconds(first.time)), "dim")),
            line((first.decision_id[:ID_DIGITS].ljust(ID_DIGITS), "dim")),
            line((where, "cyan"), _what(group), joint, why),
        ]


def _what(group: Sequence[Event]) -> tuple[str, str]:
    first = group[0]
    who = f"{len(group):,} x {first.node_type}" if group[1:] else first.instance_id
    if first.kind == telemetry_pb2.EVENT_KIND_LAUNCH:
        return f"launch {first.count:,} x {first.node_type}", "green"
    if first.kind == telemetry_pb2.EVENT_KIND_REMOVAL:
        return f"remove {who}", "yellow"
    if first.kind == telemetry_pb2.EVENT_KIND_RESIZE:
        return (f"grow {who}", "green") if first.decision_id else (who, "")
    if first.kind == telemetry_pb2.EVENT_KIND_INSTANCE:
        # The API's STARTING begins when a pod exists, which may be long before it has a host.
        is_new = first.from_state < first.to_state == instances_pb2.INSTANCE_STATE_STARTING
        return f"{who} {'created' if is_new else state_name(first.to_state)}", ""
    label, style = _LABELS.get(first.kind, ("event", ""))
    is_counted = first.kind == telemetry_pb2.EVENT_KIND_UNMET
    return f"{label} {first.count:,}" if is_counted else label, style
