"""The linear programme that both solvers build on: buy replicas so that bins can be used.

Its first columns are the replicas of each offer, and its first rows are the market's limits. The
caller adds rows and columns of its own.
"""

import math
from typing import NamedTuple

import highspy
import numpy as np

from heliostat.planner.packing.bins import Floats
from heliostat.planner.packing.problem import Offers

# The cheapest offer is scaled to this, which puts the amounts that settle ties well above the
# solver's tolerances.
CHEAPEST = 100.0
MAX_SIMPLEX_STEPS = 50_000


class SolverFailedError(Exception):
    """The programme was not solved. The caller falls back to the greedy plan."""


class Optimum(NamedTuple):
    objective: float
    replicas: Floats
    columns: Floats
    """The values of the caller's columns."""
    duals: Floats
    """The dual values of the caller's rows, made positive."""


class Programme:
    def __init__(self, market: Offers, lower: Floats, upper: Floats, supply: Floats) -> None:
        """`supply` [offer, row] is what one replica adds to each of the caller's rows."""
        self._offers = len(market.cost)
        self._scale = CHEAPEST / market.cost.min(initial=math.inf) if self._offers else 1.0
        self._highs = highspy.Highs()  # type: ignore[no-untyped-call]
        for option, value in (
            ("output_flag", False),
            ("presolve", "off"),
            ("threads", 1),
            ("simplex_iteration_limit", MAX_SIMPLEX_STEPS),
        ):
            self._highs.setOptionValue(option, value)
        lower = np.concatenate([[-np.inf, -np.inf], lower])
        upper = np.concatenate([[market.slots, max(market.budget, 0)], upper])
        nothing = np.zeros(0, dtype=np.int32)
        self._highs.addRows(len(lower), lower, upper, 0, nothing, nothing, np.zeros(0))
        limits = np.column_stack([market.hosts, market.price])
        self._add(market.cost, market.room(), np.hstack([limits, supply]), 0)

    def add(self, costs: Floats, most: Floats, entries: Floats) -> None:
        """Add one column for each row of `entries` [column, the caller's row]."""
        self._add(costs, most, entries, 2)

    def solve(self) -> Optimum:
        self._highs.run()
        if (status := self._highs.getModelStatus()) != highspy.HighsModelStatus.kOptimal:
            raise SolverFailedError(status.name)
        # After new columns the last basis is still feasible, which suits the primal method.
        self._highs.setOptionValue("simplex_strategy", 4)
        solution = self._highs.getSolution()
        values = np.array(solution.col_value)
        return Optimum(
            self._highs.getObjectiveValue() / self._scale,
            values[: self._offers],
            values[self._offers :],
            np.abs(solution.row_dual[2:]) / self._scale,
        )

    def _add(self, costs: Floats, most: Floats, entries: Floats, first_row: int) -> None:
        columns, rows = np.nonzero(entries)
        self._highs.addCols(
            len(costs),
            costs * self._scale,
            np.zeros(len(costs)),
            most,
            len(rows),
            np.searchsorted(columns, np.arange(len(costs))).astype(np.int32),
            (rows + first_row).astype(np.int32),
            entries[columns, rows],
        )
