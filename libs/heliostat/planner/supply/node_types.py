"""What a new node of some type has."""

from collections.abc import Mapping

from heliostat.model.resources import Resources, total
from heliostat.model.spec import NodeType

# Ray gives every node this label, with the name of its node type.
GROUP_LABEL = "ray.io/node-group"


def labels_of(node_type: NodeType) -> Mapping[str, str]:
    return {GROUP_LABEL: node_type.name, **node_type.labels}


def hosts_of(node_type: NodeType) -> list[tuple[Resources, int]]:
    """The kinds of host in one replica, each with how many there are."""
    if not node_type.first_host_resources:
        return [(node_type.resources, node_type.hosts_per_replica)]
    first = total([node_type.resources, node_type.first_host_resources])
    kinds = [(first, 1), (node_type.resources, node_type.hosts_per_replica - 1)]
    return [(resources, count) for resources, count in kinds if count]
