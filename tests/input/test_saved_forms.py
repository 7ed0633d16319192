"""A file means the same however it was saved, and a mistake in it is named with its place."""

import json

import pytest
import yaml

from heliostat.config.loading import load_config
from heliostat.config.parsing.document import Document
from heliostat.errors import InvalidInputError
from heliostat.rpc.auth import read_token
from heliostat_sim.workloads.file import parse_workload
from tests.input.samples import EXAMPLES, KINDS, LAUNCHER


def quoted_numbers(value):
    if isinstance(value, dict):
        return {key: quoted_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return [quoted_numbers(each) for each in value]
    return str(value) if type(value) in (int, float) else value


def as_json(text, change=lambda data: data, **style):
    return json.dumps(change(yaml.safe_load(text)), default=str, **style).encode()


def merged(text):
    """The whole document comes in through an anchor and a merge key."""
    return ("<<: &all\n" + "".join(f"  {line}\n" for line in text.splitlines())).encode()


ENCODINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "no-last-newline": lambda text: text.rstrip().encode(),
}
FORMS = ENCODINGS | {
    "json": as_json,
    "json-with-tabs": lambda text: as_json(text, indent="\t"),
    "json-with-tabs-everywhere": lambda text: (
        b"\t%b\t\n" % as_json(text, separators=("\t,\t", "\t:\t"))
    ),
    "numbers-in-quotes": lambda text: as_json(text, quoted_numbers),
}
YAML_FORMS = {
    "empty-documents": lambda text: f"---\n# nothing\n---\n{text}\n---\n".encode(),
    "merge-key": merged,
}


def read(kind, raw, folder):
    (path := folder / "saved").write_bytes(raw)
    return KINDS[kind].read(path)


@pytest.mark.parametrize("kind", KINDS)
def test_every_saved_form_gives_the_same_result(kind, tmp_path):
    text = KINDS[kind].text
    expected = read(kind, text.encode(), tmp_path)
    for name, form in (FORMS | (YAML_FORMS if KINDS[kind].is_yaml else {})).items():
        assert read(kind, form(text), tmp_path) == expected, name


@pytest.mark.parametrize("kind", KINDS)
def test_text_in_a_fence_or_an_old_encoding_is_refused_with_its_place(kind, tmp_path):
    text = KINDS[kind].text
    with pytest.raises(InvalidInputError, match=r"(saved|json), line 1, column 1: .*found .*'`"):
        read(kind, f"```\n{text}```\n".encode(), tmp_path)
    with pytest.raises(InvalidInputError, match=r"(saved|json), line 2: not UTF-8"):
        read(kind, f"\n# é\n{text}".encode("latin-1", "replace"), tmp_path)


@pytest.mark.parametrize("form", ENCODINGS)
def test_token_is_the_same_however_it_was_saved(form, tmp_path):
    (path := tmp_path / "token").write_bytes(ENCODINGS[form]("made-up\n"))
    assert read_token(path) == "made-up"


@pytest.mark.parametrize(
    ("kind", "text", "said"),
    [
        ("policy", "max_price_per_huor: 1", r"line 1: .*did you mean 'max_price_per_hour'"),
        ("policy", "PRICES: {}", "did you mean 'prices'"),
        ("policy", "spare:\n- resources: {CPU: 1}\n  cuont: 2", r"line 3: spare\[0\].*'count'"),
        ("policy", "\nnode_grace_s: 2026-13-01", "line 2, column 15: this value does not suit"),
        ("policy", "\n\nprices: \x1b", r"line 3: the character U\+001B"),
        ("policy", 'spare: [{labels: {a: "\\ud83d"}}]', "line 1, column 22: .*half of a character"),
        ("launcher", LAUNCHER.replace("max_workers: 3", "MAX_WORKERS: 3"), "mean 'max_workers'"),
        ("state", '{"nodeStates": [],\n}', "line [12], .*(comma|found '}')"),
        ("state", '{"nodeStates": [{"totalResources": {"CPU": null}}]}', "'CPU' must be a finite"),
        ("state", '{"\\ud800": 1}', "ud800 is only half of a character"),
    ],
    ids=range(10),
)
def test_mistake_is_named(kind, text, said, tmp_path):
    with pytest.raises(InvalidInputError, match=said):
        read(kind, text.encode(), tmp_path)


@pytest.mark.parametrize("bad", [".nan", ".inf", "-.inf", "-1", '"nan"', '"Infinity"', "1e999"])
@pytest.mark.parametrize(
    ("kind", "before", "number"),
    [
        ("launcher", "CPU: ", "2"),
        ("launcher", "idle_timeout_minutes: ", "1"),
        ("policy", "small: ", "0.1"),
        ("policy", "start_timeout_s: ", "600"),
        ("policy", "GPU: ", "1"),
        ("workload", "GPU: ", "8"),
        ("serve", "target_ongoing_requests: ", "32"),
        ("vertex", "node_count: ", "2"),
    ],
)
def test_amount_that_is_negative_infinite_or_nan_is_refused(kind, before, number, bad, tmp_path):
    text = KINDS[kind].text.replace(before + number, before + bad, 1)
    with pytest.raises(InvalidInputError, match=rf"saved, line \d+: .*{before}"):
        read(kind, text.encode(), tmp_path)


def test_text_in_a_request_may_still_have_its_byte_order_mark():
    for text in ("a: 1\nb: 2", '{\n\t"a": 1,\n\t"b": 2\n}'):
        assert Document.parse(f"\ufeff{text}", "config").data == {"a": 1, "b": 2}


def test_empty_policy_file_is_the_default_policy_with_a_warning(tmp_path):
    (path := tmp_path / "policy.yaml").touch()
    warnings = load_config(EXAMPLES / "cluster.yaml", path).warnings
    assert f"{path} is empty, so the default policy applies" in warnings


def test_unpacked_recording_is_recognised():
    with pytest.raises(InvalidInputError, match="day is a recording that was unpacked"):
        parse_workload('{"format":"heliostat-recording","version":1}\n{"time_s":1}\n', "day")
