"""Nodes are launched ahead of load that repeats, or that keeps growing."""

from random import Random

import pytest

from heliostat.planner.history.history import History
from heliostat.planner.memory import Memory
from tests.scenarios.scene import GPU, ONE_GPU, kind, long_scene

HOUR_S, DAY_S = 3600, 86_400


def scene_with(optimize_for="balanced", max_workers=100, **settings):
    gpu = kind("gpu", GPU, price=1, max_workers=max_workers)
    return long_scene(gpu, boot=120, optimize_for=optimize_for, **settings)


def longest_waits_s(scene, gaps_s, count=4):
    waits_s = []
    for gap_s in gaps_s:
        jobs = scene.tasks(count, ONE_GPU, 300)
        scene.run_for(gap_s)
        waits_s.append(max(each.waited_s(scene.now_s) for each in jobs))
    return waits_s


@pytest.mark.parametrize("period_s", [HOUR_S, DAY_S])
def test_load_that_came_twice_finds_its_nodes_ready(period_s):
    scene = scene_with()
    waits_s = longest_waits_s(scene, [period_s] * 5)
    assert min(waits_s[:2]) > 120
    assert max(waits_s[2:]) < 2
    idle_s = [m.nodes[0].turns_s[0] - m.join_s for m in scene.provider.history[9:21]]
    assert max(idle_s) < 30


def test_launching_ahead_stops_after_one_period_without_the_load():
    scene = scene_with()
    longest_waits_s(scene, [HOUR_S] * 4)
    scene.run_for(HOUR_S / 2)
    launched = scene.launched
    assert (launched["FORECAST"], scene.workers) == (12, {})
    scene.run_for(2 * DAY_S)
    assert scene.launched == launched


def test_load_at_random_times_is_seldom_forecast():
    scene, random = scene_with(), Random(1)
    longest_waits_s(scene, [random.expovariate(1 / 1500) for _ in range(60)], count=2)
    assert scene.launched["FORECAST"] <= 0.05 * scene.launched["DEMAND"]


@pytest.mark.parametrize("limit", [{"max_workers": 3}, {"max_price_per_hour": 3}])
def test_forecast_keeps_to_a_limit_that_was_lowered(limit):
    scene = scene_with()
    longest_waits_s(scene, [HOUR_S, HOUR_S, HOUR_S / 2])
    scene.set_spec(scene_with(**limit).spec)
    scene.run_for(HOUR_S / 2)
    assert scene.targets == {"gpu": 3}


def test_nothing_is_launched_ahead_under_a_stated_idle_timeout():
    scene = scene_with(None)
    longest_waits_s(scene, [HOUR_S] * 4)
    assert scene.launched == {"DEMAND": 16}


def test_growing_load_gets_headroom_until_it_stops_growing():
    scene, jobs = scene_with(), []
    for _ in range(20):
        jobs += scene.actors(1, ONE_GPU)
        scene.run_for(250)
    assert [each.waited_s(scene.now_s) for each in jobs[-8:]] == [0] * 8
    assert scene.kept["HEADROOM"] == 1
    scene.run_for(2 * HOUR_S)
    assert scene.targets == {"gpu": 20}


def test_no_headroom_is_launched_for_work_that_ended_after_the_history_was_stored():
    scene, jobs = scene_with(), []
    for _ in range(12):
        jobs += scene.actors(1, ONE_GPU)
        scene.run_for(250)
    assert scene.kept["HEADROOM"] == 1
    restarted = scene_with(start_s=scene.now_s)
    restarted.heliostat.memory = Memory(history=History(scene.heliostat.memory.history.types))
    restarted.run_for(60)
    assert restarted.launched == {}
