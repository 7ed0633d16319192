"""Turns a gang's locality requirement into label selectors, by choosing its *domains*.

A domain is one value of the requirement's label, such as a rack. STRICT_PACK needs all bundles in
one domain and STRICT_SPREAD each in its own. The other two strategies are only preferences.
"""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import Bundle, LabelRule, PlacementGroup, Selector, Strategy
from heliostat.planner.demand.items import Avoided, DemandItems
from heliostat.planner.packing.bins import Floats
from heliostat.planner.packing.problem import Offers
from heliostat.planner.packing.solve import solve
from heliostat.planner.scale_up.matrices import Matrices, make_matrices
from heliostat.planner.scale_up.placement_groups import Pack, Packed, attempt
from heliostat.planner.scale_up.preferences import Packer
from heliostat.planner.supply.node_types import labels_of
from heliostat.planner.supply.offers import PurchaseLimits

_STRICT = (Strategy.STRICT_PACK, Strategy.STRICT_SPREAD)


class Located(NamedTuple):
    gangs: list[PlacementGroup]
    """In the same order. One that has no domain is left with no bundles."""
    homeless: list[int]


def locate(
    terms: PurchaseLimits,
    members: list[ClusterNode],
    gangs: Sequence[PlacementGroup],
    doubts: Avoided,
    market: Offers,
    ordered: Floats,
) -> Located:
    """Give each gang, in order, the domains that add least to the price."""
    located = [_narrowed(g, g.locality.selector) if g.locality else g for g in gangs]
    strict = [n for n, g in enumerate(gangs) if g.locality and g.locality.strategy in _STRICT]
    if not strict:
        return Located(located, [])
    declared = [labels_of(each) for each in terms.spec.node_types.values() if each.max_workers]
    places = [*(member.labels for member in members if member.takes_work), *declared]
    domains = {
        label: list(dict.fromkeys(each[label] for each in places if label in each))
        for label in {_label(gangs[number]) for number in strict}
    }
    # The other gangs, and then each part of each of these in each domain. Equal ones become one
    # kind, and so share their work.
    trials = [
        gang for gang in located if not gang.locality or gang.locality.strategy not in _STRICT
    ]
    others = len(trials)
    choices: dict[int, list[dict[str, int]]] = {}
    for number in strict:
        label, choices[number] = _label(gangs[number]), []
        values = _open_to(gangs[number], domains[label], members)
        for part in _parts(located[number]):
            choices[number].append({value: len(trials) + n for n, value in enumerate(values)})
            trials += [_narrowed(part, (LabelRule(label, (value,)),)) for value in values]
    workload = DemandItems((), trials, members, doubts)
    matrices = make_matrices(terms.spec, members, workload, market, ordered)

    def choose(order: list[int]) -> dict[int, list[int] | None]:
        chooser = _Chooser(matrices, Packer(terms, matrices, solve), workload, others)
        return {number: chooser.choose(choices[number]) for number in order}

    chosen = choose(strict)
    if any(chosen.values()) and not all(chosen.values()):
        # A gang that had a choice may have taken the only domain of one that had none.
        again = choose(sorted(strict, key=lambda number: chosen[number] is not None))
        chosen = again if all(again[number] for number in strict if chosen[number]) else chosen
    homeless = []
    for number in strict:
        if (parts := chosen[number]) is not None:
            bundles = tuple(bundle for trial in parts for bundle in trials[trial].bundles)
            located[number] = replace(located[number], bundles=bundles)
        # Where no type declares the label, new nodes learn it as they start. Plan as Ray does.
        elif any(_label(gangs[number]) in labels for labels in declared):
            located[number] = replace(located[number], bundles=())
            homeless.append(number)
    return Located(located, homeless)


def _open_to(gang: PlacementGroup, domains: list[str], members: list[ClusterNode]) -> list[str]:
    """A gang that has lost only some bundles must stay in its domain, or keep out of them."""
    label, marker = _label(gang), gang.marker
    held = {member.labels.get(label) for member in members if marker in member.labels}
    stays = gang.locality is not None and gang.locality.strategy is Strategy.STRICT_PACK
    return [each for each in domains if (each in held) == stays] if held else domains


class _Chooser:
    def __init__(self, matrices: Matrices, pack: Pack, trials: DemandItems, others: int) -> None:
        """The first `others` gangs of `trials` have no choice to make, so they get room first."""
        self._trials = trials
        self._pack = pack
        self._kind_of = {gang: n for n, kind in enumerate(trials.kinds) for gang in kind.gangs}
        admitted = [sum(gang < others for gang in kind.gangs) for kind in trials.kinds]
        layout = attempt(matrices.layout, trials, admitted, pack)
        self._packed = (
            Packed(layout, admitted) if layout else Packed(matrices.layout, [0] * len(admitted))
        )
        # What each kind cost when it was last tried. Trying the cheapest first saves most trials.
        self._costs = dict.fromkeys(range(len(trials.kinds)), 0.0)

    def choose(self, parts: list[dict[str, int]]) -> list[int] | None:
        """One trial for each part, each in a domain of its own, and reserve their room."""
        packed, costs = self._packed, dict(self._costs)
        chosen: dict[int, tuple[str, int]] = {}
        # The part with the fewest usable domains chooses first.
        order = range(len(parts))
        for part in (
            sorted(order, key=lambda n: self._usable(parts[n])) if len(parts) > 1 else order
        ):
            taken = {domain for domain, _ in chosen.values()}
            found = self._cheapest(
                packed, {d: t for d, t in parts[part].items() if d not in taken}, costs
            )
            if found is None:
                if not chosen:
                    self._costs = costs
                return None
            packed, domain = found
            chosen[part] = domain, parts[part][domain]
        self._packed, self._costs = packed, costs
        return [trial for _, (_, trial) in sorted(chosen.items())]

    def _usable(self, options: dict[str, int]) -> int:
        kinds = [self._kind_of[trial] for trial in options.values()]
        return sum(self._add(self._packed, kind) is not None for kind in kinds)

    def _cheapest(
        self, start: Packed, options: dict[str, int], costs: dict[int, float]
    ) -> tuple[Packed, str] | None:
        kinds = [(domain, self._kind_of[trial]) for domain, trial in options.items()]
        queue = [(costs[kind], n) for n, (_, kind) in enumerate(kinds) if costs[kind] < np.inf]
        heapq.heapify(queue)
        tried: dict[int, Packed] = {}
        while queue:
            _, n = heapq.heappop(queue)
            domain, kind = kinds[n]
            if n in tried:
                # What was just bought there may have room for the next.
                costs[kind] = 0.0
                return tried[n], domain
            costs[kind] = np.inf
            if (packed := self._add(start, kind)) is not None:
                extra = packed.layout.bought - start.layout.bought
                costs[kind], tried[n] = float(extra @ start.layout.market.cost), packed
                heapq.heappush(queue, (costs[kind], n))
        return None

    def _add(self, start: Packed, kind: int) -> Packed | None:
        admitted = [count + (number == kind) for number, count in enumerate(start.admitted)]
        layout = attempt(start.layout, self._trials, admitted, self._pack)
        return None if layout is None else Packed(layout, admitted)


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
