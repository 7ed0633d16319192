"""A RayCluster as the API server holds it: the parts that scaling reads and writes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from heliostat.config.kuberay.schema import MAX_INT32

_POD_STEM_CHARS = 50


@dataclass(frozen=True, slots=True)
class LiveGroup:
    index: int
    replicas: int
    least: int
    most: int
    hosts: int
    doomed: tuple[str, ...]
    """Its `workersToDelete`."""

    def clamped(self, replicas: int) -> int:
        """What the operator makes of a count."""
        return max(min(replicas, self.most), self.least)


@dataclass(frozen=True, slots=True)
class LiveCluster:
    name: str
    uid: str
    generation: int
    groups: Mapping[str, LiveGroup]
    """Without those that share a name, since a write could not tell them apart."""
    has_autoscaling: bool
    create_failure: str
    """Why the operator last failed to create a pod."""
    last_writer: str
    """The field manager that last changed the worker groups."""

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> Self:
        """The CRD's schema has checked the types, and filled in its defaults."""
        meta, spec = stored["metadata"], stored.get("spec") or {}
        entries = spec.get("workerGroupSpecs") or []
        names = Counter(entry.get("groupName") for entry in entries)
        stopped = bool(
            spec.get("suspend") or spec.get("idleSuspend") or meta.get("deletionTimestamp")
        )
        return cls(
            name=meta["name"],
            uid=meta["uid"],
            generation=meta["generation"],
            groups={
                entry["groupName"]: _group(index, entry, stopped)
                for index, entry in enumerate(entries)
                if names[entry.get("groupName")] == 1
            },
            has_autoscaling=bool(spec.get("enableInTreeAutoscaling")),
            create_failure=_create_failure(stored.get("status") or {}),
            last_writer=_last_writer(meta),
        )

    @property
    def revision(self) -> str:
        """Unlike `resourceVersion`, it does not change when the operator writes the status."""
        return f"{self.uid}/{self.generation}"

    def cannot_create(self, group: str) -> bool:
        """The failure names the pod, whose name begins with those of its cluster and its group."""
        stem = f"{self.name}-{group}".lower()[:_POD_STEM_CHARS]
        return f'"{stem}-worker-' in self.create_failure


def _group(index: int, entry: Mapping[str, Any], stopped: bool) -> LiveGroup:
    has_pods = not (stopped or entry.get("suspend"))
    return LiveGroup(
        index=index,
        replicas=entry.get("replicas", 0),
        least=max(entry.get("minReplicas", 0), 0) * has_pods,
        most=max(entry.get("maxReplicas", MAX_INT32), 0) * has_pods,
        hosts=max(entry.get("numOfHosts", 1), 1),
        doomed=tuple((entry.get("scaleStrategy") or {}).get("workersToDelete") or ()),
    )


def _create_failure(status: Mapping[str, Any]) -> str:
    for condition in status.get("conditions") or ():
        is_failure = (condition.get("type"), condition.get("status")) == ("ReplicaFailure", "True")
        if is_failure and condition.get("reason") == "FailedCreateWorkerPod":
            return " ".join(condition.get("message", "").split())
    return ""


def _last_writer(meta: Mapping[str, Any]) -> str:
    writes = [
        (entry.get("time", ""), entry.get("manager", ""))
        for entry in meta.get("managedFields") or ()
        if "f:workerGroupSpecs" in entry.get("fieldsV1", {}).get("f:spec", {})
    ]
    return str(max(writes, default=("", ""))[1])
