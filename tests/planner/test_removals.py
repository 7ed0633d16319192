from dataclasses import replace

import pytest

from heliostat.model.spec import Spare
from heliostat.model.write_status import Mode
from heliostat.planner.plan import make_plan
from heliostat.providers import READ_ONLY_PROVIDER, empty_spec
from tests.planner.planning import kept, launched, plan_for, removed, unmet, world_of
from tests.support.values import NOW, gang, instance, node, node_type, spec_of, tasks

GPU = node_type("gpu", {"CPU": 8, "GPU": 1}, max_workers=6, price=3)


def test_idle_node_leaves_after_its_timeout_and_the_plan_says_when():
    plan = plan_for(spec_of(GPU), node("old", GPU, idle_s=61), node("new", GPU, idle_s=45))
    assert (removed(plan), kept(plan)) == ({"old": "IDLE_TIMEOUT"}, {"new": "IDLE_WITHIN_TIMEOUT"})
    assert plan.due_s == NOW + 15


def test_types_own_idle_timeout_wins():
    patient = replace(GPU, idle_timeout_s=600)
    assert removed(plan_for(spec_of(patient), node("n", patient, idle_s=599))) == {}


def test_node_with_all_resources_free_stays_while_ray_calls_it_busy():
    holder = replace(node("n", GPU, free={"CPU": 8, "GPU": 1}), activity=("Busy workers on node.",))
    plan = plan_for(spec_of(GPU), holder)
    assert plan.removals == ()
    assert "work on the node that reserves nothing" in plan.kept[0].reason.message


def test_head_and_unknown_nodes_are_never_removed():
    plan = plan_for(spec_of(GPU, max_workers=0), node("n", GPU, idle_s=999), unmanaged=["n"])
    assert (plan.removals, {each.reason.code for each in plan.kept}) == ((), {"HEAD", "UNMANAGED"})


def test_minimum_keeps_the_node_that_was_busy_last():
    nodes = [
        node(name, GPU, idle_s=idle_s) for name, idle_s in (("a", 900), ("b", 100), ("c", 500))
    ]
    plan = plan_for(spec_of(replace(GPU, min_workers=1)), *nodes)
    assert (sorted(removed(plan)), kept(plan)) == (["a", "c"], {"b": "MINIMUM"})


def test_idle_nodes_that_pending_work_fits_are_kept():
    nodes = [node(f"n{n}", GPU, idle_s=100 + n) for n in range(4)]
    plan = plan_for(spec_of(GPU), *nodes, tasks(24, {"CPU": 1}))
    assert (launched(plan), removed(plan)) == ({}, {"n3": "IDLE_TIMEOUT"})


def test_lowered_maximum_cancels_launches_and_drains_idle_nodes_but_spares_work():
    busy = [node(f"busy{n}", GPU) for n in range(3)]
    others = (
        node("idle", GPU, idle_s=1),
        instance("pod", GPU, "STARTING", waiting_for_host=True),
        instance("launch", GPU, "REQUESTED"),
    )
    plan = plan_for(spec_of(replace(GPU, max_workers=2)), *busy, *others, tasks(1, {"GPU": 1}))
    assert removed(plan) == dict.fromkeys(["launch", "pod", "idle"], "OVER_MAXIMUM")
    assert (launched(plan), set(kept(plan).values())) == ({}, {"BUSY_OVER_MAXIMUM"})


def test_machine_on_which_ray_may_be_starting_is_not_cancelled():
    plan = plan_for(spec_of(GPU, max_workers=0), instance("up", GPU, "STARTING"))
    assert plan.removals == ()


def test_drain_budget_counts_drains_already_under_way():
    nodes = [node(f"n{n}", GPU, idle_s=100 + n) for n in range(3)]
    spec = spec_of(GPU, max_concurrent_drains=2)
    plan = plan_for(spec, *nodes, instance("going", GPU, "DRAINING"))
    assert (list(removed(plan)), set(kept(plan).values())) == (["n2"], {"DRAIN_BUDGET"})


def test_node_that_refused_a_drain_is_left_alone_for_a_while():
    refused = instance("n", GPU, keep_until_s=NOW + 7)
    plan = plan_for(spec_of(GPU), refused, node("n", GPU, idle_s=100))
    assert (plan.removals, plan.due_s) == ((), NOW + 7)


