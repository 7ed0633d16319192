"""A RayCluster as the API server holds it: the parts that scaling reads and writes."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from heliostat.config.kuberay.kueue import ELASTIC_JOB
from heliostat.config.kuberay.quantity import parse_quantity
from heliostat.config.kuberay.schema import MAX_INT32
from heliostat_instances.providers.kuberay.min_replicas import as_the_user_wrote

_POD_STEM_CHARS = 50


@dataclass(frozen=True, slots=True)
class LiveGroup:
    index: int
    replicas: int
    min_replicas: int
    """As it is stored. For a few seconds it may be Heliostat's: see `min_replicas.py`."""
    own_min_replicas: int
    most: int
    hosts: int
    doomed: tuple[str, ...]
    """Its `workersToDelete`."""
    is_elastic: bool = False
    """Kueue admits its pods as part of one Workload for the whole cluster."""
    quota_use: Mapping[str, float] = field(default_factory=dict)
    """What one replica uses, by the names of Kueue's quotas and of a ResourceQuota. It is known
    only for an elastic group, or while a pod is refused."""

    @property
    def least(self) -> int:
        return max(self.own_min_replicas, 0) if self.most else 0

    @property
    def written_least(self) -> int:
        return max(self.min_replicas, 0) if self.most else 0

    @property
    def desired(self) -> int:
        """The replicas that the operator makes of the stored counts."""
        return max(min(self.replicas, self.most), self.written_least)

    def clamped(self, replicas: int) -> int:
        return max(min(replicas, self.most), self.least)


@dataclass(frozen=True, slots=True)
class LiveCluster:
    name: str
    uid: str
    generation: int
    annotations: Mapping[str, str]
    """They hold the policy, and a change to them leaves the generation as it is."""
    groups: Mapping[str, LiveGroup]
    """In the spec's order. Without those that share a name, which no write could tell apart."""
    repeated_names: frozenset[str]
    has_autoscaling: bool
    create_failure: str
    """Why the operator last failed to create a pod."""
    status_is_current: bool
    """Otherwise the operator has not yet seen the present counts."""
    job_uids: tuple[str, ...]
    """Its own, and that of its RayJob or RayService."""
    last_writer: str
    """The field manager that last changed the worker groups."""

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> Self:
        """The CRD's schema has checked the types, and filled in its defaults."""
        meta, spec, status = (stored.get(key) or {} for key in ("metadata", "spec", "status"))
        entries = spec.get("workerGroupSpecs") or []
        own = (as_the_user_wrote(stored).get("spec") or {}).get("workerGroupSpecs") or []
        names = Counter(entry.get("groupName") for entry in entries)
        stopped = is_stopped(stored)
        failure = _create_failure(status)
        groups = [_group(n, each, own[n], stopped, bool(failure)) for n, each in enumerate(entries)]
        desired = sum(group.desired * group.hosts for group in groups)
        return cls(
            name=meta["name"],
            uid=meta["uid"],
            generation=meta["generation"],
            annotations=meta.get("annotations") or {},
            groups={
                entry["groupName"]: group
                for entry, group in zip(entries, groups, strict=True)
                if names[entry.get("groupName")] == 1
            },
            repeated_names=frozenset(name for name, uses in names.items() if uses > 1),
            has_autoscaling=bool(spec.get("enableInTreeAutoscaling")),
            create_failure=failure,
            # The operator writes no status when only `observedGeneration` would change.
            status_is_current=status.get("observedGeneration") == meta["generation"]
            or status.get("desiredWorkerReplicas", 0) == desired,
            job_uids=(meta["uid"], *(each["uid"] for each in meta.get("ownerReferences") or ())),
            last_writer=_last_writer(meta),
        )

    @property
    def revision(self) -> str:
        """Unlike `resourceVersion`, it does not change when the operator writes the status."""
        return f"{self.uid}/{self.generation}"

    def has_removed(self, group: str) -> bool:
        """For the group of a worker pod: whether the spec no longer has it."""
        return group not in self.groups and group not in self.repeated_names

    def failure_names(self, group: str) -> bool:
        """A quota's refusal names the pod, whose name begins with its cluster and its group."""
        stem = f"{self.name}-{group}".lower()[:_POD_STEM_CHARS]
        return f'"{stem}-worker-' in self.create_failure

    def is_described_by(self, pod_sets: Mapping[str, int]) -> bool:
        """Whether a Workload of Kueue with these counts is for the present `replicas`."""
        groups = self.groups.items()
        return all(pod_sets.get(name.lower()) == x.replicas * x.hosts for name, x in groups)


def is_stopped(stored: Mapping[str, Any]) -> bool:
    """Whether it is suspended or being deleted."""
    meta, spec = (stored.get(key) or {} for key in ("metadata", "spec"))
    return bool(spec.get("suspend") or spec.get("idleSuspend") or meta.get("deletionTimestamp"))


def _group(
    index: int, entry: Mapping[str, Any], own: Mapping[str, Any], stopped: bool, is_refused: bool
) -> LiveGroup:
    has_pods = not (stopped or entry.get("suspend"))
    pod, hosts = entry.get("template", {}).get("spec", {}), max(entry.get("numOfHosts", 1), 1)
    is_elastic = {"name": ELASTIC_JOB} in pod.get("schedulingGates", ())
    return LiveGroup(
        index=index,
        replicas=entry.get("replicas", 0),
        min_replicas=entry.get("minReplicas", 0),
        own_min_replicas=own.get("minReplicas", 0),
        most=max(entry.get("maxReplicas", MAX_INT32), 0) * has_pods,
        hosts=hosts,
        doomed=tuple((entry.get("scaleStrategy") or {}).get("workersToDelete") or ()),
        is_elastic=is_elastic,
        quota_use=_quota_use(pod, hosts) if is_elastic or is_refused else {},
    )


def _quota_use(pod: Mapping[str, Any], hosts: int) -> dict[str, float]:
    total = defaultdict[str, float](float, dict.fromkeys(("pods", "count/pods"), hosts))
    for container in pod.get("containers", ()):
        resources = container.get("resources", {})
        limits = resources.get("limits", {})
        requests = limits | resources.get("requests", {})
        for prefix, amounts in (("", requests), ("requests.", requests), ("limits.", limits)):
            for name, amount in amounts.items():
                total[prefix + name] += hosts * float(parse_quantity(str(amount)) or 0)
    return dict(total)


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
