"""A stand-in for Kueue with one ClusterQueue and one flavor, written from a reading of its source.

It admits an elastic RayCluster in Workload slices, and a pod that has the queue's label by itself.
It has no webhook, so a test puts the gate in the pod templates: see `elastic` and `queued`.
"""

import contextlib
import itertools
import secrets
import threading
from collections import Counter

from tests.kubernetes.api_server import ApiError, cluster_path, core_path
from tests.kubernetes.kubelets import now, pod_path
from tests.kubernetes.operator import POLL_S
from tests.kubernetes.pods import CLUSTER, GROUP, HEAD_GROUP
from tests.support.waiting import wait_until

ELASTIC_GATE, POD_GATE = "kueue.x-k8s.io/elastic-job", "kueue.x-k8s.io/admission"
QUEUE = {"kueue.x-k8s.io/queue-name": "team"}
GPU = "nvidia.com/gpu"
_API = "kueue.x-k8s.io/v1beta2"
_SCHEMA = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
_CRD = {
    "metadata": {"name": "workloads.kueue.x-k8s.io"},
    "spec": {
        "group": "kueue.x-k8s.io",
        "scope": "Namespaced",
        "names": {"kind": "Workload", "plural": "workloads"},
        "versions": [
            {"name": "v1beta2", "served": True, "storage": True, "schema": _SCHEMA}
            | {"subresources": {"status": {}}}
        ],
    },
}


def elastic(cluster):
    """The RayCluster as Kueue's webhook leaves it."""
    cluster["metadata"].setdefault("labels", {}).update(QUEUE)
    cluster["metadata"].setdefault("annotations", {})[ELASTIC_GATE] = "true"
    for group in [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]:
        group["template"]["spec"]["schedulingGates"] = [{"name": ELASTIC_GATE}]
    return cluster


def queued(group):
    """A worker group whose pods Kueue admits one by one."""
    group["template"]["metadata"] = {"labels": dict(QUEUE)}
    group["template"]["spec"]["schedulingGates"] = [{"name": POD_GATE}]
    return group


