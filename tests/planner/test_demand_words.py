"""How counted demand reads in `status` and in the reason for a launch."""

import pytest

from heliostat.model.demand_words import demand_in_words
from heliostat.model.plan import DemandKind


@pytest.mark.parametrize(
    ("kind", "count", "description", "words"),
    [
        ("REQUEST", 1, "{1 CPU}", "1 task or actor (1 CPU)"),
        ("REQUEST", 1200, "{1 CPU, 2 GPU}", "1,200 tasks or actors (1 CPU, 2 GPU each)"),
        ("REQUEST", 2, "{1 CPU} on a in (b)", "2 tasks or actors (1 CPU each, on a in (b))"),
        ("REQUEST", 2, "{} on a in (b)", "2 tasks or actors (no resources, on a in (b))"),
        ("REQUEST", 1, "{1 {odd}}", "1 task or actor (1 {odd})"),
        ("GANG", 2, "PACK group of 4 x {1 GPU}", "2 PACK placement groups (4 x {1 GPU})"),
        ("FLOOR", 3, "{1 CPU}", "3 bundles (1 CPU each) from request_resources"),
        ("SPARE", 1, "{1 GPU}", "1 bundle (1 GPU) of spare capacity"),
    ],
)
def test_demand_is_named_by_its_kind(kind, count, description, words):
    assert demand_in_words(DemandKind[kind], count, description) == words
