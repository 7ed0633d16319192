"""Tries an image in a pod of its own on the head pod's node, before the sidecar gets it.

The kubelet stops a container before it pulls that container's new image. Under
`restartPolicy: Never`, which autoscaler v2 sets, it tries once. A failure leaves the cluster with
no autoscaler and a head pod that is never ready again, and no later change of the image helps. So
the test has the sidecar's node, pull secrets, user and variables, and leaves the image on the node.

The pod has the sidecar's limits too, and counts against a ResourceQuota.
"""

import contextlib
import math
from typing import Any

from heliostat.errors import HeliostatError, RefusedError, UnavailableError
from heliostat.model.reason import duration
from heliostat_cli.commands.adopt.api import ClusterApi, polling
from heliostat_cli.commands.adopt.cluster import (
    SIDECAR,
    HeadPod,
    Manifest,
    container_status,
    in_words,
)

# The help names Heliostat only in Heliostat's image. The pod's status shows this file.
_SCRIPT = "ray kuberay-autoscaler --help > /dev/termination-log 2>&1"
_POD_FIELDS = (
    *("nodeName", "tolerations", "serviceAccountName", "securityContext"),
    *("runtimeClassName", "hostUsers"),
)
_CONTAINER_FIELDS = ("imagePullPolicy", "env", "envFrom", "securityContext")
_PROGRESS = ("", "ContainerCreating", "PodInitializing")
_MAX_DETAIL_CHARS = 600


class ImageFailsError(RefusedError):
    """The test ran, and the image could not be the sidecar."""


async def admitted_pod(api: ClusterApi, head: HeadPod, image: str, timeout_s: float) -> Manifest:
    """The first form of the pod that admission allows. Nothing is created.

    With no requests it fits on a node that is full. A LimitRange may call for the sidecar's own.
    """
    own = head.sidecar.get("resources", {})
    limits = {key: own["limits"][key] for key in ("cpu", "memory") if key in own.get("limits", {})}
    least = _pod(
        head, image, {"limits": limits, "requests": {"cpu": "0", "memory": "0"}}, timeout_s
    )
    with contextlib.suppress(RefusedError):
        await api.create_pod(least, dry_run=True)
        return least
    same = _pod(head, image, own, timeout_s)
    await api.create_pod(same, dry_run=True)
    return same


async def is_heliostat(api: ClusterApi, head: HeadPod, image: str, timeout_s: float) -> bool:
    """False for an image with Ray's autoscaler. Raises `ImageFailsError` for one with neither."""
    pod = await admitted_pod(api, head, image, timeout_s)
    name = f"{head.name}-image-test"
    # A command that was killed may have left one.
    await api.delete_pod(name)
    try:
        metadata = {key: value for key, value in pod["metadata"].items() if key != "generateName"}
        await api.create_pod({**pod, "metadata": metadata | {"name": name}})
        async for _ in polling(timeout_s):
            with contextlib.suppress(UnavailableError):
                if (text := _help_text(await api.pod(name), head, image)) is not None:
                    return "Heliostat" in text
    finally:
        with contextlib.suppress(HeliostatError):
            await api.delete_pod(name)
    raise ImageFailsError(
        f"the test of {image} did not end within {duration(timeout_s)}. If the image takes longer "
        "to pull, raise --timeout"
    )


def _pod(head: HeadPod, image: str, resources: Manifest, timeout_s: float) -> dict[str, Any]:
    login = "l" * ("-lc" in head.sidecar.get("command", ()))
    container = {key: head.sidecar[key] for key in _CONTAINER_FIELDS if key in head.sidecar} | {
        "name": SIDECAR,
        "image": image,
        "command": ["/bin/bash", f"-{login}c", _SCRIPT],
        "resources": resources,
    }
    owner = {"apiVersion": "v1", "kind": "Pod", "name": head.name, "uid": head.uid}
    return {
        "metadata": {
            "generateName": f"{head.name}-image-test-",
            "namespace": head.manifest["metadata"]["namespace"],
            # It has none of Ray's labels, so KubeRay and the autoscalers take no notice of it.
            "labels": {"app.kubernetes.io/created-by": "heliostat"},
            # Kueue follows the controlling owners, and leaves a pod of a queued cluster ungated.
            "ownerReferences": [owner | {"controller": True}],
        },
        "spec": {key: head.spec[key] for key in _POD_FIELDS if key in head.spec}
        | {
            "containers": [container],
            # With none, it would get any that the service account was given after the head began.
            "imagePullSecrets": head.spec.get("imagePullSecrets") or [{"name": "heliostat-none"}],
            "automountServiceAccountToken": False,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": min(math.ceil(timeout_s) + 60, 2**31 - 1),
        },
    }


def _help_text(pod: Manifest, head: HeadPod, image: str) -> str | None:
    """None while the test is under way."""
    state, node = container_status(pod, SIDECAR).get("state", {}), head.spec["nodeName"]
    if (waiting := state.get("waiting", {})).get("reason", "") not in _PROGRESS:
        cause = in_words(waiting)[:_MAX_DETAIL_CHARS]
        if "Image" not in waiting["reason"]:
            raise ImageFailsError(f"{image} cannot start as the autoscaler container ({cause})")
        secrets = ", ".join(each["name"] for each in head.spec.get("imagePullSecrets", ()))
        raise ImageFailsError(
            f"node {node} cannot pull {image} ({cause}). Check the name. If the image is private, "
            f"push it where the head pod's imagePullSecrets ({secrets or 'it has none'}) or the "
            "node's own credentials reach, since a running pod cannot be given more"
        )
    if pod.get("status", {}).get("phase") == "Failed" and pod["status"].get("reason"):
        raise ImageFailsError(f"node {node} did not run the test pod: {in_words(pod['status'])}")
    if (end := state.get("terminated")) is None:
        return None
    if end.get("exitCode"):
        raise ImageFailsError(
            f"{image} cannot run `ray kuberay-autoscaler` under bash, as KubeRay's autoscaler "
            f"container must ({in_words(end)[-_MAX_DETAIL_CHARS:]})"
        )
    return str(end.get("message", ""))
