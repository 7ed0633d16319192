"""Busy nodes make way for cheaper ones, and no work is ended for it."""

from dataclasses import replace
from itertools import pairwise

import pytest

from heliostat.model.actor_list import ActorList
from heliostat.model.cluster_view import ClusterView
from heliostat.model.snapshot import NodeStatus
from heliostat.model.write_status import Mode
from heliostat.planner.plan import plan_round
from heliostat_sim import controller
from heliostat_sim.ray.jobs import JobKind, Work
from heliostat_sim.ray.raylet import Raylet
from tests.scenarios.scene import BOOT_S, GPU, ONE_GPU, Scene, kind, long_scene, running
from tests.support.values import bundle, fixed, label

HOUR_S = 3600
FOUR_GPUS = {"CPU": 32, "GPU": 4}


def on_fallback(start, *, refuses=False, spot=None, **policy):
    """Spot has no capacity while the work starts."""
    types = (
        kind("spot", GPU, price=0.4, **spot or {}),
        kind("od", GPU, price=1.2, labels={"a": "b"}),
    )
    scene = long_scene(*types, **policy)
    scene.provider.set_supply("spot", capacity=0, refuses=refuses)
    jobs = start(scene)
    scene.run_for(600)
    assert {each.node_type for each in scene.workers.values() if each.join_s} == {"od"}
    scene.provider.set_supply("spot", capacity=None)
    return scene, jobs


def scattered(count=4, **policy):
    scene = long_scene(kind("gpu", FOUR_GPUS, price=4), **policy)
    machines = scene.provider.add("gpu", count)
    return scene, machines, [scene.replicas(1, ONE_GPU, on=each)[0] for each in machines]


@pytest.mark.parametrize("refuses", [False, True])
def test_tasks_return_to_spot_without_waiting(refuses):
    scene, _ = on_fallback(lambda s: [s.stream(ONE_GPU, 300) for _ in range(3)], refuses=refuses)
    scene.run_for(HOUR_S)
    assert scene.targets == {"spot": 3}
    assert {each.waited_s(scene.now_s) for each in scene.ray.jobs[3:]} == {0}


def test_replicas_return_to_spot_within_minutes_and_never_stop_serving():
    scene, jobs = on_fallback(lambda s: s.replicas(3, ONE_GPU))
    waits_s = [each.waited_s(scene.now_s) for each in jobs]
    scene.until(lambda: scene.targets == {"spot": 3}, 300)
    assert [each.waited_s(scene.now_s) for each in jobs] == waits_s


def test_search_waits_for_a_list_of_actors_that_comes_late(monkeypatch):
    def late_at_first(spec, fleet, snapshot, earlier):
        if snapshot.nodes_with_actors is None:
            rounds.clear()
        elif not rounds:
            rounds.append(snapshot)
            snapshot = ActorList(is_late=True).added_to(snapshot)
        return ClusterView(spec, fleet, snapshot, earlier)

    rounds = []
    scene, _ = on_fallback(lambda s: s.replicas(3, ONE_GPU))
    monkeypatch.setattr(controller, "ClusterView", late_at_first)
    scene.until(lambda: scene.targets == {"spot": 3}, 600)


def test_new_node_that_ray_does_not_list_as_idle_yet_is_not_bought_again(monkeypatch):
    def as_just_joined(raylet, markers, report=Raylet.report):
        node = report(raylet, markers)
        is_new = node.status is NodeStatus.IDLE and not raylet.turns_s
        return replace(node, status=NodeStatus.RUNNING, idle_since_s=None) if is_new else node

    scene, _ = on_fallback(lambda s: s.replicas(1, ONE_GPU))
    monkeypatch.setattr(Raylet, "report", as_just_joined)
    scene.until(lambda: scene.targets == {"spot": 1}, 300)
    assert sum(each.node_type == "spot" for each in scene.provider.history if each.join_s) == 1


