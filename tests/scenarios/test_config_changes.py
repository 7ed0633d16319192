"""The configuration changes under a running cluster.

`tests/kubernetes/test_provider.py` has reordered groups, and the warning on a competing writer.
"""

from itertools import pairwise

from tests.scenarios.scene import BOOT_S, ROUND_S, Scene, configured, kind, running

NODE = {"CPU": 8}
A, B = kind("a", NODE, max_workers=4), kind("b", NODE, max_workers=4)


def one_busy_node_of_each():
    scene = Scene(A, B)
    actors = scene.busy_nodes("a", 1, NODE) | scene.busy_nodes("b", 1, NODE)
    scene.settle()
    return scene, actors


def test_node_of_a_removed_type_is_an_orphan_that_finishes_its_work():
    scene, actors = one_busy_node_of_each()
    scene.set_spec(configured(A))
    pending = scene.actors(1, NODE)
    scene.settle(600)
    assert running([*actors.values(), *pending])
    assert scene.made == {"a": 2, "b": 1}
    assert '1 node of type "b"' in scene.notes["ORPHANED"]
    scene.ray.end(actors["b-1"])
    scene.until(lambda: "b-1" not in scene.workers, 60 + ROUND_S)


def test_count_that_a_tool_keeps_resetting_is_repaired_and_no_pod_is_named():
    scene, _ = one_busy_node_of_each()
    scene.set_spec(configured(A))
    pending = scene.actors(1, NODE)
    for _ in range(20):
        scene.provider.set_target("a", 0)
        scene.run_for(ROUND_S)
        assert scene.targets["a"] == 2
    assert (running(pending), scene.made["a"]) == (True, 2)
    assert not any(g.remove for call in scene.provider.calls for g in call.change.groups.values())


def test_deletion_that_always_fails_is_retried_ever_more_slowly_and_holds_up_nothing():
    scene, actors = one_busy_node_of_each()
    scene.provider.undeletable.add("a-1")
    scene.ray.end(*actors.values())
    scene.run_for(120)
    assert list(scene.workers) == ["a-1"]
    pending = scene.actors(7, NODE)
    scene.until(lambda: running(pending), BOOT_S + ROUND_S)
    scene.run_for(300)
    tries_s = [call.time_s for call in scene.provider.calls if call.refusals]
    gaps_s = [later - earlier for earlier, later in pairwise(tries_s)]
    assert gaps_s == sorted(gaps_s)
    assert 4 < len(tries_s) < 10
    scene.provider.undeletable.clear()
    scene.until(lambda: "a-1" not in scene.workers, 300)
