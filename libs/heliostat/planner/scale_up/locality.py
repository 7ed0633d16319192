"""Turns a gang's locality requirement into label selectors, by choosing its *domains*.

A domain is one value of the requirement's label, such as a rack. STRICT_PACK needs all bundles in
one domain and STRICT_SPREAD each in its own. The other two strategies are only preferences.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import Bundle, LabelRule, PlacementGroup, Selector, Strategy
from heliostat.planner.demand.items import Avoided, DemandItems, GroupKind
from heliostat.planner.packing.bins import Floats, Mask
from heliostat.planner.packing.bounds import by_domain
from heliostat.planner.packing.layout import Layout
from heliostat.planner.packing.problem import Offers
from heliostat.planner.packing.solve import solve
from heliostat.planner.scale_up.matrices import Matrices, make_matrices
from heliostat.planner.scale_up.placement_groups import attempt
from heliostat.planner.scale_up.preferences import Packer
from heliostat.planner.supply.node_types import labels_of
from heliostat.planner.supply.offers import PurchaseLimits

_STRICT = (Strategy.STRICT_PACK, Strategy.STRICT_SPREAD)
# A gang is packed on trial in at most this many of the domains that look cheapest, and then in the
# one with most room.
MAX_TRIALS = 8
# Trials that only compare prices, once a gang has a domain. All gangs share these.
COMPARISONS = 64


class Located(NamedTuple):
    gangs: list[PlacementGroup]
    """In the same order. One that has no domain is left with no bundles."""
    homeless: list[int]


def locate(
    terms: PurchaseLimits,
    nodes: list[ClusterNode],
    gangs: Sequence[PlacementGroup],
    avoided: Avoided,
    offers: Offers,
) -> Located:
    """Give each gang, in order, the domains that add least to the price."""
    located = [_narrowed(g, g.locality.selector) if g.locality else g for g in gangs]
    strict = [n for n, g in enumerate(gangs) if g.locality and g.locality.strategy in _STRICT]
    if not strict:
        return Located(located, [])
    declared = [labels_of(each) for each in terms.spec.node_types.values() if each.max_workers]
    places = [*(node.labels for node in nodes if node.takes_work), *declared]
    domains = {
        label: list(dict.fromkeys(each[label] for each in places if label in each))
        for label in {_label(gangs[number]) for number in strict}
    }
    # The gangs that have no choice to make get room first. Then come the parts of the others.
    trials = [g for g in located if not g.locality or g.locality.strategy not in _STRICT]
    others, parts = len(trials), {}
    for number in strict:
        own = _parts(located[number])
        parts[number] = range(len(trials), len(trials) + len(own))
        trials += own
    workload = DemandItems((), trials, nodes, avoided)
    matrices = make_matrices(terms.spec, nodes, workload, offers, labels=domains)
    admitted = [sum(gang < others for gang in kind.gangs) for kind in workload.kinds]
    start = attempt(matrices.layout, workload, admitted, Packer(terms, matrices, solve))
    markers = {gangs[number].marker for number in strict}
    holders = [node for node in nodes if not markers.isdisjoint(node.labels)]
    open_to = {n: _open_to(gangs[n], domains[_label(gangs[n])], holders) for n in strict}

    def choose(order: list[int]) -> dict[int, list[str] | None]:
        comparisons = COMPARISONS // max(len(trials) - others, 1)
        chooser = _Chooser(terms, matrices, workload, domains, comparisons, start)
        return {n: chooser.choose(parts[n], _label(gangs[n]), open_to[n]) for n in order}

    chosen = choose(strict)
    if any(chosen.values()) and not all(chosen.values()):
        # A gang that had a choice may have taken the only domain of one that had none.
        again = choose(sorted(strict, key=lambda number: chosen[number] is not None))
        chosen = again if all(again[number] for number in strict if chosen[number]) else chosen
    homeless = []
    for number in strict:
        if (values := chosen[number]) is not None:
            rules = [(LabelRule(_label(gangs[number]), (value,)),) for value in values]
            narrowed = map(_narrowed, _parts(located[number]), rules)
            bundles = tuple(bundle for part in narrowed for bundle in part.bundles)
            located[number] = replace(located[number], bundles=bundles)
        # Where no type declares the label, new nodes learn it as they start. Plan as Ray does.
        elif any(_label(gangs[number]) in labels for labels in declared):
            located[number] = replace(located[number], bundles=())
            homeless.append(number)
    return Located(located, homeless)


def _open_to(gang: PlacementGroup, domains: list[str], nodes: list[ClusterNode]) -> Mask:
    """A gang that has lost only some bundles must stay in its domain, or keep out of them."""
    label, marker = _label(gang), gang.marker
    held = {node.labels.get(label) for node in nodes if marker in node.labels}
    stays = gang.locality is not None and gang.locality.strategy is Strategy.STRICT_PACK
    return np.array([not held or (each in held) == stays for each in domains], dtype=bool)


class _Chooser:
    def __init__(
        self,
        terms: PurchaseLimits,
        matrices: Matrices,
        workload: DemandItems,
        domains: dict[str, list[str]],
        comparisons: int,
        start: Layout | None,
    ) -> None:
        self._terms, self._matrices, self._domains = terms, matrices, domains
        self._comparisons = comparisons
        self._layout = start or matrices.layout
        self._kind_of = {gang: kind for kind in workload.kinds for gang in kind.gangs}
        self._domain_of = {}
        for label, values in domains.items():
            numbers: dict[str | None, int] = {value: n for n, value in enumerate(values)}
            self._domain_of[label] = np.array(
                [numbers.get(origin.labels.get(label), -1) for origin in matrices.origins]
            )
        # [domain]: what each kind, known by its first gang, cost there when it was last tried.
        self._costs: dict[int, Floats] = {}

    def choose(self, parts: range, label: str, is_open: Mask) -> list[str] | None:
        """A domain of its own for each part. Their room is reserved."""
        layout, costs, is_open = self._layout, dict(self._costs), is_open.copy()
        kinds = {part: self._kind_of[part] for part in parts}
        chosen: dict[int, str] = {}

        def usable(part: int) -> int:
            return int(np.isfinite(self._bounds(layout, kinds[part], label)[0][is_open]).sum())

        # The part with the fewest usable domains chooses first.
        for part in sorted(parts, key=usable) if len(parts) > 1 else parts:
            key = kinds[part].gangs[0]
            costs[key] = costs.get(key, np.zeros(len(is_open))).copy()
            found = self._cheapest(layout, kinds[part], label, is_open, costs[key])
            if found is None:
                if not chosen:
                    self._costs = costs
                return None
            layout, domain = found
            # What was just bought there may have room for the next.
            chosen[part], is_open[domain], costs[key][domain] = (
                self._domains[label][domain],
                False,
                0,
            )
        self._layout, self._costs = layout, costs
        return [chosen[part] for part in parts]

    def _bounds(self, start: Layout, kind: GroupKind, label: str) -> tuple[Floats, Floats]:
        layout = start.with_quotas(start.bins.rules.quotas + 1)
        return by_domain(
            layout, _wanted(start, kind), self._domain_of[label], len(self._domains[label])
        )

    def _cheapest(
        self, start: Layout, kind: GroupKind, label: str, is_open: Mask, costs: Floats
    ) -> tuple[Layout, int] | None:
        """`costs` is brought up to date for the domains that are tried."""
        least, room = self._bounds(start, kind, label)
        least = np.maximum(least, costs)
        order = np.flatnonzero(is_open & (least < np.inf))
        order = order[np.argsort(least[order], kind="stable")]
        last_resort = sorted(order[MAX_TRIALS:], key=lambda domain: -room[domain])[:1]
        best, lowest, comparisons = None, np.inf, self._comparisons
        for domain in [*order[:MAX_TRIALS], *last_resort]:
            if least[domain] * (1 + 1e-8) >= lowest or (
                best and (comparisons := comparisons - 1) < 0
            ):
                break
            costs[domain] = np.inf
            if layout := self._add(start, kind, self._domain_of[label] == domain):
                costs[domain] = (layout.bought - start.bought) @ start.offers.cost
                if costs[domain] < lowest:
                    best, lowest = (layout, domain), costs[domain]
        return best

    def _add(self, start: Layout, kind: GroupKind, inside: Mask) -> Layout | None:
        """`start` with one more gang of `kind` on the origins `inside`, if it fits."""
        rules, wanted = start.bins.rules, _wanted(start, kind)
        caps = rules.caps * inside[:, None]
        quotas = rules.quotas + np.outer(inside, np.arange(rules.quotas.shape[1]) == kind.spread)
        empty = self._matrices.layout
        matrices = replace(
            self._matrices, layout=replace(empty, bins=empty.bins.with_rules(caps=caps))
        )
        confined = replace(start, bins=start.bins.with_rules(caps=caps, quotas=quotas))
        layout = Packer(self._terms, matrices, solve)(confined, wanted, wanted)
        if (layout.placed - start.placed < wanted).any():
            return None
        return replace(layout, bins=layout.bins.with_rules(caps=rules.caps))


def _wanted(layout: Layout, kind: GroupKind) -> Floats:
    items = [part.item for part in kind.parts]
    return np.bincount(items, minlength=layout.bins.load.shape[1]).astype(float)


def _label(gang: PlacementGroup) -> str:
    assert gang.locality is not None
    return gang.locality.label


def _parts(gang: PlacementGroup) -> list[PlacementGroup]:
    """The sets of bundles that each need a domain of their own."""
    if gang.locality and gang.locality.strategy is Strategy.STRICT_SPREAD:
        return [replace(gang, bundles=(bundle,)) for bundle in gang.bundles]
    return [gang] if gang.bundles else []


def _narrowed(gang: PlacementGroup, rules: Selector) -> PlacementGroup:
    """`gang` with `rules` added to each selector of each bundle."""
    narrow = {
        each: Bundle(each.shape, tuple(tuple(sorted({*own, *rules})) for own in each.selectors))
        for each in set(gang.bundles)
    }
    return replace(gang, bundles=tuple(narrow[each] for each in gang.bundles))
