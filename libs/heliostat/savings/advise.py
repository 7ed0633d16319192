"""Runs the advisers in order over one bill, and sorts what they find."""

import math
from collections.abc import Callable, Iterable, Sequence

from heliostat.savings.bill import Bill
from heliostat.savings.fewer_nodes import fewer_nodes
from heliostat.savings.idle_timeout import idle_timeout
from heliostat.savings.inputs import SavingsInputs
from heliostat.savings.left_over import left_over
from heliostat.savings.may_not_remove import may_not_remove
from heliostat.savings.node_shape import cheaper_node_type, smaller_node_type
from heliostat.savings.only_objects import only_objects
from heliostat.savings.saving import Kind, Saving
from heliostat.savings.unused_minimum import unused_minimum
from heliostat.savings.unused_spare import unused_spare

LEAST_PER_MONTH = 1.0

Adviser = Callable[[SavingsInputs, Bill], Iterable[Saving]]

# Where two advisers could save the same money, the earlier one gets it. So the changes that are
# surest and least trouble come first.
ADVISERS: Sequence[Adviser] = (
    left_over,
    may_not_remove,
    only_objects,
    unused_spare,
    unused_minimum,
    fewer_nodes,
    cheaper_node_type,
    smaller_node_type,
    idle_timeout,
)


def advise(inputs: SavingsInputs, advisers: Sequence[Adviser] = ADVISERS) -> list[Saving]:
    """Largest first, but what may be in use never comes before the largest sure left-over."""
    bill = Bill(inputs)
    found = (each for adviser in advisers for each in adviser(inputs, bill))
    worthwhile = [each for each in found if each.money.per_month >= LEAST_PER_MONTH]
    sure = (x.money.per_hour for x in worthwhile if x.kind is Kind.LEFT_OVER and not x.in_doubt)
    largest_sure = max(sure, default=math.inf)

    def rank(saving: Saving) -> tuple[float, bool, float]:
        amount = saving.money.per_hour
        return -(min(amount, largest_sure) if saving.in_doubt else amount), saving.in_doubt, -amount

    return sorted(worthwhile, key=rank)
