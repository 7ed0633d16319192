"""With no settings, a placement group that cannot get all its nodes does not idle the others."""

import pytest

from heliostat.model.provider import WaitReason
from heliostat.providers import KUBERAY_PROVIDER
from heliostat_sim.results import measure
from tests.scenarios.scene import BOOT_S, GPU, ONE_GPU, kind, long_scene
from tests.support.values import on_provider

HOUR_S = 3600


def short_of_one(provider="fake", refuses=False, **policy):
    scene = long_scene(kind("gpu", GPU, price=1), **policy)
    scene.set_spec(on_provider(scene.spec, provider))
    scene.provider.set_supply("gpu", capacity=3, refuses=refuses)
    return scene, scene.group(4, ONE_GPU)


@pytest.mark.parametrize("optimize_for", [None, "balanced"])
@pytest.mark.parametrize(
    ("provider", "refuses"), [("fake", False), ("fake", True), (KUBERAY_PROVIDER, False)]
)
def test_nodes_are_released_and_the_group_runs_soon_after_capacity_comes(
    provider, refuses, optimize_for
):
    scene, job = short_of_one(provider, refuses, optimize_for=optimize_for)
    scene.run_for(4 * HOUR_S)
    assert measure(scene).cost.total < 0.42 * 3 * 4
    scene.provider.set_supply("gpu", capacity=None)
    scene.until(lambda: job.is_running, 660 + BOOT_S)


def test_group_keeps_its_nodes_while_more_keep_coming():
    scene = long_scene(kind("gpu", GPU, price=1))
    job = scene.group(5, ONE_GPU)
    for capacity in range(1, 6):
        scene.provider.set_supply("gpu", capacity=capacity)
        scene.run_for(800)
    assert job.is_running
    assert scene.made == {"gpu": 5}


def test_group_keeps_its_nodes_while_the_last_one_is_slow_to_start():
    scene = long_scene(kind("gpu", GPU, price=1))
    job = scene.group(3, ONE_GPU)
    scene.run_for(5)
    scene.provider.hold("gpu-3", WaitReason.NONE)
    scene.run_for(3000)
    scene.provider.hold("gpu-3", None)
    scene.until(lambda: job.is_running, BOOT_S + 1)
    assert scene.made == {"gpu": 3}