def test_without_a_config_nothing_changes_and_nothing_is_called_infeasible():
    observer = empty_spec("", READ_ONLY_PROVIDER)
    plan = plan_for(observer, node("n", GPU, idle_s=9999), tasks(1, {"GPU": 9}))
    assert (plan.launches, plan.removals, unmet(plan)) == ((), (), [(1, "READ_ONLY", False)])


def test_spare_capacity_rests_on_the_node_that_a_minimum_keeps_anyway():
    cheap, dear = replace(GPU, name="cheap", price_per_hour=1), replace(GPU, min_workers=1)
    spec = spec_of(cheap, dear, spare=(Spare(tasks(1, {"GPU": 1})),))
    plan = plan_for(spec, node("c", cheap, idle_s=100), node("d", dear, idle_s=100))
    assert (removed(plan), launched(plan)) == ({"c": "IDLE_TIMEOUT"}, {})


def test_idle_remnant_of_a_replica_is_not_kept_for_a_group_that_its_dead_host_would_block():
    pod = node_type("pod", {"TPU": 4}, max_workers=3, hosts_per_replica=2)
    hosts = instance("dead", pod, "STOPPED", replica_id="r"), instance("a", pod, replica_id="r")
    plan = plan_for(
        spec_of(pod), *hosts, node("a", pod, idle_s=99), gang("PACK", *[{"TPU": 4}] * 3)
    )
    assert (removed(plan), launched(plan)) == ({"a": "IDLE_TIMEOUT"}, {})


def test_minimum_keeps_the_warm_node_although_unused_ones_fell_idle_later():
    spec = spec_of(replace(GPU, min_workers=1))
    warm = instance("warm", GPU, join_time_s=NOW - 9000), node("warm", GPU, idle_s=100)
    for idle_s, expected in ((30, {}), (70, {"unused": "IDLE_TIMEOUT"})):
        unused = (
            instance("unused", GPU, join_time_s=NOW - idle_s),
            node("unused", GPU, idle_s=idle_s),
        )
        plan = plan_for(spec, *warm, *unused)
        assert (removed(plan), kept(plan)["warm"]) == (expected, "MINIMUM")


def test_outdated_node_stays_while_a_pending_group_needs_it():
    old = instance("old", GPU, outdated=True), node("old", GPU, idle_s=30)
    assert removed(plan_for(spec_of(GPU), *old)) == {"old": "OUTDATED"}
    plan = plan_for(spec_of(GPU), *old, gang("STRICT_SPREAD", {"GPU": 1}, {"GPU": 1}))
    assert (removed(plan), kept(plan), launched(plan)) == (
        {},
        {"old": "WAITING_FOR_GANG"},
        {"gpu": 1},
    )


def test_outdated_node_of_a_minimum_is_replaced_in_the_same_plan():
    old = instance("old", GPU, outdated=True), node("old", GPU, idle_s=30)
    plan = plan_for(spec_of(replace(GPU, min_workers=1, max_workers=1)), *old)
    assert (removed(plan), launched(plan)) == ({"old": "OUTDATED"}, {"gpu": 1})


@pytest.mark.parametrize("asker", ["floor", "spare"])
def test_reserved_room_never_outranks_work_or_a_minimum(asker):
    cpu, room = node_type("cpu", {"CPU": 2}, price=0.1), tasks(4, {"CPU": 1})
    policy, options = (
        ({}, {"floor": [room]}) if asker == "floor" else ({"spare": (Spare(room),)}, {})
    )
    idle = node("a", cpu, idle_s=9000), node("b", cpu, idle_s=8000)
    for gpu, work in ((GPU, [tasks(1, {"GPU": 1})]), (replace(GPU, min_workers=1), [])):
        plan = plan_for(spec_of(cpu, gpu, max_workers=2, **policy), *idle, *work, **options)
        assert (launched(plan), "a" in removed(plan)) == ({"gpu": 1}, True)


def test_scale_up_only_mode_neither_drains_nor_counts_on_a_drain():
    cpu = node_type("cpu", {"CPU": 2}, price=0.1)
    world = world_of(node("a", cpu, idle_s=9000), tasks(1, {"GPU": 1}))
    plan = make_plan(spec_of(cpu, GPU, max_workers=1), *world, NOW, Mode.SCALE_UP_ONLY)
    assert (plan.launches, plan.removals, kept(plan)) == ((), (), {"a": "SCALE_UP_ONLY"})
