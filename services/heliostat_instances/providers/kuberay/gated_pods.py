"""Reads the Workloads of gated pods from Kueue, and gives each pod the queue's own reason."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import lightkube

from heliostat.model.provider import ObservedInstance, WaitReason
from heliostat_instances.providers.kuberay.kueue_scale_up import ANSWER_S, ElasticScaleUp
from heliostat_instances.providers.kuberay.kueue_workloads import Workload, list_workloads
from heliostat_instances.providers.kuberay.observation import PodCount
from heliostat_instances.providers.kuberay.optional_read import OptionalRead
from heliostat_instances.providers.kuberay.pods import MAX_DETAIL_CHARS, PodSummary
from heliostat_instances.providers.kuberay.raycluster import LiveCluster

# Most pods are ungated sooner than this, and then nothing needs to be read.
READ_AFTER_S = 2.0
READ_EVERY_S = 15.0
_KUEUE = "kueue.x-k8s.io/"


class GatedPods:
    def __init__(self, client: lightkube.AsyncClient, namespace: str) -> None:
        self._list = partial(list_workloads, client, namespace)
        self._read = OptionalRead[list[Workload]]([])
        self._oldest: dict[str, PodSummary] = {}
        self._changed = "", -math.inf

    @property
    def workloads(self) -> list[Workload]:
        return self._read.value

    async def refresh(
        self, cluster: LiveCluster, hosts: Mapping[str, PodSummary], now_s: float
    ) -> None:
        if cluster.revision != self._changed[0]:
            self._changed = cluster.revision, now_s
        held = (x for x in hosts.values() if x.gates and any(_KUEUE in gate for gate in x.gates))
        newest_first = sorted(held, key=lambda each: -each.instance.create_time_s)
        # Where each pod has a Workload of its own, the oldest speaks for its group.
        self._oldest = {each.instance.node_type: each for each in newest_first}
        if not newest_first or now_s < newest_first[-1].instance.create_time_s + READ_AFTER_S:
            self._read.value = []
            return
        uids = [*cluster.job_uids, *(each.uid for each in self._oldest.values())]
        awaits_answer = now_s < self._changed[1] + ANSWER_S
        every_s = READ_AFTER_S if awaits_answer else READ_EVERY_S
        await self._read.refresh(partial(self._list, uids), every_s)

    def explained(
        self, cluster: LiveCluster, count: PodCount, elastic: ElasticScaleUp
    ) -> tuple[ObservedInstance, ...]:
        by_job = {each.job_uid: each.waits_for for each in self.workloads}
        reasons = {
            name: elastic.describe(name, cluster, count.groups[name])
            if cluster.groups[name].is_elastic
            else by_job.get(pod.uid, "")
            for name, pod in self._oldest.items()
            if name in count.groups
        }
        if not any(reasons.values()):
            return count.observation.instances
        return tuple(
            replace(pod, detail=f"the pod is queued in Kueue: {reason}"[:MAX_DETAIL_CHARS])
            if pod.hindrance is WaitReason.GATED and (reason := reasons.get(pod.node_type))
            else pod
            for pod in count.observation.instances
        )
