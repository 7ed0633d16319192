"""What each node type costs an hour: the policy's price, or else an estimate from its resources."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from heliostat.model.resources import (
    ACCELERATOR_LABEL,
    ACCELERATOR_PREFIX,
    DEVICE_RESOURCES,
    UNIT,
    Resources,
    is_rays_own,
)
from heliostat.model.spec import ClusterSpec, NodeType

# Rough on-demand prices in dollars an hour. They only have to put node types in a sensible order.
PER_CPU = 0.035
PER_GIB = 0.005
PER_DEVICE = 1.0
# For each other resource, whatever its amount, so that a plainer type wins over a special one.
PER_EXTRA = 0.002
# Forgives rounding when prices are added up against a cap.
PRICE_SLACK = 1e-9


@dataclass(frozen=True, slots=True)
class Prices:
    per_host: Mapping[str, float]
    estimated: frozenset[str]
    """The types that may be launched and have no price in the policy."""
    scale: float
    """Brings estimates to the level, and so the currency, of the prices that are given."""

    def of(self, node_type: str, resources: Resources) -> float:
        """`resources` is only used for a type that the config does not have."""
        known = self.per_host.get(node_type)
        return _estimate(resources) * self.scale if known is None else known


def prices_of(spec: ClusterSpec) -> Prices:
    types = spec.node_types
    guesses = {name: _estimate(each.resources) for name, each in types.items()}
    given = {name: t.price_per_hour for name, t in types.items() if t.price_per_hour is not None}
    workers = [name for name, each in types.items() if each.max_workers]
    ratios = [given[name] / guesses[name] for name in workers if given.get(name)]
    scale = statistics.median(ratios) if ratios else 1.0
    per_host = {name: given.get(name, guess * scale) for name, guess in guesses.items()}
    return Prices(per_host, frozenset(workers) - given.keys(), scale)


def is_plain(node_type: NodeType) -> bool:
    """It may be launched, and has no accelerator of any kind."""
    has_accelerator = ACCELERATOR_LABEL in node_type.labels or any(
        name in DEVICE_RESOURCES or name.startswith(ACCELERATOR_PREFIX)
        for name in node_type.resources
    )
    return node_type.max_workers > 0 and not has_accelerator


def _estimate(resources: Resources) -> float:
    price = 0.0
    for name, units in sorted(resources.items()):
        if name == "CPU":
            price += PER_CPU * units / UNIT
        elif name == "memory":
            price += PER_GIB * units / UNIT / 2**30
        elif name in DEVICE_RESOURCES:
            price += PER_DEVICE * units / UNIT
        elif not is_rays_own(name):
            price += PER_EXTRA
    return price or PER_EXTRA
