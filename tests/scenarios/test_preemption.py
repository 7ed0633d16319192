"""A spot node is given notice."""

import pytest

from heliostat_sim.ray.jobs import JobKind, Work
from tests.scenarios.scene import BOOT_S, GPU, ONE_GPU, ROUND_S, Scene, kind, running
from tests.support.values import bundle


def scene_with(spot=(), **policy):
    preferred = kind("spot", GPU, **{"max_workers": 4, "priority": 1, **dict(spot)})
    scene = Scene(preferred, kind("ondemand", GPU, max_workers=4), **policy)
    scene.may_interrupt = True
    return scene


@pytest.mark.parametrize("obstacle", [None, "refused", "at its maximum"])
def test_busy_node_is_replaced_once_before_it_goes(obstacle):
    scene = scene_with({"max_workers": 2} if obstacle == "at its maximum" else {})
    actors = scene.busy_nodes("spot", 2, ONE_GPU)
    if obstacle == "refused":
        scene.provider.set_supply("spot", capacity=2, refuses=True)
    scene.settle()
    scene.provider.preempt("spot-1", 120)
    scene.settle()
    expected = {"spot": 2, "ondemand": 1} if obstacle else {"spot": 3}
    assert scene.made == expected
    scene.settle(110)
    assert (running(actors.values()), scene.kept["REPLACEMENT"]) == (True, 1)
    scene.settle(600)
    assert (running(actors.values()), scene.made) == (True, expected)
    assert actors["spot-1"].waited_s(scene.now_s) < ROUND_S


def test_unrelated_work_does_not_use_up_the_replacements():
    scene = scene_with({"max_workers": 10})
    actors = scene.busy_nodes("spot", 3, ONE_GPU)
    scene.settle()
    for name in actors:
        scene.provider.preempt(name, 120)
    others = scene.actors(3, ONE_GPU)
    scene.settle(120 + ROUND_S)
    assert (running([*actors.values(), *others]), scene.made) == (True, {"spot": 9})


def test_replacement_has_the_labels_of_the_node_that_goes():
    types = (kind(name, GPU, price=n + 1, labels={"acc": name}) for n, name in enumerate("xy"))
    scene = Scene(*types)
    scene.busy_nodes("y", 1, ONE_GPU)
    scene.settle()
    scene.provider.preempt("y-1", 120)
    scene.settle()
    assert scene.made == {"y": 2}


def test_member_of_a_spread_group_is_replaced_by_a_node_of_its_own():
    scene = scene_with()
    scene.group(2, {"CPU": 1}, "STRICT_SPREAD")
    scene.settle(BOOT_S + ROUND_S)
    scene.provider.preempt("spot-1", 120)
    scene.settle()
    assert scene.made == {"spot": 3}


@pytest.mark.parametrize("least", [0, 1])
def test_idle_node_is_replaced_only_for_a_minimum(least):
    scene = scene_with({"min_workers": least})
    scene.provider.add("spot")
    scene.settle()
    scene.provider.preempt("spot-1", 120)
    scene.settle(300)
    assert scene.made == {"spot": 1 + least}


def test_without_early_replacement_nothing_is_bought_until_the_work_is_pending():
    scene = scene_with(replace_preempted=False)
    actors = scene.busy_nodes("spot", 1, ONE_GPU)
    scene.settle()
    scene.provider.preempt("spot-1", 120)
    scene.settle(115)
    assert scene.made == {"spot": 1}
    scene.settle(BOOT_S + 2 * ROUND_S)
    assert running(actors.values())


@pytest.mark.parametrize(("replicas", "tasks"), [(1, 0), (4, 0), (3, 1), (1, 3), (0, 4)])
@pytest.mark.parametrize("notice_s", [20, 120])
def test_node_of_serve_replicas_and_tasks_is_replaced_once(replicas, tasks, notice_s):
    scene = scene_with()
    [machine] = scene.provider.add("spot")
    kinds = [JobKind.REPLICA] * replicas + [JobKind.TASK] * tasks
    share = (bundle({"CPU": GPU["CPU"] / len(kinds)}),)
    jobs = [scene.ray.submit(Work(share, kind=each), on=machine) for each in kinds]
    scene.settle()
    scene.provider.preempt(machine, notice_s)
    scene.settle(600)
    assert (running(jobs), scene.made) == (True, {"spot": 2})
    assert max(job.waited_s(scene.now_s) for job in jobs) < max(BOOT_S - notice_s, 0) + ROUND_S


def test_replicas_that_fit_beside_others_need_no_new_node():
    scene, quarter = scene_with(), Work((bundle({"GPU": 0.25}),), kind=JobKind.REPLICA)
    machines = scene.provider.add("spot", 3)
    jobs = [scene.ray.submit(quarter, on=each) for each in machines * 2]
    jobs += [scene.ray.submit(quarter, on=each) for each in machines[1:]]
    scene.settle()
    scene.provider.preempt(machines[0], 120)
    scene.settle(600)
    assert (running(jobs), scene.made) == (True, {"spot": 3})
    assert not any(job.interruptions for job in jobs)


def test_room_for_tasks_is_kept_after_the_replicas_beside_them_have_moved():
    scene = scene_with()
    [machine] = scene.provider.add("spot")
    replica = scene.ray.submit(Work((bundle({"CPU": 4}),), kind=JobKind.REPLICA), on=machine)
    task = scene.ray.submit(Work((bundle({"CPU": 4}),)), on=machine)
    scene.settle()
    scene.provider.preempt(machine, 120)
    scene.until(lambda: replica.instances[0] != machine, 60)
    scene.actors(1, {"CPU": 4})
    scene.settle(600)
    assert task.is_running
    assert task.waited_s(scene.now_s) < ROUND_S
