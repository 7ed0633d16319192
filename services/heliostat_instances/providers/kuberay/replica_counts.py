"""Works out each group's `replicas` and `minReplicas` from the targets.

`replicas` is usually the target. It differs where Kueue or the operator would otherwise let one
group hold up another.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from heliostat.model.provider import GroupChange
from heliostat_instances.providers.kuberay.blocked_groups import BlockedGroups
from heliostat_instances.providers.kuberay.kueue_scale_up import ElasticScaleUp
from heliostat_instances.providers.kuberay.kueue_workloads import Workload
from heliostat_instances.providers.kuberay.observation import PodCount
from heliostat_instances.providers.kuberay.operator_probe import raised_minimum
from heliostat_instances.providers.kuberay.raycluster import LiveCluster


class Counts(NamedTuple):
    replicas: int
    min_replicas: int


class ReplicaCounts:
    def __init__(self) -> None:
        self.kueue = ElasticScaleUp()
        self._blocked = BlockedGroups()
        self._doubted_s = math.inf
        self._in_doubt_for_s = 0.0

    def see(
        self,
        cluster: LiveCluster,
        count: PodCount,
        workloads: Sequence[Workload],
        now_s: float,
        *,
        operator_may_reject: bool = False,
    ) -> None:
        self._blocked.see(cluster, count, now_s)
        self.kueue.see(cluster, count.groups, count.observation.targets, workloads, now_s)
        self._doubted_s = min(self._doubted_s, now_s) if operator_may_reject else math.inf
        self._in_doubt_for_s = max(now_s - self._doubted_s, 0)

    def to_write(
        self, cluster: LiveCluster, count: PodCount, changes: Mapping[str, GroupChange]
    ) -> dict[str, Counts]:
        """For the groups whose counts are not yet as they should be."""
        targets, groups = dict(count.observation.targets), cluster.groups
        for name, change in changes.items():
            most = targets[name] if name in self._blocked.may_not_grow else change.target
            targets[name] = min(change.target, most)
            self.kueue.group_sizes[name] = change.group_sizes
        replicas = {
            name: group.clamped(targets[name] + count.groups[name].lingering)
            if name in changes or group.written_least < group.least
            else group.replicas
            for name, group in groups.items()
        }
        replicas |= self.kueue.replicas(cluster, count.groups, targets)
        lowered = {k: n for k, n in self._blocked.lowered_minimums.items() if k in groups}
        replicas |= {name: min(replicas[name], least) for name, least in lowered.items()}
        minimums = raised_minimum(cluster, replicas, self._in_doubt_for_s) | lowered
        wanted = {
            name: Counts(replicas[name], minimums.get(name, group.own_min_replicas))
            for name, group in groups.items()
        }
        return {
            name: counts
            for name, counts in wanted.items()
            if counts != (groups[name].replicas, groups[name].min_replicas)
        }


def as_the_user_set(cluster: LiveCluster) -> dict[str, Counts]:
    """For the groups whose `minReplicas` is Heliostat's at present."""
    return {
        name: Counts(group.clamped(group.replicas), group.own_min_replicas)
        for name, group in cluster.groups.items()
        if group.min_replicas != group.own_min_replicas
    }
