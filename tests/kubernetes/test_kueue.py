"""Scaling under Kueue, which is a stand-in. The API server and its scheduling gates are real."""

import pytest

from heliostat_instances.providers.kuberay import kueue_scale_up, observation
from tests.kubernetes.kueue import Kueue, elastic, queued
from tests.kubernetes.manifests import ray_cluster
from tests.kubernetes.scaled_cluster import NAME, cpu_group, gpu_group

SHORT = "insufficient unused quota for nvidia.com/gpu"


@pytest.fixture
def kueue(api_server, namespace, monkeypatch):
    monkeypatch.setattr(kueue_scale_up, "ANSWER_S", 3)
    with Kueue(api_server, namespace, free_gpus=4) as running:
        yield running


@pytest.mark.parametrize("optional_role", [False, True])
async def test_what_fits_the_quota_is_admitted_and_cpu_work_does_not_wait(
    scaled, kueue, optional_role
):
    manifest = elastic(ray_cluster(NAME, gpu_group(), cpu_group()))
    async with scaled.scaling(manifest, optional_role=optional_role):
        scaled.gpu_tasks, scaled.cpu_tasks = 10, 1
        await scaled.wait_for_tasks(gpu=4, cpu=1)
        if optional_role:
            # Kueue has said how much is lacking, so no other count had to be tried.
            assert {each["gpu"] for each in kueue.requests} <= {10, 5}
        scaled.cpu_tasks = 3
        await scaled.wait_for_tasks(gpu=4, cpu=3)

        def asks_for_one_more():
            return scaled.groups()["gpu"]["replicas"] == 5 and kueue.pending()

        await scaled.wait(asks_for_one_more, "a place in the queue")
        why = await scaled.until(scaled.why, lambda text: "1 of 6 waiting" in text, "the reason")
        assert (SHORT in why) == optional_role
        scaled.cpu_tasks = 0
        await scaled.wait(lambda: not kueue.admitted()["cpu"], "the CPU quota to be given back")
        await scaled.wait(asks_for_one_more, "a place in the queue again")
        kueue.free_gpus = 10
        await scaled.wait_for_tasks(gpu=10)
        assert {each.group for each in scaled.operator.deletions} == {"cpu"}
        assert not (await scaled.fleet()).backoffs
        scaled.gpu_tasks = 0
        await scaled.wait(lambda: not scaled.operator.pods("gpu"), "the GPU pods to go")
        assert scaled.groups()["gpu"]["replicas"] == 0


async def test_running_pods_keep_their_quota_through_edits_of_the_counts(scaled, kueue):
    kueue.free_gpus = 2
    async with scaled.scaling(elastic(ray_cluster(NAME, gpu_group())), optional_role=True):
        scaled.gpu_tasks = 5
        await scaled.wait_for_tasks(gpu=2)
        await scaled.pause_instances()
        scaled.edit_groups(lambda groups: groups[0].update(replicas=0))
        await scaled.wait(lambda: kueue.admitted()["gpu"] == 0, "Kueue to take the quota back")
        await scaled.resume_instances()
        await scaled.wait(lambda: kueue.admitted()["gpu"] == 2, "the quota to be held again")
        scaled.edit_groups(lambda groups: groups[0].update(maxReplicas=1))
        await scaled.wait(lambda: len(scaled.operator.pods("gpu")) == 2, "the gated pods to go")
        assert scaled.groups()["gpu"]["replicas"] == kueue.admitted()["gpu"] == 2


async def test_group_with_a_pod_stuck_in_terminating_does_not_hold_up_another(
    scaled, kueue, monkeypatch
):
    monkeypatch.setattr(observation, "LINGERS_AFTER_S", 5)
    kueue.free_gpus = 1
    async with scaled.scaling(elastic(ray_cluster(NAME, gpu_group(), cpu_group()))):
        scaled.gpu_tasks = 1
        await scaled.wait_for_tasks(gpu=1)
        scaled.operator.kubelet.stuck.update(scaled.operator.pods("gpu"))
        scaled.gpu_tasks = 0
        await scaled.wait(lambda: scaled.operator.deletions, "its deletion")
        scaled.gpu_tasks = 3
        fleet = await scaled.until(
            scaled.fleet, lambda x: x.backoffs, "the launch to be taken back"
        )
        assert "kubectl delete pod --force" in fleet.backoffs[0].message
        scaled.cpu_tasks = 1
        await scaled.wait_for_tasks(cpu=1)


async def test_minimum_is_written_as_replicas_since_kueue_reads_only_that(scaled, kueue):
    async with scaled.scaling(elastic(ray_cluster(NAME, gpu_group(minReplicas=2)))):
        scaled.gpu_tasks = 2
        await scaled.wait_for_tasks(gpu=2)


async def test_pods_that_are_admitted_one_by_one_keep_their_places_in_two_queues(scaled, kueue):
    kueue.free_gpus = 0
    manifest = ray_cluster(NAME, queued(gpu_group("a100")), queued(gpu_group("h100")))
    async with scaled.scaling(manifest, optional_role=True, policy={"capacity_deadline_s": 1}):
        scaled.gpu_tasks = 1
        await scaled.wait(lambda: len(kueue.pending()) == 2, "a place in each queue")
        await scaled.until(scaled.why, lambda text: SHORT in text, "Kueue's reason")
        scaled.skew_s += 3600
        await scaled.wait(lambda: "WaitingInQueue" in scaled.kubernetes_events(), "an Event")
        assert not scaled.operator.deletions
        assert not (await scaled.fleet()).backoffs
        assert not (await scaled.status()).plan.unmet
