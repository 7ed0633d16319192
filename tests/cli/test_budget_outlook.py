"""A budget's outlook, as `heliostat cost` and the web page give it."""

import pytest

from heliostat.api.hub.v1.hub_pb2 import Budget
from heliostat.wire.hub_words import budget_outlook


@pytest.mark.parametrize(
    ("spent", "estimated", "outlook"),
    [
        (50, 0, "heading 200.00 over"),
        (50, 5, "heading *200.00 over"),
        (150, 0, "over by 50.00"),
        (150, 5, "over by *50.00"),
    ],
)
def test_amount_that_rests_on_estimated_prices_is_marked(spent, estimated, outlook):
    budget = Budget(budget=100, spent=spent, forecast=300, estimated_spent=estimated)
    assert budget_outlook(budget) == outlook