class Kueue:
    """Only GPUs have a quota. `free_gpus` is what other teams leave of it."""

    def __init__(self, api, namespace, free_gpus):
        self.free_gpus = free_gpus
        self.requests = []
        """The pod counts of each slice that was declined, in order."""
        self._api, self._namespace = api, namespace
        self._path = f"/apis/{_API}/namespaces/{namespace}/workloads"
        self._serial = itertools.count()
        self._done, self._failure = threading.Event(), None
        self._thread = threading.Thread(target=self._run, name="kueue", daemon=True)

    def __enter__(self):
        def is_served():
            with contextlib.suppress(ApiError):
                return self._api.request("GET", self._path)

        self._api.ensure("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", _CRD)
        wait_until(is_served, "the CRD of Workloads")
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()
        if self._failure:
            raise self._failure

    def admitted(self):
        """The pod counts for which an elastic cluster holds quota."""
        return [_counts(x) for x in self._unfinished() if _is(x, "QuotaReserved")][-1]

    def pending(self):
        """The Workloads that wait, by name."""
        return {x["metadata"]["name"]: x for x in self._unfinished() if not _is(x, "QuotaReserved")}

    def _run(self):
        while not self._done.wait(2 * POLL_S):
            try:
                pods = self._api.request("GET", core_path(self._namespace, "pods"))["items"]
                for cluster in self._api.request("GET", cluster_path(self._namespace))["items"]:
                    if ELASTIC_GATE in cluster["metadata"].get("annotations", {}):
                        self._admit_cluster(cluster, pods)
                self._admit_pods(pods)
            except Exception as error:
                if not (isinstance(error, ApiError) and error.code in (404, 409, 422)):
                    self._failure = error
                    return

    def _admit_cluster(self, cluster, pods):
        groups, uid = cluster["spec"]["workerGroupSpecs"], cluster["metadata"]["uid"]
        wanted = {"head": 1} | {g["groupName"]: g["replicas"] * g["numOfHosts"] for g in groups}
        gpus = {g["groupName"]: _gpus(g["template"]) for g in groups}
        slices = [each for each in self._unfinished() if _job(each) == uid]
        admitted = next((each for each in slices if _is(each, "QuotaReserved")), None)
        pending = next((each for each in slices if each is not admitted), None)
        granted = _counts(admitted) if admitted else {}
        if pending is None and admitted and all(n <= granted[k] for k, n in wanted.items()):
            granted = _counts(self._resized(admitted, wanted))
        else:
            pending = self._resized(pending or self._create(uid, wanted), wanted)
            if misfit := self._misfit(wanted, gpus):
                if self._set(pending, "QuotaReserved", "False", misfit):
                    self.requests.append(wanted)
            else:
                self._set(pending, "QuotaReserved", "True")
                if admitted:
                    self._set(admitted, "Finished", "True")
                granted = wanted
        own = [p for p in pods if p["metadata"]["labels"][CLUSTER] == cluster["metadata"]["name"]]
        room = Counter(granted)
        room.subtract(_pod_set(pod) for pod in own if not _gates(pod))
        for pod in sorted(filter(_gates, own), key=lambda pod: pod["metadata"]["name"]):
            if room[_pod_set(pod)] > 0:
                room[_pod_set(pod)] -= 1
                self._ungate(pod)

    def _admit_pods(self, pods):
        pods = [p for p in pods if QUEUE.items() <= p["metadata"].get("labels", {}).items()]
        free = self.free_gpus - sum(_gpus(pod) for pod in pods if not _gates(pod))
        workloads = {_job(each): each for each in self._unfinished()} if pods else {}
        for pod in sorted(filter(_gates, pods), key=lambda p: p["metadata"]["creationTimestamp"]):
            uid = pod["metadata"]["uid"]
            workload = workloads.get(uid) or self._create(uid, {"main": 1})
            if _gpus(pod) > free:
                self._set(workload, "QuotaReserved", "False", _lacks("main", _gpus(pod) - free))
            else:
                free -= _gpus(pod)
                self._set(workload, "QuotaReserved", "True")
                self._ungate(pod)

    def _misfit(self, wanted, gpus):
        """Kueue stops at the first pod set that does not fit."""
        used = 0
        for name, each in gpus.items():
            used += each * wanted[name]
            if each * wanted[name] and used > self.free_gpus:
                return _lacks(name, used - self.free_gpus)
        return ""

    def _unfinished(self):
        listed = self._api.request("GET", self._path)["items"]
        return [each for each in listed if not _is(each, "Finished")]

    def _create(self, job_uid, counts):
        name = f"slice-{next(self._serial)}-{secrets.token_hex(2)}"
        metadata = {"name": name, "labels": {"kueue.x-k8s.io/job-uid": job_uid}}
        workload = {"apiVersion": _API, "kind": "Workload", "metadata": metadata}
        return self._api.request("POST", self._path, workload | _spec(counts))

    def _resized(self, workload, counts):
        if _counts(workload) == counts:
            return workload
        return self._api.request("PATCH", self._at(workload), _spec(counts))

    def _set(self, workload, kind, status, message=""):
        """Returns whether that was a change."""
        old = {each["type"]: each for each in workload.get("status", {}).get("conditions", [])}
        new = {"type": kind, "status": status, "message": message}
        new["observedGeneration"] = workload["metadata"]["generation"]
        if new.items() <= old.get(kind, {}).items():
            return False
        conditions = list((old | {kind: new | {"lastTransitionTime": now()}}).values())
        change = {"status": {"conditions": conditions}}
        self._api.request("PATCH", f"{self._at(workload)}/status", change)
        return True

    def _at(self, workload):
        return f"{self._path}/{workload['metadata']['name']}"

    def _ungate(self, pod):
        self._api.request("PATCH", pod_path(pod), {"spec": {"schedulingGates": None}})


def _lacks(pod_set, gpus):
    return (
        f"couldn't assign flavors to pod set {pod_set}: "
        f"insufficient unused quota for {GPU} in flavor default, {gpus} more needed"
    )


def _is(workload, kind):
    conditions = workload.get("status", {}).get("conditions", [])
    return any((each["type"], each["status"]) == (kind, "True") for each in conditions)


def _job(workload):
    return workload["metadata"]["labels"]["kueue.x-k8s.io/job-uid"]


def _counts(workload):
    return {each["name"]: each["count"] for each in workload["spec"]["podSets"]}


def _spec(counts):
    return {"spec": {"podSets": [{"name": name, "count": n} for name, n in counts.items()]}}


def _gpus(pod):
    return int(pod["spec"]["containers"][0]["resources"]["limits"].get(GPU, 0))


def _gates(pod):
    return pod["spec"].get("schedulingGates")


def _pod_set(pod):
    group = pod["metadata"]["labels"][GROUP]
    return "head" if group == HEAD_GROUP else group
