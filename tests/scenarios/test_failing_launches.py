"""Launches are refused, or their nodes never become usable."""

from itertools import pairwise

import pytest

from heliostat.model.provider import WaitReason
from tests.scenarios.scene import BOOT_S, GPU, ONE_GPU, ROUND_S, Scene, kind, running
from tests.support.values import GIB, fixed

WORK = {"GPU": 1, "memory": 30 * GIB}
FAULTS = {
    "quota": {"capacity": 0, "refuses": True, "detail": "exceeded quota"},
    "never created": {"never_creates": True},
    "exits at once": {"crashes": True},
    "too small": {"resources": fixed({**GPU, "memory": 22 * GIB})},
}


def scene_with(fault, *, fallback=True, replaces_lost=False):
    a = kind("a", GPU, 32, max_workers=10, priority=1)
    scene = Scene(a, kind("b", GPU, 32, max_workers=10 * fallback), capacity_deadline_s=180)
    scene.provider.set_supply("a", **fault)
    scene.provider.replaces_lost = replaces_lost

    def at_most_two_outstanding():
        joined = sum(m.node_type == "a" and m.join_s is not None for m in scene.workers.values())
        assert scene.targets.get("a", 0) - joined <= 2

    scene.after_step.append(at_most_two_outstanding)
    return scene, scene.actors(2, WORK)


@pytest.mark.parametrize("replaces_lost", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_work_ends_up_on_the_type_that_works_and_the_count_is_taken_back(fault, replaces_lost):
    scene, jobs = scene_with(FAULTS[fault], replaces_lost=replaces_lost)
    scene.until(lambda: running(jobs), 180 + BOOT_S + ROUND_S)
    scene.settle(120)
    assert scene.targets == {"b": 2}
    made = scene.made
    scene.provider.set_supply("a", capacity=None, never_creates=False)
    scene.settle(600)
    assert scene.made == made


def test_refused_type_is_replaced_within_a_round():
    scene, _ = scene_with(FAULTS["quota"])
    scene.settle()
    assert scene.targets == {"b": 2}
    assert scene.heliostat.fleet.backoffs["a"].message == "exceeded quota"


def test_partly_granted_launch_is_made_up_from_the_other_type():
    scene, jobs = scene_with(FAULTS["quota"] | {"capacity": 1})
    scene.settle()
    assert scene.targets == {"a": 1, "b": 1}
    scene.settle(600)
    assert running(jobs)
    assert scene.made == {"a": 1, "b": 1}


@pytest.mark.parametrize("replaces_lost", [False, True])
@pytest.mark.parametrize("fault", ["quota", "exits at once", "too small"])
def test_retries_get_further_apart(fault, replaces_lost):
    scene, _ = scene_with(FAULTS[fault], fallback=False, replaces_lost=replaces_lost)
    scene.run_for(1000 if fault == "too small" else 280)
    tries_s = [each.time_s for each in scene.heliostat.decisions if each.plan.launches]
    gaps_s = [later - earlier for earlier, later in pairwise(tries_s)]
    assert len(gaps_s) >= 2
    assert all(later > earlier + 1 for earlier, later in pairwise(gaps_s))
    assert scene.made["a"] <= 2 * len(tries_s)


def test_undersized_type_is_shown_with_both_sizes_and_its_work_is_not_called_infeasible():
    scene, _ = scene_with(FAULTS["too small"], fallback=False)
    scene.settle(BOOT_S + ROUND_S)
    assert "declares 32 GiB memory" in scene.notes["UNDERSIZED"]
    assert "with 22 GiB memory" in scene.notes["UNDERSIZED"]
    assert [each.infeasible for each in scene.plan.unmet] == [False]


def test_undersized_type_is_still_bought_for_work_that_fits_it():
    scene, jobs = scene_with(FAULTS["too small"])
    scene.until(lambda: running(jobs), 100)
    small = scene.actors(3, {"GPU": 1})
    scene.until(lambda: running(small), BOOT_S + ROUND_S)
    assert scene.targets == {"a": 3, "b": 2}


def test_type_whose_nodes_die_soon_after_joining_is_not_bought_at_full_speed():
    scene, _ = scene_with({}, fallback=False)
    scene.may_interrupt = True

    def crash_the_joined():
        for machine in scene.workers.values():
            if machine.phase.name == "UP" and machine.join_s and scene.now_s > machine.join_s + 2:
                scene.provider.crash(machine.id)

    scene.after_step.append(crash_the_joined)
    scene.run_for(1200)
    assert scene.heliostat.fleet.backoffs["a"].attempts > 6
    assert scene.made["a"] < 2 * 12


def test_pod_in_a_crash_loop_is_given_up_at_once():
    scene, _ = scene_with({"hold": WaitReason.CRASH_LOOP, "detail": "OOMKilled"})
    scene.settle()
    assert scene.targets["b"] == 2


@pytest.mark.parametrize("hindrance", [WaitReason.CRASH_LOOP, WaitReason.IMAGE_PULL])
def test_one_bad_pod_does_not_freeze_the_only_type(hindrance):
    scene = Scene(kind("a", GPU, 32), capacity_deadline_s=180)
    jobs = scene.actors(2, WORK)
    scene.run_for(ROUND_S)
    scene.provider.hold("a-1", hindrance, "a bad host")
    scene.until(lambda: running(jobs), 180 + BOOT_S + 2 * ROUND_S)


def test_node_without_its_gpu_does_not_hold_a_reserved_place_for_ever():
    scene = Scene(kind("a", GPU, min_workers=2, max_workers=2))
    scene.provider.set_supply("a", resources=fixed({"CPU": 8}))
    jobs = scene.actors(2, {"GPU": 1})
    scene.run_for(BOOT_S + ROUND_S)
    scene.provider.set_supply("a", resources=None)
    scene.until(lambda: running(jobs), 120 + BOOT_S + 2 * ROUND_S)


def test_reason_for_waiting_work_stays_the_same_while_a_type_is_tried_again_and_again():
    scene, codes = Scene(kind("gpu", GPU, max_workers=2)), set()
    scene.provider.set_supply("gpu", capacity=0, refuses=True)
    scene.actors(5, ONE_GPU)
    scene.run_for(10)
    scene.after_step.append(lambda: codes.update(scene.unmet))
    scene.run_for(1200)
    assert (codes, len(scene.provider.calls) > 5) == ({"BACKING_OFF"}, True)


def test_cpu_work_gets_a_gpu_node_after_five_minutes_of_refused_cpu_launches():
    scene = Scene(kind("cpu", {"CPU": 8}, price=0.4), kind("gpu", GPU, price=3.0))
    scene.provider.set_supply("cpu", capacity=0, refuses=True)
    jobs = scene.actors(1, {"CPU": 8})
    scene.run_for(290)
    assert scene.made == {}
    scene.until(lambda: running(jobs), 60)
