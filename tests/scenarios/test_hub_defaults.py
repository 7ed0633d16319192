"""Under a hub's defaults, a busy node is closed only if the cluster's own policy would close it.

Each test also writes the same values in the cluster's own policy, where they do close nodes.
"""

import random
from dataclasses import replace

import pytest
import yaml

from heliostat.config.hub_defaults import read_defaults
from heliostat.model.policy_settings import with_hub_defaults
from heliostat_sim.ray.jobs import JobKind, Work
from tests.scenarios.scene import GPU, ONE_GPU, Scene, kind, long_scene, running
from tests.support.values import bundle

HOUR_S = 3600
T4, L4 = ({**GPU, f"accelerator_type:{model}": 1} for model in ("T4", "L4"))
ABSURD = (
    {},
    {"rates": {"cpu": 0, "memory_gib": 0, "accelerators": {"T4": 0, "L4": 0}}},
    {"rates": {"cpu": 1e9}, "optimize_for": "cost"},
    {"rates": {"memory_gib": 1e9, "cpu": 0}, "optimize_for": "speed"},
    {"rates": {"accelerators": {"T4": 1e9, "L4": 0}}, "optimize_for": "cost"},
    {"rates": {"accelerators": {"T4": 0, "L4": 1e9}}},
    {"rates": {"multiplier": 1e9}},
    {"rates": {"multiplier": 1e-9}},
)

from_either = pytest.mark.parametrize("from_hub", [False, True], ids=["own", "hub"])


def serve(scene, policy):
    defaults, _ = read_defaults(yaml.safe_dump(policy), "hub:7464")
    scene.set_spec(with_hub_defaults(scene.spec, defaults))


def scene_with(policy, from_hub, *node_types, **settings):
    scene = long_scene(*node_types, **settings, **({} if from_hub else policy))
    if from_hub:
        serve(scene, policy)
    return scene


def closed(scene):
    return [call.instance_id for call in scene.ray.drains if call.preemption]


def keep_busy(scene, node_type, nodes, tasks=None):
    scene.heliostat.quiet_interval_s = 60
    scene.provider.add(node_type, nodes)
    for number in range(tasks or nodes * 70):
        scene.ray.submit(Work((bundle({"CPU": 2}),), 90 + number % 50))


def test_hubs_rates_choose_what_is_launched():
    scene = scene_with({"rates": {"accelerators": {"T4": 5}}}, True, kind("t", T4), kind("l", L4))
    [job] = scene.actors(1, ONE_GPU)
    scene.until(lambda: job.is_running, 60)
    assert scene.made == {"l": 1}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rate", [0, 5e-324, 1e-300, 1e-9, 1e9])
def test_no_rate_keeps_work_waiting_in_a_cluster_without_a_spending_limit(rate):
    policy = {"rates": {"cpu": rate, "memory_gib": 0, "accelerators": {"T4": 0, "L4": 1e9}}}
    scene = scene_with(policy, True, kind("cpu", {"CPU": 16}), kind("t", T4), kind("l", L4))
    jobs = [*scene.actors(9, {"CPU": 3}), *scene.actors(3, {"GPU": 1, "CPU": 2})]
    jobs += [*scene.actors(2, {"CPU": 7}), scene.group(3, ONE_GPU)]
    scene.until(lambda: running(jobs), 120)


@from_either
def test_rates_that_make_another_type_cheaper_move_no_work(from_hub):
    policy = {"rates": {"accelerators": {"T4": 1e9}}}
    scene = scene_with(policy, from_hub, kind("t", T4), kind("l", L4))
    scene.replicas(1, ONE_GPU, on=scene.provider.add("t")[0])
    scene.run_for(HOUR_S)
    assert len(closed(scene)) == scene.made["l"] == (0 if from_hub else 1)


@pytest.mark.parametrize(("hubs_rate", "moves"), [(0.01, 0), (9, 1)])
def test_work_moves_to_a_cheaper_type_only_where_the_hub_agrees(hubs_rate, moves):
    policy = {"rates": {"accelerators": {"H100": hubs_rate}}}
    large = kind("h", {**GPU, "accelerator_type:H100": 1})
    scene = scene_with(policy, True, large, kind("t", T4))
    scene.replicas(1, ONE_GPU, on=scene.provider.add("h")[0])
    scene.run_for(HOUR_S)
    assert len(closed(scene)) == moves


@from_either
def test_rates_that_use_up_the_spending_limit_close_no_node(from_hub):
    cpu = kind("cpu", {"CPU": 8}, max_workers=4)
    limits = {"max_price_per_hour": 36, "accelerator_wait_s": None}
    scene = scene_with({"rates": {"cpu": 1}}, from_hub, cpu, kind("t", T4), **limits)
    keep_busy(scene, "cpu", 4)
    [job] = scene.actors(1, ONE_GPU)
    scene.run_for(1200)
    assert len(closed(scene)) == (0 if from_hub else 1)
    if from_hub:
        message = scene.unmet["SPENDING_CAP"].reason.message
        assert message.endswith("by the default rates of the hub at hub:7464")
        assert not job.is_running


