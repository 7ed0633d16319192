"""A multi-host slice is one unit."""

from dataclasses import replace

import pytest

from heliostat.model.provider import WaitReason
from tests.scenarios.scene import BOOT_S, Scene, kind, running
from tests.support.values import fixed

HEAD = {"TPU-v4-32-head": 1}
HOST = {"CPU": 100, "TPU": 4}
SLICE = kind("slice", HOST, max_workers=12, hosts_per_replica=4, first_host=HEAD)


@pytest.mark.parametrize("count", [1, 2])
def test_each_head_resource_buys_one_whole_slice(count):
    scene = Scene(SLICE)
    jobs = scene.actors(count, HEAD)
    scene.settle(BOOT_S + 5)
    assert running(jobs)
    assert (scene.targets, scene.made) == ({"slice": count}, {"slice": 4 * count})


def test_group_of_six_hosts_buys_two_slices():
    scene = Scene(SLICE)
    job = scene.group(6, {"TPU": 4})
    scene.settle(600)
    assert job.is_running
    assert scene.made == {"slice": 8}


def test_one_busy_host_keeps_its_whole_slice():
    scene = Scene(SLICE)
    hosts = scene.provider.add("slice")
    scene.actors(1, {"TPU": 4}, on=hosts[2])
    scene.settle(600)
    assert (scene.ray.drains, list(scene.workers)) == ([], hosts)
    assert scene.kept == {"BUSY": 1, "REPLICA_IN_USE": 3}


def test_exactly_the_idle_slice_goes():
    scene = Scene(SLICE)
    scene.provider.add("slice")
    busy = scene.provider.add("slice")
    scene.actors(1, {"TPU": 4}, on=busy[0])
    scene.settle(70)
    assert (list(scene.workers), scene.targets) == (busy, {"slice": 1})


@pytest.mark.parametrize("position", range(4))
def test_host_that_refuses_its_drain_keeps_every_pod_of_its_slice(position):
    scene = Scene(SLICE)
    hosts = scene.provider.add("slice")
    jobs, drain = [], scene.ray.drain

    def work_lands_first(instance_id, **options):
        jobs.extend([] if jobs else scene.actors(1, {"TPU": 4}, on=hosts[position]))
        return drain(instance_id, **options)

    scene.ray.drain = work_lands_first
    scene.run_for(600)
    assert (running(jobs), len(jobs), list(scene.workers)) == (True, 1, hosts)
    scene.ray.end(*jobs)
    scene.until(lambda: not scene.workers, 70)


def test_slice_that_only_partly_came_up_leaves_when_its_work_has_gone():
    scene = Scene(SLICE)
    job = scene.group(4, {"TPU": 4})
    scene.run_for(1)
    scene.provider.hold(max(scene.workers), WaitReason.UNSCHEDULABLE, "no room")
    scene.settle(900)
    assert scene.made == {"slice": 4}
    assert "3 of its 4 nodes" in scene.notes["WAITING_FOR_GANG"]
    scene.ray.end(job)
    scene.until(lambda: not scene.workers, 70)


def test_reserved_slice_that_has_lost_a_host_is_made_again():
    scene = Scene(replace(SLICE, min_workers=4, max_workers=4))
    scene.settle(120)
    scene.provider.crash("slice-1-host2")
    scene.settle(120)
    assert len(scene.ray.nodes) == 1 + 4
    assert scene.made == {"slice": 8}


def test_slice_with_a_host_that_cannot_start_is_made_again():
    scene = Scene(replace(SLICE, max_workers=4))
    job = scene.group(4, {"TPU": 4})
    scene.run_for(1)
    scene.provider.hold(max(scene.workers), WaitReason.IMAGE_PULL, "not found")
    scene.until(lambda: job.is_running, 300 + BOOT_S + 10)


def test_reserved_slice_that_came_up_without_its_chips_is_made_again():
    scene = Scene(replace(SLICE, min_workers=4, max_workers=4))
    scene.provider.set_supply("slice", resources=fixed({"CPU": 100}))
    job = scene.group(4, {"TPU": 4})
    scene.run_for(BOOT_S + 5)
    scene.provider.set_supply("slice", resources=None)
    scene.until(lambda: job.is_running, 120 + BOOT_S + 10)
