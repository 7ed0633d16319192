"""Tasks and actors."""

from dataclasses import replace

import pytest

from heliostat.model.fleet import Backoff
from heliostat.model.resources import IMPLICIT_PREFIX
from heliostat.model.snapshot import NodeStatus
from tests.planner.planning import kept, launched, plan_for, removed, unmet
from tests.support.values import GIB, NOW, instance, label, node, node_type, spec_of, tasks

CPU = node_type("cpu", {"CPU": 8}, price=0.4)
GPU = node_type("gpu", {"CPU": 8, "GPU": 1}, max_workers=6, price=3)


def test_demand_buys_just_enough_and_says_why():
    plan = plan_for(spec_of(CPU, GPU), tasks(17, {"CPU": 1}))
    (launch,) = plan.launches
    assert (launch.node_type, launch.hosts, launch.reason.code) == ("cpu", 3, "DEMAND")
    assert launch.reason.message == "for 17 pending tasks or actors (1 CPU each), at 1.20 an hour"
    assert plan.price_per_hour == pytest.approx(1.2)


def test_no_demand_changes_nothing_and_says_so():
    plan = plan_for(spec_of(CPU))
    assert (plan.launches, plan.removals, plan.summary.code) == ((), (), "STEADY")


def test_amounts_are_exact():
    tenths = node_type("tenths", {"CPU": 3})
    assert launched(plan_for(spec_of(tenths), tasks(30, {"CPU": 0.1}))) == {"tenths": 1}
    huge = node_type("huge", {"memory": 4096 * GIB})
    halves = [tasks(1, {"memory": 2048 * GIB + extra}) for extra in (0, 1)]
    assert launched(plan_for(spec_of(huge), *halves)) == {"huge": 2}


def test_free_room_is_used_before_buying():
    plan = plan_for(spec_of(CPU), node("n", CPU, free={"CPU": 3}), tasks(11, {"CPU": 1}))
    assert launched(plan) == {"cpu": 1}


@pytest.mark.parametrize("state", ["QUEUED", "REQUESTED", "STARTING", "MISSING", "RUNNING"])
def test_host_on_its_way_counts_once(state):
    plan = plan_for(spec_of(CPU), instance("coming", CPU, state), tasks(16, {"CPU": 1}))
    assert launched(plan) == {"cpu": 1}


def test_node_that_joined_before_the_fleet_heard_counts_once():
    joined = instance("n", CPU, "STARTING"), node("n", CPU, idle_s=0)
    assert launched(plan_for(spec_of(CPU), *joined, tasks(16, {"CPU": 1}))) == {"cpu": 1}


def test_draining_node_is_neither_room_nor_a_worker():
    draining = node("n", CPU, free={"CPU": 8}, status=NodeStatus.DRAINING)
    plan = plan_for(spec_of(CPU, max_workers=1), draining, tasks(1, {"CPU": 1}))
    assert (launched(plan), plan.removals) == ({"cpu": 1}, ())


def test_lost_machine_is_no_room_but_counts_towards_the_maximum():
    plan = plan_for(spec_of(CPU, max_workers=2), instance("x", CPU, "LOST"), tasks(16, {"CPU": 1}))
    assert (launched(plan), unmet(plan)) == ({"cpu": 1}, [(8, "CLUSTER_MAXIMUM", False)])


def test_node_of_a_type_that_left_the_config_takes_work_and_is_not_bought():
    old = node_type("old", {"CPU": 8})
    plan = plan_for(spec_of(CPU), node("n", old, idle_s=999), tasks(9, {"CPU": 1}))
    assert (launched(plan), kept(plan)) == ({"cpu": 1}, {"n": "DEMAND"})


def test_gpu_fraction_must_fit_on_one_device():
    four = node_type("four", {"GPU": 4})
    assert launched(plan_for(spec_of(four), tasks(6, {"GPU": 0.6}))) == {"four": 2}
    pairs = tasks(4, {"GPU": 0.6}), tasks(4, {"GPU": 0.4})
    assert launched(plan_for(spec_of(four), *pairs)) == {"four": 1}


def test_label_selectors_choose_the_type():
    spot = node_type("spot", {"CPU": 8}, price=0.1, labels={"market": "spot"})
    spec = spec_of(spot, CPU)
    on_demand = tasks(1, {"CPU": 1}, label("market", "spot", negated=True))
    assert launched(plan_for(spec, on_demand)) == {"cpu": 1}
    assert launched(plan_for(spec, tasks(1, {}, label("market", "spot", "x")))) == {"spot": 1}
    assert launched(plan_for(spec, tasks(1, {}, label("ray.io/node-group", "cpu")))) == {"cpu": 1}


def test_every_node_has_one_of_an_implicit_resource():
    name = f"{IMPLICIT_PREFIX}app"
    taken = node("taken", CPU, free={"CPU": 7, name: 0})
    untouched = node("untouched", CPU, free={"CPU": 7})
    plan = plan_for(spec_of(CPU), taken, untouched, tasks(5, {"CPU": 1, name: 0.5}))
    assert launched(plan) == {"cpu": 2}


