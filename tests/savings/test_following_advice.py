"""In virtual time: the advice is followed, and the cost falls by what it said."""

from dataclasses import replace

import pytest

from heliostat.savings.inputs import LASTING_S
from heliostat.savings.saving import Kind
from tests.savings.advised import HOUR_S, Advised, actor, amounts
from tests.scenarios.scene import ONE_GPU, configured, kind, running

FOUR_GPUS = kind("gpu", {"CPU": 32, "GPU": 4}, price=12)
CPU = kind("cpu", {"CPU": 8}, price=0.5)
DAY_S = 24 * HOUR_S


def fall_after(scene, follow, hours=1):
    before = scene.cost_per_hour(hours)
    follow()
    scene.run_for(HOUR_S)
    return before - scene.cost_per_hour(hours)


def every(scene, period_s, action):
    action()
    scene.timeline.after(period_s, lambda: every(scene, period_s, action))


def test_forgotten_actors_save_only_the_nodes_above_the_minimum():
    scene = Advised(replace(FOUR_GPUS, min_workers=1))
    actors = scene.busy_nodes("gpu", 3, {"GPU": 3})
    scene.run_for(10)
    holders = [actor(scene.node_of(each), {"GPU": 3}, name=each) for each in actors]
    (saving,) = scene.savings(*holders)
    ended = [job for name, job in actors.items() if f'"{name}"' in saving.steps[0].command]
    assert (saving.kind, len(ended)) == (Kind.LEFT_OVER, 2)
    assert fall_after(scene, lambda: scene.ray.end(*ended)) == pytest.approx(saving.money.per_hour)


def test_objects_are_listed_once_they_have_lasted():
    scene = Advised(FOUR_GPUS)
    ((machine, work),) = scene.busy_nodes("gpu", 1, {"GPU": 4}).items()
    scene.ray.hold_objects(machine)
    scene.run_for(HOUR_S)
    scene.ray.end(work)
    scene.run_for(LASTING_S / 2)
    assert scene.savings() == []
    scene.run_for(LASTING_S)
    assert amounts(scene.savings()) == [(Kind.ONLY_OBJECTS, 12)]
    assert fall_after(scene, lambda: scene.ray.hold_objects(machine, False)) == pytest.approx(12)


def test_actors_that_are_started_again_on_one_node_free_the_others():
    scene = Advised(FOUR_GPUS)
    actors = scene.busy_nodes("gpu", 4, ONE_GPU)
    scene.run_for(60)
    assert scene.savings() == []
    scene.run_for(LASTING_S)
    (saving,) = scene.savings()
    (target,) = (x for x in actors if scene.node_of(x).id in saving.steps[0].config)

    def start_again():
        scene.ray.end(*(actors[each] for each in saving.money.instance_ids))
        assert running(scene.actors(3, ONE_GPU, on=target))

    assert amounts([saving]) == [(Kind.FEWER_NODES, 36)]
    assert fall_after(scene, start_again) == pytest.approx(36)
    assert scene.savings() == []


def test_cpu_actors_that_are_started_again_leave_the_gpu_nodes():
    scene = Advised(FOUR_GPUS, CPU)
    actors = scene.busy_nodes("gpu", 3, {"CPU": 4})
    scene.run_for(2 * LASTING_S)
    (saving,) = scene.savings()
    assert saving.summary.endswith('would fit on 2 nodes of the cheaper type "cpu"')

    def start_again():
        scene.ray.end(*actors.values())
        scene.until(lambda: not scene.workers, HOUR_S)
        scene.actors(3, {"CPU": 4})

    assert fall_after(scene, start_again) == pytest.approx(saving.money.per_hour) == 35


