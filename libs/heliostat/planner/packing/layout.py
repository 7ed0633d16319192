"""Nodes with what has been put on them so far. Each step of packing makes a new layout."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from heliostat.planner.packing.bins import Bins, Floats, Ints, Mask
from heliostat.planner.packing.devices import rearrangements
from heliostat.planner.packing.dominance import dominated
from heliostat.planner.packing.first_fit import first_fit
from heliostat.planner.packing.greedy import greedy
from heliostat.planner.packing.problem import Offers, Problem, Solution, Solver

MAX_REARRANGEMENTS = 16
# Up to this many, looking for dominated offers takes longer than it saves.
FEW_OFFERS = 32


@dataclass(frozen=True)
class Layout:
    bins: Bins
    """Row N is origin N with nothing on it, for each origin. Loaded rows follow."""
    copies: Floats
    """[row]"""
    offer: Ints
    """[origin]: the offer that sells it, or -1 for nodes that exist."""
    per_replica: Floats
    """[origin]"""
    offers: Offers
    """What may still be bought."""
    bought: Floats
    """[offer]"""

    @cached_property
    def placed(self) -> Floats:
        """[item]"""
        return self.copies @ self.bins.load

    @property
    def for_sale(self) -> Floats:
        """[origin]: how many more could be bought, for each origin alone."""
        hosts: Floats = np.append(self.offers.room(), 0)[self.offer] * self.per_replica
        return hosts

    def with_quotas(self, quotas: Floats) -> Self:
        """`quotas` is by group, or by origin and group."""
        by_origin = np.broadcast_to(quotas, self.bins.rules.quotas.shape)
        return replace(self, bins=self.bins.with_rules(quotas=by_origin))

    def packed(
        self,
        wanted: Floats,
        required: Floats,
        solver: Solver,
        allowed: Mask | None = None,
        offers: Mask | None = None,
    ) -> Self:
        """Add what fits of `wanted`, leaving out nothing that there is still room for.

        `allowed` [origin, item] and `offers` narrow the choice for this step only.
        """
        layout, start = self, self.placed
        while True:
            done = layout.placed - start
            posed = layout.pose(wanted - done, np.maximum(required - done, 0), allowed, offers)
            if posed is None:
                break
            problem, rows, items = posed
            solution = Solution(problem)
            first_fit(solution)
            if not solution.is_complete:
                solution = solver(problem)
            if not solution.cuts:
                solution = greedy(problem)
            if not solution.cuts:
                break
            layout = layout._with(solution, rows, items)
        for _ in range(MAX_REARRANGEMENTS):
            if (fuller := layout._rearranged(wanted - layout.placed + start, allowed)) is None:
                break
            layout = fuller
        return layout

    def _rearranged(self, wanted: Floats, allowed: Mask | None) -> Self | None:
        """This layout with more on some equal nodes, whose devices are laid out anew for it."""
        for row, item, grown in rearrangements(self.bins, self.copies > 0, wanted):
            if allowed is None or allowed[self.bins.origin[row], item]:
                copies = np.append(self.copies, min(self.copies[row], wanted[item]))
                copies[row] -= copies[-1]
                return replace(self, bins=self.bins.joined(grown), copies=copies)
        return None

    def pose(
        self,
        wanted: Floats,
        required: Floats,
        allowed: Mask | None = None,
        on_sale: Mask | None = None,
    ) -> tuple[Problem, Ints, Ints] | None:
        """The problem that is left, with the rows and items that its bins and items stand for."""
        items = np.flatnonzero(wanted)
        if not len(items):
            return None
        offers = self.offers if on_sale is None else self.offers.only(on_sale)
        offer = np.full(len(self.bins), -1)
        offer[: len(self.offer)] = np.where(
            np.append(offers.room(), 0)[self.offer] > 0, self.offer, -1
        )
        bins = self.bins
        if allowed is not None:
            bins = bins.with_rules(caps=bins.rules.caps * allowed)
        rows = np.flatnonzero((self.copies > 0) | (offer >= 0))
        # Origins are in order of preference. Within one, fill the nodes that have been begun.
        rows = rows[np.lexsort((-rows, bins.origin[rows]))]
        per_replica = self.per_replica[bins.origin]
        whole = Problem(bins, self.copies, offer, per_replica, offers, wanted, required)
        fit = bins.narrowed(rows, items, wanted[items]).fit()
        rows, items = rows[fit.any(axis=1)], items[fit.any(axis=0)]
        if not len(items):
            return None
        if offers.large_only or np.count_nonzero(offer[rows] >= 0) > FEW_OFFERS:
            rows = rows[~dominated(whole.part(rows, items))]
        return whole.part(rows, items), rows, items

    def _with(self, solution: Solution, rows: Ints, items: Ints) -> Self:
        bins, narrow_loads, times = (
            np.array(column) for column in zip(*solution.cuts, strict=True)
        )
        loads = np.zeros((len(bins), self.bins.load.shape[1]))
        loads[:, items] = narrow_loads
        filled = self.bins.take(rows[bins])
        filled.put_loads(loads)
        copies = self.copies.copy()
        copies[: len(self.offer)] += np.append(solution.bought, 0)[self.offer] * self.per_replica
        np.subtract.at(copies, rows[bins], times)
        return replace(
            self,
            bins=self.bins.joined(filled),
            copies=np.concatenate([copies, times]),
            offers=self.offers.after(solution.bought),
            bought=self.bought + solution.bought,
        )
