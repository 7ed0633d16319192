"""The tables in the docs say what the code does."""

import re

import pytest

from heliostat.api.instances.v1 import instances_pb2
from heliostat.config.loading import load_config
from heliostat.config.policy import PolicyFile
from heliostat.lifecycle.states import MOVES
from heliostat.model.fleet import InstanceState
from heliostat.model.reason import Code
from tests.support.programs import ROOT


def rows(page, heading=""):
    """The words in backticks in each cell of a page's tables, under one heading if it is given."""
    text = (ROOT / "docs" / page).read_text()
    if heading:
        text = text.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    cells = [line.split("|")[1:-1] for line in text.splitlines() if line.startswith("| `")]
    return [[re.findall("`(.*?)`", cell) for cell in row] for row in cells]


def test_table_of_states_is_the_lifecycles():
    listed = {state: set(then) for (state,), _, then in rows("architecture.md", "Instance states")}
    assert listed == {state.name: {to.name for to in MOVES[state]} for state in InstanceState}


def test_states_have_the_numbers_of_the_api():
    numbers = dict(instances_pb2.InstanceState.items())
    del numbers["INSTANCE_STATE_UNSPECIFIED"]
    assert numbers == {f"INSTANCE_STATE_{state.name}": state.value for state in InstanceState}


def test_every_reason_code_is_described():
    assert sorted(row[0][0] for row in rows("reasons.md")) == sorted(Code)


def test_every_policy_key_is_described():
    assert {row[0][0] for row in rows("configuration.md", "Policy")} == set(PolicyFile.model_fields)


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda p: p.name
)
def test_links_lead_to_files_and_headings(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"]\((.*?)\)", page.read_text())
    ):
        linked = page.parent / target if target else page
        assert linked.is_file()
        headings = re.findall("^#+ (.*)", linked.read_text().lower(), re.M) if anchor else []
        assert anchor in {
            "",
            *(re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings),
        }


def test_example_config_is_read_without_warnings():
    assert load_config(ROOT / "examples" / "cluster.yaml").warnings == ()
