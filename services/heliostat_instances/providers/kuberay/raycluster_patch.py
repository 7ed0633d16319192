"""A change as one JSON patch, which applies only to the spec that it was worked out from."""

from collections.abc import Collection
from typing import Any, NamedTuple

from heliostat.model.provider import Change
from heliostat.model.spec import ClusterSpec
from heliostat_instances.providers.kuberay.observation import PodCount
from heliostat_instances.providers.kuberay.raycluster import LiveCluster


class Patch(NamedTuple):
    operations: list[dict[str, Any]]
    """Empty if the RayCluster is as it should be."""
    refusals: dict[str, str]


def patch_for(
    cluster: LiveCluster, pod_count: PodCount, change: Change, spec: ClusterSpec
) -> Patch:
    seen, lingering = pod_count
    workers = {each.id: each.node_type for each in seen.instances if not each.is_head}
    writes: list[dict[str, Any]] = []
    refusals = {}
    for name, wanted in change.groups.items():
        group = cluster.groups.get(name)
        if group is None or name not in spec.node_types:
            refusals[name] = f"the RayCluster has no sound worker group named {name!r}"
            continue
        if wanted.target > max(group.most - lingering[name], seen.targets[name]):
            cause = f", and {seen.delays[name]}" if lingering[name] else ""
            refusals[name] = f"{name} can have at most {group.most} replicas{cause}"
        path = f"/spec/workerGroupSpecs/{group.index}"
        if (replicas := group.clamped(wanted.target + lingering[name])) != group.replicas:
            writes.append({"op": "add", "path": f"{path}/replicas", "value": replicas})
        # The operator would delete a pod of any group by this name, so it must be of this one.
        added = [pod for pod in wanted.remove if workers.get(pod) == name]
        doomed = _names(group.doomed, added, workers.keys() - set(wanted.keep))
        if doomed != list(group.doomed):
            strategy = {"workersToDelete": doomed}
            writes.append({"op": "add", "path": f"{path}/scaleStrategy", "value": strategy})
    tests: list[dict[str, Any]] = [
        {"op": "test", "path": "/metadata/uid", "value": cluster.uid},
        {"op": "test", "path": "/metadata/generation", "value": cluster.generation},
    ]
    return Patch(tests + writes if writes else [], refusals)


def _names(listed: Collection[str], added: Collection[str], allowed: Collection[str]) -> list[str]:
    """A name stays until its pod has gone, or the operator would count that pod as a replica."""
    return [pod for pod in dict.fromkeys([*listed, *added]) if pod in allowed]
