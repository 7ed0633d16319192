"""Restarts and outages. `tests/services` has a second autoscaler, and `tests/e2e` real kills."""

import pytest

from heliostat.model.provider import WaitReason
from tests.scenarios.scene import BOOT_S, GPU, ONE_GPU, ROUND_S, Scene, kind, running


def three_busy_and_two_pending_for(seconds):
    types = kind("gpu", GPU, max_workers=10), kind("dearer", {"CPU": 64, "GPU": 1}, max_workers=10)
    scene = Scene(*types, capacity_deadline_s=180)
    actors = scene.busy_nodes("gpu", 3, ONE_GPU)
    scene.run_for(ROUND_S)
    scene.provider.set_supply("gpu", capacity=3)
    scene.actors(2, ONE_GPU)
    scene.until(lambda: len(scene.workers) == 5, ROUND_S)
    scene.run_for(seconds)
    return scene, actors


@pytest.mark.parametrize("journal", [True, False])
@pytest.mark.parametrize("after_s", [0, 120])
def test_restart_adopts_everything_and_keeps_the_deadline(after_s, journal):
    scene, _ = three_busy_and_two_pending_for(after_s)
    calls = len(scene.provider.calls)
    scene.restart(journal)
    scene.settle(179 - after_s)
    assert (len(scene.heliostat.fleet.instances), len(scene.provider.calls)) == (1 + 5, calls)
    scene.settle(2)
    assert scene.targets == {"gpu": 3, "dearer": 2}


@pytest.mark.parametrize("what", ["gcs", "provider"])
def test_outage_removes_nothing_and_is_not_taken_for_an_empty_cluster(what):
    scene, actors = three_busy_and_two_pending_for(0)
    scene.provider.add("dearer")
    scene.ray.end(*scene.ray.jobs[3:], actors["gpu-1"])
    scene.run_for(2)
    before, calls = dict(scene.workers), len(scene.provider.calls)

    def set_reachable(reachable):
        scene.ray.set_reachable(reachable or what != "gcs")
        scene.provider.reachable = reachable or what != "provider"

    set_reachable(False)
    scene.run_for(120)
    assert (scene.workers, scene.ray.drains, len(scene.provider.calls)) == (before, [], calls)
    set_reachable(True)
    scene.settle(ROUND_S)
    assert list(scene.workers) == ["gpu-2", "gpu-3"]


def after_a_restart_of_the_head():
    scene, actors = three_busy_and_two_pending_for(0)
    scene.provider.set_supply("gpu", capacity=None)
    scene.settle(120)
    workers = list(scene.workers)
    for name in workers:
        scene.ray.set_listed(name, False)
    scene.provider.restart_ray("head")
    for name in workers:
        scene.run_for(45 / len(workers))
        scene.ray.set_listed(name, True)
    scene.settle()
    assert (list(scene.workers), scene.made, scene.ray.drains) == (workers, {"gpu": 5}, [])
    return scene, actors


def test_restart_of_the_head_costs_no_worker_and_scaling_resumes():
    scene, _ = after_a_restart_of_the_head()
    assert sum(each.is_head for each in scene.heliostat.fleet.instances.values()) == 1
    later = scene.actors(1, ONE_GPU)
    scene.until(lambda: running(later), BOOT_S + ROUND_S)


def test_node_that_stays_not_ready_is_drained_and_replaced_but_finishes_its_work():
    scene, actors = after_a_restart_of_the_head()
    scene.provider.hold("gpu-1", WaitReason.NOT_READY, "the probe fails")
    scene.settle(290)
    assert scene.ray.drains == []
    scene.settle(600)
    assert [(call.instance_id, call.preemption) for call in scene.ray.drains] == [("gpu-1", True)]
    assert (running(actors.values()), scene.made) == (True, {"gpu": 6})
    scene.ray.end(actors["gpu-1"])
    scene.until(lambda: "gpu-1" not in scene.workers, ROUND_S)


def test_node_that_has_never_been_ready_is_not_replaced_by_another_like_it():
    scene, _ = three_busy_and_two_pending_for(0)
    scene.provider.hold("gpu-1", WaitReason.NOT_READY, "the probe fails")
    scene.restart(journal=False)
    scene.run_for(900)
    assert scene.ray.drains == []


def test_fault_that_most_nodes_share_drains_none_of_them():
    scene, _ = after_a_restart_of_the_head()
    for name in list(scene.workers)[:3]:
        scene.provider.hold(name, WaitReason.NOT_READY, "the probe fails")
    scene.run_for(900)
    assert scene.ray.drains == []