@from_either
def test_rates_that_favour_small_nodes_take_no_more_places(from_hub):
    policy = {"rates": {"accelerators": {"T4": 100}}}
    types = kind("cpu", {"CPU": 8}), kind("t", {**T4, "GPU": 2}), kind("l", L4)
    scene = scene_with(policy, from_hub, *types, max_workers=8, accelerator_wait_s=None)
    keep_busy(scene, "cpu", 8)
    jobs = scene.actors(2, ONE_GPU)
    scene.until(lambda: all(each.is_running for each in jobs), 1500)
    assert len(closed(scene)) == (1 if from_hub else 2)


@from_either
@pytest.mark.parametrize(
    ("rate", "limit"),
    [
        ({"T4": 100}, {"max_workers": 4}),
        ({"H100": 100}, {"max_price_per_hour": 103.5}),
    ],
    ids=["far more expensive", "at the spending limit"],
)
def test_rates_close_no_node_for_its_unused_accelerator(from_hub, rate, limit):
    [model] = rate
    gpu = kind("gpu", {"CPU": 16, "GPU": 1, f"accelerator_type:{model}": 1}, max_workers=2)
    cpu = kind("cpu", {"CPU": 16}, max_workers=9)
    scene = scene_with({"rates": {"accelerators": rate}}, from_hub, cpu, gpu, **limit)
    scene.provider.add("gpu")
    keep_busy(scene, "cpu", 3, tasks=1500)
    scene.run_for(900)
    assert scene.removed["ACCELERATORS_UNUSED"] == (0 if from_hub else 1)


@from_either
def test_rates_that_make_a_large_type_affordable_swap_no_small_nodes(from_hub):
    policy = {"rates": {"memory_gib": 0}}
    types = kind("cpu", {"CPU": 8}, memory=8), kind("large", {"CPU": 32}, memory=2048)
    scene = scene_with(policy, from_hub, *types, max_workers=4)
    keep_busy(scene, "cpu", 4)
    scene.run_for(900)
    assert bool(closed(scene)) != from_hub


def test_optimize_for_closes_no_node_sooner():
    gpu = kind("gpu", {"CPU": 32, "GPU": 4}, price=4)

    def first_closing_s(policy, from_hub):
        scene = scene_with(policy, from_hub, gpu, boot=120)
        scene.set_spec(replace(scene.spec, idle_timeout_is_default=True))
        jobs = scene.replicas(8, ONE_GPU)
        scene.until(lambda: running(jobs), 300)
        for job in jobs[1:-1]:
            scene.ray.end(job)
        scene.until(lambda: closed(scene), 2 * HOUR_S)
        return scene.now_s - scene.start_s

    cost = {"optimize_for": "cost"}
    assert first_closing_s(cost, False) < first_closing_s(cost, True) == first_closing_s({}, False)


@from_either
def test_idle_node_that_may_hold_an_unseen_driver_keeps_its_timeout(from_hub, monkeypatch):
    types = kind("cpu", {"CPU": 8}), kind("t", T4)
    scene = scene_with({"rates": {"cpu": 1}}, from_hub, *types, max_price_per_hour=10)
    scene.set_spec(replace(scene.spec, idle_timeout_s=HOUR_S))
    monkeypatch.setattr(scene.ray, "nodes_with_actors", lambda: None)
    scene.provider.add("cpu")
    [job] = scene.actors(1, ONE_GPU)
    scene.run_for(HOUR_S - 60)
    assert job.is_running != from_hub
    scene.until(lambda: job.is_running, 200)


@pytest.mark.parametrize("seed", range(12))
def test_absurd_defaults_that_keep_changing_lose_no_work(seed):
    """By the card, the only move that pays is from an L4 to a T4."""
    draw = random.Random(seed)
    types = kind("cpu", {"CPU": 8}), kind("t", T4), kind("l", L4)
    cap = draw.choice((None, 50))
    scene = Scene(*types, max_workers=60, max_price_per_hour=cap, over_maximum_deadline_s=0)
    scene.heliostat.quiet_interval_s = 60
    jobs = []
    for _ in range(10):
        serve(scene, draw.choice(ABSURD))
        shape = draw.choice((GPU, GPU, {"CPU": 8}))
        sort = draw.choice((JobKind.TASK, JobKind.TASK, JobKind.ACTOR, JobKind.REPLICA))
        work = Work((bundle(shape),), draw.choice((60, 700, 3000)), sort)
        jobs += [scene.ray.submit(work) for _ in range(draw.randint(1, 4))]
        scene.run_for(draw.choice((20, 400, 900)))
    serve(scene, {})
    scene.until(lambda: all(each.end_s for each in jobs), 3 * HOUR_S)
    assert not any(each.interruptions for each in jobs)
    assert all(each.startswith("l-") for each in closed(scene))
