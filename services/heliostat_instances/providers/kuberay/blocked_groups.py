"""Keeps a group whose pods are refused from holding up the groups that come after it.

The operator goes through the groups in order, and stops at the first pod that it cannot create, as
under a ResourceQuota or an admission webhook. Later groups then neither grow nor shrink. The
lifecycle takes a refused launch back. Two things are left to do here:

- No earlier group is raised until the operator has served the later ones, since it could be
  refused too.
- A pod that `minReplicas` requires cannot be taken back, so that minimum is lowered for the few
  seconds that the operator needs.
"""

from collections.abc import Mapping

from heliostat_instances.providers.kuberay.observation import PodCount
from heliostat_instances.providers.kuberay.raycluster import LiveCluster

# Otherwise two groups that are both short of their minimum would make way for each other for ever.
TRY_A_MINIMUM_EVERY_S = 300.0


class BlockedGroups:
    def __init__(self) -> None:
        self.may_not_grow: frozenset[str] = frozenset()
        self.lowered_minimums: Mapping[str, int] = {}
        self._minimum_refused_s: dict[str, float] = {}

    def see(self, cluster: LiveCluster, count: PodCount, now_s: float) -> None:
        groups, pods, seen = cluster.groups, count.groups, count.observation
        at_minimum = {name for name in groups if seen.targets[name] <= seen.minimums[name]}
        self._minimum_refused_s = {
            name: since_s
            for name, since_s in self._minimum_refused_s.items()
            if name in at_minimum and now_s < since_s + TRY_A_MINIMUM_EVERY_S
        } | dict.fromkeys(at_minimum & seen.refused, now_s)
        last_waiting = max(
            (
                group.index
                for name, group in groups.items()
                if pods[name].has_work_for_the_operator
                if name not in seen.refused and name not in self._minimum_refused_s
            ),
            default=0,
        )
        earlier = {name: group for name, group in groups.items() if group.index < last_waiting}
        self.lowered_minimums = {
            name: pods[name].made
            for name, group in earlier.items()
            if name in self._minimum_refused_s or group.written_least < group.least
            if name in at_minimum and pods[name].made < group.least
        }
        # Under Kueue, a count for which the operator cannot make pods yet would hold up the others.
        skipped = (
            k for k, x in pods.items() if groups[k].is_elastic and x.is_skipped and not x.is_stuck
        )
        blocking = earlier if cluster.create_failure else self.lowered_minimums
        self.may_not_grow = frozenset([*blocking, *skipped])