def test_demand_for_a_groups_own_resources_is_dropped():
    group = "ab" * 18
    inside = tasks(3, {f"CPU_group_{group}": 1, f"bundle_group_{group}": 0.001})
    plan = plan_for(spec_of(CPU), inside)
    assert (plan.launches, plan.unmet) == ((), ())


def test_type_that_is_resting_gives_way_to_the_next():
    backing_off = Backoff("cpu", 1, 1, "no capacity", NOW - 9, NOW - 1, NOW + 4)
    plan = plan_for(spec_of(CPU, GPU), tasks(1, {"CPU": 1}), backoffs=[backing_off])
    assert (launched(plan), plan.due_s) == ({"gpu": 1}, NOW + 4)
    alone = plan_for(spec_of(CPU), tasks(1, {"CPU": 1}), backoffs=[backing_off])
    assert unmet(alone) == [(1, "BACKING_OFF", False)]
    assert "no capacity" in alone.unmet[0].reason.message


def test_blocked_by_a_maximum_and_fitting_no_type_are_different_messages():
    plan = plan_for(spec_of(CPU, GPU), tasks(7, {"GPU": 1}), tasks(1, {"GPU": 2}))
    assert launched(plan) == {"gpu": 6}
    assert [(each.copies, each.reason.message, each.infeasible) for each in plan.unmet] == [
        (1, 'node type "gpu" is at its maximum of 6 nodes', False),
        (1, 'no node type has 2 GPU; the most is 1 GPU, on node type "gpu"', True),
    ]


@pytest.mark.parametrize(
    ("request_", "code", "infeasible", "words"),
    [
        (tasks(1, {"special": 1}), "NO_TYPE_FITS", True, "no node type has 1 special"),
        (tasks(1, {"GPU": 1, "fast": 1}), "NO_TYPE_FITS", True, "no single node type has all of"),
        (tasks(1, {"memory": GIB}), "NO_TYPE_FITS", False, "does not declare memory"),
        (tasks(1, {"CPU": 1}, label("zone", "b")), "NO_LABEL_MATCH", True, "zone in (b)"),
        (tasks(1, {"CPU": 1}, label("ray.io/x", "b")), "NO_LABEL_MATCH", False, "declare ray.io/x"),
        (tasks(1, {"mine": 1}), "NODES_FULL", False, "they are full"),
        (tasks(1, {"off": 1}), "TYPE_MAXIMUM", False, '"off" is at its maximum of 0 nodes'),
    ],
)
def test_only_what_can_never_be_placed_is_infeasible(request_, code, infeasible, words):
    others = node_type("fast", {"fast": 1}), node_type("off", {"off": 1}, max_workers=0)
    full = node("full", CPU, total={"mine": 1})
    plan = plan_for(spec_of(CPU, GPU, *others), full, request_)
    assert unmet(plan) == [(1, code, infeasible)]
    assert words in plan.unmet[0].reason.message


def test_machine_on_its_way_is_what_it_was_launched_as_whatever_the_config_says_now():
    coming = instance("n", GPU, "STARTING", resources=GPU.resources)
    renamed = spec_of(replace(GPU, name="gpu2"))
    for spec in (renamed, spec_of(CPU), spec_of(replace(GPU, resources=CPU.resources))):
        plan = plan_for(spec, coming, tasks(1, {"GPU": 1}))
        assert (plan.launches, plan.unmet) == ((), ())


def test_nothing_is_infeasible_while_a_machine_of_unknown_shape_is_on_its_way():
    plan = plan_for(spec_of(CPU), instance("n", "retired", "STARTING"), tasks(1, {"GPU": 1}))
    assert unmet(plan) == [(1, "NO_TYPE_FITS", False)]


def test_node_that_the_provider_does_not_have_still_takes_up_its_types_limits():
    spec = spec_of(replace(CPU, min_workers=1, max_workers=1))
    plan = plan_for(spec, node("n", CPU), tasks(1, {"CPU": 1}), unmanaged=["n"])
    assert (plan.launches, unmet(plan)) == ((), [(1, "TYPE_MAXIMUM", False)])


def test_idle_node_from_an_older_config_is_named_when_it_blocks_work():
    spec = spec_of(replace(CPU, min_workers=1, max_workers=1))
    plan = plan_for(spec, node("old", CPU, total={"CPU": 2}, idle_s=9), tasks(1, {"CPU": 4}))
    assert plan.unmet[0].reason.message.endswith(
        'old is idle, but lacks what node type "cpu" now declares'
    )
    plan = plan_for(spec, node("old", CPU, total={"CPU": 2}, idle_s=999), tasks(1, {"CPU": 4}))
    assert (removed(plan), launched(plan), plan.unmet) == ({"old": "UNDERSIZED"}, {"cpu": 1}, ())
