"""What Kueue's Workloads say about the pods that it holds behind a scheduling gate."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import lightkube
from lightkube.generic_resource import create_namespaced_resource
from lightkube.operators import in_

from heliostat.config.kuberay.quantity import parse_quantity
from heliostat.errors import NotFoundError
from heliostat.kubernetes.client import translated

_JOB_UID = "kueue.x-k8s.io/job-uid"
# Each holds a pod template for every group, and the finished ones stay.
_PAGE_SIZE = 20
_NEWER, _OLDER = (
    create_namespaced_resource("kueue.x-k8s.io", version, "Workload", "workloads")
    for version in ("v1beta2", "v1beta1")
)
_POD_SET = re.compile(r"couldn't assign flavors to pod set ([^\s:]+): ([^;]*)")
_IN_USE = re.compile(r"insufficient unused quota for (\S+) in flavor \S+, (\S+) more needed")
_ABOVE_MAXIMUM = re.compile(
    r"insufficient quota for (\S+) in flavor \S+, previously considered podsets requests "
    r"\((\S+)\) \+ current podset request \((\S+)\) > maximum capacity \((\S+)\)"
)


class Workload(NamedTuple):
    """One that has not finished. Kueue names a pod set after its group, in lower case."""

    job_uid: str
    """That of the RayCluster, of its RayJob or RayService, or of one pod."""
    pods: Mapping[str, int]
    """By pod set."""
    has_quota: bool
    waits_for: str
    """In Kueue's own words. It is empty once admitted, and until Kueue has looked at it."""

    @property
    def declined(self) -> dict[str, str]:
        """By pod set: why it does not fit. While Kueue pre-empts for it, none is declined."""
        return {} if "Pending the preemption" in self.waits_for else self.misfits

    @property
    def misfits(self) -> dict[str, str]:
        return dict(_POD_SET.findall(self.waits_for))


async def list_workloads(
    client: lightkube.AsyncClient, namespace: str, job_uids: Collection[str]
) -> list[Workload]:
    async def listed(version: Any) -> list[Workload]:
        labels = {_JOB_UID: in_(job_uids)}
        with translated("list Kueue's Workloads"):
            listing = client.list(
                version, namespace=namespace, labels=dict(labels), chunk_size=_PAGE_SIZE
            )
            return [found async for stored in listing if (found := read_workload(stored))]

    try:
        return await listed(_NEWER)
    except NotFoundError:
        return await listed(_OLDER)


def read_workload(stored: Mapping[str, Any]) -> Workload | None:
    meta, status = stored["metadata"], stored.get("status") or {}
    conditions = {each["type"]: each for each in status.get("conditions") or ()}
    holds = {name for name, each in conditions.items() if each["status"] == "True"}
    if "Finished" in holds:
        return None
    waits_for, quota = "", conditions.get("QuotaReserved")
    if "QuotaReserved" in holds:
        checks = (each for each in status.get("admissionChecks") or () if each["state"] != "Ready")
        waits_for = "; ".join(
            f"admission check {each['name']} is {each['state']}: {each.get('message', '')}"
            for each in checks
        )
    elif quota and quota.get("observedGeneration") in (None, meta["generation"]):
        waits_for = quota["message"]
    return Workload(
        meta["labels"][_JOB_UID],
        {each["name"]: each.get("count", 1) for each in stored["spec"]["podSets"]},
        "QuotaReserved" in holds and "Evicted" not in holds,
        " ".join(waits_for.split()),
    )


def replicas_too_many(misfit: str, requests: Mapping[str, float]) -> int | None:
    """From Kueue's words on one pod set, and what one replica requests. None if they do not say.

    The flavor that lacks least of a resource counts, and then the resource that is shortest.
    """
    lacking: defaultdict[str, list[float]] = defaultdict(list)
    for resource, more in _IN_USE.findall(misfit):
        lacking[resource].append(_amount(more))
    for resource, others, own, most in _ABOVE_MAXIMUM.findall(misfit):
        lacking[resource].append(_amount(others) + _amount(own) - _amount(most))
    known = [min(each) / requests[name] for name, each in lacking.items() if requests.get(name)]
    return max(math.ceil(round(max(known), 6)), 1) if known else None


def _amount(quantity: str) -> float:
    return float(parse_quantity(quantity) or 0)
