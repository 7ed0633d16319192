"""A stand-in for KubeRay's operator (1.7), written from a reading of its source.

It polls where the real one watches. Its reads are never stale, so it has no need to wait until it
sees a pod that it has created.
"""

import itertools
import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import httpx2

from tests.kubernetes import pods as shapes
from tests.kubernetes.api_server import ApiError, ApiServer, cluster_path, core_path
from tests.kubernetes.kubelets import MarkingKubelet, PendingKubelet, now, pod_path
from tests.kubernetes.manifests import Manifest
from tests.kubernetes.validation import faults

POLL_S = 0.1
IDLE_FINALIZER = "ray.io/idle-termination-cleanup-finalizer"
MOST = 2**31 - 1


@dataclass(frozen=True)
class Deletion:
    name: str
    group: str
    cause: str
    """`listed` (in workersToDelete), `ended`, `sibling`, `surplus` or `suspended`."""


class _EndOfPass(Exception):
    def __init__(self, failure: Manifest | None = None) -> None:
        self.failure = failure


class Operator:
    """Reconciles every RayCluster of one namespace, in a thread that also runs the kubelet."""

    def __init__(
        self,
        api: ApiServer,
        namespace: str,
        kubelet: PendingKubelet | None = None,
        *,
        indexing: bool = True,
        validates: bool = True,
        before_delete: Callable[[Deletion], None] = lambda _: None,
    ) -> None:
        self.kubelet = kubelet or MarkingKubelet()
        self.deletions: list[Deletion] = []
        self.warnings: set[str] = set()
        """Why a spec was not reconciled."""
        self._api, self._namespace, self._before_delete = api, namespace, before_delete
        self._indexing = indexing
        self._validates = validates
        """Older operators reject fewer specs."""
        self._awaited: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        self._pods: dict[str, Manifest] = {}
        self._paused = False
        self._failure: Exception | None = None
        self._passing, self._done = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="operator", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self.kubelet.close()
        if self._failure:
            raise self._failure

    def pause(self) -> None:
        """Return once the current pass is over. The kubelet goes on."""
        self._paused = True
        with self._passing:
            pass

    def resume(self) -> None:
        self._paused = False

    def pods(self, group: str | None = None) -> dict[str, Manifest]:
        """The namespace's pods as they are now, by name."""
        listed = self._api.request("GET", core_path(self._namespace, "pods"))["items"]
        return {_name(p): p for p in listed if group in (None, _label(p, shapes.GROUP))}

    def reconcile(self) -> None:
        """One pass. A test that has not started the thread can call it."""
        clusters = self._api.request("GET", cluster_path(self._namespace))["items"]
        self._pods = self.pods()
        for cluster in clusters:
            self._finalize_idle(cluster)
            if self._validates and (found := set(faults(cluster["spec"]))):
                self.warnings |= found
            elif "deletionTimestamp" not in cluster["metadata"]:
                try:
                    self._reconcile_cluster(cluster)
                except _EndOfPass as end:
                    self._write_status(cluster, end)
                else:
                    self._write_status(cluster, None)

    def _finalize_idle(self, cluster: Manifest) -> None:
        """KubeRay 1.7 has no idle termination, so this follows what Ray's autoscaler expects."""
        finalizers = cluster["metadata"].get("finalizers", [])
        if "deletionTimestamp" in cluster["metadata"] and IDLE_FINALIZER in finalizers:
            patch = {"metadata": {"finalizers": [x for x in finalizers if x != IDLE_FINALIZER]}}
            self._api.request("PATCH", cluster_path(self._namespace, _name(cluster)), patch)

    def _run(self) -> None:
        while not self._done.is_set():
            try:
                with self._passing:
                    if not self._paused:
                        self.reconcile()
                self.kubelet.sync(self._api, list(self.pods().values()))
            except Exception as error:
                if not _is_transient(error):
                    self._failure = error
                    return
            self._done.wait(POLL_S)

    def _reconcile_cluster(self, cluster: Manifest) -> None:
        if cluster["spec"].get("suspend") or cluster["spec"].get("idleSuspend"):
            self._delete(cluster, "", self._members(cluster), "suspended")
            return
        self._reconcile_head(cluster)
        for group in cluster["spec"].get("workerGroupSpecs", []):
            name = group["groupName"]
            if self._is_waiting(cluster, name):
                continue
            members = self._members(cluster, name)
            if group.get("suspend"):
                self._delete(cluster, name, members, "suspended")
            else:
                self._reconcile_group(cluster, group, members)

    def _reconcile_head(self, cluster: Manifest) -> None:
        if self._is_waiting(cluster, shapes.HEAD_GROUP):
            return
        heads = [p for p in self._members(cluster) if _label(p, shapes.NODE_TYPE) == "head"]
        if self._delete(cluster, shapes.HEAD_GROUP, filter(_has_ended, heads), "ended"):
            raise _EndOfPass
        if not heads:
            name = _name(cluster)
            if cluster["spec"].get("enableInTreeAutoscaling"):
                account = shapes.head_pod(cluster)["spec"]["serviceAccountName"]
                self._api.default_role_account(self._namespace, name, account)
            selector = {shapes.CLUSTER: name, shapes.NODE_TYPE: "head"}
            service = {
                "metadata": {"name": f"{name}-head-svc"},
                "spec": {
                    "clusterIP": "None",
                    "selector": selector,
                    "publishNotReadyAddresses": True,
                },
            }
            self._api.ensure(core_path(self._namespace, "services"), service)
            self._create(shapes.head_pod(cluster), "FailedCreateHeadPod")

    def _reconcile_group(self, cluster: Manifest, group: Manifest, pods: list[Manifest]) -> None:
        """What comes and goes together is a unit: a multi-host replica, or else one pod."""
        name, hosts = group["groupName"], group["numOfHosts"]
        size = hosts if self._indexing and hosts > 1 else 1
        units: defaultdict[str, list[Manifest]] = defaultdict(list)
        for pod in pods:
            units[_label(pod, shapes.REPLICA_NAME) if size > 1 else _name(pod)].append(pod)
        # A multi-host group's pods that name no replica are neither counted nor deleted.
        units.pop("", None)

        def remove(keys: list[str], chosen: Callable[[Manifest], bool], cause: str) -> None:
            for pod in itertools.chain.from_iterable(map(units.pop, keys)):
                self._delete(cluster, name, [pod], cause if chosen(pod) else "sibling")

        if broken := [k for k, u in units.items() if len(u) < size or any(map(_has_ended, u))]:
            remove(broken, _has_ended, "ended")
            raise _EndOfPass
        listed = set((group.get("scaleStrategy") or {}).get("workersToDelete") or [])
        named = [key for key, unit in units.items() if listed.intersection(map(_name, unit))]
        remove(named, lambda pod: _name(pod) in listed, "listed")
        if named and size > 1:
            raise _EndOfPass
        if size == 1:
            strangers = listed.intersection(self._pods).difference(named)
            self._delete(cluster, name, [self._pods[n] for n in sorted(strangers)], "listed")
        target = _replicas(group) * hosts // size
        taken = {_label(unit[0], shapes.REPLICA_INDEX) for unit in units.values()}
        free = (index for index in map(str, itertools.count()) if index not in taken)
        for _ in range(target - len(units)):
            self._create_unit(cluster, group, next(free), size)
        if not cluster["spec"].get("enableInTreeAutoscaling"):
            remove(list(units)[: max(0, len(units) - target)], lambda _: True, "surplus")

    def _create_unit(self, cluster: Manifest, group: Manifest, index: str, size: int) -> None:
        labels = {shapes.REPLICA_INDEX: index} if self._indexing else {}
        replica = f"{group['groupName']}-{secrets.token_hex(3)[:5]}"
        for host in range(size):
            if size > 1:
                labels |= {shapes.REPLICA_NAME: replica, shapes.HOST_INDEX: str(host)}
            self._create(shapes.worker_pod(cluster, group, labels), "FailedCreateWorkerPod")

    def _create(self, pod: Manifest, reason: str) -> None:
        try:
            self._api.request("POST", core_path(self._namespace, "pods"), pod)
        except ApiError as error:
            raise _EndOfPass({"reason": reason, "message": error.message}) from error

    def _delete(self, cluster: Manifest, group: str, pods: Iterable[Manifest], cause: str) -> bool:
        """True if there was any. `group` then waits until they are gone."""
        pods = list(pods)
        for pod in pods:
            self._awaited[_name(cluster), group].add(pod["metadata"]["uid"])
            if "deletionTimestamp" in pod["metadata"]:
                continue
            deletion = Deletion(_name(pod), _label(pod, shapes.GROUP), cause)
            self._before_delete(deletion)
            self.deletions.append(deletion)
            try:
                self._api.request("DELETE", pod_path(pod))
            except ApiError as error:
                if error.code != 404:
                    raise
        return bool(pods)

    def _is_waiting(self, cluster: Manifest, group: str) -> bool:
        awaited = self._awaited[_name(cluster), group]
        awaited.intersection_update(pod["metadata"]["uid"] for pod in self._pods.values())
        return bool(awaited)

    def _members(self, cluster: Manifest, group: str | None = None) -> list[Manifest]:
        return [
            pod
            for pod in self._pods.values()
            if _label(pod, shapes.CLUSTER) == _name(cluster)
            and group in (None, _label(pod, shapes.GROUP))
        ]

    def _write_status(self, cluster: Manifest, end: _EndOfPass | None) -> None:
        """A pass that ends early for another cause leaves the last failure as it is."""
        old = cluster.get("status", {})
        conditions = {each["type"]: each for each in old.get("conditions", [])}
        if end is None:
            conditions.pop("ReplicaFailure", None)
        elif end.failure:
            raised = {"type": "ReplicaFailure", "status": "True", "lastTransitionTime": now()}
            conditions["ReplicaFailure"] = conditions.get("ReplicaFailure", raised) | end.failure
        workers = [p for p in self._members(cluster) if _label(p, shapes.NODE_TYPE) == "worker"]
        groups = [g for g in cluster["spec"].get("workerGroupSpecs", []) if not g.get("suspend")]
        status = {
            "conditions": list(conditions.values()),
            "availableWorkerReplicas": sum(p["status"]["phase"] == "Running" for p in workers),
            "desiredWorkerReplicas": sum(_replicas(g) * g["numOfHosts"] for g in groups),
            "minWorkerReplicas": sum(g["minReplicas"] * g["numOfHosts"] for g in groups),
            "maxWorkerReplicas": min(sum(g["maxReplicas"] * g["numOfHosts"] for g in groups), MOST),
        }
        # A new generation alone is no cause to write.
        if any(old.get(field) != value for field, value in status.items()):
            status["observedGeneration"] = cluster["metadata"]["generation"]
            path = cluster_path(self._namespace, _name(cluster), "status")
            self._api.request("PATCH", path, {"status": status})


def _replicas(group: Manifest) -> int:
    return int(min(max(group["replicas"], group["minReplicas"]), group["maxReplicas"]))


def _name(manifest: Manifest) -> str:
    return str(manifest["metadata"]["name"])


def _label(pod: Manifest, key: str) -> str:
    return str(pod["metadata"].get("labels", {}).get(key, ""))


def _has_ended(pod: Manifest) -> bool:
    ray = pod["spec"]["containers"][0]["name"]
    states = [s["state"] for s in pod["status"].get("containerStatuses", []) if s["name"] == ray]
    return pod["status"]["phase"] in ("Failed", "Succeeded") or (
        pod["spec"]["restartPolicy"] == "Never" and any("terminated" in s for s in states)
    )


def _is_transient(error: Exception) -> bool:
    """An object went away, or a test is restarting the API server."""
    if isinstance(error, ApiError):
        return error.code in (404, 409, 429) or error.code >= 500
    return isinstance(error, httpx2.TransportError)
