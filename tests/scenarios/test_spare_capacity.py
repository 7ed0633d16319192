"""Spare capacity, and the reason for every node."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from heliostat_sim.ray.jobs import Work
from tests.scenarios.scene import BOOT_S, GPU, ONE_GPU, ROUND_S, Scene, configured, kind, running
from tests.support.values import bundle, tasks

ZONE = "America/New_York"
TYPE = kind("gpu", GPU, min_workers=1, max_workers=6, price=3.0)
TWO_GPUS = {"resources": ONE_GPU, "count": 2}
OFFICE_HOURS = TWO_GPUS | {"days": "mon-fri", "hours": "08:00-18:00", "time_zone": ZONE}


def at(day, hour, minute=0):
    """In March 2026, when the 6th is a Friday and summer time begins on the 8th."""
    return datetime(2026, 3, day, hour, minute, tzinfo=ZoneInfo(ZONE)).timestamp()


def test_working_day_with_a_reason_for_every_node_and_every_wait():
    scene = Scene(TYPE, spare=[OFFICE_HOURS], start_s=at(6, 7, 50))
    scene.run_until(at(6, 8) - 1)
    assert scene.kept == {"MINIMUM": 1}
    scene.settle(BOOT_S + ROUND_S)
    assert scene.kept == {"SPARE": 2}
    actors = scene.actors(3, ONE_GPU)
    scene.settle(120)
    assert scene.kept == {"BUSY": 3, "SPARE": 2}
    actors += scene.actors(2, ONE_GPU)
    scene.settle(120)
    assert scene.kept == {"BUSY": 5, "SPARE": 1}
    (short,) = scene.plan.unmet
    assert (short.kind.name, short.copies, short.reason.code) == ("SPARE", 1, "TYPE_MAXIMUM")

    actors += scene.actors(2, ONE_GPU) + scene.actors(1, {"GPU": 2})
    scene.settle(120)
    waiting = {x.description: x.reason for x in scene.plan.unmet if x.kind.name == "REQUEST"}
    assert waiting == {
        "{1 GPU}": ("TYPE_MAXIMUM", 'node type "gpu" is at its maximum of 6 nodes'),
        "{2 GPU}": (
            "NO_TYPE_FITS",
            'no node type has 2 GPU; the most is 1 GPU, on node type "gpu"',
        ),
    }
    assert scene.made == {"gpu": 6}

    scene.set_controller(None)
    scene.run_until(at(6, 17, 59))
    scene.set_controller(scene.heliostat)
    for name in ("gpu-2", "gpu-5"):
        scene.ray.hold_objects(name)
    scene.ray.end(*actors)
    scene.settle(120)
    assert list(scene.workers) == ["gpu-2", "gpu-5"]
    assert ("HOLDING_OBJECTS", 2, 6.0) in scene.plan.kept_totals
    launches = [x for each in scene.heliostat.decisions for x in each.plan.launches]
    assert [x.reason.code for x in launches[:2]] == ["MINIMUM", "SPARE"]


def test_schedule_skips_the_weekend_and_follows_summer_time():
    scene = Scene(TYPE, spare=[OFFICE_HOURS], start_s=at(7, 12))
    scene.run_for(120)
    assert (scene.made, scene.plan.due_s) == ({"gpu": 1}, at(9, 8))
    assert at(9, 8) - at(6, 8) == (3 * 24 - 1) * 3600


def test_spare_capacity_gives_way_to_work_under_the_clusters_maximum():
    cpu = kind("cpu", {"CPU": 32})
    scene = Scene(kind("gpu", GPU), cpu, spare=[TWO_GPUS], max_workers=2)
    scene.settle(120)
    work = scene.actors(1, {"CPU": 32})
    scene.settle(600)
    assert running(work)
    assert (scene.targets, scene.made) == ({"gpu": 1, "cpu": 1}, {"gpu": 2, "cpu": 1})


def test_spare_capacity_does_not_give_way_to_work_that_it_cannot_help():
    pair = kind("pair", {"TPU": 4}, hosts_per_replica=2)
    scene = Scene(kind("gpu", GPU), pair, spare=[TWO_GPUS], max_workers=3)
    scene.group(3, {"TPU": 4})
    scene.settle(300)
    assert scene.kept == {"SPARE": 2}


def test_spare_capacity_gives_way_to_a_new_minimum_under_the_clusters_maximum():
    settings = {"spare": [TWO_GPUS], "max_workers": 3}
    scene = Scene(kind("gpu", GPU), **settings)
    scene.settle(300)
    needed = kind("cpu", {"CPU": 4}, min_workers=2)
    scene.set_spec(configured(kind("gpu", GPU), needed, **settings))
    scene.settle(600)
    assert (scene.targets, scene.made) == ({"gpu": 1, "cpu": 2}, {"gpu": 2, "cpu": 2})


@pytest.mark.parametrize("max_workers", [1, 10])
@pytest.mark.parametrize("asker", ["spare", "request_resources"])
@pytest.mark.parametrize("cause", ["far more expensive", "removed from the config"])
def test_reserved_room_moves_off_a_node_that_it_would_keep_for_ever(cause, asker, max_workers):
    cpu = kind("cpu", {"CPU": 8}, price=0.4)
    old = kind("old", {"CPU": 8}, price=30.0 if cause == "far more expensive" else 0.3)
    spare = [{"resources": {"CPU": 4}}] * (asker == "spare")
    scene = Scene(cpu, old, spare=spare, max_workers=max_workers)
    scene.heliostat.quiet_interval_s = 3600
    scene.provider.add("old")
    scene.run_for(1)
    if not spare:
        scene.ray.request_resources([tasks(1, {"CPU": 4})])
    if cause == "removed from the config":
        scene.set_spec(configured(cpu, spare=spare, max_workers=max_workers))
    if max_workers > 1:
        # The old node goes only once the new one has joined.
        scene.after_step.append(lambda: has_room(scene) or pytest.fail("the room was lost"))
    scene.settle(3600)
    assert (scene.targets, scene.made) == ({"cpu": 1}, {"old": 1, "cpu": 1})


def has_room(scene):
    return any(each.takes_work for name, each in scene.ray.nodes.items() if name != "head")


def test_spare_capacity_stays_on_a_node_that_costs_only_a_little_more():
    types = kind("cpu", {"CPU": 8}, price=0.4), kind("old", {"CPU": 8}, price=0.7)
    scene = Scene(*types, spare=[{"resources": {"CPU": 4}}])
    scene.heliostat.quiet_interval_s = 3600
    scene.provider.add("old")
    scene.settle(3600)
    assert scene.made == {"old": 1}


@pytest.mark.parametrize("refuses", [False, True])
def test_spare_capacity_stays_on_its_fall_back_while_the_cheap_type_cannot_be_had(refuses):
    types = kind("spot", {"CPU": 8}, price=0.4), kind("on-demand", {"CPU": 8}, price=1.2)
    scene = Scene(*types, spare=[{"resources": {"CPU": 8}, "count": 2}], max_workers=2)
    scene.heliostat.quiet_interval_s = 60
    scene.provider.set_supply("spot", capacity=0, refuses=refuses)
    scene.run_for(4 * 3600)
    assert (scene.made["on-demand"], scene.ray.drains) == (2, [])


def test_gpu_node_that_works_every_few_minutes_is_not_joined_by_a_cheaper_one_each_time():
    scene = Scene(kind("cpu", {"CPU": 8}, price=0.4), kind("gpu", {"CPU": 8, "GPU": 1}, price=4))
    scene.ray.request_resources([tasks(4, {"CPU": 1})])
    for _ in range(6):
        scene.ray.submit(Work((bundle({"GPU": 1}),), 200))
        scene.run_for(300)
    assert scene.made["cpu"] <= 1


@pytest.mark.parametrize("limit", [{"max_workers": 2}, {"max_price_per_hour": 2.0}])
def test_spare_capacity_is_not_bought_again_between_the_tries_of_work_that_needs_its_place(limit):
    types = (kind(name.lower(), {name: 1}, price=1.0) for name in ("GPU", "TPU"))
    scene = Scene(*types, spare=[{"resources": {"TPU": 1}, "count": 2}], **limit)
    scene.run_for(400)
    scene.provider.set_supply("gpu", capacity=0, refuses=True)
    jobs = scene.actors(2, {"GPU": 1})
    scene.run_for(3600)
    assert scene.made == {"tpu": 2}
    scene.provider.set_supply("gpu", capacity=2)
    scene.until(lambda: all(each.is_running for each in jobs), 400)
