"""Minimums, maximums, the pace of growth, `request_resources` and multi-host replicas."""

from dataclasses import replace

import pytest

from tests.planner.planning import kept, launched, plan_for, removed, unmet
from tests.support.values import gang, instance, node, node_type, spec_of, tasks

CPU = node_type("cpu", {"CPU": 8}, price=0.4)
SLICE = node_type(
    "slice", {"CPU": 100, "TPU": 4}, 12, first_host={"TPU-head": 1}, hosts_per_replica=4
)


def test_minimum_is_launched_and_its_room_takes_demand():
    plan = plan_for(spec_of(replace(CPU, min_workers=2)), tasks(17, {"CPU": 1}))
    assert [(each.hosts, each.reason.code) for each in plan.launches] == [
        (2, "MINIMUM"),
        (1, "DEMAND"),
    ]


def test_cluster_maximum_holds_across_types():
    gpu = node_type("gpu", {"GPU": 1}, price=1)
    plan = plan_for(spec_of(CPU, gpu, max_workers=3), node("n", CPU), tasks(5, {"GPU": 1}))
    assert (launched(plan), unmet(plan)) == ({"gpu": 2}, [(3, "CLUSTER_MAXIMUM", False)])


@pytest.mark.parametrize(
    ("also_pending", "expected", "gone"),
    [(0, {"gpu": 2}, {"idle"}), (1, {"large": 1}, set())],
    ids=["unneeded", "needed"],
)
def test_idle_node_makes_way_for_cheaper_launches_unless_work_needs_it(
    also_pending, expected, gone
):
    gpu, large = node_type("gpu", {"GPU": 1}, price=1), node_type("large", {"GPU": 4}, price=6)
    work = tasks(2, {"GPU": 1}), tasks(also_pending, {"CPU": 8})
    plan = plan_for(spec_of(CPU, gpu, large, max_workers=2), node("idle", CPU, idle_s=900), *work)
    assert (launched(plan), removed(plan).keys()) == (expected, gone)


def test_burst_is_bought_in_one_round_without_a_rate_limit():
    spec = spec_of(replace(CPU, max_workers=2000), max_workers=2000)
    assert launched(plan_for(spec, tasks(1000, {"CPU": 8}))) == {"cpu": 1000}


@pytest.mark.parametrize(
    ("running", "coming", "speed", "expected"),
    [(0, 0, 1.0, 5), (0, 3, 1.0, 2), (0, 5, 1.0, 0), (20, 4, 1.0, 16), (20, 0, 0.5, 10)],
)
def test_upscaling_speed_bounds_the_hosts_on_their_way(running, coming, speed, expected):
    hosts = [node(f"n{n}", CPU) for n in range(running)]
    hosts += [instance(f"s{n}", CPU, "STARTING") for n in range(coming)]
    plan = plan_for(spec_of(CPU, upscaling_speed=speed), *hosts, tasks(50, {"CPU": 8}))
    assert launched(plan)["cpu"] == expected
    assert unmet(plan) == [(50 - coming - expected, "UPSCALING_SPEED", False)]


def test_upscaling_speed_holds_back_no_minimum_gang_or_floor():
    slow = spec_of(CPU, upscaling_speed=1.0)
    assert launched(plan_for(slow, gang("PACK", *[{"CPU": 8}] * 9))) == {"cpu": 9}
    assert launched(plan_for(slow, floor=[tasks(72, {"CPU": 1})])) == {"cpu": 9}
    least = spec_of(replace(CPU, min_workers=9), upscaling_speed=1.0)
    assert launched(plan_for(least, tasks(99, {"CPU": 8}))) == {"cpu": 9}


def test_floor_is_on_total_capacity_and_not_extra_load():
    floor = [tasks(24, {"CPU": 1})]
    plan = plan_for(spec_of(CPU), node("busy", CPU), tasks(8, {"CPU": 1}), floor=floor)
    assert [(each.hosts, each.reason.code) for each in plan.launches] == [
        (1, "DEMAND"),
        (1, "REQUESTED_RESOURCES"),
    ]


def test_floor_keeps_only_the_idle_nodes_that_it_covers():
    nodes = node("busy", CPU), node("recent", CPU, idle_s=100), node("old", CPU, idle_s=900)
    plan = plan_for(spec_of(CPU), *nodes, floor=[tasks(16, {"CPU": 1})])
    assert removed(plan) == {"old": "IDLE_TIMEOUT"}
    assert kept(plan) == {"busy": "BUSY", "recent": "REQUESTED_RESOURCES"}


def test_floor_is_met_as_far_as_it_can_be_and_the_rest_is_reported():
    floor = [tasks(1, {"GPU": 1}), tasks(3, {"CPU": 8})]
    plan = plan_for(spec_of(replace(CPU, max_workers=2)), floor=floor)
    assert launched(plan) == {"cpu": 2}
    assert unmet(plan) == [(1, "NO_TYPE_FITS", True), (1, "TYPE_MAXIMUM", False)]


@pytest.mark.parametrize(
    ("demand", "hosts"),
    [
        (tasks(1, {"TPU-head": 1}), 4),
        (tasks(2, {"TPU-head": 1}), 8),
        (gang("PACK", *[{"TPU": 4}] * 6), 8),
        (tasks(99, {"TPU": 4}), 12),
    ],
)
def test_slice_is_bought_in_whole_replicas(demand, hosts):
    assert launched(plan_for(spec_of(SLICE), demand)) == {"slice": hosts}


def test_slice_on_its_way_brings_one_head_resource():
    coming = [instance(f"h{n}", SLICE, "STARTING", replica_id="r") for n in range(4)]
    assert launched(plan_for(spec_of(SLICE), *coming, tasks(1, {"TPU-head": 1}))) == {}
    assert launched(plan_for(spec_of(SLICE), *coming, tasks(2, {"TPU-head": 1}))) == {"slice": 4}


def test_slice_leaves_only_when_all_of_its_hosts_are_idle():
    things = []
    for name in ("a0", "a1", "a2", "a3", "b0", "b1", "b2", "b3"):
        things.append(instance(name, SLICE, replica_id=name[0]))
        things.append(node(name, SLICE, idle_s=None if name == "a0" else 600))
    plan = plan_for(spec_of(SLICE), *things)
    assert sorted(removed(plan)) == ["b0", "b1", "b2", "b3"]
    assert kept(plan) == {"a0": "BUSY"} | dict.fromkeys(["a1", "a2", "a3"], "REPLICA_IN_USE")