def test_no_node_is_closed_while_the_cheaper_type_cannot_be_had():
    scene, _ = on_fallback(lambda s: s.replicas(3, ONE_GPU))
    scene.provider.set_supply("spot", capacity=0)
    scene.run_for(HOUR_S)
    assert (scene.ray.drains, scene.made["od"]) == ([], 3)
    assert scene.made["spot"] < 3 + 70


@pytest.mark.parametrize(
    "start",
    [
        lambda scene: scene.actors(1, ONE_GPU),
        lambda scene: scene.group(1, ONE_GPU),
        lambda scene: scene.ray.submit(Work((bundle(ONE_GPU, label("a", "b")),))),
        lambda scene: scene.ray.submit(
            Work((bundle(ONE_GPU, label("a", "b")),), kind=JobKind.REPLICA)
        ),
    ],
    ids=["actor", "placement group", "task with a selector", "replica with a selector"],
)
def test_work_that_cannot_move_is_left_alone(start):
    scene, _ = on_fallback(start)
    scene.run_for(2 * HOUR_S)
    assert (scene.ray.drains, scene.launched["CHEAPER_NODE"]) == ([], 0)


@pytest.mark.parametrize(
    "settings",
    [
        {"close_busy_nodes": False},
        {"max_concurrent_drains": 0},
        {"max_workers": 1},
        {"max_price_per_hour": 1.3},
        {"strict_priority": True, "spot": {"priority": -1}},
    ],
    ids=str,
)
def test_settings_that_forbid_a_move_are_kept(settings):
    scene, _ = on_fallback(lambda s: s.replicas(1, ONE_GPU), **settings)
    scene.run_for(HOUR_S)
    assert (scene.ray.drains, scene.launched["CHEAPER_NODE"]) == ([], 0)


def about_to_move(count=1, **policy):
    """A search has found that the replicas would cost less on spot, and nothing is launched yet."""
    scene = Scene(kind("spot", GPU, price=0.4), kind("od", GPU, price=1.2), **policy)
    for machine in scene.provider.add("od", count):
        scene.replicas(1, ONE_GPU, on=machine)
    scene.until(lambda: scene.heliostat.memory.consolidation.moves, 600)
    # No later search corrects the moves.
    memory = scene.heliostat.memory
    found = replace(memory.consolidation, search_s=scene.now_s + HOUR_S)
    scene.heliostat.memory = replace(memory, consolidation=found)
    return scene


@pytest.mark.parametrize("spot", [{}, {"spot": kind("spot", GPU, price=2)}], ids=["gone", "dearer"])
def test_move_is_dropped_when_the_config_no_longer_has_its_cheaper_type(spot):
    scene = about_to_move()
    types = {name: each for name, each in scene.spec.node_types.items() if name != "spot"}
    scene.set_spec(replace(scene.spec, node_types=types | spot))
    scene.run_for(600)
    assert (scene.ray.drains, scene.launched) == ([], {})


def test_node_is_not_closed_for_a_cheaper_one_that_came_up_without_its_gpu():
    scene = about_to_move()
    scene.provider.set_supply("spot", resources=fixed({"CPU": 8}))
    scene.run_for(200)
    assert (scene.made["spot"], scene.removed["CONSOLIDATED"]) == (1, 0)


@pytest.mark.parametrize(("mode", "launches"), [(Mode.ACTIVE, 1), (Mode.SCALE_UP_ONLY, 0)])
def test_cheaper_node_is_launched_only_in_a_mode_that_can_close_the_old_one(mode, launches):
    scene = about_to_move()
    plan, _ = plan_round(scene.heliostat.memory, scene.heliostat.view, scene.now_s + 600, mode)
    assert len(plan.launches) == launches


def test_cheaper_nodes_are_launched_no_faster_than_the_budget_lets_old_ones_close():
    scene = about_to_move(5, max_concurrent_drains=2)
    scene.until(lambda: scene.made["spot"], 600)
    assert scene.made["spot"] == 2
    scene.until(lambda: scene.targets == {"spot": 5}, 1200)


