"""The team that a cluster's jobs belong to if they name none."""

import pytest

from heliostat.config.loading import parse_config
from heliostat.config.parsing.document import Document
from heliostat.errors import InvalidInputError
from heliostat.wire.spec import read_spec, write_spec
from tests.config.manifests import edited


def spec_with(labels, policy=None):
    text = edited(("  namespace: team", f"  namespace: research\n  labels: {labels}"))
    return parse_config(text, "m.yaml", policy and Document.parse(policy, "policy.yaml")).spec


@pytest.mark.parametrize(
    ("labels", "policy", "team"),
    [
        ("{team: vision}", None, "vision"),
        ("{app: x}", None, "research"),
        ("{team: ''}", None, "research"),
        ("null", None, "research"),
        ("{team: vision, example.com/owner: speech}", "team_key: example.com/owner", "speech"),
        ("{team: vision}", "team_key: owner", "research"),
    ],
)
def test_label_comes_before_the_namespace(labels, policy, team):
    spec = spec_with(labels, policy)
    assert spec.team == team
    assert read_spec(write_spec(spec)) == spec


@pytest.mark.parametrize("key", ["''", "[a]", "x" * 318])
def test_faulty_key_is_refused(key):
    with pytest.raises(InvalidInputError, match="team_key"):
        spec_with("{}", f"team_key: {key}")
