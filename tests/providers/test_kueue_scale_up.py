"""The search for what Kueue will admit, in virtual time, and the reading of its Workloads."""

import pytest

from heliostat.model.group_sizes import marks_for, sizes_from
from heliostat_instances.providers.kuberay.kueue_scale_up import ANSWER_S, TURN_S, ElasticScaleUp
from heliostat_instances.providers.kuberay.kueue_workloads import (
    Workload,
    read_workload,
    replicas_too_many,
)
from heliostat_instances.providers.kuberay.observation import GroupPods
from heliostat_instances.providers.kuberay.raycluster import LiveCluster
from tests.kubernetes.kueue import GPU, elastic
from tests.kubernetes.manifests import group, ray_cluster


class Queue:
    """Each group has a flavor of its own, with `free` replicas. All pods have been made."""

    def __init__(self, wanted, free, *, is_readable=False, hosts=1):
        self.wanted, self.free, self.is_readable, self.hosts = wanted, free, is_readable, hosts
        self.replicas, self.admitted = dict(wanted), dict.fromkeys(wanted, 0)
        self.scale_up, self.now_s, self.writes = ElasticScaleUp(), 0, 0

    def run_for(self, seconds):
        for _ in range(int(seconds)):
            self.now_s += 1
            short = {k: n - self.free[k] for k, n in self.replicas.items() if n > self.free[k]}
            cluster, pods = self._cluster(), self._pods()
            words = [
                f"couldn't assign flavors to pod set {name}: insufficient unused quota for {GPU} "
                f"in flavor {name}, {more * self.hosts} more needed"
                for name, more in short.items()
            ]
            counts = {name: n * self.hosts for name, n in self.replicas.items()}
            pending = [Workload("uid", counts, False, words[0])] if words else []
            self.scale_up.see(cluster, pods, self.wanted, pending * self.is_readable, self.now_s)
            replicas = self.scale_up.replicas(cluster, pods, self.wanted)
            assert all(self.admitted[k] <= n <= self.wanted[k] for k, n in replicas.items())
            self.writes, self.replicas = self.writes + (replicas != self.replicas), replicas
            if all(n <= self.free[name] for name, n in replicas.items()):
                self.admitted = dict(replicas)

    def _cluster(self):
        groups = [
            group(name, 1, {GPU: 1}, replicas=n, maxReplicas=1000, numOfHosts=self.hosts)
            for name, n in self.replicas.items()
        ]
        stored = elastic(ray_cluster("ray", *groups))
        stored["metadata"] |= {"uid": "uid", "generation": 1}
        return LiveCluster.read(stored)

    def _pods(self):
        return {
            name: GroupPods(
                staying=n,
                admitted=frozenset(map(str, range(self.admitted[name]))),
                gated=frozenset(map(str, range(self.admitted[name], n))),
            )
            for name, n in self.wanted.items()
        }


@pytest.mark.parametrize("free", [0, 1, 2, 3, 37, 64, 99])
@pytest.mark.parametrize(("is_readable", "within_s"), [(False, 8 * (ANSWER_S + 2)), (True, 5)])
def test_all_the_free_quota_is_found_and_one_request_stays_in_the_queue(
    free, is_readable, within_s
):
    queue = Queue({"gpu": 100}, {"gpu": free}, is_readable=is_readable)
    queue.run_for(within_s)
    assert queue.admitted == {"gpu": free}
    writes = queue.writes
    queue.run_for(10 * TURN_S)
    assert (queue.replicas, queue.writes) == ({"gpu": free + 1}, writes)
    queue.free["gpu"] = 100
    queue.run_for(3)
    assert queue.admitted == {"gpu": 100}


@pytest.mark.parametrize("is_readable", [False, True])
@pytest.mark.parametrize("freed", ["a100", "h100"])
def test_groups_that_get_nothing_take_turns_and_hold_up_no_other(is_readable, freed):
    free = {"a100": 0, "h100": 0, "cpu": 9}
    queue = Queue({"a100": 8, "h100": 8, "cpu": 0}, free, is_readable=is_readable)
    queue.run_for(300)
    queue.wanted["cpu"] = 5
    queue.run_for(2)
    assert queue.admitted["cpu"] == 5
    free[freed] = 8
    queue.run_for(2 * TURN_S)
    assert queue.admitted[freed] == 8


@pytest.mark.parametrize("is_readable", [False, True])
@pytest.mark.parametrize(
    ("sizes", "hosts", "admitted"),
    [((4, 4), 1, 4), ((8,), 1, 0), ((7,), 1, 1), ((2, 5), 1, 3), ((), 2, 0)],
)
def test_no_part_of_a_placement_group_or_of_a_slice_is_asked_for(
    is_readable, sizes, hosts, admitted
):
    queue = Queue({"gpu": 8}, {"gpu": 5}, is_readable=is_readable, hosts=hosts)
    for _ in range(300):
        left = sorted(marks_for(sizes, 8))[queue.admitted["gpu"] :]
        queue.scale_up.group_sizes["gpu"] = sizes_from(left)
        queue.run_for(1)
    assert (queue.admitted, queue.replicas) == ({"gpu": admitted}, {"gpu": 8})


UNUSED = "insufficient unused quota for {} in flavor {}, {} more needed"


@pytest.mark.parametrize(
    ("misfit", "too_many"),
    [
        (UNUSED.format(GPU, "a", 9), 2),
        (f"{UNUSED.format(GPU, 'a', 64)}, {UNUSED.format(GPU, 'b', 8)}", 1),
        (f"{UNUSED.format(GPU, 'a', 8)}, {UNUSED.format('memory', 'a', '3Gi')}", 3),
        (UNUSED.format("cpu", "a", "300m"), 3),
        (
            f"insufficient quota for {GPU} in flavor a, previously considered podsets requests (8) "
            "+ current podset request (80) > maximum capacity (32)",
            7,
        ),
        (UNUSED.format("pods", "a", 2), None),
        ("flavor a doesn't match node affinity", None),
    ],
)
def test_kueues_words_give_the_replicas_that_do_not_fit(misfit, too_many):
    assert replicas_too_many(misfit, {GPU: 8, "memory": 2**30, "cpu": 0.1}) == too_many


def workload(*conditions, **status):
    keys = "type", "status", "observedGeneration", "message"
    return read_workload(
        {
            "metadata": {"generation": 2, "labels": {"kueue.x-k8s.io/job-uid": "uid"}},
            "spec": {"podSets": [{"name": "gpu", "count": 3}]},
            "status": {"conditions": [dict(zip(keys, x, strict=True)) for x in conditions]}
            | status,
        }
    )


def test_only_a_current_refusal_with_no_preemption_under_way_declines_a_group():
    words = f"couldn't assign flavors to pod set gpu: {UNUSED.format(GPU, 'a', 1)}"
    assert workload(("QuotaReserved", "False", 2, words)).declined.keys() == {"gpu"}
    assert not workload(("QuotaReserved", "False", 1, words)).declined
    preempting = f"{words}. Pending the preemption of 1 workload(s)"
    assert not workload(("QuotaReserved", "False", 2, preempting)).declined
    assert workload(("Finished", "True", 2, "")) is None


def test_workload_with_quota_says_which_admission_check_it_waits_for():
    checks = [{"name": "dws", "state": "Pending", "message": "Waiting for resources"}]
    found = workload(("QuotaReserved", "True", 2, "reserved"), admissionChecks=checks)
    assert found.has_quota
    assert found.waits_for == "admission check dws is Pending: Waiting for resources"
