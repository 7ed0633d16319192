"""Nodes are bought only for the part of a backlog that will outlast their boot."""

import re

import pytest

from tests.scenarios.scene import kind, long_scene

BOOT_S, CPU = 60, {"CPU": 1}


def scene_that_ran_short_tasks(**policy):
    cpu = kind("cpu", {"CPU": 16}, price=1, min_workers=1, max_workers=200)
    scene = long_scene(cpu, boot=BOOT_S, **policy)
    scene.run_for(BOOT_S + 5)
    scene.tasks(1000, CPU, 0.3)
    scene.run_for(600)
    assert scene.targets == {"cpu": 1}
    return scene


def test_nothing_is_bought_for_a_burst_that_ends_within_seconds():
    scene = scene_that_ran_short_tasks()
    made, jobs = scene.made, scene.tasks(1000, CPU, 0.3)
    scene.run_for(3)
    assert re.search("run for about 0.[34] s", scene.unmet["SHORT_BACKLOG"].reason.message)
    scene.run_for(600)
    assert all(each.end_s for each in jobs)
    assert scene.made == made


def test_long_backlog_of_short_tasks_is_bought_for_at_once():
    scene = scene_that_ran_short_tasks()
    scene.tasks(10_000, CPU, 0.3)
    scene.run_for(2)
    assert scene.targets["cpu"] > 10


@pytest.mark.parametrize("optimize_for", ["cost", "balanced", "speed"])
def test_long_tasks_that_look_like_short_ones_wait_little_more_than_a_boot(optimize_for):
    scene = scene_that_ran_short_tasks(optimize_for=optimize_for)
    jobs = scene.tasks(160, CPU, 3600)
    scene.run_for(600)
    most_s = (1 + scene.spec.trade_off.backlog_patience) * BOOT_S + 5
    assert max(each.waited_s(scene.now_s) for each in jobs) <= most_s


@pytest.mark.parametrize("count", [40, 80, 160, 800])
def test_long_tasks_after_short_ones_on_an_empty_cluster_wait_for_two_boots_at_most(count):
    scene = long_scene(kind("cpu", {"CPU": 16}, price=1), boot=BOOT_S)
    for _ in range(3):
        scene.tasks(1000, CPU, 0.3)
        scene.run_for(600)
    jobs = scene.tasks(count, CPU, 3600)
    scene.run_for(600)
    most_s = (2 + scene.spec.trade_off.backlog_patience) * BOOT_S + 10
    assert max(each.waited_s(scene.now_s) for each in jobs) <= most_s
