"""Removing nodes does not kill work."""

import re
from dataclasses import replace

from heliostat.errors import TimedOutError
from heliostat.model.provider import WaitReason
from tests.scenarios.scene import GPU, ONE_GPU, Scene, configured, kind, running

TYPE = kind("gpu", GPU, max_workers=6)


def test_node_that_takes_work_just_before_its_drain_stays_and_the_other_goes():
    scene = Scene(TYPE)
    lucky, _ = scene.provider.add("gpu", 2)
    jobs, drain = [], scene.ray.drain

    def work_lands_first(instance_id, **options):
        jobs.extend([] if jobs else scene.actors(1, ONE_GPU, on=lucky))
        return drain(instance_id, **options)

    scene.ray.drain = work_lands_first
    scene.settle(120)
    assert (list(scene.workers), running(jobs)) == ([lucky], True)
    assert sorted(call.accepted for call in scene.ray.drains) == [False, True]


def test_drain_that_times_out_is_no_permission():
    scene = Scene(TYPE)
    silent, _ = scene.provider.add("gpu", 2)
    drain = scene.ray.drain

    def one_does_not_answer(instance_id, **options):
        if instance_id == silent:
            raise TimedOutError("no answer")
        return drain(instance_id, **options)

    scene.ray.drain = one_does_not_answer
    scene.settle(600)
    assert list(scene.workers) == [silent]


def test_actor_that_reserves_nothing_keeps_its_node():
    scene = Scene(TYPE)
    scene.busy_nodes("gpu", 1, {})
    scene.settle(600)
    assert (scene.ray.drains, scene.kept) == ([], {"BUSY": 1})


def lowered_under_three_busy_nodes(**policy):
    scene = Scene(TYPE, **policy)
    actors = scene.busy_nodes("gpu", 3, ONE_GPU)
    scene.provider.add("gpu")
    scene.provider.set_supply("gpu", hold=WaitReason.UNSCHEDULABLE)
    scene.provider.set_target("gpu", 5)
    scene.provider.set_supply("gpu", never_creates=True)
    scene.provider.set_target("gpu", 6)
    scene.run_for(1)
    assert len(scene.heliostat.fleet.instances) == 7
    scene.set_spec(configured(replace(TYPE, max_workers=2), **policy))
    scene.settle()
    assert (list(scene.workers), scene.targets) == (list(actors), {"gpu": 3})
    return scene, actors


def test_lowered_maximum_takes_launches_and_idle_nodes_and_then_the_first_to_finish():
    scene, actors = lowered_under_three_busy_nodes()
    assert scene.notes["BUSY_OVER_MAXIMUM"] == (
        'node type "gpu" is 1 node over its maximum; '
        "nodes are removed once they are idle and no job needs them"
    )
    scene.settle(900)
    assert running(actors.values())
    scene.ray.end(actors.pop("gpu-2"))
    scene.settle()
    assert (list(scene.workers), scene.notes) == (list(actors), {})


def test_work_is_interrupted_only_at_the_operators_deadline_and_only_the_surplus():
    scene, actors = lowered_under_three_busy_nodes(over_maximum_deadline_s=600)
    scene.run_for(600 + 50)
    assert re.search("will be deleted in .+, with any work", scene.notes["EVICTED"])
    scene.may_interrupt = True
    scene.run_for(900)
    assert len(scene.workers) == 2
    assert sum(job.interruptions for job in actors.values()) == 1


def test_eviction_is_called_off_when_the_maximum_is_raised_again():
    scene, actors = lowered_under_three_busy_nodes(over_maximum_deadline_s=600)
    scene.until(lambda: scene.ray.drains[1:], 620)
    scene.set_spec(configured(TYPE, over_maximum_deadline_s=600))
    scene.run_for(900)
    assert running(actors.values())


def test_removals_are_spread_out_by_their_budget():
    scene = Scene(TYPE, max_removals_per_minute=2)
    scene.provider.add("gpu", 5)
    left = []
    for _ in range(3):
        scene.settle(61)
        left.append(len(scene.workers))
    assert left == [3, 1, 0]
