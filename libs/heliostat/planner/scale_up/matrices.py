"""Turns nodes, node types and demand into the arrays that packing works on."""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import LabelRule
from heliostat.model.resources import DEVICE_RESOURCES, UNIT, Resources, amount_of
from heliostat.model.spec import ClusterSpec
from heliostat.planner.demand.items import DemandItems, Item
from heliostat.planner.packing.bins import PLENTY, Bins, Floats, Ints, Mask, Rules
from heliostat.planner.packing.layout import Layout
from heliostat.planner.packing.problem import Offers
from heliostat.planner.supply.node_types import hosts_of, labels_of

# Where fractions are asked for, devices beyond this many on one node go unused.
MAX_DEVICES = 256
# Doubles are exact well beyond this. Larger amounts are rounded, on the safe side.
_MAX_EXACT = 2**48
# Up to this many, looking each up in a node's resources is quicker than going through those.
_FEW_NAMES = 16
_ALWAYS_DIMENSIONS = DEVICE_RESOURCES | {"CPU", "memory"}


class NodeClass(NamedTuple):
    """Nodes that are alike for this workload, or else one kind of host that can be launched."""

    resources: Resources
    labels: Mapping[str, str]
    nodes: list[ClusterNode]
    offer: int = -1
    per_replica: int = 0


@dataclass(frozen=True)
class Matrices:
    origins: list[NodeClass]
    layout: Layout
    choice: Floats
    """[origin, item]: which of the item's selectors is the first to match, or infinity."""


def make_matrices(
    spec: ClusterSpec,
    nodes: Sequence[ClusterNode],
    workload: DemandItems,
    offers: Offers,
    *,
    by_total: bool = False,
    labels: Collection[str] = (),
) -> Matrices:
    """`by_total` ignores what is in use.

    Nodes that differ in one of `labels` are kept apart, even if no selector names it.
    """
    items = workload.items
    shapes = [dict(item.bundle.shape) for item in items]
    users = Counter(name for shape in shapes for name in shape)
    origins = _alike(nodes, items, frozenset(users), by_total, labels)
    for offer, node_type in enumerate(spec.node_types.values()):
        declared = labels_of(node_type)
        origins += [NodeClass(each, declared, [], offer, n) for each, n in hosts_of(node_type)]
    choice = _choices(origins, items)
    caps = np.where(np.isfinite(choice), PLENTY, 0)
    # A resource that one item alone takes is a cap on that item, which is cheaper to apply.
    names = sorted(name for name, count in users.items() if count > 1 or name in _ALWAYS_DIMENSIONS)
    for column, shape in enumerate(shapes):
        for name in shape.keys() - names:
            held = [amount_of(origin.resources, name) // shape[name] for origin in origins]
            caps[:, column] = np.minimum(caps[:, column], held)
    sizes, free = np.zeros((len(items), len(names))), np.zeros((len(origins), len(names)))
    for column, name in enumerate(names):
        asked = [shape.get(name, 0) for shape in shapes]
        had = [amount_of(origin.resources, name) for origin in origins]
        step = math.gcd(*asked)
        step *= max(1, max(asked + had) // step // _MAX_EXACT)
        sizes[:, column] = [-(-amount // step) for amount in asked]
        free[:, column] = [amount // step for amount in had]
    shared = [n for n in names if n in DEVICE_RESOURCES and any(s.get(n, 0) % UNIT for s in shapes)]
    taken = np.array([[shape.get(name, 0) for shape in shapes] for name in shared], dtype=float)
    whole, share = np.divmod(taken.reshape(len(shared), len(items)), UNIT)
    spread = np.array([item.spread for item in items], dtype=np.intp)
    quotas = np.zeros((len(origins), workload.spread_groups))
    bins = Bins(
        Rules(sizes, caps, spread, quotas, whole, share),
        origin=np.arange(len(origins)),
        free=free,
        devices=_devices(origins, shared),
        load=np.zeros_like(caps),
    )
    numbers = np.array([origin.offer for origin in origins], dtype=np.intp)
    per_replica = np.array([origin.per_replica for origin in origins], dtype=float)
    copies = np.array([len(origin.nodes) for origin in origins], dtype=float)
    layout = Layout(bins, copies, numbers, per_replica, offers, np.zeros_like(offers.price))
    return Matrices(origins, layout, choice)


def _alike(
    nodes: Sequence[ClusterNode],
    items: Sequence[Item],
    names: frozenset[str],
    by_total: bool,
    labels: Collection[str],
) -> list[NodeClass]:
    selectors = {selector for item in items for selector in item.bundle.selectors}
    keys = sorted({rule.key for selector in selectors for rule in selector}.union(labels))
    avoided = list({item.avoid for item in items if item.avoid})
    origins: dict[Hashable, NodeClass] = {}
    are_few = len(names) <= _FEW_NAMES
    for node in nodes:
        if node.node is None and not node.on_the_way:
            continue
        resources = node.total if by_total else node.free
        key = (
            tuple(map(resources.get, names))
            if are_few
            else frozenset([pair for pair in resources.items() if pair[0] in names]),
            # Kept apart so that the order of preference between these holds.
            node.on_the_way,
            node.idle_since_s is not None and node.node_type,
            tuple(map(node.labels.get, keys)) if keys else None,
            tuple([node.id in ids for ids in avoided]) if avoided else None,
        )
        origin = origins.get(key)
        if origin is None:
            origins[key] = NodeClass(resources, node.labels, [node])
        else:
            origin.nodes.append(node)
    return list(origins.values())


def _choices(origins: Sequence[NodeClass], items: Sequence[Item]) -> Floats:
    @cache
    def values_of(key: str) -> tuple[dict[str | None, int], Ints]:
        """A number for each value of the label, and each origin's number."""
        numbers: dict[str | None, int] = {}
        by_origin = [numbers.setdefault(o.labels.get(key), len(numbers)) for o in origins]
        return numbers, np.array(by_origin, dtype=np.intp)

    @cache
    def holds(rule: LabelRule) -> Mask:
        numbers, by_origin = values_of(rule.key)
        return np.isin(by_origin, [numbers.get(v, -1) for v in rule.values], invert=rule.negated)

    choice, everywhere = np.zeros((len(origins), len(items))), np.ones(len(origins), dtype=bool)
    for column, item in enumerate(items):
        if item.bundle.selectors[0]:
            choice[:, column] = np.inf
            for number, selector in reversed(list(enumerate(item.bundle.selectors))):
                choice[np.all([everywhere, *map(holds, selector)], axis=0), column] = number
        if item.avoid:
            avoided = [bool(o.nodes) and o.nodes[0].id in item.avoid for o in origins]
            choice[avoided, column] = np.inf
    return choice


def _devices(origins: Sequence[NodeClass], kinds: Sequence[str]) -> Floats:
    """Ray reports only a sum, so take it as whole devices and at most one that is partly used."""
    free = np.array([[o.resources.get(name, 0) for name in kinds] for o in origins], dtype=float)
    free = free.reshape(len(origins), len(kinds), 1)
    count = min(math.ceil(free.max(initial=0) / UNIT), MAX_DEVICES)
    devices: Floats = np.clip(free - UNIT * np.arange(count), 0, UNIT)
    return devices
