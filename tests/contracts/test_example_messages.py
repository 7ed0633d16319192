"""The example messages in `docs/reasons.md` are made of the source's own phrases."""

import ast
import functools
import json
import re

import pytest

from tests.support.programs import ROOT

# What an example fills in: figures, units, names, and punctuation.
VALUE = re.compile(
    r"\d[\d.]*%?|in \(a\)|[…{}(),;:\" -]|(s|min|hours|days?|x|nodes?|workers|bundles|events|pending"
    r"|cpu|gpu|CPU|GPU|GiB|memory|PACK|zone|suspended|deleted|nothing|max_concurrent_drains)\b"
)


def examples():
    """Every message that the page quotes, as JSON or in a column of examples."""
    found, column = {}, None
    for line in (ROOT / "docs" / "reasons.md").read_text().splitlines():
        cells = [each.strip(" `") for each in line.split("|")[1:-1]]
        if line.startswith("{"):
            reason = json.loads(line)
            found[reason["code"]] = reason["message"]
        elif line.startswith("| Code "):
            column = cells.index("Example") if "Example" in cells else None
        elif line.startswith("| `") and column:
            found[cells[0]] = cells[column]
    assert found
    return found


@functools.cache
def phrases():
    """The source's strings, and the fixed parts of its f-strings, that have a space in them."""
    found = set()
    for path in (*ROOT.glob("libs/heliostat/**/*.py"), *ROOT.glob("services/**/*.py")):
        for node in () if "_pb2" in path.name else ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and " " in node.value:
                found.update(filter(None, (each.strip() for each in node.value.split("{}"))))
    return found


def unexplained(example):
    """The end of the example from where it stops being whole phrases and values."""
    used = [each for each in phrases() if each in example]
    # One that ends in "; …" is the start of a longer phrase.
    opening = example.removesuffix(" …") if example.endswith("; …") else None
    reached = {0}
    for start in range(len(example)):
        if start not in reached:
            continue
        reached.update(start + len(each) for each in used if example.startswith(each, start))
        if value := VALUE.match(example, start):
            reached.add(value.end())
        if opening and " " in (rest := opening[start:]):
            reached.update(len(example) for each in phrases() if each.startswith(rest))
    return example[max(reached) :]


@pytest.mark.parametrize(("code", "example"), examples().items(), ids=list(examples()))
def test_example_is_worded_as_the_source_words_it(code, example):
    assert len(example.split()) > 3, code
    assert unexplained(example) == ""


@pytest.mark.parametrize(
    "reworded",
    [
        'node type "cpu" is at its limit of 3 nodes',
        "the node has been idle for 90 s, past the timeout of 60 s",
        "Ray did not schedule this work, so no more are launched; …",
    ],
)
def test_example_that_the_source_does_not_have_is_noticed(reworded):
    assert unexplained(reworded)
