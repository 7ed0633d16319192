"""A scheduling gate is a place in a queue."""

import pytest

from heliostat.model.demand import Strategy
from heliostat.model.group_sizes import sizes_from
from heliostat.model.provider import WaitReason
from heliostat.model.reason import Code
from heliostat_sim.ray.jobs import JobKind, Work
from tests.scenarios.scene import BOOT_S, GPU, ROUND_S, kind, long_scene, running
from tests.support.values import bundle

WORK = {"CPU": 4, "GPU": 1}
HOUR_S = 3600


def queues(*gated, **settings):
    scene = long_scene(kind("a100", GPU, price=1), kind("h100", GPU, price=3), **settings)
    for name in gated:
        scene.provider.set_supply(name, hold=WaitReason.GATED, detail="no quota is free")
    return scene


@pytest.mark.parametrize("admitted", ["a100", "h100"])
@pytest.mark.parametrize("as_a_group", [False, True])
def test_work_waits_in_both_queues_and_runs_on_the_first_that_admits_it(admitted, as_a_group):
    scene = queues("a100", "h100")
    jobs = [scene.group(3, WORK | {"CPU": 8})] if as_a_group else scene.actors(3, WORK)
    scene.run_for(3 * HOUR_S)
    assert scene.made == scene.targets == {"a100": 3, "h100": 3}
    assert not scene.heliostat.fleet.backoffs
    assert not scene.plan.unmet
    scene.provider.set_supply(admitted, hold=None)
    scene.until(lambda: running(jobs), BOOT_S + ROUND_S)
    scene.run_for(120)
    assert scene.targets == {admitted: 3}
    assert not scene.heliostat.fleet.backoffs


def test_work_moves_to_a_type_that_has_quota_and_its_place_is_given_up():
    scene = queues("a100")
    jobs = scene.actors(2, WORK)
    scene.until(lambda: running(jobs), 300 + BOOT_S + ROUND_S)
    scene.run_for(120)
    assert scene.targets == {"h100": 2}
    assert scene.removed == {Code.NOT_NEEDED: 2}


def test_new_work_joins_the_only_queue_that_fits_it():
    scene = long_scene(kind("a100", GPU))
    scene.provider.set_supply("a100", hold=WaitReason.GATED)
    for count in (1, 2, 3):
        scene.actors(1, WORK)
        scene.run_for(HOUR_S)
        assert scene.made == scene.targets == {"a100": count}
        assert not scene.plan.unmet


LIMITS = [{"max_workers": 3}, {"max_price_per_hour": 9.5}]


@pytest.mark.parametrize("limit", LIMITS)
def test_work_leaves_a_queue_at_a_limit_for_a_type_that_has_quota(limit):
    scene = queues("a100", **limit)
    jobs = scene.actors(3, WORK)
    scene.until(lambda: running(jobs), 900)
    assert scene.made == {"a100": 3, "h100": 3}


@pytest.mark.parametrize("pods", [1, 4])
def test_only_one_place_is_traded_for_a_place_in_another_queue(pods):
    scene = queues("a100", "h100", max_workers=pods)
    scene.actors(pods, WORK)
    scene.run_for(6 * HOUR_S)
    assert scene.made == {"a100": pods, "h100": 1}
    assert sum(scene.targets.values()) == pods


def test_time_in_the_queue_does_not_count_as_waiting_for_a_host():
    scene = queues("a100", "h100")
    jobs = scene.actors(2, WORK)
    scene.run_for(HOUR_S)
    for hold, seconds in (("UNSCHEDULABLE", 20), ("PROVISIONING", 600)):
        scene.provider.set_supply("a100", hold=WaitReason[hold])
        scene.run_for(seconds)
        assert not scene.plan.unmet
    scene.provider.set_supply("a100", hold=None)
    scene.until(lambda: running(jobs), BOOT_S + ROUND_S)
    assert scene.made["a100"] == 2


def test_type_that_is_out_of_stock_is_not_launched_again_and_again_beside_a_queue():
    scene = queues("h100")
    scene.provider.set_supply("a100", hold=WaitReason.NO_CAPACITY)
    jobs = scene.actors(2, WORK)
    scene.run_for(3 * HOUR_S)
    assert scene.made["h100"] == 2
    assert scene.made["a100"] <= 4
    scene.provider.set_supply("a100", hold=None)
    scene.until(lambda: running(jobs), BOOT_S + ROUND_S)


def test_queue_that_fills_the_cluster_makes_room_for_other_work():
    scene = long_scene(kind("a100", {"GPU": 1}), kind("cpu", {"CPU": 8}), max_workers=3)
    scene.provider.set_supply("a100", hold=WaitReason.GATED)
    scene.actors(3, {"GPU": 1})
    scene.run_for(HOUR_S)
    jobs = scene.actors(1, {"CPU": 8})
    scene.until(lambda: running(jobs), 900)
    assert scene.targets == {"a100": 2, "cpu": 1}


@pytest.mark.parametrize("admitted_after_s", [1300, 1700, 3 * HOUR_S])
def test_placement_group_releases_its_idle_node_and_keeps_its_place(admitted_after_s):
    scene = long_scene(kind("a100", {"GPU": 1}), kind("cpu", {"CPU": 8}))
    scene.provider.set_supply("a100", hold=WaitReason.GATED)
    bundles = bundle({"CPU": 8}), bundle({"GPU": 1}), bundle({"GPU": 1})
    job = scene.ray.submit(Work(bundles, kind=JobKind.GROUP, strategy=Strategy.PACK))
    scene.run_for(admitted_after_s)
    assert scene.targets == {"a100": 2}
    scene.provider.set_supply("a100", hold=None)
    scene.until(lambda: job.is_running, 2 * BOOT_S)
    assert scene.made["a100"] == 2
    assert scene.made["cpu"] <= 2 + admitted_after_s // HOUR_S


def group_sizes(scene, name):
    instances = scene.heliostat.fleet.instances.values()
    return sizes_from(each.group_size for each in instances if each.node_type == name)


def test_waiting_launches_say_which_placement_groups_they_are_for():
    scene = queues("a100", "h100")
    whole = WORK | {"CPU": 8}
    large, _ = scene.group(4, whole), scene.group(3, whole)
    scene.actors(1, whole)
    scene.run_for(ROUND_S)
    assert group_sizes(scene, "a100") == (3, 4)
    scene.run_for(HOUR_S)
    assert group_sizes(scene, "a100") == group_sizes(scene, "h100") == (3, 4)
    decisions = len(scene.heliostat.decisions)
    scene.ray.end(large)
    scene.actors(4, whole)
    scene.run_for(HOUR_S)
    assert group_sizes(scene, "a100") == group_sizes(scene, "h100") == (3,)
    assert scene.made == {"a100": 8, "h100": 8}
    assert len(scene.heliostat.decisions) - decisions <= 2
