"""The linear programme that both solvers build on: buy replicas so that bins can be used.

Its first columns are the replicas of each offer, and its first rows are the offers's limits. The
caller adds rows and columns of its own.
"""

import math
from typing import NamedTuple

import highspy
import numpy as np

from heliostat.planner.packing.bins import Floats, Ints
from heliostat.planner.packing.problem import Problem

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
    overpriced: Floats
    """[bin]: by how much one that is only for sale costs more than the duals say it is worth."""


class Programme:
    def __init__(
        self, problem: Problem, lower: Floats, upper: Floats, rows: Ints, supply: Floats
    ) -> None:
        """Each bin that is bought adds `supply` [bin, n] to the caller's `rows` [bin, n]."""
        self._problem, offers = problem, problem.offers
        self._offers = len(offers.cost)
        self._scale = CHEAPEST / offers.cost.min(initial=math.inf) if self._offers else 1.0
        self._highs = highspy.Highs()  # type: ignore[no-untyped-call]
        for option, value in (
            ("output_flag", False),
            ("presolve", "off"),
            ("threads", 1),
            ("simplex_iteration_limit", MAX_SIMPLEX_STEPS),
        ):
            self._highs.setOptionValue(option, value)
        lower = np.concatenate([[-np.inf, -np.inf], lower])
        upper = np.concatenate([[offers.slots, max(offers.budget, 0)], upper])
        nothing = np.zeros(0, dtype=np.int32)
        self._highs.addRows(len(lower), lower, upper, 0, nothing, nothing, np.zeros(0))
        numbers, sold = np.arange(self._offers), problem.offer >= 0
        self._add(
            offers.cost,
            offers.room(),
            np.concatenate([numbers, numbers, np.repeat(problem.offer[sold], rows.shape[1])]),
            np.concatenate([np.repeat([0, 1], self._offers), rows[sold].ravel() + 2]),
            np.concatenate(
                [offers.hosts, offers.price, (supply * problem.per_replica[:, None])[sold].ravel()]
            ),
        )

    def add(self, costs: Floats, most: Floats, rows: Ints, entries: Floats) -> None:
        """Add columns that have `entries` [column, n] in the caller's `rows` [column, n]."""
        columns = np.repeat(np.arange(len(costs)), rows.shape[1])
        self._add(costs, most, columns, rows.ravel() + 2, entries.ravel())

    def is_infeasible(self) -> bool:
        self._highs.run()
        return self._highs.getModelStatus() == highspy.HighsModelStatus.kInfeasible

    def solve(self) -> Optimum:
        self._highs.run()
        if (status := self._highs.getModelStatus()) != highspy.HighsModelStatus.kOptimal:
            raise SolverFailedError(status.name)
        # After new columns the last basis is still feasible, which suits the primal method.
        self._highs.setOptionValue("simplex_strategy", 4)
        solution = self._highs.getSolution()
        values = np.array(solution.col_value)
        problem = self._problem
        excess = np.maximum(solution.col_dual[: self._offers], 0) / problem.offers.hosts
        return Optimum(
            self._highs.getObjectiveValue() / self._scale,
            values[: self._offers],
            values[self._offers :],
            np.abs(solution.row_dual[2:]) / self._scale,
            np.append(excess, 0)[problem.offer] * (problem.copies == 0) / self._scale,
        )

    def _add(self, costs: Floats, most: Floats, columns: Ints, rows: Ints, entries: Floats) -> None:
        order = np.flatnonzero(entries)
        order = order[np.argsort(columns[order], kind="stable")]
        self._highs.addCols(
            len(costs),
            costs * self._scale,
            np.zeros(len(costs)),
            most,
            len(order),
            np.searchsorted(columns[order], np.arange(len(costs))).astype(np.int32),
            rows[order].astype(np.int32),
            entries[order],
        )
