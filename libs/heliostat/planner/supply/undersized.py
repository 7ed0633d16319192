"""Node types at the size that their nodes really have, where that is less than they declare."""

from collections.abc import Mapping
from dataclasses import replace

from heliostat.model.fleet import Fleet, UndersizedType
from heliostat.model.resources import Resources, describe_amount
from heliostat.model.spec import ClusterSpec


def as_observed(
    spec: ClusterSpec, fleet: Fleet, shortfalls: Mapping[str, UndersizedType]
) -> tuple[ClusterSpec, Fleet]:
    """Hosts that are on their way are expected to be as small."""
    if not shortfalls:
        return spec, fleet

    def shrunk(resources: Resources, node_type: str) -> Resources:
        shortfall = shortfalls[node_type]
        sound = {name: n for name, n in resources.items() if name not in shortfall.declared}
        return sound | dict(shortfall.observed)

    node_types = {
        name: replace(each, resources=shrunk(each.resources, name)) if name in shortfalls else each
        for name, each in spec.node_types.items()
    }
    instances = {
        key: replace(each, resources=shrunk(each.resources, each.node_type))
        if each.resources and each.node_type in shortfalls
        else each
        for key, each in fleet.instances.items()
    }
    return replace(spec, node_types=node_types), replace(fleet, instances=instances)


def describe_undersized(shortfall: UndersizedType) -> str:
    def amounts(resources: Resources) -> str:
        names = sorted(shortfall.declared)
        return " and ".join(describe_amount(name, resources.get(name, 0)) for name in names)

    return (
        f"{shortfall.node_type} declares {amounts(shortfall.declared)}, but its latest node came "
        f"up with {amounts(shortfall.observed)}"
    )
