"""Node types at the size that their nodes really have, where that is less than they declare."""

from collections.abc import Mapping
from dataclasses import replace

from heliostat.model.fleet import UndersizedType
from heliostat.model.reason import type_named
from heliostat.model.resources import Resources, describe_amount
from heliostat.model.spec import ClusterSpec


def as_observed(spec: ClusterSpec, undersized: Mapping[str, UndersizedType]) -> ClusterSpec:
    smaller = {
        name: replace(node_type, resources=undersized[name].shrink(node_type.resources))
        for name, node_type in spec.node_types.items()
        if name in undersized
    }
    return replace(spec, node_types={**spec.node_types, **smaller}) if smaller else spec


def describe_undersized(shortfall: UndersizedType) -> str:
    def amounts(resources: Resources) -> str:
        names = sorted(shortfall.declared)
        return " and ".join(describe_amount(name, resources.get(name, 0)) for name in names)

    return (
        f"{type_named(shortfall.node_type)} declares {amounts(shortfall.declared)}, but its latest "
        f"node came up with {amounts(shortfall.observed)}"
    )
