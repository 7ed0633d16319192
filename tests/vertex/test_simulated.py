"""The simulator treats a Vertex AI config as the product does."""

import random
from dataclasses import replace

import pytest

from heliostat_sim.ray.jobs import Work
from tests.scenarios.scene import GPU, ONE_GPU, Scene, kind, running
from tests.support.values import bundle, on_provider


def scene_with(**policy):
    scene = Scene(kind("gpu", GPU, max_workers=6), **policy)
    scene.set_spec(on_provider(scene.spec, "vertex"))
    return scene


@pytest.mark.parametrize(("opts_in", "left"), [(False, 4), (True, 1)])
def test_idle_pool_shrinks_only_with_the_opt_in_and_never_below_one_node(opts_in, left):
    scene = scene_with(**({"shrink_without_drain": True} if opts_in else {}))
    scene.run_for(600)
    assert len(scene.workers) == 1
    jobs = [scene.ray.submit(Work((bundle(ONE_GPU),), s)) for s in (100, 100, 100, 1000)]
    scene.until(lambda: running(jobs), 90)
    scene.run_for(800)
    assert len(scene.workers) == 4
    scene.run_for(3600)
    assert (len(scene.workers), scene.targets, scene.ray.drains) == (left, {"gpu": left}, [])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_no_sequence_of_work_restarts_and_limits_lowers_a_count_by_default(seed):
    chance, scene = random.Random(seed), scene_with(unneeded_launch_grace_s=0, start_timeout_s=20)
    for _ in range(30):
        before = scene.targets.get("gpu", 0)
        if (draw := chance.random()) < 0.6:
            for _ in range(chance.randint(1, 3)):
                scene.ray.submit(Work((bundle(ONE_GPU),), chance.choice((1, 20, 200))))
        elif draw < 0.8:
            scene.restart(journal=chance.random() < 0.5)
        else:
            gpu = replace(scene.spec.node_types["gpu"], max_workers=chance.randint(0, 12))
            scene.set_spec(replace(scene.spec, node_types=scene.spec.node_types | {"gpu": gpu}))
        scene.run_for(chance.choice((1, 10, 300)))
        assert scene.targets["gpu"] >= before
    assert scene.made == {"gpu": len(scene.workers)}
    assert scene.ray.drains == []
