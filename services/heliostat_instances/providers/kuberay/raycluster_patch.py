"""A change as one JSON patch, which applies only to the spec that it was worked out from."""

from collections.abc import Collection
from typing import Any, NamedTuple

from heliostat.model.provider import Change
from heliostat.model.spec import ClusterSpec
from heliostat_instances.providers.kuberay.min_replicas import annotation_patch
from heliostat_instances.providers.kuberay.observation import PodCount
from heliostat_instances.providers.kuberay.raycluster import LiveCluster
from heliostat_instances.providers.kuberay.removed_groups import deleting_group, removed_groups_pods
from heliostat_instances.providers.kuberay.replica_counts import (
    Counts,
    ReplicaCounts,
    as_the_user_set,
)


class Patch(NamedTuple):
    operations: list[dict[str, Any]]
    """Empty if the RayCluster is as it should be."""
    refusals: dict[str, str]


def patch_for(
    cluster: LiveCluster,
    pod_count: PodCount,
    change: Change,
    spec: ClusterSpec,
    counts: ReplicaCounts,
) -> Patch:
    seen, pods = pod_count
    workers = {each.id: each.node_type for each in seen.instances if not each.is_head}
    changes, refusals = {}, {}
    for name, wanted in change.groups.items():
        group = cluster.groups.get(name)
        if group is None or name not in spec.node_types:
            if not (cluster.has_removed(name) and (wanted.remove or wanted.keep)):
                refusals[name] = f"the RayCluster has no valid worker group named {name!r}"
            continue
        changes[name] = wanted
        if wanted.target > max(group.most - pods[name].lingering, seen.targets[name]):
            cause = f", and {seen.delays[name]}" if pods[name].lingering else ""
            refusals[name] = f"{name} can have at most {group.most} replicas{cause}"
    # The operator would delete a pod of any group by this name, so it must be of the one meant.
    added = {k: [pod for pod in x.remove if workers.get(pod) == k] for k, x in changes.items()}
    if deleting := deleting_group(cluster):
        added.setdefault(deleting, []).extend(removed_groups_pods(cluster, seen, change))
    kept = {pod for wanted in change.groups.values() for pod in wanted.keep}
    new_counts = (
        as_the_user_set(cluster)
        if change.is_paused
        else counts.to_write(cluster, pod_count, changes)
    )
    writes: list[dict[str, Any]] = []
    minimums = {}
    for name, group in cluster.groups.items():
        replicas, least = new_counts.get(name, Counts(group.replicas, group.min_replicas))
        doomed = _names(group.doomed, added.get(name, ()), workers.keys() - kept)
        fields = (
            ("replicas", replicas, replicas != group.replicas),
            ("minReplicas", least, least != group.min_replicas),
            ("scaleStrategy", {"workersToDelete": doomed}, doomed != list(group.doomed)),
        )
        writes += (
            {"op": "add", "path": f"/spec/workerGroupSpecs/{group.index}/{key}", "value": value}
            for key, value, differs in fields
            if differs
        )
        if least != group.own_min_replicas:
            minimums[name] = group.own_min_replicas, least
    writes += annotation_patch(cluster.annotations, minimums)
    tests: list[dict[str, Any]] = [
        {"op": "test", "path": "/metadata/uid", "value": cluster.uid},
        {"op": "test", "path": "/metadata/generation", "value": cluster.generation},
    ]
    return Patch(tests + writes if writes else [], refusals)


def _names(listed: Collection[str], added: Collection[str], allowed: Collection[str]) -> list[str]:
    """A name stays until its pod has gone, or the operator would count that pod as a replica."""
    return [pod for pod in dict.fromkeys([*listed, *added]) if pod in allowed]
