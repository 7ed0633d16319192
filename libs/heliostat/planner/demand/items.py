"""Ray's demand as packing items. Equal things share an item, so counts cost nothing."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import Bundle, DemandKey, PlacementGroup, Request, Selector, Strategy
from heliostat.model.resources import DEVICE_RESOURCES, UNIT, belongs_to_group, to_shape, total
from heliostat.planner.packing.bins import Floats, Ints

MAX_JOINT_SELECTORS = 16

Avoided = Mapping[DemandKey, frozenset[str]]
"""For demand that stays pending although it seems to fit, the nodes that are no room for it."""

_NOBODY: frozenset[str] = frozenset()


class Item(NamedTuple):
    """Something that goes on one node."""

    bundle: Bundle
    spread: int = -1
    """For a STRICT_SPREAD bundle, the group of items that its gang keeps apart."""
    avoid: frozenset[str] = _NOBODY
    """Nodes that cannot take it, whatever room they show."""


class GroupPart(NamedTuple):
    """One item of a gang, and the indexes of the bundles that it stands for."""

    item: int
    bundles: tuple[int, ...]


@dataclass
class GroupKind:
    """Gangs that are alike. Any of them can take another's place."""

    parts: list[GroupPart]
    spread: int
    gangs: list[int] = field(default_factory=list)

    @property
    def needs(self) -> Counter[int]:
        """How many of each item one gang takes."""
        return Counter(part.item for part in self.parts)


class DemandItems:
    def __init__(
        self,
        requests: Sequence[Request],
        gangs: Sequence[PlacementGroup],
        nodes: Sequence[ClusterNode],
        avoided: Avoided,
    ) -> None:
        self.requests = requests
        self.gangs = gangs
        self.items: list[Item] = []
        self.kinds: list[GroupKind] = []
        self.spread_groups = 0
        self.request_items: dict[int, int] = {}
        """The item of each request that a new node could help."""
        self._numbers: dict[Item, int] = {}
        for index, (bundle, copies) in enumerate(requests):
            # Only its placement group can supply such a resource, and the gang stands for that.
            if copies and not any(belongs_to_group(name) for name, _ in bundle.shape):
                self.request_items[index] = self._number(
                    Item(bundle, avoid=avoided.get(bundle, _NOBODY))
                )
        self._add_gangs(nodes, avoided)

    def requested(self) -> Floats:
        """[item]: how many the requests want."""
        counts = np.zeros(len(self.items))
        for index, item in self.request_items.items():
            counts[item] += self.requests[index].copies
        return counts

    @cached_property
    def uses(self) -> tuple[Ints, Ints, Ints]:
        """Three columns: a kind, one of its items, and how many of that item one gang takes."""
        rows = [(n, *use) for n, kind in enumerate(self.kinds) for use in kind.needs.items()]
        kinds, items, counts = np.array(rows, dtype=np.intp).reshape(-1, 3).T
        return kinds, items, counts

    def needs(self, admitted: Sequence[int]) -> Floats:
        """[item]: how many it takes to place `admitted[kind]` gangs of each kind."""
        kinds, items, counts = self.uses
        return np.bincount(items, np.array(admitted)[kinds] * counts, len(self.items)).astype(float)

    def quotas(self, admitted: Sequence[int]) -> Floats:
        """[group]: one node can hold one bundle of each admitted gang of a STRICT_SPREAD kind."""
        pairs = zip(self.kinds, admitted, strict=True)
        return np.array([gangs for kind, gangs in pairs if kind.spread >= 0], dtype=float)

    def _number(self, item: Item) -> int:
        number = self._numbers.setdefault(item, len(self.items))
        if number == len(self.items):
            self.items.append(item)
        return number

    def _add_gangs(self, nodes: Sequence[ClusterNode], avoided: Avoided) -> None:
        holders = _holders(self.gangs, nodes)
        kinds: dict[object, GroupKind] = {}
        for index, gang in enumerate(self.gangs):
            if not gang.bundles:
                continue
            avoid = holders.get(gang.marker, _NOBODY) | avoided.get(gang.id, _NOBODY)
            key = gang.strategy, gang.bundles, gang.locality, avoid
            if key not in kinds:
                kinds[key] = self._kind(gang, avoid)
            kinds[key].gangs.append(index)
        self.kinds = list(kinds.values())

    def _kind(self, gang: PlacementGroup, avoid: frozenset[str]) -> GroupKind:
        if gang.strategy is Strategy.STRICT_PACK:
            item = self._number(Item(on_one_node(gang.bundles), avoid=avoid))
            return GroupKind([GroupPart(item, tuple(range(len(gang.bundles))))], -1)
        # PACK and SPREAD are only preferences, so their bundles may go anywhere.
        spread = -1
        if gang.strategy is Strategy.STRICT_SPREAD:
            spread, self.spread_groups = self.spread_groups, self.spread_groups + 1
        items = (self._number(Item(bundle, spread, avoid)) for bundle in gang.bundles)
        return GroupKind([GroupPart(item, (index,)) for index, item in enumerate(items)], spread)


def _holders(
    gangs: Iterable[PlacementGroup], nodes: Iterable[ClusterNode]
) -> dict[str, frozenset[str]]:
    """For each STRICT_SPREAD gang that lost only some bundles, the nodes that hold the rest."""
    markers = {gang.marker for gang in gangs if gang.strategy is Strategy.STRICT_SPREAD}
    holders: dict[str, set[str]] = {}
    for node in nodes if markers else ():
        for marker in markers.intersection(node.labels):
            holders.setdefault(marker, set()).add(node.id)
    return {marker: frozenset(ids) for marker, ids in holders.items()}


def on_one_node(bundles: Sequence[Bundle]) -> Bundle:
    """One bundle that stands for several on the same node."""
    amounts = total(dict(bundle.shape) for bundle in bundles)
    for name in DEVICE_RESOURCES.intersection(amounts):
        amounts[name] = on_devices([dict(bundle.shape).get(name, 0) for bundle in bundles])
    choices = product(*dict.fromkeys(bundle.selectors for bundle in bundles))
    selectors: list[Selector] = [
        tuple(sorted({rule for selector in choice for rule in selector}))
        for choice in islice(choices, MAX_JOINT_SELECTORS)
    ]
    return Bundle(to_shape(amounts), tuple(selectors))


def on_devices(amounts: list[int]) -> int:
    """The amount that covers these when no fraction may straddle two devices."""
    devices: list[int] = []
    for share in sorted((amount % UNIT for amount in amounts if amount % UNIT), reverse=True):
        fitting = [used for used in devices if used + share <= UNIT]
        if fitting:
            devices[devices.index(max(fitting))] += share
        else:
            devices.append(share)
    whole = sum(amount // UNIT for amount in amounts) + max(len(devices) - 1, 0)
    return whole * UNIT + min(devices, default=0)
