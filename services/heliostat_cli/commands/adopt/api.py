"""The calls to Kubernetes that a swap makes, with the caller's own credentials."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any, cast

import lightkube
from httpx2.websockets import HTTPXWSException
from lightkube.models.authorization_v1 import ResourceAttributes, SelfSubjectAccessReviewSpec
from lightkube.resources.authorization_v1 import SelfSubjectAccessReview
from lightkube.resources.core_v1 import Pod
from lightkube.types import ExecResponse, PatchType

from heliostat.errors import NotFoundError, UnavailableError
from heliostat.kubernetes.client import RayCluster, translated
from heliostat_cli.commands.adopt.cluster import (
    REPLACES_ANNOTATION,
    SIDECAR,
    Cluster,
    HeadPod,
    Manifest,
    Setting,
)
from heliostat_instances.providers.kuberay.pod_patches import PodPatcher
from heliostat_instances.providers.kuberay.pods import CLUSTER_LABEL

POLL_S = 2.0
_EXEC_TIMEOUT_S = 30.0
_LOG_LINES = 500
_PERMISSIONS = {
    ("ray.io", "rayclusters"): ("get", "patch"),
    ("", "pods"): ("get", "list", "patch", "create", "delete"),
    # A WebSocket needs `get`, and from Kubernetes 1.35 `create` as well.
    ("", "pods/exec"): ("get", "create"),
    ("", "pods/log"): ("get",),
}


async def polling(timeout_s: float) -> AsyncIterator[None]:
    """Yields at once, and then after each pause until the time is up."""
    deadline = time.monotonic() + timeout_s
    yield
    while time.monotonic() < deadline:
        await asyncio.sleep(POLL_S)
        yield


class ClusterApi:
    def __init__(self, client: lightkube.AsyncClient, namespace: str, name: str) -> None:
        self.namespace, self.name = namespace, name
        self._client = client

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    async def missing_permissions(self) -> list[str]:
        """Each in the words of `kubectl auth can-i`."""
        return [
            f"{verb} {resource}"
            for (group, resource), verbs in _PERMISSIONS.items()
            for verb in verbs
            if not await self._may(verb, group, resource)
        ]

    async def _may(self, verb: str, group: str, path: str) -> bool:
        resource, _, subresource = path.partition("/")
        asked = ResourceAttributes(
            verb=verb,
            group=group,
            resource=resource,
            subresource=subresource,
            namespace=self.namespace,
            name=self.name if group else None,
        )
        review = SelfSubjectAccessReview(spec=SelfSubjectAccessReviewSpec(resourceAttributes=asked))
        with translated("check your permissions"):
            answer = await self._client.create(review)
        return answer.status is not None and answer.status.allowed

    async def read(self) -> Cluster:
        labels: dict[str, Any] = {CLUSTER_LABEL: self.name}
        with translated(f"list the pods of {self}"):
            listed = self._client.list(Pod, namespace=self.namespace, labels=labels, chunk_size=250)
            pods = [each.to_dict() async for each in listed]
        # Last, so that a patch that requires it to be unchanged follows as closely as it can.
        with translated(f"read RayCluster {self}"):
            resource = await self._client.get(RayCluster, self.name, namespace=self.namespace)
        return Cluster(resource, [p for p in pods if "deletionTimestamp" not in p["metadata"]])

    async def pod(self, name: str) -> Manifest:
        with translated(f"read pod {name}"):
            return (await self._client.get(Pod, name, namespace=self.namespace)).to_dict()

    async def set_resource(self, read: Manifest, to: Setting, *, dry_run: bool = False) -> None:
        with translated(f"change RayCluster {self}"):
            await self._client.patch(
                RayCluster,
                self.name,
                to.merge_patch(read),
                namespace=self.namespace,
                patch_type=PatchType.MERGE,
                dry_run=dry_run,
            )

    async def set_sidecar(self, head: HeadPod, image: str, *, dry_run: bool = False) -> HeadPod:
        """Returns the pod as it is stored, after any admission webhook."""
        # A swap that is taken back before the kubelet has acted replaces nothing.
        replaces = None if head.is_being_swapped else head.container_id
        patch = {
            "metadata": {
                "resourceVersion": head.manifest["metadata"]["resourceVersion"],
                "annotations": {REPLACES_ANNOTATION: replaces},
            },
            "spec": {"containers": [{"name": SIDECAR, "image": image}]},
        }
        with translated(f"change pod {head.name}"):
            stored = await self._client.patch(
                Pod,
                head.name,
                patch,
                namespace=self.namespace,
                patch_type=PatchType.STRATEGIC,
                dry_run=dry_run,
            )
        return HeadPod(stored.to_dict())

    async def create_pod(self, manifest: dict[str, Any], *, dry_run: bool = False) -> None:
        with translated("create the pod that tests the image"):
            await self._client.create(cast(Pod, Pod.from_dict(manifest)), dry_run=dry_run)

    async def delete_pod(self, name: str) -> None:
        with contextlib.suppress(NotFoundError), translated(f"delete pod {name}"):
            await self._client.delete(Pod, name, namespace=self.namespace, grace_period=0)

    async def undo_cancel(self, pods: list[str]) -> None:
        await PodPatcher(self._client, self.namespace).undo_cancel(pods)

    async def run(self, head: HeadPod, script: str) -> ExecResponse:
        """In the sidecar."""
        what = f"run a command in pod {head.name}"
        try:
            with translated(what):
                return await self._client.exec(
                    head.name,
                    namespace=self.namespace,
                    container=SIDECAR,
                    command=["/bin/bash", "-c", script],
                    stdout=True,
                    stderr=True,
                    timeout=_EXEC_TIMEOUT_S,
                )
        except HTTPXWSException as error:
            raise UnavailableError(f"cannot {what}: {error!r}") from error

    async def log(self, head: HeadPod) -> str:
        """The end of the sidecar's."""
        with translated(f"read the log of pod {head.name}"):
            lines = self._client.log(
                head.name, namespace=self.namespace, container=SIDECAR, tail_lines=_LOG_LINES
            )
            return "".join([line async for line in lines])
