"""Placement groups: all or nothing."""

import pytest

from tests.scenarios.scene import BOOT_S, ROUND_S, Scene, kind

BIG = kind("big", {"CPU": 96, "GPU": 8}, max_workers=4)


def test_group_that_can_never_fit_buys_nothing_and_holds_up_no_other():
    scene = Scene(BIG)
    scene.group(5, {"GPU": 1}, "STRICT_SPREAD")
    second = scene.group(3, {"GPU": 8}, "STRICT_SPREAD")
    scene.settle(600)
    assert (scene.made, second.is_running) == ({"big": 3}, True)
    message = scene.unmet["GANG_TOO_LARGE"].reason.message
    assert message == "the group needs 5 separate nodes, and the maximums allow 4"


def three_of_four(refuses, **policy):
    scene = Scene(BIG, **policy)
    scene.provider.set_supply("big", capacity=3, refuses=refuses)
    job = scene.group(4, {"GPU": 8})
    scene.run_for(BOOT_S + 450)
    assert "3 of its 4 nodes" in scene.notes["WAITING_FOR_GANG"]
    assert "3.0 GPU-hours" in scene.notes["WAITING_FOR_GANG"]
    return scene, job


@pytest.mark.parametrize("refuses", [False, True])
def test_half_acquired_group_keeps_its_nodes_without_churn_until_its_deadline(refuses):
    scene, job = three_of_four(refuses, gang_deadline_s=3600)
    scene.run_for(900)
    assert (scene.ray.drains, scene.made) == ([], {"big": 4 - refuses})
    scene.provider.set_supply("big", capacity=None)
    scene.until(lambda: job.is_running, 300 + BOOT_S + ROUND_S)


@pytest.mark.parametrize("refuses", [False, True])
def test_half_acquired_group_is_released_at_its_deadline_and_tried_again(refuses):
    scene, job = three_of_four(refuses, gang_deadline_s=900)
    scene.run_for(450 - ROUND_S)
    assert scene.ray.drains == []
    scene.run_for(2 * ROUND_S)
    assert (scene.workers, scene.targets) == ({}, {})
    assert "only 3 of the group's 4 nodes" in scene.unmet["GANG_DEADLINE"].reason.message
    scene.provider.set_supply("big", capacity=None)
    scene.run_for(300 - 2 * ROUND_S)
    assert scene.workers == {}
    scene.until(lambda: job.is_running, BOOT_S + 2 * ROUND_S)


def test_node_that_has_taken_other_work_stays_at_the_deadline():
    scene, _ = three_of_four(False, gang_deadline_s=900)
    scene.actors(1, {"CPU": 1}, on="big-2")
    scene.run_for(600)
    assert list(scene.workers) == ["big-2"]


def test_spread_group_that_loses_a_node_gets_exactly_one_more():
    scene = Scene(BIG)
    job = scene.group(3, {"GPU": 1}, "STRICT_SPREAD")
    scene.settle(120)
    scene.may_interrupt = True
    scene.provider.lose("big-1")
    scene.settle(600)
    assert (job.interruptions, job.is_running, scene.made) == (1, True, {"big": 4})


def test_two_groups_do_not_pass_the_idle_nodes_between_them_beyond_the_deadline():
    scene, _ = three_of_four(False, gang_deadline_s=900)
    scene.group(4, {"GPU": 8})
    scene.run_for(450 + ROUND_S)
    assert scene.workers == {}
