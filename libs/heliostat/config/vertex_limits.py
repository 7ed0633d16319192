"""What Vertex AI makes of a launcher file's limits, for a running, planned or simulated cluster."""

from dataclasses import replace

from heliostat.model.spec import ClusterSpec
from heliostat.providers import VERTEX_PROVIDER


def with_vertex_limits(spec: ClusterSpec) -> ClusterSpec:
    """The spec of any other provider is returned as it is."""
    if spec.provider_type != VERTEX_PROVIDER:
        return spec
    node_types = {}
    for name, node_type in spec.node_types.items():
        # Only the head's pool can have no workers.
        least = max(node_type.min_workers, int(name != spec.head_node_type))
        most = max(node_type.max_workers, least)
        node_types[name] = replace(node_type, min_workers=least, max_workers=most)
    # A resize takes many minutes and cannot be withdrawn. If there is no capacity, it fails.
    patience_s = max(spec.policy.capacity_deadline_s or 0, spec.policy.start_timeout_s)
    return replace(
        spec,
        node_types=node_types,
        max_workers=max(spec.max_workers, sum(each.min_workers for each in node_types.values())),
        policy=replace(spec.policy, capacity_deadline_s=patience_s, over_maximum_deadline_s=None),
    )
