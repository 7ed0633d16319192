"""Growing nodes in place, for node types that allow it."""

from dataclasses import replace

import pytest

from heliostat.cost.accounts import each_second
from heliostat.model.cluster_view import ClusterView
from heliostat.model.hardware import Hardware
from heliostat.model.learnt import learnt_from
from heliostat.model.prices import prices_of
from heliostat.model.rate_card import PER_CPU, PER_GIB
from heliostat.model.resize import OBSTACLE_KEPT_S, ResizeLimits, ResizeState
from heliostat.model.resources import HEAD_RESOURCE
from heliostat.planner import inputs
from heliostat.planner.memory import Memory
from heliostat.planner.plan import make_plan, plan_round
from heliostat.planner.scale_up import allocate
from tests.planner.planning import kept, launched, removed, unmet, world_of
from tests.support.values import (
    GIB,
    NOW,
    fixed,
    fleet_of,
    gang,
    instance,
    node,
    node_type,
    snapshot_of,
    spec_of,
    tasks,
)

START, LARGEST = {"CPU": 1, "memory": GIB}, {"CPU": 4, "memory": 8 * GIB}
LIMITS = ResizeLimits(fixed(LARGEST), 300)
SMALL = node_type("small", START, resize=LIMITS, hardware=Hardware(cpus=1, memory_gib=1))
SPEC = spec_of(SMALL)
CPU = {"CPU": 1}
START_PRICE, LARGEST_PRICE = PER_CPU + PER_GIB, 4 * PER_CPU + 8 * PER_GIB
GROWING = ResizeState("small", LIMITS.largest)
FAILED = ResizeState("small", {}, "the kubelet says Error", NOW)


def view_of(*things, spec=SPEC, resizes=(), time_s=NOW, **options):
    fleet, snapshot = world_of(*things, **options)
    return ClusterView(
        spec, replace(fleet, resizes=dict(resizes)), replace(snapshot, time_s=time_s)
    )


def plan_for(*things, **options):
    view = view_of(*things, **options)
    return make_plan(view.spec, view.fleet, view.snapshot, NOW)


def grown(plan):
    return sorted(each.instance_id for each in plan.resizes)


def busy(count):
    return [node(f"n{n}", SMALL) for n in range(count)]


@pytest.mark.parametrize(
    ("waiting", "resizes", "launches"), [(0, 0, 0), (1, 1, 0), (3, 1, 0), (4, 2, 0), (11, 3, 2)]
)
def test_as_few_nodes_grow_as_the_work_needs_and_the_rest_is_launched(waiting, resizes, launches):
    plan = plan_for(*busy(3), tasks(waiting, CPU))
    assert (len(plan.resizes), launched(plan)["small"], plan.unmet) == (resizes, launches, ())
    expected = resizes * (LARGEST_PRICE - START_PRICE) + launches * START_PRICE
    assert plan.price_per_hour == pytest.approx(expected)


def test_decision_names_the_size_the_work_and_the_price():
    plan = plan_for(*busy(1), tasks(2, CPU))
    assert plan.summary.message == "grow 1 x small in place"
    assert plan.resizes[0].reason == (
        "DEMAND",
        "to {4 CPU, 8 GiB memory} for 2 pending tasks or actors (1 CPU each), "
        "at an estimated 0.13 an hour more",
    )


@pytest.mark.parametrize(
    "room", [node("idle", SMALL, idle_s=1), instance("coming", SMALL, "STARTING")]
)
def test_nothing_grows_for_work_that_has_room_elsewhere(room):
    plan = plan_for(*busy(1), room, tasks(1, CPU))
    assert plan.resizes == plan.launches == plan.unmet == ()


def test_nothing_grows_for_work_that_growing_would_not_help():
    gpu = node_type("gpu", {"CPU": 4, "GPU": 1})
    plan = plan_for(*busy(1), tasks(1, {"CPU": 1, "GPU": 1}), spec=spec_of(SMALL, gpu))
    assert (grown(plan), launched(plan)) == ([], {"gpu": 1})


def test_idle_node_that_is_due_to_leave_is_grown_and_kept():
    plan = plan_for(node("old", SMALL, idle_s=999), tasks(1, {"CPU": 3}))
    assert (grown(plan), launched(plan), removed(plan)) == (["old"], {}, {})
    assert kept(plan) == {"old": "DEMAND"}


