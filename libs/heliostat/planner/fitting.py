"""How many of one bundle an empty node holds. Explanations need this one case at a time."""

from collections.abc import Mapping

from heliostat.model.demand import Bundle, matches
from heliostat.model.resources import DEVICE_RESOURCES, UNIT, Resources, Shape, amount_of
from heliostat.model.spec import NodeType
from heliostat.planner.census import hosts_of, labels_of

MANY = 10**18


def fit_on_type(bundle: Bundle, node_type: NodeType) -> int:
    return max(fit_on_node(bundle, kind, labels_of(node_type)) for kind, _ in hosts_of(node_type))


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
