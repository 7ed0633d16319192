"""What each node type costs an hour: the policy's price, or else an estimate from its resources."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from heliostat.model.resources import DEVICE_RESOURCES, UNIT
from heliostat.model.spec import ClusterSpec, NodeType

# Rough on-demand prices in dollars an hour. They only have to put node types in a sensible order.
PER_CPU = 0.035
PER_GIB = 0.005
PER_DEVICE = 1.0
# For each other resource, whatever its amount, so that a plainer type wins over a special one.
PER_EXTRA = 0.002


@dataclass(frozen=True, slots=True)
class Prices:
    per_host: Mapping[str, float]
    estimated: frozenset[str]
    """The types that may be launched and have no price in the policy."""


def prices_of(spec: ClusterSpec) -> Prices:
    guesses = {name: _estimate(node_type) for name, node_type in spec.node_types.items()}
    given = {
        n: t.price_per_hour for n, t in spec.node_types.items() if t.price_per_hour is not None
    }
    workers = [name for name, node_type in spec.node_types.items() if node_type.max_workers]
    # Where some prices are given, the estimates follow their scale and so their currency.
    ratios = [given[name] / guesses[name] for name in workers if given.get(name)]
    scale = statistics.median(ratios) if ratios else 1.0
    per_host = {name: given.get(name, guess * scale) for name, guess in guesses.items()}
    return Prices(per_host, frozenset(workers) - given.keys())


def _estimate(node_type: NodeType) -> float:
    price = 0.0
    for name, units in node_type.resources.items():
        if name == "CPU":
            price += PER_CPU * units / UNIT
        elif name == "memory":
            price += PER_GIB * units / UNIT / 2**30
        elif name in DEVICE_RESOURCES:
            price += PER_DEVICE * units / UNIT
        elif name != "object_store_memory":
            price += PER_EXTRA
    return price or PER_EXTRA