def test_resize_under_way_is_counted_on_for_longer_than_the_patience_with_busy_nodes():
    memory = Memory()
    for now_s in (NOW, NOW + 40, NOW + 80):
        view = view_of(*busy(2), tasks(3, CPU), resizes={"n1": GROWING}, time_s=now_s)
        plan, memory = plan_round(memory, view, now_s)
        assert plan.resizes == plan.launches == plan.unmet == ()
    assert plan.notes == (("RESIZING", "n1 is growing in place to {4 CPU, 8 GiB memory}"),)


def test_work_that_lands_as_the_node_grows_is_not_bought_for_again():
    view = view_of(*busy(1), tasks(3, CPU), resizes={"n0": GROWING})
    _, memory = plan_round(Memory(), view, NOW)
    # The node is full at once, and Ray still lists the tasks as pending.
    later = view_of(node("n0", SMALL, total=LARGEST), tasks(3, CPU), time_s=NOW + 3)
    assert not plan_round(memory, later, NOW + 3)[0].launches


@pytest.mark.parametrize(
    ("state", "launches"),
    [(FAILED, 3), (replace(FAILED, target=fixed({"CPU": 2, "memory": 8 * GIB})), 2)],
    ids=["failed", "less room"],
)
def test_nodes_are_launched_for_what_a_resize_did_not_bring(state, launches):
    plan = plan_for(*busy(1), tasks(3, CPU), resizes={"n0": state})
    assert (grown(plan), launched(plan)) == ([], {"small": launches})


@pytest.mark.parametrize(
    "work",
    [
        tasks(1, {"CPU": 3}),
        tasks(1, {"memory": 6 * GIB}),
        gang("STRICT_PACK", CPU, CPU),
        gang("PACK", CPU, CPU, CPU),
    ],
)
def test_work_that_fits_only_a_grown_node_gets_one_launch_and_then_the_resize(work):
    spec = spec_of(replace(SMALL, max_workers=2))
    first = plan_for(work, spec=spec)
    assert (launched(first), first.unmet) == ({"small": 1}, ())
    starting = instance("new", SMALL, "STARTING", resources=SMALL.resources)
    for joined in ((), (node("new", SMALL, idle_s=0),)):
        plan = plan_for(work, starting, *joined, spec=spec)
        assert plan.resizes == plan.launches == plan.removals == plan.unmet == ()
    last = plan_for(work, node("new", SMALL, idle_s=0), spec=spec)
    assert (grown(last), launched(last), last.unmet) == (["new"], {}, ())


def test_small_work_does_not_take_the_node_that_was_launched_for_large_work():
    new, partly_used = node("new", SMALL, idle_s=0), node("n0", SMALL, total=LARGEST, free=CPU)
    plan = plan_for(new, partly_used, node("n1", SMALL), tasks(2, CPU), tasks(1, {"CPU": 4}))
    assert (grown(plan), launched(plan), plan.unmet) == (["n1", "new"], {}, ())


def test_placement_group_gets_grown_nodes_and_new_ones_together():
    plan = plan_for(*busy(1), gang("PACK", *[CPU] * 5))
    assert (grown(plan), launched(plan), plan.unmet) == (["n0"], {"small": 2}, ())


def test_type_that_holds_the_work_from_the_start_is_preferred_unless_it_has_gpus():
    large, gpu = node_type("large", {"CPU": 4}), node_type("gpu", {"CPU": 4, "GPU": 1})
    assert launched(plan_for(tasks(1, {"CPU": 3}), spec=spec_of(SMALL, large))) == {"large": 1}
    assert launched(plan_for(tasks(1, {"CPU": 3}), spec=spec_of(SMALL, gpu))) == {"small": 1}


def test_node_is_launched_to_be_grown_if_the_type_that_holds_the_work_is_at_its_maximum():
    large = node_type("large", {"CPU": 4}, max_workers=1)
    plan = plan_for(node("only", large), tasks(1, {"CPU": 3}), spec=spec_of(SMALL, large))
    assert (launched(plan), plan.unmet) == ({"small": 1}, ())


def test_work_beyond_the_largest_size_is_infeasible():
    assert unmet(plan_for(*busy(1), tasks(1, {"CPU": 5}))) == [(1, "NO_TYPE_FITS", True)]


