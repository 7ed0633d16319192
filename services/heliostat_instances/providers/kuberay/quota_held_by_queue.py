"""Frees a ResourceQuota that the cluster's own gated pods have filled.

A gated pod counts against a ResourceQuota although it runs nothing. Ten gated GPU pods can so keep
a CPU pod from being created for as long as they wait. The newest of them then give way.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from heliostat.config.kuberay.quantity import parse_quantity
from heliostat.model.provider import Observation, ObservedInstance, WaitReason
from heliostat_instances.providers.kuberay.observation import PodCount
from heliostat_instances.providers.kuberay.raycluster import LiveCluster

# A pod that is gated for less time may only be on its way through the queue.
LONG_GATED_S = 30.0
# The time for the operator to delete the pods, and for the quota to count them out.
FREED_WITHIN_S = 10.0
# For this long, nothing gives way to a group that has itself given way.
NO_SWAP_BACK_S = 6 * 3600.0

_EXCEEDED = re.compile(r"exceeded quota: \S+, requested: (\S+), used: (\S+), limited: (\S+)")


class QuotaHeldByQueue:
    def __init__(self) -> None:
        self._leaving: set[tuple[str, str]] = set()
        self._for_group, self._since_s = "", -math.inf
        self._gave_way_s: dict[str, float] = {}

    def make_room(self, cluster: LiveCluster, count: PodCount, now_s: float) -> Observation:
        """The observation with the pods that are to give way, and without the refusal they end."""
        seen = count.observation
        for name in seen.refused if now_s >= self._since_s + FREED_WITHIN_S else ():
            may_ask = now_s >= self._gave_way_s.get(name, -math.inf) + NO_SWAP_BACK_S
            if may_ask and (leaving := _replicas_to_give_up(cluster, count, name, now_s)):
                self._leaving, self._for_group, self._since_s = leaving, name, now_s
                self._gave_way_s |= {group: now_s for group, _ in leaving}
        if now_s >= self._since_s + FREED_WITHIN_S:
            return seen
        cause = (
            f"this group's gated pods had filled a ResourceQuota that group {self._for_group} needs"
        )
        instances = (
            replace(pod, gives_way=cause)
            if pod.hindrance is WaitReason.GATED and _replica(pod) in self._leaving
            else pod
            for pod in seen.instances
        )
        return replace(seen, instances=tuple(instances), refused=seen.refused - {self._for_group})


def _replicas_to_give_up(
    cluster: LiveCluster, count: PodCount, refused: str, now_s: float
) -> set[tuple[str, str]]:
    """Enough for all the pods that `refused` lacks. A queue's oldest goes only for the first."""
    seen, group = count.observation, cluster.groups[refused]
    gated = {
        _replica(pod): pod
        for pod in sorted(seen.instances, key=lambda each: -each.create_time_s)
        if pod.hindrance is WaitReason.GATED and now_s >= pod.create_time_s + LONG_GATED_S
        if pod.node_type in cluster.groups
    }
    found = _EXCEEDED.search(cluster.create_failure)
    if found is None or any(name == refused for name, _ in gated):
        return set()
    requested, used, limited = map(_amounts, found.groups())
    pods = max(group.desired - count.groups[refused].made, 1) * group.hosts

    def lacks(new_pods: int) -> bool:
        return any(used.get(k, 0) + new_pods * n > limited.get(k, 0) for k, n in requested.items())

    left, spare = Counter(name for name, _ in gated), Counter(seen.targets)
    spare.subtract(seen.minimums)
    leaving = set()
    for name, replica in gated:
        frees = {key: cluster.groups[name].quota_use.get(key, 0) for key in requested}
        if (
            spare[name] > 0
            and any(frees.values())
            and lacks(pods if left[name] > 1 else group.hosts)
        ):
            used = {key: used.get(key, 0) - amount for key, amount in frees.items()}
            left[name], spare[name] = left[name] - 1, spare[name] - 1
            leaving.add((name, replica))
    return set() if lacks(group.hosts) else leaving


def _replica(pod: ObservedInstance) -> tuple[str, str]:
    return pod.node_type, pod.replica_id or pod.id


def _amounts(listed: str) -> Mapping[str, float]:
    """From text such as `pods=1,requests.cpu=500m`."""
    pairs = (each.partition("=") for each in listed.split(","))
    return {name: float(parse_quantity(amount) or 0) for name, _, amount in pairs}
