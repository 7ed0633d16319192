"""A burst is bought once, and quickly."""

import pytest

from heliostat.model.fleet import Fleet
from heliostat.planner.plan import make_plan
from heliostat_sim.random_streams import Span
from heliostat_sim.ray.jobs import Work
from tests.scenarios.scene import BOOT_S, Scene, kind, running
from tests.support.values import bundle, tasks

NODE = {"CPU": 8}
TYPE = kind("cpu", NODE, max_workers=2000)


@pytest.mark.parametrize("as_groups", [False, True])
@pytest.mark.slow
def test_thousand_nodes_are_requested_in_one_call_and_never_again(as_groups):
    scene = Scene(TYPE, boot=Span(50, 80))
    # Each join is a round otherwise, and a thousand of those are a benchmark.
    scene.heliostat.reaction_s = 4.0
    jobs = [scene.group(1, NODE) for _ in range(1000)] if as_groups else scene.actors(1000, NODE)
    scene.run_for(10)
    assert (scene.targets, len(scene.provider.calls)) == ({"cpu": 1000}, 1)
    scene.until(lambda: running(jobs), 300)
    scene.settle()
    assert scene.made == {"cpu": 1000}


@pytest.mark.parametrize(("lasts_s", "total"), [(1, 64), (10, 67)])
def test_lagging_report_is_bought_for_only_if_it_persists(lasts_s, total):
    scene = Scene(TYPE, capacity_deadline_s=300)
    scene.provider.set_supply("cpu", capacity=30)
    scene.actors(64, NODE)
    scene.until(lambda: len(scene.ray.nodes) == 1 + 30, BOOT_S + 5)
    scene.ray.misreport([tasks(37, NODE)])
    scene.run_for(lasts_s)
    scene.ray.misreport(None)
    scene.run_for(10)
    assert scene.made == {"cpu": total}


def test_idle_nodes_that_pending_work_fits_are_neither_added_to_nor_removed():
    scene = Scene(TYPE)
    scene.provider.add("cpu", 32)
    scene.ray.misreport([tasks(256, {"CPU": 1})])
    scene.settle(600)
    assert (scene.provider.calls, scene.ray.drains) == ([], [])


def mixed_burst(gpu_work_is_last):
    """Actors whose cheapest plan puts much of the CPU work on the GPU nodes."""
    types = kind("cpu", {"CPU": 16}, price=0.6), kind("gpu", {"CPU": 8, "GPU": 1}, price=1.5)
    scene = Scene(*types, boot=Span(70, 120))
    before, after = (450, 0) if gpu_work_is_last else (250, 200)
    jobs = scene.actors(before, {"CPU": 2}) + scene.actors(70, {"CPU": 2, "GPU": 1})
    jobs += scene.actors(after * 2, {"CPU": 1})
    scene.set_controller(None)
    scene.run_for(2)
    planned = make_plan(scene.spec, Fleet(), scene.ray.snapshot(), scene.now_s).price_per_hour
    scene.set_controller(scene.heliostat)
    scene.settle(1500)
    assert running(jobs)
    prices = (scene.spec.node_types[m.node_type].price_per_hour for m in scene.workers.values())
    return scene, sum(prices) / planned


def test_burst_costs_what_its_plan_said_although_nodes_join_at_different_times():
    _, share_of_plan = mixed_burst(gpu_work_is_last=False)
    assert share_of_plan < 1.08


def test_cpu_work_that_ray_always_places_first_strands_only_a_few_gpus():
    scene, _ = mixed_burst(gpu_work_is_last=True)
    assert scene.made["gpu"] <= 70 + 10


def test_gpu_nodes_that_a_cpu_backlog_keeps_filling_are_not_bought_without_end():
    types = kind("cpu", NODE, max_workers=10), kind("gpu", {"CPU": 8, "GPU": 1}, max_workers=30)
    scene = Scene(*types, accelerator_wait_s=None)
    scene.heliostat.reaction_s = 5.0
    scene.actors(3000, {"CPU": 2})
    scene.actors(2, {"CPU": 1, "GPU": 1})
    scene.run_for(1800)
    assert scene.made["gpu"] <= 10


def test_time_that_cpu_nodes_take_to_boot_buys_no_gpu_nodes():
    types = kind("cpu", NODE, max_workers=4), kind("gpu", {"CPU": 8, "GPU": 1})
    scene = Scene(*types, boot=360)
    jobs = [scene.ray.submit(Work((bundle({"CPU": 1}),), 5)) for _ in range(400)]
    scene.until(lambda: all(each.end_s for each in jobs), 600)
    assert scene.made == {"cpu": 4}
