"""A spot node is given notice."""

import pytest

from tests.scenarios.scene import BOOT_S, GPU, ONE_GPU, ROUND_S, Scene, kind, running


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


def test_work_that_moves_early_by_itself_is_not_bought_for_twice():
    """As Serve does: it starts a new replica while the old one still runs."""
    scene = scene_with()
    scene.busy_nodes("spot", 1, ONE_GPU)
    scene.settle()
    scene.provider.preempt("spot-1", 120)
    successor = scene.actors(1, ONE_GPU)
    scene.settle(110)
    assert (running(successor), scene.made) == (True, {"spot": 2})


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
