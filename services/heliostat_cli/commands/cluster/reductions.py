"""Finds the parts of an update that can remove machines, so that the user can be asked first."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from heliostat.api.clusters.v1.clusters_pb2 import Cluster
from heliostat.api.clusters.v1.vertex_pb2 import VertexCluster
from heliostat.config.loading import parse_config
from heliostat.model.reason import counted, duration
from heliostat.model.spec import ClusterSpec
from heliostat.words.text import plain


def question_about(current: Cluster, request: Mapping[str, Any]) -> str | None:
    """None if the update lowers nothing. `request` is what its dry run would send the provider."""
    if current.HasField("vertex"):
        lowered = [*_lower_counts(current.vertex, request)]
        effect = "Vertex AI chooses which nodes go, and ends any work that runs on them."
    else:
        new = parse_config(request["config"], "config").spec
        lowered = [*_lower_limits(current.process.config, new)]
        effect = "Idle nodes can be removed at once. Busy nodes stay until their work has ended."
        if (deadline_s := new.policy.over_maximum_deadline_s) is not None:
            after = duration(deadline_s)
            effect = f"Busy nodes beyond a maximum are ended with their work after {after}."
    if not lowered:
        return None
    lines = ["In this update:", *(f"  {each}" for each in lowered), effect]
    return "\n".join(map(plain, [*lines, f"Update {current.ref.name}?"]))


def _lower_counts(current: VertexCluster, request: Mapping[str, Any]) -> Iterator[str]:
    pools = request["persistent_resource"]["resource_pools"]
    replicas = {pool.get("id", ""): int(pool.get("replica_count", 0)) for pool in pools}
    replicas[current.head_node_type.pool_id] -= 1
    for workers in current.worker_node_types:
        before, after = workers.node_count, replicas[workers.pool_id]
        if after < before and not workers.HasField("autoscaling_spec"):
            yield f"{workers.pool_id} goes from {before} to {counted(after, 'worker')}"


def _lower_limits(config: str, new: ClusterSpec) -> Iterator[str]:
    if not config:
        yield "the cluster's present config cannot be read, so the new limits may be lower"
        return
    old = parse_config(config, "config").spec
    if new.max_workers < old.max_workers:
        yield f"the cluster's max_workers goes from {old.max_workers} to {new.max_workers}"
    for name, node_type in old.node_types.items():
        if name not in new.node_types:
            yield f"the node type {name} is removed"
            continue
        for limit in ("min_workers", "max_workers"):
            before, after = getattr(node_type, limit), getattr(new.node_types[name], limit)
            if after < before:
                yield f"{limit} of {name} goes from {before} to {after}"
    if _spare_copies(old) - _spare_copies(new):
        yield "the policy keeps less spare capacity"
    old_s, new_s = (each.policy.over_maximum_deadline_s for each in (old, new))
    if new_s is not None and (old_s is None or new_s < old_s):
        yield f"over_maximum_deadline_s is {'set' if old_s is None else 'shortened'}"


def _spare_copies(spec: ClusterSpec) -> Counter[object]:
    copies: Counter[object] = Counter()
    for spare in spec.policy.spare:
        bundle, count = spare.request
        copies[bundle, spare.schedule] += count
    return copies
