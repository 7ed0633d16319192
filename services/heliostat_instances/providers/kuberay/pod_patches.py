"""Keeps a pod's Ray container from starting, or restarts it, by patching the container's image.

The operator deletes a pod in `workersToDelete` whenever it gets to it, whatever the pod has started
meanwhile, and the default Role cannot delete pods. It can patch them, a patch can require that the
pod is unchanged, and the image is the one field of a container that may change. A kubelet never
starts a container whose image name is invalid. It restarts a running one whose image has changed,
even under `restartPolicy: Never`, and does not report it as ended in between, provided that the new
container starts at the first try.

This was seen on kubelet 1.34.3 with containerd 1.6.20, and no other runtime was tried:

- A cancelled pod that had no host, or was before its last init container, never started Ray. It
  started once the patch was undone.
- One that was pulling its image, or within a second of the end of its init containers, could start
  Ray all the same, and was then stopped. So such a pod counts as starting.
- A running container was stopped and its pod failed. Undoing the patch did not bring it back.

The operator never compares a pod's image with its template, so it does not react to a patch.

A drained host of a multi-host replica needs the restart because it fails KubeRay's liveness probe
about ten minutes later. With `RayMultiHostIndexing`, which is on by default from KubeRay 1.6, the
operator then deletes the whole replica.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import lightkube
import structlog
from lightkube.resources.core_v1 import Pod
from lightkube.types import PatchType

from heliostat.errors import InvalidInputError, NotFoundError, RefusedError, StaleError
from heliostat.kubernetes.client import translated
from heliostat.model.provider import Phase
from heliostat_instances.providers.kuberay.pods import (
    CANCELLED_SUFFIX,
    RESTARTED_AFTER,
    ray_status,
    read_pod,
)

log = structlog.get_logger()

MAX_CALLS_AT_ONCE = 16
_NODE_ID_CHARS = 12

_NewImage = Callable[[str, Pod, str], str]
"""From a pod's name, the pod and its Ray image, to the image that it should have."""


class _NoDigestError(RefusedError):
    """The runtime does not say which image a container runs, so no permission would help."""


class PodPatcher:
    def __init__(self, client: lightkube.AsyncClient, namespace: str) -> None:
        self.warnings: tuple[str, ...] = ()
        self._client = client
        self._namespace = namespace
        self._slots = asyncio.Semaphore(MAX_CALLS_AT_ONCE)

    async def cancel(self, observed: Mapping[str, Phase], replicas: Mapping[str, str]) -> None:
        """Raises `StaleError` if a pod that was observed as pending has started.

        `replicas` holds the replica of each pod that is one host of several.
        """

        def cancelled(name: str, pod: Pod, image: str) -> str:
            host = read_pod(pod)
            if host is None or host.instance.phase not in (Phase.PENDING, Phase.UP):
                return image
            if (observed[name], host.instance.phase) == (Phase.PENDING, Phase.UP):
                raise StaleError(f"{name} has started")
            return image + CANCELLED_SUFFIX

        failures = await self._patch_all(observed, cancelled)
        # A replica of which one host has started stays, and then its other hosts must start too.
        spared = {replicas[name] for name in failures if name in replicas}
        pending = (name for name, phase in observed.items() if phase is Phase.PENDING)
        await self.undo_cancel([name for name in pending if replicas.get(name) in spared])
        _raise_first(failures)

    async def undo_cancel(self, names: Iterable[str]) -> None:
        def as_before(name: str, pod: Pod, image: str) -> str:
            return image.removesuffix(CANCELLED_SUFFIX)

        _raise_first(await self._patch_all(names, as_before))

    async def restart(self, dead_nodes: Mapping[str, str]) -> None:
        """Each pod is restarted once for its dead node, however often this is called."""

        def same_by_another_name(name: str, pod: Pod, image: str) -> str:
            host, ray = read_pod(pod), ray_status(pod)
            if host is None or ray is None or not host.instance.restartable:
                return image
            if host.instance.restarted_after == dead_nodes[name]:
                return image
            repository, _, digest = ray.imageID.removeprefix("docker-pullable://").partition("@")
            if not digest:
                raise _NoDigestError(f"cannot restart pod {name}: its status has no image digest")
            if "@" not in image:
                return f"{repository}@{digest}"
            # A tag is ignored beside a digest. Each restart needs a new one, since a kubelet backs
            # off from a name that it has restarted before, and the pod then fails.
            return f"{repository}:restarted-{dead_nodes[name][:_NODE_ID_CHARS]}@{digest}"

        _raise_first(await self._patch_all(dead_nodes, same_by_another_name, dead_nodes))

    async def _patch_all(
        self, names: Iterable[str], new_image: _NewImage, notes: Mapping[str, str] | None = None
    ) -> dict[str, BaseException]:
        """Returns, by pod, the failures that are worth another try.

        One pod's failure does not stop the others, so that each try gets further.
        """
        calls = {name: self._patch(name, new_image, (notes or {}).get(name)) for name in names}
        outcomes = await asyncio.gather(*calls.values(), return_exceptions=True)
        errors = {
            name: outcome
            for name, outcome in zip(calls, outcomes, strict=True)
            if isinstance(outcome, BaseException) and not isinstance(outcome, NotFoundError)
        }
        refusals = [e for e in errors.values() if isinstance(e, RefusedError | InvalidInputError)]
        if refusals:
            # Never to cancel a pod would leak it, so scaling goes on without this safeguard.
            lacks_digest = isinstance(refusals[0], _NoDigestError)
            advice = "" if lacks_digest else "; allow Heliostat to get and patch pods"
            self.warnings = (
                "a pod that starts while it is cancelled, or takes work while its multi-host "
                f"replica is drained, can lose that work{advice} ({refusals[0]})",
            )
        elif True in outcomes:
            self.warnings = ()
        return {name: error for name, error in errors.items() if error not in refusals}

    async def _patch(self, name: str, new_image: _NewImage, restarted_after: str | None) -> bool:
        """Returns whether the pod needed a patch."""
        async with self._slots:
            with translated(f"read pod {name}"):
                pod = await self._client.get(Pod, name, namespace=self._namespace)
            if pod.metadata is None or pod.spec is None:
                return False
            ray = pod.spec.containers[0]
            if (image := new_image(name, pod, ray.image or "")) == ray.image:
                return False
            # With this, the API server refuses the patch if the pod has changed since the read.
            metadata: dict[str, Any] = {"resourceVersion": pod.metadata.resourceVersion}
            if restarted_after:
                metadata["annotations"] = {RESTARTED_AFTER: restarted_after}
            patch = {
                "metadata": metadata,
                "spec": {"containers": [{"name": ray.name, "image": image}]},
            }
            with translated(f"patch pod {name}"):
                await self._client.patch(
                    Pod, name, patch, namespace=self._namespace, patch_type=PatchType.STRATEGIC
                )
            log.info("pod_image_patched", pod=name, image=image)
            return True


def _raise_first(failures: Mapping[str, BaseException]) -> None:
    if failures:
        raise next(iter(failures.values()))
