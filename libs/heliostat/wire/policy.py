"""The policy as a message. Each field has the same name in both, less a `Duration`'s `_s`."""

import dataclasses
from typing import Any

from heliostat.api.instances.v1 import spec_pb2
from heliostat.model.demand import Bundle, LabelRule, Request
from heliostat.model.rate_card import Rates
from heliostat.model.resources import to_fixed, to_floats, to_shape
from heliostat.model.schedule import Schedule
from heliostat.model.spec import Policy, Spare
from heliostat.wire.times import duration, seconds

_SETTINGS = [x.name for x in dataclasses.fields(Policy) if x.name not in ("spare", "rates")]
_FIELDS: dict[str, Any] = {
    name: name if name in spec_pb2.Policy.DESCRIPTOR.fields_by_name else name.removesuffix("_s")
    for name in _SETTINGS
}


def write_policy(policy: Policy) -> spec_pb2.Policy:
    values: dict[str, Any] = {
        field: getattr(policy, name) if field == name else duration(getattr(policy, name))
        for name, field in _FIELDS.items()
    }
    rates = write_rates(policy.rates)
    return spec_pb2.Policy(**values, spare=map(_write_spare, policy.spare), rates=rates)


def read_policy(message: spec_pb2.Policy) -> Policy:
    """A setting that an older sender does not know has its default."""
    values: dict[str, Any] = {
        name: getattr(message, field) if field == name else seconds(getattr(message, field))
        for name, field in _FIELDS.items()
        if message.HasField(field)
    }
    rates = read_rates(message.rates)
    return Policy(**values, spare=tuple(map(_read_spare, message.spare)), rates=rates)


def write_rates(rates: Rates) -> spec_pb2.Rates:
    names = spec_pb2.Rates.DESCRIPTOR.fields_by_name
    return spec_pb2.Rates(**{name: getattr(rates, name) for name in names})


def read_rates(message: spec_pb2.Rates) -> Rates:
    given = {field.name: value for field, value in message.ListFields()}
    return dataclasses.replace(Rates(**given), accelerators=dict(message.accelerators))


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