def test_serve_replicas_that_heliostat_will_move_itself_are_never_listed():
    scene = Advised(replace(FOUR_GPUS, idle_timeout_s=2 * LASTING_S))
    for machine in scene.provider.add("gpu", 2):
        scene.replicas(1, ONE_GPU, on=machine)
    for _ in range(12):
        scene.run_for(300)
        assert [each for each in scene.savings() if each.kind is Kind.FEWER_NODES] == []
    assert scene.removed == {"CONSOLIDATED": 1}


def test_minimum_is_lowered_to_the_peak_of_the_work():
    scene = Advised(replace(FOUR_GPUS, min_workers=5))
    scene.run_for(600)
    every(scene, 6 * HOUR_S, lambda: scene.tasks(2, {"GPU": 4}, 600))
    scene.run_for(DAY_S / 2)
    assert scene.savings() == []
    scene.run_for(DAY_S / 2 + HOUR_S)
    (saving,) = scene.savings()
    assert amounts([saving]) == [(Kind.UNUSED_MINIMUM, 36)]
    assert "in 25.2 h on record the work needed at most 2" in saving.evidence[0]
    assert saving.steps[0].config.endswith("gpu:\n    min_workers: 2")
    lowered = configured(replace(FOUR_GPUS, min_workers=2))
    assert fall_after(scene, lambda: scene.set_spec(lowered), 6) == pytest.approx(36)
    assert scene.savings() == []


OFFICE_HOURS = {"hours": "08:00-18:00", "time_zone": "UTC"}


@pytest.mark.parametrize(("minimum", "schedule"), [(0, {}), (0, OFFICE_HOURS), (3, {})])
def test_spare_capacity_that_no_work_takes_is_given_up(minimum, schedule):
    gpu = replace(FOUR_GPUS, min_workers=minimum)
    scene = Advised(gpu, CPU, spare=[{"resources": {"GPU": 4}, "count": 2, **schedule}])
    scene.run_for(DAY_S)
    (saving,) = scene.savings()
    assert (saving.kind, len(saving.steps)) == (Kind.UNUSED_SPARE, 1 + bool(minimum))
    hours = 24 if schedule else 1
    fall = fall_after(scene, lambda: scene.set_spec(configured(FOUR_GPUS, CPU)), hours)
    assert fall == pytest.approx(saving.money.per_hour, rel=0.02)
    assert scene.savings() == []


def test_spare_capacity_that_work_takes_now_and_then_is_kept():
    scene = Advised(FOUR_GPUS, spare=[{"resources": {"GPU": 4}}])
    every(scene, 10 * HOUR_S, lambda: scene.tasks(1, {"GPU": 4}, 60))
    scene.run_for(DAY_S)
    assert scene.savings() == []


def bursts(timeout_s, period_s):
    scene = Advised(replace(FOUR_GPUS, idle_timeout_s=timeout_s))
    every(scene, period_s, lambda: scene.tasks(3, {"GPU": 4}, 600))
    scene.run_for(DAY_S + HOUR_S)
    return scene


@pytest.mark.parametrize(
    ("timeout_s", "period_s"), [(1800, HOUR_S), (HOUR_S, 3 * HOUR_S), (10 * DAY_S, 12 * HOUR_S)]
)
def test_learnt_timeout_saves_what_was_said(timeout_s, period_s):
    scene = bursts(timeout_s, period_s)
    (saving,) = scene.savings()
    assert (saving.kind, saving.steps[0].config) == (Kind.IDLE_TIMEOUT, "optimize_for: balanced")
    learning = configured(replace(FOUR_GPUS, idle_timeout_s=timeout_s), optimize_for="balanced")
    fall = fall_after(scene, lambda: scene.set_spec(learning), 12)
    print(f"said {saving.money.per_hour:.2f} an hour, and it fell by {fall:.2f}")
    assert fall == pytest.approx(saving.money.per_hour, rel=0.1)
    assert scene.savings() == []


def test_stated_timeout_that_suits_the_work_is_left_alone():
    assert bursts(timeout_s=60, period_s=HOUR_S).savings() == []