def test_closed_node_whose_replicas_have_left_holds_no_other_node():
    scene = about_to_move()
    [old] = scene.workers
    scene.until(lambda: not scene.ray.nodes[old].grants, 600)
    scene.provider.add("spot")
    scene.run_for(5)
    assert old in scene.ray.nodes
    assert scene.kept["CHEAPER_NODE"] == 0


def test_type_that_has_left_large_results_is_not_closed():
    def start(scene):
        scene.ray.submit(Work((bundle(ONE_GPU),), 60, objects_s=60))
        scene.run_for(BOOT_S + 100)
        scene.stream(ONE_GPU, 300)

    scene, _ = on_fallback(start)
    scene.run_for(2 * HOUR_S)
    assert scene.targets == {"od": 1}


def test_small_tasks_do_not_keep_a_large_node_after_its_big_job():
    scene = after_a_big_job()
    small_tasks_keep_coming(scene)
    assert "large" not in scene.targets
    assert scene.removed["CONSOLIDATED"] == 1


def test_scattered_replicas_end_up_on_one_node():
    scene, _, jobs = scattered()
    scene.run_for(HOUR_S)
    assert (scene.targets, scene.made) == ({"gpu": 1}, {"gpu": 4})
    assert running(jobs)
    assert {each.waited_s(scene.now_s) for each in jobs} == {0}


def test_replicas_move_within_the_removal_budget():
    scene, *_ = scattered(8, max_removals_per_minute=1)
    scene.run_for(HOUR_S)
    times_s = [each.time_s for each in scene.ray.drains]
    assert len(times_s) == 6
    assert min(b - a for a, b in pairwise(times_s)) >= 60


def test_node_with_a_replica_and_a_task_is_not_emptied():
    scene, machines, _ = scattered(2)
    for each in machines:
        scene.ray.submit(Work((bundle({"CPU": 1}),)), on=each)
    scene.run_for(HOUR_S)
    assert scene.ray.drains == []


def test_minimum_keeps_part_used_nodes():
    scene, *_ = scattered()
    gpu = replace(scene.spec.node_types["gpu"], min_workers=3)
    scene.set_spec(replace(scene.spec, node_types={**scene.spec.node_types, "gpu": gpu}))
    scene.run_for(HOUR_S)
    assert (scene.targets, scene.made) == ({"gpu": 3}, {"gpu": 4})


def after_a_big_job(**large):
    types = kind("large", {"CPU": 64, "GPU": 8}, price=8, **large), kind("small", GPU, price=1)
    scene = long_scene(*types)
    scene.tasks(1, {"GPU": 8}, 600)
    scene.run_for(BOOT_S + 610)
    return scene


def small_tasks_keep_coming(scene):
    for _ in range(30):
        scene.tasks(1, ONE_GPU, 100)
        scene.run_for(70)


def test_large_node_is_not_closed_under_one_long_task():
    scene = after_a_big_job()
    scene.tasks(1, ONE_GPU, 5 * HOUR_S)
    scene.run_for(3 * HOUR_S)
    assert (scene.ray.drains, scene.made) == ([], {"large": 1})


@pytest.mark.parametrize("large", [{"max_workers": 1}, {"idle_timeout_s": HOUR_S}], ids=str)
def test_last_place_and_a_stated_timeout_keep_the_large_node_open(large):
    scene = after_a_big_job(**large)
    small_tasks_keep_coming(scene)
    assert (scene.ray.drains, scene.made) == ([], {"large": 1})


def test_half_used_node_returns_to_spot_too():
    scene, _ = on_fallback(lambda s: s.replicas(1, {"GPU": 0.5}), optimize_for="balanced")
    scene.until(lambda: scene.targets == {"spot": 1}, 300)


def test_cheaper_nodes_are_launched_no_faster_than_the_old_ones_may_go():
    scene, _ = on_fallback(lambda s: s.replicas(6, ONE_GPU), max_removals_per_minute=1)
    workers = []
    scene.after_step.append(lambda: workers.append(len(scene.workers)))
    scene.until(lambda: scene.targets == {"spot": 6}, HOUR_S)
    assert max(workers) <= 6 + 3
