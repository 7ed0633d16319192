"""Placement groups."""

import pytest

from tests.planner.planning import launched, plan_for, unmet
from tests.support.values import bundle, gang, label, node, node_type, spec_of, tasks

BIG = node_type("big", {"CPU": 96, "GPU": 8}, max_workers=4, price=20)
SMALL = node_type("small", {"CPU": 8, "GPU": 1}, max_workers=100, price=1)


def hosts_of(plan, index):
    """How many separate nodes hold bundles of one gang."""
    return sum(any(g == index for g, _ in each.gang_bundles) for each in plan.placements)


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("PACK", {"small": 2}),
        ("SPREAD", {"small": 2}),
        ("STRICT_PACK", {"big": 1}),
        ("STRICT_SPREAD", {"small": 3}),
    ],
)
def test_only_the_strict_strategies_bind(strategy, expected):
    assert launched(plan_for(spec_of(BIG, SMALL), gang(strategy, *[{"CPU": 4}] * 3))) == expected


def test_gang_that_cannot_be_whole_buys_nothing_and_blocks_no_other():
    five, three = gang("STRICT_SPREAD", *[{"GPU": 1}] * 5), gang("STRICT_SPREAD", *[{"GPU": 8}] * 3)
    plan = plan_for(spec_of(BIG), five, three)
    assert (launched(plan), unmet(plan)) == ({"big": 3}, [(1, "GANG_TOO_LARGE", True)])
    assert (
        plan.unmet[0].reason.message == "the group needs 5 separate nodes, and the maximums allow 4"
    )


def test_gang_that_only_waits_for_busy_nodes_is_not_infeasible():
    plan = plan_for(spec_of(BIG), node("busy", BIG), gang("PACK", *[{"GPU": 8}] * 4))
    assert (launched(plan), unmet(plan)) == ({}, [(1, "TYPE_MAXIMUM", False)])
    assert "room for only 3 more nodes" in plan.unmet[0].reason.message


def test_gangs_are_taken_in_order_and_a_later_small_one_fills_the_gap():
    sizes = [3, 2, 1]
    plan = plan_for(spec_of(BIG), *(gang("PACK", *[{"GPU": 8}] * size) for size in sizes))
    assert (launched(plan), [each.position for each in plan.unmet]) == ({"big": 4}, [1])


def test_flood_of_tasks_does_not_starve_a_gang():
    plan = plan_for(spec_of(BIG), tasks(10_000, {"CPU": 1}), gang("PACK", *[{"CPU": 96}] * 3))
    assert (hosts_of(plan, 0), unmet(plan)) == (3, [(10_000 - 96, "TYPE_MAXIMUM", False)])


def test_spread_gangs_share_nodes_with_each_other_but_not_with_themselves():
    mixed = [
        gang("STRICT_SPREAD", {"CPU": 1}, {"GPU": 1}, {"GPU": 1}, id=str(n)) for n in range(12)
    ]
    plan = plan_for(spec_of(BIG), *mixed)
    assert plan.unmet == ()
    assert [hosts_of(plan, index) for index in range(12)] == [3] * 12


def test_spread_gang_that_lost_a_node_gets_one_more_although_survivors_have_room():
    survivors = [node(name, BIG, free={"GPU": 7}, labels={"_PG_g": ""}) for name in "ab"]
    plan = plan_for(spec_of(BIG), *survivors, gang("STRICT_SPREAD", {"GPU": 1}))
    assert launched(plan) == {"big": 1}


def test_strict_pack_needs_one_node_that_suits_every_bundle():
    east = node_type("east", {"CPU": 8}, price=1, labels={"zone": "east", "disk": "hdd"})
    fast = node_type("fast", {"CPU": 8}, price=2, labels={"zone": "east", "disk": "ssd"})
    bundles = bundle({"CPU": 1}, label("zone", "east")), bundle({"CPU": 1}, label("disk", "ssd"))
    assert launched(plan_for(spec_of(east, fast), gang("STRICT_PACK", *bundles))) == {"fast": 1}


def test_strict_pack_keeps_its_gpu_fractions_on_separate_devices():
    two, three = node_type("two", {"GPU": 2}, price=2), node_type("three", {"GPU": 3}, price=3)
    plan = plan_for(spec_of(two, three), gang("STRICT_PACK", *[{"GPU": 0.6}] * 3))
    assert launched(plan) == {"three": 1}


def test_gang_is_not_infeasible_while_it_might_fit():
    two = node_type("two", {"GPU": 2})
    shares = [{"GPU": share} for share in (0.4, 0.4, 0.3, 0.3, 0.3, 0.3)]
    assert not any(
        each.infeasible for each in plan_for(spec_of(two), gang("STRICT_PACK", *shares)).unmet
    )
    declared = node_type("declared", {"CPU": 1, "memory": 9}, max_workers=1)
    plan = plan_for(spec_of(declared, SMALL), gang("PACK", *[{"CPU": 1, "memory": 1}] * 2))
    assert unmet(plan) == [(1, "GANG_TOO_LARGE", False)]
    assert plan.unmet[0].reason.message.endswith("does not declare memory in its resources")


def test_gang_whose_sum_passes_the_maximums_is_too_large():
    plan = plan_for(spec_of(BIG), gang("PACK", *[{"GPU": 8}] * 3, *[{"GPU": 4}] * 4))
    assert unmet(plan) == [(1, "GANG_TOO_LARGE", True)]
    assert (
        plan.unmet[0].reason.message
        == "the group needs 40 GPU in all, and the maximums allow 32 GPU"
    )


def test_reason_names_only_the_limit_that_holds_the_gang_back():
    spec = spec_of(BIG, SMALL, max_workers=20, max_price_per_hour=110)
    busy = [node(str(n), BIG) for n in range(4)]
    (only,) = plan_for(spec, *busy, gang("PACK", {"CPU": 1}, {"GPU": 8})).unmet
    assert only.reason == (
        "TYPE_MAXIMUM",
        'not all of the bundles fit: node type "big" is at its maximum of 4 nodes',
    )


def test_fractions_that_fit_only_in_one_layout_are_placed():
    shares = [{"GPU": share} for share in (0.4, 0.4, 0.3, 0.3, 0.3, 0.3)]
    plan = plan_for(spec_of(node_type("two", {"GPU": 2}, max_workers=1)), gang("PACK", *shares))
    assert (launched(plan), plan.unmet) == ({"two": 1}, ())
