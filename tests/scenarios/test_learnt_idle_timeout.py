"""Idle nodes are kept for as long as that has paid on their type."""

import re

import pytest

from heliostat.planner.history.history import History
from heliostat.planner.memory import Memory
from heliostat.providers import KUBERAY_PROVIDER
from heliostat_sim.ray.jobs import Work
from tests.scenarios.scene import BOOT_S, GPU, ONE_GPU, Scene, kind, long_scene, running
from tests.support.values import bundle, on_provider

RUNS_S = 120


def scene_with(optimize_for="balanced", **settings):
    return long_scene(kind("gpu", GPU, price=1), optimize_for=optimize_for, **settings)


def run_with_gaps(scene, gap_s, times):
    jobs = []
    for _ in range(times):
        jobs += scene.tasks(1, ONE_GPU, RUNS_S)
        scene.until(lambda job=jobs[-1]: job.end_s, 1000)
        scene.run_for(gap_s)
    return jobs


def seconds_kept(scene):
    [job] = scene.tasks(1, ONE_GPU, RUNS_S)
    scene.until(lambda: job.end_s and not scene.workers, 10_000)
    return scene.now_s - job.end_s


def test_node_is_kept_through_gaps_that_end_soon():
    scene = scene_with()
    jobs = run_with_gaps(scene, 100, 12)
    assert [each.waited_s(scene.now_s) for each in jobs[-6:]] == [0] * 6
    assert 100 < seconds_kept(scene) < 200


def test_node_goes_at_once_where_gaps_are_long():
    scene = scene_with()
    run_with_gaps(scene, 1000, 6)
    assert seconds_kept(scene) < BOOT_S / 3


def test_timeout_follows_when_the_gaps_change():
    scene = scene_with()
    run_with_gaps(scene, 100, 8)
    run_with_gaps(scene, 1000, 25)
    assert seconds_kept(scene) < BOOT_S


def test_waiting_is_worth_more_from_cost_to_speed():
    kept_s = [seconds_kept(scene_with(each)) for each in ("cost", "balanced", "speed")]
    assert kept_s[0] < kept_s[1] < kept_s[2] < 20 * BOOT_S


def test_stated_timeout_holds_exactly_whatever_the_gaps():
    scene = scene_with(None)
    run_with_gaps(scene, 100, 8)
    assert seconds_kept(scene) == pytest.approx(scene.spec.idle_timeout_s, abs=1)
    assert scene.launched == {"DEMAND": 9}


def test_rays_timeout_holds_until_a_node_has_been_seen_to_boot():
    scene = scene_with("cost")
    scene.provider.add("gpu")
    scene.until(lambda: not scene.workers, 1000)
    assert scene.now_s - scene.start_s == pytest.approx(scene.spec.idle_timeout_s, abs=1)


def test_kept_node_says_for_how_long_and_on_what_evidence():
    scene = scene_with()
    run_with_gaps(scene, 100, 8)
    [kept] = [each for each in scene.plan.kept if each.node_type == "gpu"]
    assert re.fullmatch(
        r".* kept for .+ more: demand .+ came back within .+ after 7 of 7 recent drops",
        kept.reason.message,
    )
    scene.until(lambda: not scene.workers, 1000)
    assert scene.now_s == pytest.approx(kept.until_s, abs=1)


def test_node_that_is_kept_warm_makes_way_for_other_work_at_the_maximum():
    types = kind("gpu", GPU, price=1), kind("tpu", {"TPU": 4}, price=1)
    scene = long_scene(*types, optimize_for="speed", max_workers=1)
    run_with_gaps(scene, 100, 6)
    scene.run_for(1)
    assert scene.targets == {"gpu": 1}
    jobs = scene.tasks(1, {"TPU": 4}, RUNS_S)
    scene.until(lambda: running(jobs), BOOT_S + 10)


def test_warm_nodes_make_way_for_nodes_that_cost_less_than_a_large_one_in_the_last_place():
    cpu, large = kind("cpu", {"CPU": 4}, price=0.2), kind("large", {"GPU": 4}, price=6)
    types = cpu, kind("gpu", ONE_GPU, price=1), large
    scene = long_scene(*types, optimize_for="balanced", max_workers=3)
    first = scene.tasks(2, {"CPU": 4}, RUNS_S)
    scene.until(lambda: all(each.end_s for each in first), 1000)
    scene.run_for(10)
    assert scene.targets == {"cpu": 2}
    jobs = scene.tasks(2, ONE_GPU, RUNS_S)
    scene.until(lambda: running(jobs), BOOT_S + 10)
    assert scene.made == {"cpu": 2, "gpu": 2}