@pytest.mark.parametrize(
    ("failures", "age_s", "launches"), [(2, 0, 1), (3, 0, 0), (3, OBSTACLE_KEPT_S, 1)]
)
def test_launches_stop_for_a_while_if_the_new_nodes_cannot_grow_either(failures, age_s, launches):
    resizes = {f"gone{n}": replace(FAILED, obstacle_time_s=NOW - age_s) for n in range(failures)}
    plan = plan_for(tasks(1, {"CPU": 3}), resizes=resizes)
    assert launched(plan)["small"] == launches
    assert not any(each.infeasible for each in plan.unmet)


def test_head_grows_last_and_work_that_only_it_could_hold_is_feasible():
    head = replace(SMALL, name="head", max_workers=0)
    running = node("head", head, total=START | {HEAD_RESOURCE: 1})

    def plan(small, *things):
        fleet = fleet_of(instance("head", head, is_head=True), instance("n0", small))
        return make_plan(spec_of(head, small), fleet, snapshot_of(running, *busy(1), *things), NOW)

    assert grown(plan(SMALL, tasks(3, CPU))) == ["n0"]
    assert grown(plan(SMALL, tasks(4, CPU))) == ["head", "n0"]
    (waiting,) = plan(replace(SMALL, resize=None), tasks(1, {"CPU": 4})).unmet
    assert not waiting.infeasible


def test_request_resources_grows_a_node():
    plan = plan_for(*busy(2), floor=[tasks(5, CPU)])
    assert (len(plan.resizes), launched(plan)) == (1, {})
    assert plan.resizes[0].reason.code == "REQUESTED_RESOURCES"


def test_spending_cap_counts_grown_and_growing_nodes():
    spec = spec_of(SMALL, max_price_per_hour=2 * LARGEST_PRICE + 2 * START_PRICE)
    nodes = *busy(3), node("big", SMALL, total=LARGEST)
    assert len(plan_for(*nodes, tasks(9, CPU), spec=spec).resizes) == 1
    plan = plan_for(*nodes, tasks(9, CPU), spec=spec, resizes={"n0": GROWING})
    assert (grown(plan), launched(plan), unmet(plan)) == ([], {}, [(6, "SPENDING_CAP", False)])


def test_no_node_is_launched_that_the_spending_cap_would_not_let_grow():
    plan = plan_for(tasks(1, {"CPU": 3}), spec=spec_of(SMALL, max_price_per_hour=3 * START_PRICE))
    assert (launched(plan), unmet(plan)) == ({}, [(1, "SPENDING_CAP", False)])


@pytest.mark.parametrize(
    ("kind", "size", "price"),
    [
        (SMALL, START, START_PRICE),
        (SMALL, LARGEST, LARGEST_PRICE),
        (SMALL, {"CPU": 1, "memory": 8 * GIB}, PER_CPU + 8 * PER_GIB),
        (SMALL, {"CPU": 1, "memory": 500 * GIB}, START_PRICE),
        (replace(SMALL, price_per_hour=2.0), LARGEST, 2.0),
        (
            replace(SMALL, hardware=Hardware("m5.xlarge", 4, 16)),
            LARGEST,
            4 * PER_CPU + 16 * PER_GIB,
        ),
    ],
    ids=["not grown", "grown", "memory", "no memory limit", "stated price", "whole machine"],
)
def test_bill_follows_the_real_size_where_the_price_comes_from_the_size(kind, size, price):
    view = view_of(node("n0", kind, total=size), spec=spec_of(kind))
    amounts = each_second(view, make_plan(view.spec, view.fleet, view.snapshot, NOW))
    (amount,) = [each for account, each in amounts.items() if account.node_type == "small"]
    assert amount.money * 3600 == pytest.approx(price)


def test_grown_node_teaches_nothing_about_its_type():
    spec = learnt_from(SPEC, [node(name, SMALL, total=LARGEST) for name in "abc"])
    assert spec.node_types["small"].resources == SMALL.resources
    assert prices_of(spec).per_host["small"] == pytest.approx(START_PRICE)


def test_cluster_that_cannot_resize_runs_none_of_this(monkeypatch):
    monkeypatch.delattr(allocate, "choose_nodes_to_grow")
    monkeypatch.delattr(inputs, "sizes_to_launch_at")
    plan = plan_for(*busy(1), tasks(2, CPU), spec=spec_of(replace(SMALL, resize=None)))
    assert launched(plan) == {"small": 2}
