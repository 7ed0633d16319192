"""A file beyond a limit is refused before it has cost much."""

import json
import tracemalloc
from pathlib import Path

import pytest
import yaml

from heliostat.config import fields
from heliostat.config.loading import load_config, parse_config
from heliostat.config.parsing import yaml_limits
from heliostat.config.parsing.document import Document
from heliostat.config.parsing.json_reader import MAX_JSON_VALUES
from heliostat.config.parsing.yaml_reader import BoundedLoader
from heliostat.config.snapshot_file import load_state
from heliostat.errors import InvalidInputError
from heliostat.rpc.auth import read_token
from tests.input.samples import KINDS, LAUNCHER


def chain(link, length, first="[a]"):
    lines = (f"a{n}: &a{n} {link.replace('*', f'*a{n - 1}')}\n" for n in range(1, length))
    return f"a0: &a0 {first}\n" + "".join(lines)


BOMBS = {
    "billion-laughs": (chain("[*, *, *, *, *, *, *, *, *]", 10), "keys and values, with its alias"),
    "merge-keys": (chain("{<<: [*, *]}", 40, "{a: 1}"), "keys and values, with its aliases"),
    "long-text": (chain("[*, *]", 14, "x" * 4000), "characters, with its aliases"),
    "deep-aliases": (chain("[*]", 150), "nested too deeply"),
    "recursive-alias": ("a: &a [*a]", "inside its own anchor"),
    "recursive-merge": ("a: &a {<<: *a}", "inside its own anchor"),
    "deep": ("a:\n" + "- " * 5000, "nested too deeply"),
    "deep-and-long": ("a: " + "[" * 100_000, "nested too deeply"),
    "documents": ("---\n" * 1001, "1,000 documents"),
    "long-number": ("a: !!int 0x" + "f" * 5000, "a number has at most 100 characters"),
    "base-60": ("a: !!float " + "1:" * 2000 + "1", "a number has at most 100 characters"),
}


@pytest.mark.parametrize("start", ["", "kind: RayCluster\n"], ids=["launcher", "manifest"])
@pytest.mark.parametrize("bomb", BOMBS)
def test_yaml_bomb_is_refused_in_little_memory(bomb, start):
    text, cause = BOMBS[bomb]
    tracemalloc.start()
    try:
        with pytest.raises(InvalidInputError, match=rf"^bomb, line \d+, column \d+: .*{cause}"):
            parse_config(start + text, "bomb")
        assert tracemalloc.get_traced_memory()[1] < 2 * 2**20
    finally:
        tracemalloc.stop()


def test_too_many_values_are_refused_before_any_is_built(monkeypatch):
    monkeypatch.delattr(BoundedLoader, "get_event")
    monkeypatch.setattr(BoundedLoader, "check_node", lambda _: pytest.fail("it began to build"))
    with pytest.raises(InvalidInputError, match="200,000 keys and values"):
        Document.parse("- 0\n" * yaml_limits.MAX_VALUES, "long")


def test_deepest_nesting_is_read():
    deepest = "[" * yaml_limits.MAX_DEPTH + "]" * yaml_limits.MAX_DEPTH
    assert Document.parse(deepest, "deep").data == json.loads(deepest)


@pytest.mark.parametrize("read", [load_config, read_token])
def test_file_with_no_end_is_refused(read):
    with pytest.raises(InvalidInputError, match="/dev/zero is larger than the limit of"):
        read(Path("/dev/zero"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (lambda: "[" + "0," * MAX_JSON_VALUES + "0]", "4,000,000 values"),
        (lambda: "[" * 100_000, "nested too deeply"),
        (lambda: "9" * 5000, "limit of 100 characters"),
    ],
    ids=["values", "depth", "number"],
)
def test_json_beyond_a_limit_is_refused(text, cause, tmp_path):
    (path := tmp_path / "state.json").write_text(text())
    with pytest.raises(InvalidInputError, match=f"state.json.*{cause}"):
        load_state(path, 0)


@pytest.mark.parametrize(
    ("text", "keys", "value", "most"),
    [
        (LAUNCHER, "available_node_types", {}, fields.MAX_NODE_TYPES),
        (LAUNCHER, "available_node_types.gpu.resources", 1, fields.MAX_RESOURCES),
        (LAUNCHER, "available_node_types.gpu.labels", "a", fields.MAX_LABELS),
        (LAUNCHER, "provider.heliostat.prices", 1, fields.MAX_NODE_TYPES),
        (KINDS["manifest"].text, "spec.headGroupSpec.labels", "a", fields.MAX_LABELS),
    ],
    ids=["node-types", "resources", "labels", "prices", "group-labels"],
)
def test_too_many_entries_are_refused(text, keys, value, most):
    part = data = yaml.safe_load(text)
    *parents, last = keys.split(".")
    for key in parents:
        part = part[key]
    part[last] = {f"n{n}": value for n in range(most + 1)}
    said = f": has {most + 1:,} entries; the limit is {most:,}"
    try:
        messages = parse_config(json.dumps(data), "config").warnings
    except InvalidInputError as error:
        messages = [str(error)]
    assert any(keys in each and said in each for each in messages)
