"""Suspends or deletes a RayCluster, with the field and the finalizer that Ray's autoscaler uses."""

import contextlib
from collections.abc import Mapping
from typing import Any

import lightkube
from lightkube.types import PatchType

from heliostat.config.kuberay.idle_termination import read_idle_termination
from heliostat.config.parsing.document import Document
from heliostat.errors import HeliostatError, RefusedError, StaleError
from heliostat.kubernetes.client import RayCluster, translated
from heliostat.model.spec import IdleTermination

# It tells the operator why the cluster goes. The operator removes it.
FINALIZER = "ray.io/idle-termination-cleanup-finalizer"

_Stored = Mapping[str, Any]


async def end_raycluster(
    client: lightkube.AsyncClient, observed: _Stored, options: IdleTermination, *, dry_run: bool
) -> None:
    """`observed` is the RayCluster as it was last read."""
    name, namespace = observed["metadata"]["name"], observed["metadata"]["namespace"]
    if options.deletes:
        # Before the finalizer is added, which would otherwise stay on a cluster that cannot go.
        await _delete(client, observed, dry_run=True)
    with translated(f"read RayCluster {namespace}/{name}"):
        stored = await client.get(RayCluster, name, namespace=namespace)
    meta, spec = stored["metadata"], stored["spec"]
    if meta.get("deletionTimestamp") or spec.get("suspend") or spec.get("idleSuspend"):
        raise StaleError("the cluster is already being suspended or deleted")
    stated, _ = read_idle_termination(Document(name, spec, None))
    if (meta["uid"], stated) != (observed["metadata"]["uid"], options):
        raise StaleError("the RayCluster has changed")
    if dry_run:
        return
    if options.deletes:
        await _delete_with_finalizer(client, stored)
    elif not (await _patch(client, stored, spec={"idleSuspend": True}))["spec"].get("idleSuspend"):
        raise RefusedError("the API server dropped spec.idleSuspend; upgrade KubeRay's CRD")


async def _delete_with_finalizer(client: lightkube.AsyncClient, stored: _Stored) -> None:
    others = [each for each in stored["metadata"].get("finalizers") or () if each != FINALIZER]
    marked = await _patch(client, stored, finalizers=[*others, FINALIZER])
    try:
        await _delete(client, marked, dry_run=False)
    except HeliostatError:
        # If the deletion has begun after all, the RayCluster has changed and this is refused.
        with contextlib.suppress(HeliostatError):
            await _patch(client, marked, finalizers=others)
        raise


async def _patch(
    client: lightkube.AsyncClient, stored: _Stored, spec: _Stored | None = None, **metadata: object
) -> _Stored:
    """The API server refuses it if the RayCluster has changed since `stored` was read."""
    name, namespace = stored["metadata"]["name"], stored["metadata"]["namespace"]
    metadata["resourceVersion"] = stored["metadata"]["resourceVersion"]
    patch = {"metadata": metadata, "spec": spec or {}}
    with translated(f"patch RayCluster {namespace}/{name}"):
        return await client.patch(
            RayCluster, name, patch, namespace=namespace, patch_type=PatchType.MERGE
        )


async def _delete(client: lightkube.AsyncClient, stored: _Stored, *, dry_run: bool) -> None:
    name, namespace = stored["metadata"]["name"], stored["metadata"]["namespace"]
    try:
        with translated(f"delete RayCluster {namespace}/{name}"):
            await client.delete(RayCluster, name, namespace=namespace, dry_run=dry_run)
    except RefusedError as error:
        raise RefusedError(
            "Heliostat's Role needs the verb `delete` on this RayCluster, or else use "
            f"`policy: Suspend` ({error})"
        ) from error
