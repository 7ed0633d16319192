"""Working only on what has changed gives the same answers as working on everything."""

import random
from dataclasses import replace

import pytest

from heliostat.lifecycle.reconcile import reconcile
from heliostat.lifecycle.work_queue import WorkQueue
from heliostat.model.cluster_view import ClusterView
from heliostat.model.fleet import STAYING, InstanceTable
from heliostat.model.snapshot import NodeList
from heliostat.planner.memory import Memory
from heliostat.planner.plan import plan_round
from heliostat.planner.supply.capacity import Capacity
from heliostat_sim import controller
from heliostat_sim.random_streams import Span
from heliostat_sim.ray.jobs import Work
from tests.planner.planning import world_of
from tests.scenarios.scene import Scene, kind
from tests.support.values import NOW, bundle, node, spec_of, tasks

TYPES = kind("cpu", {"CPU": 4}, min_workers=1), kind("slice", {"TPU": 4}, hosts_per_replica=2)


def stir(scene, chance):
    provider, machines = scene.provider, sorted(scene.workers)
    joined = [each for each in machines if each in scene.ray.nodes]
    scene.ray.submit(
        Work((bundle(chance.choice([{"CPU": 3}, {"TPU": 4}])),), chance.uniform(5, 200))
    )
    if joined and chance.random() < 0.3:
        name = chance.choice(joined)
        chance.choice(
            [
                lambda: provider.crash(name),
                lambda: provider.lose(name),
                lambda: provider.preempt(name, 20),
                lambda: provider.restart_ray(name),
                lambda: scene.ray.set_listed(name, scene.ray.nodes[name].hidden),
                lambda: scene.ray.hold_objects(name),
            ]
        )()


@pytest.mark.parametrize("seed", range(6))
def test_view_and_pass_that_follow_changes_equal_those_made_from_scratch(seed, monkeypatch):
    def checked(memory, fleet, *facts):
        result = reconcile(memory, fleet, *facts)
        if memory.work_queue is not None:
            everything = replace(memory, work_queue=WorkQueue(ids=tuple(fleet.instances)))
            whole = reconcile(everything, fleet, *facts)
            assert summary(result) == summary(whole)
        return result

    def summary(result):
        # Which of several equal launches gets a machine is of no account.
        instances = result.update.fleet.instances.values()
        states = sorted((i.id if i.has_machine else i.node_type, i.state) for i in instances)
        return states, result.update.fleet.backoffs.keys(), result.change

    monkeypatch.setattr(controller, "reconcile", checked)
    scene, chance = Scene(*TYPES, boot=Span(10, 30)), random.Random(seed)
    scene.after_step.clear()
    for _ in range(80):
        stir(scene, chance)
        scene.run_for(chance.choice([0.5, 3, 20]))
        view, instances = scene.heliostat.view, scene.heliostat.view.fleet.instances
        table, nodes = InstanceTable(instances.values()), NodeList(view.snapshot.nodes)
        fresh = ClusterView(
            view.spec, replace(view.fleet, instances=table), replace(view.snapshot, nodes=nodes)
        )
        assert (view.steady.groups, view.by_room.groups, view.others) == (
            fresh.steady.groups,
            fresh.by_room.groups,
            fresh.others,
        )
        assert (instances.unsettled, instances.workers(STAYING)) == (
            table.unsettled,
            table.workers(STAYING),
        )
        assert view.snapshot.nodes.by_instance == nodes.by_instance
    assert sum(scene.made.values()) > 15


def test_round_with_one_changed_node_looks_at_no_other(monkeypatch):
    cpu = kind("cpu", {"CPU": 4}, max_workers=500)
    nodes = [node(f"n{number}", cpu) for number in range(500)]
    fleet, snapshot = world_of(*nodes, tasks(1000, {"CPU": 2}))
    view = ClusterView(spec_of(cpu, load_lag_s=0), fleet, snapshot)
    _, memory = plan_round(Memory(), view, NOW)
    joined, join = [], ClusterView._join
    monkeypatch.setattr(
        ClusterView, "_join", lambda self, key: (joined.append(key), join(self, key))
    )
    monkeypatch.setattr(Capacity, "__iter__", lambda self: pytest.fail("it went through all nodes"))
    freed = node("n7", cpu, free={"CPU": 2})
    later = replace(snapshot, nodes=snapshot.nodes.updated({freed.id: freed}))
    plan, _ = plan_round(memory, ClusterView(view.spec, fleet, later, view), NOW + 1)
    assert (joined, [each.instance_id for each in plan.placements]) == (["n7"], ["n7"])
    assert view.steady_node("n7").free == {}
