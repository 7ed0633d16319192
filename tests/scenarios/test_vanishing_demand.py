"""Demand disappears while pods are waiting."""

from tests.scenarios.scene import BOOT_S, GPU, ONE_GPU, ROUND_S, Scene, kind, running


def job_ended_with_six_pods_pending():
    scene = Scene(
        kind("gpu", GPU, max_workers=20), unneeded_launch_grace_s=60, capacity_deadline_s=300
    )
    scene.provider.set_supply("gpu", capacity=2)
    jobs = scene.actors(8, ONE_GPU)
    scene.settle(BOOT_S + ROUND_S)
    scene.ray.end(*jobs)
    return scene


def test_pending_pods_are_withdrawn_by_name_after_the_grace_and_nothing_starts_later():
    scene = job_ended_with_six_pods_pending()
    pending = {m.id for m in scene.workers.values() if m.join_s is None}
    scene.run_for(59)
    assert (len(pending), len(scene.workers), scene.kept["WITHIN_GRACE"]) == (6, 8, 6)
    scene.settle(ROUND_S)
    changes = (call.change.groups["gpu"] for call in scene.provider.calls)
    assert pending <= {name for change in changes for name in change.remove}
    scene.provider.set_supply("gpu", capacity=None)
    scene.settle(600)
    assert (scene.workers, scene.targets) == ({}, {})
    assert sum(machine.join_s is not None for machine in scene.provider.history) == 1 + 2


def test_demand_that_returns_within_the_grace_keeps_what_it_needs():
    scene = job_ended_with_six_pods_pending()
    scene.run_for(30)
    jobs = scene.actors(5, ONE_GPU)
    scene.settle(120)
    assert (scene.made, len(scene.workers)) == ({"gpu": 8}, 5)
    scene.provider.set_supply("gpu", capacity=None)
    scene.until(lambda: running(jobs), BOOT_S)


def test_launch_for_a_minimum_is_never_unneeded():
    scene = Scene(kind("gpu", GPU, min_workers=2))
    scene.provider.set_supply("gpu", capacity=0)
    scene.settle(600)
    assert (scene.made, len(scene.workers)) == ({"gpu": 2}, 2)
