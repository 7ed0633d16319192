"""Splits a node's price over its resources, as the OpenCost specification asks.

The CPUs, the memory and the accelerators share the price in the proportions of the rate card. Work
pays for the part of each that it holds.

Few Ray programs ask for memory, and all use it. So work counts as holding the same part of a node's
memory as of its CPUs, unless it asks for more. Otherwise a third of a full CPU node would be idle.
"""

from collections.abc import Mapping
from typing import NamedTuple

from heliostat.model.prices import Prices, host_and_accelerator_prices
from heliostat.model.resources import DEVICE_RESOURCES, Resources, size_of
from heliostat.model.snapshot import Node
from heliostat.model.spec import ClusterSpec, NodeType


class PriceSplit(NamedTuple):
    total: Resources
    """What the node has."""
    shares: Mapping[str, float]
    """By resource: its part of the node's price. They add up to 1, unless the node has nothing."""

    def free_on(self, node: Node) -> tuple[int, ...]:
        """What is free of each resource that has a price. It is quick to make and to compare."""
        free = node.available
        return tuple([free.get(name, 0) for name in self.shares])

    def held(self, free: tuple[int, ...]) -> dict[str, int]:
        """What is held on a node for which `free_on` returned `free`."""
        pairs = zip(self.shares, free, strict=True)
        return {name: max(self.total.get(name, 0) - units, 0) for name, units in pairs}

    def parts(self, held: Resources) -> dict[str, float]:
        """For each resource that has a price: the part of it that `held` is, from 0 to 1."""
        total = self.total
        parts = {
            name: min(held.get(name, 0) / total[name], 1.0) if total.get(name) else 0.0
            for name in self.shares
        }
        if "memory" in parts:
            # On a node that offers Ray no CPUs, the memory goes with the accelerators.
            parts["memory"] = max(parts["memory"], parts.get("CPU", max(parts.values())))
        return parts

    def share_of(self, held: Resources) -> float:
        """The part of the node's price that pays for `held`, from 0 to 1."""
        return sum(self.shares[name] * part for name, part in self.parts(held).items())


def split_price(spec: ClusterSpec, prices: Prices, node_type: str, total: Resources) -> PriceSplit:
    """`total` is what one node of the type reports to Ray."""
    size = dict(size_of(total))
    known = spec.node_types.get(node_type)
    hardware = known if known and not known.resize else NodeType(node_type, size, 0)
    cpus, memory, accelerators = host_and_accelerator_prices(hardware, size, prices)
    devices = sorted(DEVICE_RESOURCES.intersection(size))
    weights = {name: accelerators / len(devices) for name in devices}
    if "CPU" in size:
        weights["CPU"] = cpus
    if weights:
        weights["memory"] = memory
    if not (whole := sum(weights.values())):
        # Nothing on the node has a rate, as when it has only custom resources.
        names = [name for name in weights or size if name != "memory"] or list(size)
        return PriceSplit(size, {name: 1 / len(names) for name in names})
    return PriceSplit(size, {name: each / whole for name, each in weights.items()})
