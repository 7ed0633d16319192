"""The preferred type has no capacity."""

import pytest

from heliostat.model.provider import WaitReason
from tests.scenarios.scene import BOOT_S, GPU, ROUND_S, Scene, kind, running

WORK = {"CPU": 4, "GPU": 1}
DEADLINE_S = 180
WHY = "0/9 nodes are available: 9 Insufficient nvidia.com/gpu"


def scene_with(hold, *, fallback=True, priorities=(10, 0), **policy):
    spot = kind("spot", GPU, 32, max_workers=4, priority=priorities[0])
    other = {"CPU": 16, "GPU": 1} if fallback else {"CPU": 16}
    ondemand = kind("ondemand", other, 64, max_workers=4, priority=priorities[1])
    scene = Scene(spot, ondemand, capacity_deadline_s=DEADLINE_S, **policy)
    scene.provider.set_supply("spot", hold=hold, detail=WHY)
    jobs = scene.actors(2, WORK)
    scene.settle()
    return scene, jobs


@pytest.mark.parametrize("hold", ["UNSCHEDULABLE", "IMAGE_PULL"])
def test_work_falls_back_at_the_deadline_and_new_work_returns_to_the_preferred_type(hold):
    scene, jobs = scene_with(WaitReason[hold])
    scene.run_for(DEADLINE_S - ROUND_S)
    assert scene.targets == {"spot": 2}
    scene.settle()
    assert scene.targets == {"ondemand": 2}
    assert {each.node_type for each in scene.workers.values()} == {"ondemand"}
    backoff = scene.heliostat.fleet.backoffs["spot"]
    assert WHY in backoff.message
    scene.until(lambda: running(jobs), BOOT_S)

    scene.provider.set_supply("spot", hold=None)
    scene.run_until(backoff.retry_time_s)
    later = scene.actors(1, WORK)
    scene.settle(600)
    assert running(jobs + later)
    assert scene.targets == {"ondemand": 2, "spot": 1}


def test_long_image_pull_is_progress():
    scene, jobs = scene_with(WaitReason.NONE)
    scene.settle(600)
    scene.provider.set_supply("spot", hold=None)
    scene.until(lambda: running(jobs), BOOT_S)
    assert scene.made == {"spot": 2}


def test_host_that_is_being_added_gets_the_longer_deadline():
    scene, _ = scene_with(WaitReason.PROVISIONING, provisioning_deadline_s=900)
    scene.run_for(900 - ROUND_S)
    assert scene.made == {"spot": 2}
    scene.settle()
    assert scene.targets == {"ondemand": 2}


def test_pods_keep_their_place_when_no_other_type_fits():
    scene, jobs = scene_with(WaitReason.UNSCHEDULABLE, fallback=False, start_timeout_s=300)
    scene.settle(700)
    assert (scene.made, scene.kept) == ({"spot": 2}, {"KEEPS_ITS_PLACE": 2})
    assert WHY in scene.unmet["BACKING_OFF"].reason.message
    jobs += scene.actors(1, WORK)
    scene.settle()
    scene.provider.set_supply("spot", hold=None)
    scene.until(lambda: running(jobs), BOOT_S)
    assert scene.made == {"spot": 3}


def test_only_the_pods_whose_work_has_moved_are_withdrawn():
    scene, _ = scene_with(WaitReason.UNSCHEDULABLE)
    scene.provider.add("ondemand", 3)
    scene.actors(3 + 2, WORK)
    scene.settle(DEADLINE_S + 2 * ROUND_S)
    assert scene.targets == {"ondemand": 4, "spot": 3}
    assert scene.made["spot"] == 4


def test_fall_back_takes_the_stalled_pods_room_under_the_clusters_maximum():
    scene, jobs = scene_with(WaitReason.UNSCHEDULABLE, max_workers=2)
    scene.until(lambda: running(jobs), DEADLINE_S + BOOT_S + ROUND_S)
    assert scene.targets == {"ondemand": 2}


def test_type_that_rests_is_still_launched_for_work_that_only_it_fits():
    scene, jobs = scene_with(WaitReason.UNSCHEDULABLE, fallback=False)
    scene.run_for(DEADLINE_S + ROUND_S)
    scene.ray.end(*jobs)
    scene.settle()
    assert scene.targets == {}
    scene.provider.set_supply("spot", hold=None)
    later = scene.actors(1, WORK)
    scene.until(lambda: running(later), BOOT_S + ROUND_S)


def test_waits_get_longer_while_both_types_have_no_capacity():
    scene, jobs = scene_with(WaitReason.UNSCHEDULABLE)
    scene.provider.set_supply("ondemand", hold=WaitReason.UNSCHEDULABLE)
    scene.run_for(10 * DEADLINE_S)
    assert len(scene.workers) == 2
    assert scene.made.total() <= 2 * 7
    for name in ("spot", "ondemand"):
        scene.provider.set_supply(name, hold=None)
    scene.until(lambda: running(jobs), BOOT_S + ROUND_S)


def test_strict_priority_comes_before_a_tighter_fit():
    scene, _ = scene_with(None, priorities=(0, 10), strict_priority=True)
    assert scene.targets == {"ondemand": 2}


def test_each_type_is_tried_once_before_any_is_tried_again():
    scene = Scene(*(kind(name, GPU, price=1 + n) for n, name in enumerate("abcd")))
    for name in "abc":
        scene.provider.set_supply(name, capacity=0)
    jobs = scene.actors(1, WORK)
    scene.until(lambda: running(jobs), 3 * 300 + BOOT_S + 2 * ROUND_S)
    assert scene.made == dict.fromkeys("abcd", 1)


def test_stalled_minimum_does_not_use_up_the_spending_cap():
    spot, other = kind("spot", GPU, price=2, min_workers=2), kind("ondemand", GPU, price=3)
    scene = Scene(spot, other, max_price_per_hour=6, capacity_deadline_s=60)
    scene.provider.set_supply("spot", capacity=0)
    jobs = scene.actors(2, WORK)
    scene.until(lambda: running(jobs), 60 + BOOT_S + ROUND_S)


@pytest.mark.parametrize(
    ("hold", "policy", "after_s"),
    [
        ("NO_CAPACITY", {}, 10),
        ("NO_CAPACITY", {"capacity_deadline_s": 100}, 100),
        ("UNSCHEDULABLE", {}, 300),
        ("GATED", {}, 300),
        ("PROVISIONING", {}, 900),
    ],
)
def test_only_a_certain_shortage_is_left_in_seconds(hold, policy, after_s):
    scene = Scene(kind("spot", GPU, price=1), kind("ondemand", GPU, price=3), **policy)
    scene.provider.set_supply("spot", hold=WaitReason[hold])
    scene.actors(1, WORK)
    scene.until(lambda: scene.made["ondemand"], 1000)
    assert scene.now_s - scene.start_s == pytest.approx(after_s, abs=3)