def test_free_room_on_busy_nodes_is_kept_in_place_of_idle_nodes():
    scene = long_scene(kind("cpu", {"CPU": 8}, price=1), optimize_for="speed")
    scene.tasks(32, {"CPU": 1}, RUNS_S)
    scene.run_for(BOOT_S + RUNS_S + 5)
    first, *others = scene.workers
    scene.actors(1, {"CPU": 1}, on=first)
    # Each node is used every few seconds, so none would reach a timeout of its own.
    for _ in range(100):
        for each in filter(scene.workers.__contains__, others):
            scene.ray.submit(Work((bundle({"CPU": 1}),), 1), on=each)
        scene.run_for(10)
    assert list(scene.workers) == [first]


def test_large_node_is_not_kept_for_work_that_a_small_one_would_do():
    types = kind("large", {"CPU": 64, "GPU": 8}, price=8), kind("small", GPU, price=1)
    scene = long_scene(*types, optimize_for="balanced")
    scene.tasks(1, {"GPU": 8}, RUNS_S)
    scene.run_for(BOOT_S + RUNS_S + 5)
    run_with_gaps(scene, 20, 10)
    assert scene.targets == {"small": 1}


def test_node_stays_as_long_as_it_would_under_ray_while_drivers_cannot_be_listed(monkeypatch):
    scene = scene_with("cost")
    monkeypatch.setattr(scene.ray, "nodes_with_actors", lambda: None)
    assert seconds_kept(scene) == pytest.approx(scene.spec.idle_timeout_s, abs=1)


def list_every_node(scene, monkeypatch):
    monkeypatch.setattr(
        scene.ray, "nodes_with_actors", lambda: frozenset(x.id for x in scene.ray.nodes.values())
    )


def assert_stays_until_unlisted(scene, monkeypatch):
    scene.tasks(1, ONE_GPU, RUNS_S)
    scene.run_for(1200)
    assert scene.kept == {"NEEDED_BY_JOB": 1}
    monkeypatch.undo()
    scene.until(lambda: not scene.workers, 60)


@pytest.mark.parametrize("optimize_for", ["cost", "balanced", "speed"])
def test_node_with_a_driver_or_an_actors_owner_stays_until_that_has_gone(monkeypatch, optimize_for):
    scene = Scene(kind("gpu", GPU, price=1), optimize_for=optimize_for)
    list_every_node(scene, monkeypatch)
    assert_stays_until_unlisted(scene, monkeypatch)


def test_node_with_a_driver_or_an_actors_owner_stays_past_a_stated_timeout_too(monkeypatch):
    scene = Scene(kind("gpu", GPU, price=1, idle_timeout_s=60))
    list_every_node(scene, monkeypatch)
    assert_stays_until_unlisted(scene, monkeypatch)


@pytest.mark.parametrize("provider", ["fake", KUBERAY_PROVIDER])
def test_shortage_is_learnt_neither_as_a_boot_nor_as_a_gap(provider):
    scene = scene_with()
    scene.set_spec(on_provider(scene.spec, provider))
    seconds_kept(scene)
    scene.run_for(3 * 3600)
    scene.provider.set_supply("gpu", capacity=0)
    jobs = scene.tasks(4, ONE_GPU, RUNS_S)
    scene.run_for(3600)
    scene.provider.set_supply("gpu", capacity=None)
    scene.until(lambda: jobs[-1].end_s and not scene.workers, BOOT_S + RUNS_S + 100)
    known = scene.heliostat.memory.history.of("gpu")
    assert max(known.boots_s) < BOOT_S + 5
    assert all(each.length_s > 3600 for each in known.gaps.ended)


def test_large_node_outlasts_rays_timeout_only_once_gaps_speak_for_it():
    types = kind("large", {"CPU": 64, "GPU": 8}, price=8), kind("small", GPU, price=1)
    scene, waits_s = long_scene(*types, optimize_for="balanced", boot=300), []
    for _ in range(6):
        [job] = scene.tasks(1, {"GPU": 8}, RUNS_S)
        scene.until(lambda job=job: job.end_s, 1000)
        scene.run_for(scene.spec.idle_timeout_s + 30)
        waits_s.append(job.waited_s(scene.now_s))
    assert [each > 0 for each in waits_s] == [True] * 4 + [False] * 2


def test_large_node_leaves_in_a_short_pause_between_small_tasks():
    types = kind("large", {"CPU": 64, "GPU": 8}, price=8), kind("small", GPU, price=1)
    scene = long_scene(*types, optimize_for="balanced", boot=300)
    [job] = scene.tasks(1, {"GPU": 8}, RUNS_S)
    scene.until(lambda: job.end_s, 1000)
    for _ in range(3):
        scene.tasks(1, {"CPU": 1}, 80)
        scene.run_for(90)
    assert "large" not in scene.targets


def test_history_from_the_future_keeps_no_node():
    scene = scene_with()
    run_with_gaps(scene, 100, 8)
    history = scene.heliostat.memory.history
    earlier = scene_with(start_s=scene.start_s - 86_400)
    earlier.heliostat.memory = Memory(history=History(history.types))
    assert seconds_kept(earlier) < 5 * BOOT_S
