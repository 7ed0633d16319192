"""How many of one bundle an empty node holds, for questions that need no packing."""

from collections.abc import Iterable, Mapping

from heliostat.model.accelerators import detected_as
from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import Bundle, matches
from heliostat.model.resources import (
    ACCELERATOR_LABEL,
    ACCELERATOR_PREFIX,
    BYTE_RESOURCES,
    DEVICE_RESOURCES,
    UNIT,
    Resources,
    Shape,
    amount_of,
)
from heliostat.model.spec import NodeType
from heliostat.planner.supply.node_types import hosts_of, labels_of

MANY = 10**18


def could_hold_any(node: ClusterNode, bundles: Iterable[Bundle]) -> bool:
    """Once the node is empty."""
    return any(fit_on_node(each, node.total, node.labels) for each in bundles)


def fit_on_type(bundle: Bundle, node_type: NodeType) -> int:
    count = fit_by_size(bundle.shape, hosts_of(node_type)[0][0])
    is_allowed = count and any(matches(each, labels_of(node_type)) for each in bundle.selectors)
    return count if is_allowed else 0


def fit_on_node(bundle: Bundle, resources: Resources, labels: Mapping[str, str]) -> int:
    count = fit_by_size(bundle.shape, resources)
    return count if count and any(matches(each, labels) for each in bundle.selectors) else 0


def fit_by_size(shape: Shape, resources: Resources) -> int:
    count = MANY
    for name, units in shape:
        had = amount_of(resources, name)
        if name in DEVICE_RESOURCES and units < UNIT:
            count = min(count, had // UNIT * (UNIT // units) + had % UNIT // units)
        else:
            count = min(count, had // units)
    return count


def undeclared(bundle: Bundle, node_type: NodeType) -> str | None:
    """What the type would have to declare to hold `bundle`, if its nodes may well have that.

    Ray finds out a node's memory and accelerator, and sets some labels, when the node starts.
    """
    if fit_on_type(bundle, node_type):
        return None
    labels = labels_of(node_type)
    hardware = node_type.hardware
    possible = (
        labels.get(ACCELERATOR_LABEL),
        *hardware.likely_models,
        *map(detected_as, hardware.models),
    )
    detected = BYTE_RESOURCES | {f"{ACCELERATOR_PREFIX}{name}" for name in possible}
    unknown = [
        name for name, _ in bundle.shape if name in detected and name not in node_type.resources
    ]
    keys = {rule.key for selector in bundle.selectors for rule in selector}
    unknown_keys = sorted(key for key in keys if key.startswith("ray.io/") and key not in labels)
    known = Bundle(
        tuple(pair for pair in bundle.shape if pair[0] not in unknown),
        tuple(tuple(r for r in rules if r.key not in unknown_keys) for rules in bundle.selectors),
    )
    if not fit_on_type(known, node_type):
        return None
    return f"{unknown[0]} in its resources" if unknown else f"{unknown_keys[0]} in its labels"
