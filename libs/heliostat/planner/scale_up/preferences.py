"""Preferences that come before price, as stages of packing. Each gets what the last one left.

In order of strength: a request's own order of label selectors, keeping accelerator nodes for
the work that needs them, and the policy's strict order of priority.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from heliostat.model.prices import is_plain
from heliostat.planner.packing.bins import Floats, Mask
from heliostat.planner.packing.layout import Layout
from heliostat.planner.packing.problem import Solver
from heliostat.planner.scale_up.matrices import Matrices
from heliostat.planner.supply.offers import PurchaseLimits


class _Stage(NamedTuple):
    allowed: Mask | None = None
    """[origin, item]"""
    offers: Mask | None = None


class Packer:
    def __init__(self, terms: PurchaseLimits, matrices: Matrices, solver: Solver) -> None:
        self._solver = solver
        self._matrices = matrices
        node_types = list(terms.spec.node_types.values())
        self._plain = np.array([is_plain(each) for each in node_types], dtype=bool)
        has_accelerators = any(each.max_workers and not is_plain(each) for each in node_types)
        self._spares = terms.spares_accelerators and has_accelerators
        priority = np.array([each.priority for each in node_types])
        ranks = np.unique(priority)[::-1] if terms.spec.policy.strict_priority else ()
        levels, tiers = self._levels(), [priority >= rank for rank in ranks] or [None]
        self._preferred = list(self._stages(levels, tiers))
        self._indifferent = (
            list(self._stages([None], [None])) if len(levels) * len(tiers) > 1 else []
        )

    def __call__(self, layout: Layout, wanted: Floats, required: Floats) -> Layout:
        """Add what fits of `wanted`. A preference gives way if more is served without it."""
        best = self._run(self._preferred, layout, wanted, required)
        if self._indifferent and (best.placed - layout.placed < wanted).any():

            def served(result: Layout) -> tuple[float, float]:
                added = result.placed - layout.placed
                return np.minimum(added, required).sum(), added.sum()

            best = max(best, self._run(self._indifferent, layout, wanted, required), key=served)
        return best

    def _run(self, stages: list[_Stage], start: Layout, wanted: Floats, required: Floats) -> Layout:
        layout = start
        for stage in stages:
            done = layout.placed - start.placed
            layout = layout.packed(
                wanted - done, np.maximum(required - done, 0), self._solver, *stage
            )
        return layout

    def _fits(self) -> Mask:
        """[origin, item]"""
        layout = self._matrices.layout
        return layout.with_quotas(np.ones(layout.bins.rules.quotas.shape[1])).bins.fit() > 0

    def _levels(self) -> list[Mask | None]:
        """Where each item may go by its first selector that anything matches, its first two, ..."""
        choice = self._matrices.choice
        if not choice[np.isfinite(choice)].any():
            return [None]
        fits = self._fits()
        first = np.where(fits.any(axis=0), np.where(fits, choice, np.inf).min(axis=0), 0)
        rank = choice - first
        return [rank <= level for level in np.unique(rank[fits])] or [None]

    def _stages(
        self, levels: list[Mask | None], tiers: list[Mask] | list[None]
    ) -> Iterator[_Stage]:
        if not self._spares:
            yield from (_Stage(*pair) for pair in product(levels, tiers))
            return
        plain = np.append(self._plain, False)[self._matrices.layout.offer]
        for level in levels:
            fits = self._fits() if level is None else self._fits() & level
            suits_plain = fits[plain].any(axis=0)
            # Plain work comes second, so that it can ride on the nodes that the rest has bought.
            for tier in tiers:
                yield _Stage(fits & ~suits_plain, tier)
            for tier in tiers:
                yield _Stage(
                    fits & suits_plain, self._plain if tier is None else self._plain & tier
                )
