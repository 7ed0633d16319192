"""The policy as a message. Each field has the same name in both, less a duration's `_s`."""

import dataclasses
from typing import Any

from heliostat.api.instances.v1 import spec_pb2
from heliostat.model.demand import Bundle, LabelRule, Request
from heliostat.model.resources import to_fixed, to_floats, to_shape
from heliostat.model.schedule import Schedule
from heliostat.model.spec import Policy, Spare
from heliostat.wire.times import duration, seconds

_SIMPLE = [each.name for each in dataclasses.fields(Policy) if each.name != "spare"]


def write_policy(policy: Policy) -> spec_pb2.Policy:
    fields: dict[str, Any] = {}
    for name in _SIMPLE:
        value = getattr(policy, name)
        fields[name.removesuffix("_s")] = duration(value) if name.endswith("_s") else value
    return spec_pb2.Policy(**fields, spare=map(_write_spare, policy.spare))


def read_policy(message: spec_pb2.Policy) -> Policy:
    """A setting that an older sender does not know has its default."""
    fields: dict[str, Any] = {}
    for name in _SIMPLE:
        field: Any = name.removesuffix("_s")
        value = getattr(message, field)
        if message.HasField(field):
            fields[name] = seconds(value) if name.endswith("_s") else value
    return Policy(**fields, spare=tuple(map(_read_spare, message.spare)))


def _write_spare(spare: Spare) -> spec_pb2.Spare:
    bundle, count = spare.request
    return spec_pb2.Spare(
        resources=to_floats(dict(bundle.shape)),
        count=count,
        labels={rule.key: rule.values[0] for rule in bundle.selectors[0]},
        schedule=spec_pb2.Schedule(**dataclasses.asdict(spare.schedule))
        if spare.schedule
        else None,
    )


def _read_spare(message: spec_pb2.Spare) -> Spare:
    rules = tuple(LabelRule(key, (value,)) for key, value in sorted(message.labels.items()))
    bundle = Bundle(to_shape(to_fixed(message.resources, "spare")), (rules,))
    when, schedule = message.schedule, None
    if message.HasField("schedule"):
        schedule = Schedule(when.time_zone, tuple(when.days), when.start_minute, when.end_minute)
    return Spare(Request(bundle, message.count), schedule)
