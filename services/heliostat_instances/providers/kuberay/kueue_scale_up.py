"""Decides how much of a scale-up to ask Kueue for, so that what fits the quota is admitted.

For an elastic RayCluster, Kueue makes one Workload of the `replicas` of all groups, and admits it
whole or not at all. Ten GPU pods with quota for four would get none, and would keep a CPU group
from growing too. The operator leaves surplus pods alone, and Kueue ungates as many pods as it has
admitted. So all ten pods are made and stay gated, and only `replicas` goes up and down.

Groups that Kueue has not declined are asked for first, together and in full. The others take
turns, each with a binary search for what fits: 10, 5, 2 (admitted), 1 (admitted), 1 (admitted), 1.
The last request stays in the queue.

Kueue orders its queue by the time at which a request was first made, and frees no quota while a
request waits. So when another group shrinks, the request is withdrawn for a few seconds, which lets
other teams have that quota. `replicas` is never put below the number of admitted pods, so that no
pod runs outside the quota.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, repeat

from heliostat.model.reason import counted
from heliostat_instances.providers.kuberay.kueue_workloads import Workload, replicas_too_many
from heliostat_instances.providers.kuberay.observation import GroupPods
from heliostat_instances.providers.kuberay.raycluster import LiveCluster

# Kueue admits within a second or two. With no Workload to read, this much silence is a refusal.
ANSWER_S = 10.0
# How long a group for which nothing fits has the place in the queue, if others wait for it too.
TURN_S = 30.0
# While a request waits, Kueue does not adjust the quota that the cluster holds. So after pods have
# gone, or someone has lowered `replicas`, only the pods that run are asked for, for this long.
SETTLE_S = 5.0


@dataclass
class _Search:
    too_many: int
    """The fewest further replicas that are known not to fit."""
    next_try: int
    declined_s: float


class ElasticScaleUp:
    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}
        """By group: what Kueue last said about it."""
        self.group_sizes: dict[str, tuple[int, ...]] = {}
        self._settled_s = -math.inf
        self._is_settling = False
        self._searches: dict[str, _Search] = {}
        self._admitted: dict[str, frozenset[str]] = {}
        self._reserved: dict[str, int] = {}
        self._asked: tuple[frozenset[str], float] = frozenset(), 0.0
        """The groups of the request that Kueue has now, and since when."""

    def see(
        self,
        cluster: LiveCluster,
        pods: Mapping[str, GroupPods],
        targets: Mapping[str, int],
        workloads: Sequence[Workload],
        now_s: float,
    ) -> None:
        own = [each for each in workloads if each.job_uid in cluster.job_uids]
        self._reserved = {
            name: max((x.pods.get(name.lower(), 0) for x in own if x.has_quota), default=0)
            // group.hosts
            for name, group in cluster.groups.items()
        }
        shrunk = {k for k, x in pods.items() if len(x.admitted) < len(self._admitted.get(k, ()))}
        has_progress = self._count_admitted(pods)
        waiting = self._waiting(cluster, pods, targets)
        is_short = any(cluster.groups[k].replicas < len(x.admitted) for k, x in pods.items())
        if is_short or (shrunk - waiting.keys() and self._searches):
            self._settled_s = now_s + SETTLE_S
        self._is_settling = now_s < self._settled_s
        self._searches = {name: x for name, x in self._searches.items() if name in waiting}
        self.reasons = {
            name: x for name, x in self.reasons.items() if name in pods and pods[name].gated
        }
        asked = self._request(cluster, waiting)
        is_written = all(
            cluster.groups[name].replicas == replicas
            for name, replicas in self.replicas(cluster, pods, targets).items()
        )
        is_heard = is_written and any(pods[name].gated for name in asked)
        if has_progress or not is_heard or self._asked[0] != asked.keys():
            self._asked = frozenset(asked), now_s
        answer = next((each for each in own if cluster.is_described_by(each.pods)), None)
        if answer and answer.waits_for:
            named = [name for name in asked if name.lower() in answer.misfits]
            gated = (name for name in pods if pods[name].gated)
            self.reasons |= dict.fromkeys(named or asked or gated, answer.waits_for)
        if is_heard:
            self._step_down(cluster, waiting, asked, answer, now_s)

    def replicas(
        self, cluster: LiveCluster, pods: Mapping[str, GroupPods], targets: Mapping[str, int]
    ) -> dict[str, int]:
        """The `replicas` to write for each elastic group. Kueue does not apply `minReplicas`."""
        waiting = self._waiting(cluster, pods, targets)
        asked, counts = self._request(cluster, waiting), {}
        for name, group in cluster.groups.items():
            if group.is_elastic and group.most:
                # Pods that are still busy beyond a lowered `maxReplicas` go on using quota.
                running = min(targets[name], len(pods[name].admitted))
                counts[name] = max(group.clamped(targets[name] + pods[name].lingering), running)
                # Until the operator has made the pods, only `replicas` says that we want them.
                if name in waiting and targets[name] <= max(pods[name].staying, group.least):
                    counts[name] -= waiting[name][-1] - asked.get(name, 0)
        return counts

    def describe(self, name: str, cluster: LiveCluster, pods: GroupPods) -> str:
        """Why a group's gated pods wait, or nothing while they are simply asked for."""
        said, group = self.reasons.get(name, ""), cluster.groups[name]
        asked = group.replicas - len(pods.admitted) - pods.lingering
        own = ""
        if name in self._searches and asked < len(pods.gated):
            of = f"{asked} of {counted(len(pods.gated), 'waiting replica')}"
            own = f"Heliostat asks for {of}" if asked > 0 else "Heliostat will ask again soon"
            own += ", since Kueue admits a scale-up whole or not at all"
        return "; ".join(filter(None, [said, own]))

    def _count_admitted(self, pods: Mapping[str, GroupPods]) -> bool:
        """Returns whether Kueue has admitted any replica since the last call."""
        before, self._admitted = self._admitted, {name: x.admitted for name, x in pods.items()}
        new = {name: len(x - before.get(name, x)) for name, x in self._admitted.items()}
        for name, search in list(self._searches.items()):
            search.too_many -= new.get(name, 0)
            search.next_try -= new.get(name, 0)
            if search.too_many <= 0:
                # Quota has been freed, and nothing is known of how much.
                del self._searches[name]
            elif search.next_try <= 0:
                search.next_try = search.too_many // 2
        return any(new.values())

    def _waiting(
        self, cluster: LiveCluster, pods: Mapping[str, GroupPods], targets: Mapping[str, int]
    ) -> dict[str, list[int]]:
        """By group: the numbers of further replicas that would be of use. The last is all."""
        waiting = {}
        for name, group in cluster.groups.items():
            has = max(len(pods[name].admitted), self._reserved.get(name, 0) - pods[name].lingering)
            if group.is_elastic and (replicas := group.clamped(targets[name]) - has) > 0:
                # Kueue ungates pods in order of name, so it would admit parts of several replicas.
                sizes = (replicas,) if group.hosts > 1 else self.group_sizes.get(name, ())
                steps = accumulate([*repeat(1, replicas - sum(sizes)), *sizes])
                waiting[name] = [*(each for each in steps if each < replicas), replicas]
        return waiting

    def _request(self, cluster: LiveCluster, waiting: Mapping[str, list[int]]) -> dict[str, int]:
        """By group: the further replicas to ask for now."""
        if self._is_settling:
            return {}
        new = {name: steps[-1] for name, steps in waiting.items() if name not in self._searches}
        if new or not waiting:
            return new

        def order(name: str) -> tuple[bool, float, bool]:
            search, uses = self._searches[name], cluster.groups[name].quota_use
            has_devices = any(key.startswith("limits.") and "/" in key for key in uses)
            return search.too_many <= waiting[name][0], search.declined_s, has_devices

        name = min(waiting, key=order)
        steps, most = waiting[name], self._searches[name].next_try
        return {name: max((each for each in steps if each <= most), default=steps[0])}

    def _step_down(
        self,
        cluster: LiveCluster,
        waiting: Mapping[str, list[int]],
        asked: Mapping[str, int],
        answer: Workload | None,
        now_s: float,
    ) -> None:
        waited_s = now_s - self._asked[1]
        declined = [name for name in asked if answer and name.lower() in answer.declined]
        if answer is None and waited_s >= ANSWER_S:
            declined = list(asked)
        for name in declined:
            last, count = self._searches.get(name), asked[name]
            if last and last.too_many <= count <= waiting[name][0] and waited_s < TURN_S:
                continue
            misfit = answer.declined[name.lower()] if answer else ""
            if over := replicas_too_many(misfit, cluster.groups[name].quota_use):
                search = _Search(max(count - over + 1, 1), count - over, now_s)
            elif answer is None and len(asked) > 1:
                # Any of them may be the cause, so each is tried by itself.
                search = _Search(count + 1, count, now_s)
            else:
                search = _Search(count, count // 2, now_s)
            self._searches[name] = search
            self._asked = frozenset(), now_s
