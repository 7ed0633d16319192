"""The policy's keys, and that each survives the trip between services."""

import dataclasses
import math
from datetime import UTC, datetime

import pytest
from google.protobuf import json_format

from heliostat.api.instances.v1 import spec_pb2
from heliostat.config.parsing.document import Document
from heliostat.config.policy import with_policy
from heliostat.errors import InvalidInputError
from heliostat.model.spec import Policy
from heliostat.wire.policy import read_policy, write_policy
from tests.support.values import spec_of


def read(text):
    return with_policy(spec_of(), Document.parse(text, "policy.yaml"))[0].policy


def schedule(fields):
    (spare,) = read(f"spare: [{{resources: {{GPU: 1}}, time_zone: UTC, {fields}}}]").spare
    return spare.schedule


def test_every_setting_survives_the_wire():
    defaults = dataclasses.asdict(Policy())
    del defaults["spare"], defaults["rates"], defaults["optimize_for"]
    others = {True: False, False: True, "team": "owner"}
    lines = [f"{k}: {others[v] if isinstance(v, bool | str) else 7}" for k, v in defaults.items()]
    lines.append(
        "spare: [{resources: {GPU: 0.5}, count: 3, labels: {zone: a}, days: sat, "
        "hours: 22:00-06:00, time_zone: Asia/Tokyo}, {resources: {CPU: 1}}]"
    )
    lines.append(
        "rates: {cpu: 0, memory_gib: 1, accelerators: {L4: 2}, spot_discount: 0, multiplier: 3}"
    )
    policy = read("\n".join(lines))
    assert all(getattr(policy, name) != value for name, value in defaults.items())
    zeros = read("over_maximum_deadline_s: 0\nmax_removals_per_minute: 0")
    for each in (policy, Policy(), zeros, read("optimize_for: cost")):
        assert read_policy(write_policy(each)) == each


@pytest.mark.parametrize(
    ("text", "wait_s"),
    [
        ("{}", 300),
        ("accelerator_wait_s: 0", 0),
        ("accelerator_wait_s: '45'", 45),
        ("accelerator_wait_s: null", math.inf),
    ],
)
def test_accelerator_wait_survives_the_wire_in_binary_and_as_json(text, wait_s):
    sent = write_policy(read(text))
    as_binary = spec_pb2.Policy.FromString(sent.SerializeToString())
    as_json = json_format.Parse(json_format.MessageToJson(sent), spec_pb2.Policy())
    assert [read_policy(each).accelerator_wait_s for each in (as_binary, as_json)] == [wait_s] * 2


def test_setting_that_is_blank_or_not_sent_has_its_default():
    assert read("node_grace_s:\nspare:") == read_policy(spec_pb2.Policy()) == Policy()


@pytest.mark.parametrize(
    ("text", "days"),
    [
        ("Mon-Fri", (0, 1, 2, 3, 4)),
        ("[saturday, sun]", (5, 6)),
        ("'fri - mon, wed'", (0, 2, 4, 5, 6)),
    ],
)
def test_days_are_read_as_people_write_them(text, days):
    assert schedule(f"days: {text}").days == days


def test_night_window_belongs_to_the_day_on_which_it_opens():
    friday_night = schedule("days: fri, hours: 22:00-06:00")
    hours = [(2, 5), (2, 21), (2, 22), (3, 5), (3, 6), (3, 22)]
    times_s = [datetime(2026, 1, *each, tzinfo=UTC).timestamp() for each in hours]
    assert list(map(friday_night.is_open, times_s)) == [False, False, True, True, False, False]
    assert friday_night.next_change_s(times_s[2]) == times_s[4]


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("resources: {GPU: 1}, hours: 08:00-18:00", "spare[0]: days and hours need a time_zone"),
        ("resources: {GPU: 1}, days: mon, time_zone: Europe/Berln", "did you mean 'Europe/Berlin'"),
        ("resources: {GPU: 1}, days: mon, time_zone: ../../etc/passwd", "is no time zone"),
        ("resources: {GPU: 1}, hours: 8-18, time_zone: UTC", "such as 08:00-18:00"),
        ("resources: {GPU: 1}, hours: 08:00-25:00, time_zone: UTC", "such as 08:00-18:00"),
        ("resources: {GPU: 1}, days: weekdays, time_zone: UTC", "such as mon-fri"),
        ("resources: {GPU: 1}, days: [], time_zone: UTC", "such as mon-fri"),
        ("resources: {GPU: 0}", "must name an amount above 0"),
        ("resources: {GPU: 1}, timezone: UTC", "did you mean 'time_zone'"),
        ("count: 2", "resources: this key is required"),
    ],
)
def test_faulty_spare_entry_is_refused_with_its_place_and_cause(entry, words):
    with pytest.raises(InvalidInputError, match=r"policy\.yaml, line 2") as caught:
        read(f"spare:\n  - {{{entry}}}")
    assert words in str(caught.value)
