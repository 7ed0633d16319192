"""Whatever the text, a parser gives a result or `InvalidInputError`."""

import contextlib
import copy
import gzip
import json
import math
from fractions import Fraction

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from heliostat.config.kuberay import start_params
from heliostat.config.kuberay.quantity import parse_quantity
from heliostat.config.labels import label_rule
from heliostat.config.loading import parse_config
from heliostat.config.parsing.document import Document
from heliostat.errors import InvalidInputError
from heliostat.rpc.address import Address
from heliostat.wire.spec import write_spec
from heliostat.words.times import seconds_given
from heliostat_server.settings import Settings
from heliostat_sim.recording.replay import load_recording
from tests.input.messages import FRACTIONS, TEXTS
from tests.input.samples import KINDS, LAUNCHER
from tests.input.seeded import seeded
from tests.support.programs import ROOT

ODD_VALUES = [
    *TEXTS,
    *FRACTIONS,
    None,
    True,
    2**63,
    10**90,
    [],
    {},
    [[]],
    [None],
    {"a": {}},
    {1: 1},
]
ODD_SYNTAX = [
    *("&a ", "*a", "<<: ", "!!set ", "!!binary ", "!!float ", "!!omap ", "? ", "- ", "---\n"),
    *("{", "[", '"', "\t", ": ", "\\ud800", "\\U00110000", "0x", "1:", "=", "2026-01-05", "~"),
]


def made_of(*pieces):
    """Mostly the parser's own words, since text at random never gets past the first of them."""
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=8).map("".join)


def refusable():
    return contextlib.suppress(InvalidInputError)


@seeded(100)
@given(made_of(*"019.+-eEmk²", "Gi", "999", "nan", "inf"))
def test_quantity_is_exact_or_unread(text):
    assert isinstance(parse_quantity(text), Fraction | None)


@seeded(50)
@given(st.integers(0, 10**12))
def test_spellings_of_a_quantity_agree(number):
    spellings = (f"{number}", f"{number}000m", f"{number}0e-1", f"+{number}.0")
    assert set(map(parse_quantity, spellings)) == {number}
    assert parse_quantity(f"{number}Ki") == number * 1024


@seeded(100)
@given(made_of(*"[]:.%a1", "::1", "localhost", "x" * 64), st.sampled_from(["", ":80", ":65536"]))
def test_address_that_is_read_can_be_written_and_looked_up(host, port):
    try:
        address = Address.parse(host + port)
    except InvalidInputError:
        return
    assert address.host.encode("idna")
    assert address.port <= 65535
    assert Address.parse(str(address)) == address


@seeded(100)
@given(made_of(*"019.- smhd", "min", "ms", "1e9", "nan", "inf", "5m"))
def test_duration_is_positive_and_finite(text):
    with refusable():
        assert 0 < seconds_given(text, "--for") < math.inf


@seeded(60)
@given(
    st.sampled_from(["mon-fri"]) | made_of("mon", "sun", "Friday", "-", ","),
    st.sampled_from(["22:00-06:00"]) | made_of("08:00", "24:00", "99:59", "-"),
    st.sampled_from(["UTC", "Europe/Berlin", "Europe", "../UTC", "localtime"]),
)
def test_schedule_that_is_read_can_be_sent(days, hours, zone):
    entry = {"resources": {"CPU": 1}, "days": days, "hours": hours, "time_zone": zone}
    with refusable():
        spec = parse_config(LAUNCHER, "config", Document("policy", {"spare": [entry]}, None)).spec
        assert set(spec.policy.spare[0].schedule.days) <= set(range(7))
        assert write_spec(spec).SerializeToString()


@seeded(60)
@given(made_of("!", "in(", ")", ",", "a", " "))
def test_label_selector_has_a_value_and_keeps_its_sign(text):
    rule = label_rule("key", text)
    assert rule.values
    assert rule.negated == text.startswith("!")


@seeded(100)
@given(made_of(*"'\"\\{}[:,1- ", '\'{"a": ', "}'", "NaN", "1e999", "9" * 5000))
def test_ray_start_params_give_numbers(text):
    place = Document("manifest", None, None)
    with refusable():
        assert isinstance(start_params.whole_number(place, text), int)
    with refusable():
        assert {*map(type, start_params.custom_resources(place, text).values())} <= {int, float}


def places(value):
    """Each container in `value`, with each of its keys."""
    keys = range(len(value)) if isinstance(value, list) else value
    for key in keys if isinstance(value, dict | list) else ():
        yield value, key
        yield from places(value[key])


def mutated(data, chance):
    data = copy.deepcopy(data)
    for _ in range(chance.randint(1, 2)):
        if not (found := list(places(data))):
            break
        container, key = chance.choice(found)
        other, other_key = chance.choice(found)
        odd = copy.deepcopy(chance.choice([other[other_key], *chance.sample(ODD_VALUES, 4)]))
        action = chance.random()
        if action < 0.15:
            del container[key]
        elif action < 0.3 and isinstance(container, dict):
            container[chance.choice([*TEXTS[:15], 1, None, True])] = container.pop(key)
        else:
            container[key] = odd
    return data


def read_or_refused(read, path, raw):
    path.write_bytes(raw)
    try:
        result = read(path)
    except InvalidInputError as error:
        message = str(error)
        assert str(path.parent) in message
        assert message.encode()
    else:
        if hasattr(result, "node_types"):
            assert write_spec(result).SerializeToString()


@pytest.mark.parametrize("kind", KINDS)
def test_changed_file_is_read_or_refused_by_name(kind, tmp_path):
    sample = KINDS[kind]
    data = yaml.safe_load(sample.text)

    @seeded(40)
    @given(st.randoms(use_true_random=True))
    def check(chance):
        if chance.random() < 0.3:
            at = chance.choice([n + 1 for n, each in enumerate(sample.text) if each in ' \n"'])
            text = sample.text[:at] + chance.choice(ODD_SYNTAX) + sample.text[at:]
        elif sample.is_yaml:
            text = yaml.dump(mutated(data, chance), Dumper=yaml.CSafeDumper, sort_keys=False)
        else:
            text = json.dumps(mutated(data, chance))
        read_or_refused(sample.read, tmp_path / "changed", text.encode())

    check()


def test_changed_recording_is_read_or_refused_by_name(tmp_path):
    packed = (ROOT / "tests/sim/recording-v1.gz").read_bytes()
    lines = [json.loads(each) for each in gzip.decompress(packed).splitlines()[:20]]

    @seeded(60)
    @given(st.randoms(use_true_random=True))
    def check(chance):
        raw = gzip.compress("\n".join(map(json.dumps, mutated(lines, chance))).encode())
        if chance.random() < 0.2:
            at = chance.randrange(len(packed))
            raw = packed[:at] + chance.randbytes(2) + packed[at + 2 :] * chance.randint(0, 1)
        read_or_refused(load_recording, tmp_path / "changed", raw)

    check()


@pytest.mark.parametrize("bad", [math.nan, math.inf, -1.0])
@pytest.mark.parametrize("flag", ["heartbeat_timeout_s", "history_days"])
def test_flag_that_is_negative_infinite_or_nan_is_refused(flag, bad):
    with pytest.raises(InvalidInputError, match="must be above 0"):
        Settings("127.0.0.1:0", **{flag: bad})
