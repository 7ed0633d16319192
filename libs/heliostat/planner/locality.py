"""Turns a gang's locality requirement into label selectors, by choosing its *domains*.

A domain is one value of the requirement's label, such as a rack. STRICT_PACK needs all bundles in
one domain and STRICT_SPREAD each in its own. The other two strategies are only preferences.
"""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from heliostat.model.demand import Bundle, Gang, LabelRule, Selector, Strategy
from heliostat.planner.board import make_board
from heliostat.planner.census import Member, labels_of
from heliostat.planner.gangs import Packed, attempt
from heliostat.planner.market import Terms
from heliostat.planner.packing.problem import Market
from heliostat.planner.packing.rooms import Floats
from heliostat.planner.packing.solve import solve
from heliostat.planner.stages import Packer
from heliostat.planner.workload import Doubts, Workload

_STRICT = (Strategy.STRICT_PACK, Strategy.STRICT_SPREAD)


class Located(NamedTuple):
    gangs: list[Gang]
    """In the same order. One that has no domain is left with no bundles."""
    homeless: list[int]


def locate(
    terms: Terms,
    members: list[Member],
    gangs: Sequence[Gang],
    doubts: Doubts,
    market: Market,
    ordered: Floats,
) -> Located:
    """Give each gang, in order, the domains that add least to the price."""
    located = [_narrowed(g, g.locality.selector) if g.locality else g for g in gangs]
    strict = [n for n, g in enumerate(gangs) if g.locality and g.locality.strategy in _STRICT]
    if not strict:
        return Located(located, [])
    declared = [labels_of(each) for each in terms.spec.node_types.values() if each.max_workers]
    places = [*(member.labels for member in members if member.takes_work), *declared]
    # Each part of each gang, in each domain. Equal ones become one kind, and so share their work.
    trials: list[Gang] = []
    choices: dict[int, list[dict[str, int]]] = {}
    domains: dict[str, list[str]] = {}
    for number in strict:
        label = _label(gangs[number])
        if label not in domains:
            domains[label] = list(dict.fromkeys(each[label] for each in places if label in each))
        choices[number] = []
        for part in _parts(located[number]):
            choices[number].append(
                {value: len(trials) + n for n, value in enumerate(domains[label])}
            )
            trials += [_narrowed(part, (LabelRule(label, (value,)),)) for value in domains[label]]
    chooser = _Chooser(terms, members, Workload((), trials, members, doubts), market, ordered)
    homeless = []
    for number in strict:
        if (chosen := chooser.choose(choices[number])) is not None:
            bundles = tuple(bundle for trial in chosen for bundle in trials[trial].bundles)
            located[number] = replace(located[number], bundles=bundles)
        # Where no type declares the label, new nodes learn it as they start. Plan as Ray does.
        elif any(_label(gangs[number]) in labels for labels in declared):
            located[number] = replace(located[number], bundles=())
            homeless.append(number)
    return Located(located, homeless)


class _Chooser:
    def __init__(
        self, terms: Terms, members: list[Member], trials: Workload, market: Market, ordered: Floats
    ) -> None:
        self._trials = trials
        self._kind_of = {gang: n for n, kind in enumerate(trials.kinds) for gang in kind.gangs}
        board = make_board(terms.spec, members, trials, market, ordered)
        self._pack = Packer(terms, board, solve)
        self._packed = Packed(board.layout, [0] * len(trials.kinds))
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


def _label(gang: Gang) -> str:
    assert gang.locality is not None
    return gang.locality.label


def _parts(gang: Gang) -> list[Gang]:
    """The sets of bundles that each need a domain of their own."""
    if gang.locality and gang.locality.strategy is Strategy.STRICT_SPREAD:
        return [replace(gang, bundles=(bundle,)) for bundle in gang.bundles]
    return [gang] if gang.bundles else []


def _narrowed(gang: Gang, rules: Selector) -> Gang:
    """`gang` with `rules` added to each selector of each bundle."""
    narrow = {
        each: Bundle(each.shape, tuple(tuple(sorted({*own, *rules})) for own in each.selectors))
        for each in set(gang.bundles)
    }
    return replace(gang, bundles=tuple(narrow[each] for each in gang.bundles))
