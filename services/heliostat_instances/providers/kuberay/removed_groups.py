"""Deletes the pods of a worker group that was taken out of the RayCluster.

The operator leaves such pods running. It does delete any pod that the `workersToDelete` of a
single-host group names, whatever that pod's own group, so the default Role is usually enough. With
no such group, Heliostat deletes the pod itself if its Role allows.
"""

import contextlib
from dataclasses import replace

import lightkube
from lightkube.models.authorization_v1 import ResourceAttributes, SelfSubjectAccessReviewSpec
from lightkube.resources.authorization_v1 import SelfSubjectAccessReview
from lightkube.resources.core_v1 import Pod

from heliostat.errors import NotFoundError
from heliostat.kubernetes.client import translated
from heliostat.model.provider import Change, Observation, ObservedInstance, Phase, WaitReason
from heliostat_instances.providers.kuberay.optional_read import OptionalRead
from heliostat_instances.providers.kuberay.raycluster import LiveCluster

CHECK_ROLE_EVERY_S = 30.0


def deleting_group(cluster: LiveCluster) -> str:
    """The group whose `workersToDelete` names them. The operator always reaches the first."""
    return next((name for name, group in cluster.groups.items() if group.hosts == 1), "")


def removed_groups_pods(cluster: LiveCluster, seen: Observation, change: Change) -> list[str]:
    """Those that `change` removes."""
    removed = {(name, pod) for name, group in change.groups.items() for pod in group.remove}
    orphans = (each for each in seen.instances if _is_orphan(cluster, each))
    return [each.id for each in orphans if (each.node_type, each.id) in removed]


class PodDeleter:
    def __init__(self, client: lightkube.AsyncClient, namespace: str) -> None:
        self._client = client
        self._namespace = namespace
        self._is_allowed = OptionalRead(False)

    async def mark_undeletable(self, cluster: LiveCluster, seen: Observation) -> Observation:
        """A pod that cannot be deleted is not drained either, since it can still run work."""
        if deleting_group(cluster) or not any(_is_orphan(cluster, x) for x in seen.instances):
            return seen
        await self._is_allowed.refresh(self._ask, CHECK_ROLE_EVERY_S)
        if self._is_allowed.value:
            return seen

        def marked(pod: ObservedInstance) -> ObservedInstance:
            if pod.phase is not Phase.UP or not _is_orphan(cluster, pod):
                return pod
            labels = f"ray.io/cluster={cluster.name},ray.io/group={pod.node_type}"
            command = f"kubectl delete pod -n {self._namespace} -l {labels}"
            detail = f"Heliostat's Role cannot delete pods; when their work is done, run: {command}"
            return replace(pod, hindrance=WaitReason.UNDELETABLE, detail=detail)

        return replace(seen, instances=tuple(map(marked, seen.instances)))

    async def delete(
        self, cluster: LiveCluster, seen: Observation, change: Change
    ) -> dict[str, str]:
        """Those that no `workersToDelete` can name. Returns the refusals, by group."""
        pods = [] if deleting_group(cluster) else removed_groups_pods(cluster, seen, change)
        if pods and not self._is_allowed.value:
            groups = {each.node_type for each in seen.instances if each.id in pods}
            return dict.fromkeys(groups, "Heliostat's Role cannot delete pods")
        for pod in pods:
            with contextlib.suppress(NotFoundError), translated(f"delete pod {pod}"):
                await self._client.delete(Pod, pod, namespace=self._namespace)
        return {}

    async def _ask(self) -> bool:
        wish = ResourceAttributes(namespace=self._namespace, verb="delete", resource="pods")
        review = SelfSubjectAccessReview(spec=SelfSubjectAccessReviewSpec(resourceAttributes=wish))
        with translated("ask whether the Role may delete pods"):
            status = (await self._client.create(review)).status
        return status is not None and status.allowed


def _is_orphan(cluster: LiveCluster, pod: ObservedInstance) -> bool:
    return not pod.is_head and cluster.has_removed(pod.node_type)
