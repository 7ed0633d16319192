"""Reads the RayCluster and its pods, and patches them."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

import lightkube
from lightkube.types import PatchType

from heliostat.errors import (
    HeliostatError,
    InvalidInputError,
    NotFoundError,
    RefusedError,
    StaleError,
    UnavailableError,
)
from heliostat.kubernetes.client import RayCluster, translated
from heliostat.model.provider import (
    Capabilities,
    Change,
    Observation,
    Phase,
    ResizeProgress,
    WaitReason,
)
from heliostat.model.resize import ResizeLimits
from heliostat.model.resources import Resources
from heliostat.model.spec import ClusterSpec, IdleTermination
from heliostat_instances.providers.kuberay.conflicting_writes import ConflictingWrites
from heliostat_instances.providers.kuberay.gated_pods import GatedPods
from heliostat_instances.providers.kuberay.idle_termination import end_raycluster
from heliostat_instances.providers.kuberay.min_replicas import as_the_user_wrote
from heliostat_instances.providers.kuberay.observation import PodCount, observe_pods
from heliostat_instances.providers.kuberay.pod_informer import PodInformer
from heliostat_instances.providers.kuberay.pod_patches import PodPatcher
from heliostat_instances.providers.kuberay.pod_resize import PodResizer
from heliostat_instances.providers.kuberay.provisioning_events import ProvisioningEvents
from heliostat_instances.providers.kuberay.quota_held_by_queue import QuotaHeldByQueue
from heliostat_instances.providers.kuberay.raycluster import LiveCluster, is_stopped
from heliostat_instances.providers.kuberay.raycluster_events import write_event
from heliostat_instances.providers.kuberay.raycluster_patch import patch_for
from heliostat_instances.providers.kuberay.removed_groups import PodDeleter
from heliostat_instances.providers.kuberay.replica_counts import ReplicaCounts, as_the_user_set
from heliostat_instances.providers.kuberay.resize_status import recorded_resizes
from heliostat_instances.providers.protocol import Notice

POLL_S = 2.0
# Pods change in bursts, and each observation costs a pass over all of them.
GATHER_S = 0.05


class KubeRayProvider:
    capabilities = Capabilities(multi_host=True)

    def __init__(
        self,
        client: lightkube.AsyncClient,
        namespace: str,
        name: str,
        on_read: Callable[[Mapping[str, Any]], str] = lambda stored: "",
        *,
        poll_s: float = POLL_S,
    ) -> None:
        """`on_read` sees each RayCluster before an observation is made of it, and may refuse it.
        It returns why the operator will not act on it, if it will not.

        Reads are `poll_s` apart. One that is out of date is harmless, since a patch tests it.
        """
        self.is_cluster_stopped = False
        self._client = client
        self._namespace = namespace
        self._name = name
        self._on_read = on_read
        self._poll_s = poll_s
        self._changed = asyncio.Event()
        self._pods = PodInformer(client, namespace, name, self._changed.set)
        self._pod_patcher = PodPatcher(client, namespace)
        self._pod_resizer = PodResizer(client, namespace)
        self._scale_ups = ProvisioningEvents(client, namespace)
        self._gated = GatedPods(client, namespace)
        self._pod_deleter = PodDeleter(client, namespace)
        self._counts = ReplicaCounts()
        self._queue_quota = QuotaHeldByQueue()
        self._last_spec: ClusterSpec | None = None
        """That of the last change. With None, this process has never written."""
        self._rivals = ConflictingWrites()
        self._stored: Mapping[str, Any] = {}
        self._cluster: LiveCluster | None = None
        self._read_at = -math.inf
        self._wrote_unseen = False
        self._one_call = asyncio.Lock()

    async def observe(self) -> Observation:
        try:
            cluster = await self._current()
            impairment = self._on_read(self._stored)
            if not cluster.has_autoscaling:
                raise RefusedError(
                    f"RayCluster {self._name} needs enableInTreeAutoscaling: true, without which "
                    "the operator may answer a lower count by deleting busy pods"
                )
            seen = await self._look(cluster, operator_may_reject=bool(impairment))
        except HeliostatError as error:
            # The watch may have lost its connection too, and not know it.
            await self._pods.stop()
            raise UnavailableError(str(error)) from error
        warnings = (
            *seen.warnings,
            *self._pods.warnings,
            *self._pod_patcher.warnings,
            *self._rivals.warnings(time.monotonic()),
        )
        return replace(seen, warnings=warnings, impairment=impairment)

    async def apply(self, change: Change, spec: ClusterSpec) -> Mapping[str, str]:
        cluster = await self._current()
        if cluster.revision != change.revision:
            raise StaleError("the RayCluster has changed")
        pod_count, self._last_spec = await self._count_pods(cluster), spec
        operations, refusals = patch_for(cluster, pod_count, change, spec, self._counts)
        await self._patch_pods(pod_count.observation, change)
        refusals |= await self._pod_deleter.delete(cluster, pod_count.observation, change)
        try:
            if operations:
                await self._patch(operations)
        except InvalidInputError as error:
            # A failed test and a refusal by a webhook look alike, so see whether it has changed.
            if (await self._current()).revision != change.revision:
                raise StaleError("the RayCluster has changed") from error
            raise
        return refusals

    async def wait_for_change(self) -> None:
        while not self._changed.is_set():
            try:
                async with asyncio.timeout(max(self._poll_s, GATHER_S)):
                    await self._changed.wait()
            except TimeoutError:
                try:
                    await self._current()
                except HeliostatError:
                    # `observe` will say why.
                    return
        await asyncio.sleep(GATHER_S)

    async def end_cluster(self, options: IdleTermination, *, dry_run: bool) -> None:
        await end_raycluster(self._client, self._stored, options, dry_run=dry_run)

    async def record_event(self, notice: Notice) -> None:
        await write_event(self._client, self._stored, notice)

    def resizes(self) -> Mapping[str, ResizeProgress]:
        return recorded_resizes(self._pods.last_seen)

    async def resize(
        self,
        instance_id: str,
        node_id: str,
        limits: ResizeLimits,
        resize_node: Callable[[Resources], Awaitable[None]],
    ) -> ResizeProgress:
        return await self._pod_resizer.step(instance_id, node_id, limits, resize_node, time.time())

    async def close(self) -> None:
        # Whatever scales the cluster next may not know that a `minReplicas` is not the user's.
        if self._last_spec and self._cluster and as_the_user_set(self._cluster):
            with contextlib.suppress(HeliostatError):
                change = Change((await self._current()).revision, {}, is_paused=True)
                await self.apply(change, self._last_spec)
        await self._pods.stop()
        await self._client.close()

    async def _patch_pods(self, seen: Observation, change: Change) -> None:
        """This comes first, so that a pod which the operator is told to delete cannot start Ray."""
        workers = {(each.node_type, each.id): each for each in seen.instances if not each.is_head}
        unjoined: dict[str, Phase] = {}
        replicas: dict[str, str] = {}
        restart: dict[str, str] = {}
        keep: list[str] = []
        for name, group in change.groups.items():
            for pod, phase in group.unjoined.items():
                if (now := workers.get((name, pod))) is None:
                    continue
                # Before any is patched, since that would break the replica of one that has started.
                if (phase, now.phase) == (Phase.PENDING, Phase.UP):
                    raise StaleError(f"{pod} has started")
                unjoined[pod] = phase
                if now.replica_id:
                    replicas[pod] = now.replica_id
            restart |= {pod: node for pod, node in group.restart.items() if (name, pod) in workers}
            keep += [pod for pod in group.keep if (name, pod) in workers]
        await self._pod_patcher.restart(restart)
        await self._pod_patcher.undo_cancel(keep)
        await self._pod_patcher.cancel(unjoined, replicas)

    async def _look(self, cluster: LiveCluster, *, operator_may_reject: bool) -> Observation:
        await self._gated.refresh(cluster, await self._pods.current(), time.time())
        count, counts = await self._count_pods(cluster), self._counts
        count = count._replace(observation=self._queue_quota.make_room(cluster, count, time.time()))
        workloads, now_s = self._gated.workloads, time.monotonic()
        counts.see(cluster, count, workloads, now_s, operator_may_reject=operator_may_reject)
        seen = replace(
            count.observation,
            instances=self._gated.explained(cluster, count, counts.kueue),
            needs_apply=count.observation.needs_apply.union(counts.to_write(cluster, count, {})),
            group_sizes={
                name: counts.kueue.group_sizes.get(name, ())
                for name, pods in count.groups.items()
                if pods.gated
            },
        )
        return await self._pod_deleter.mark_undeletable(cluster, seen)

    async def _count_pods(self, cluster: LiveCluster) -> PodCount:
        hosts = await self._pods.current()
        if any(each.instance.hindrance is WaitReason.UNSCHEDULABLE for each in hosts.values()):
            await self._scale_ups.refresh()
        if cluster is self._cluster:
            self._changed.clear()
        return observe_pods(cluster, hosts, self._scale_ups.by_pod, time.time())

    async def _current(self) -> LiveCluster:
        async with self._one_call:
            if self._cluster is not None and time.monotonic() - self._read_at < self._poll_s:
                return self._cluster
            name, namespace = self._name, self._namespace
            try:
                with translated(f"read RayCluster {namespace}/{name}"):
                    stored = await self._client.get(RayCluster, name, namespace=namespace)
            except NotFoundError:
                self.is_cluster_stopped = True
                raise
            return self._take(stored)

    async def _patch(self, operations: list[dict[str, Any]]) -> None:
        async with self._one_call:
            # Should the reply not arrive, only a new read can tell what took effect.
            self._read_at, self._wrote_unseen = -math.inf, True
            try:
                with translated(f"patch RayCluster {self._namespace}/{self._name}"):
                    stored = await self._client.patch(
                        RayCluster,
                        self._name,
                        operations,
                        namespace=self._namespace,
                        patch_type=PatchType.JSON,
                    )
            except InvalidInputError:
                self._wrote_unseen = False
                raise
            self._take(stored)

    def _take(self, stored: Mapping[str, Any]) -> LiveCluster:
        self.is_cluster_stopped = is_stopped(stored)
        before, cluster = self._cluster, LiveCluster.read(stored)
        if before is not None and not self._wrote_unseen:
            self._rivals.note(before, cluster, time.monotonic())
        if cluster != before:
            self._changed.set()
        elif before is not None:
            cluster = before
        self._stored, self._cluster = as_the_user_wrote(stored), cluster
        self._read_at, self._wrote_unseen = time.monotonic(), False
        return cluster
