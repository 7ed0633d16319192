"""Large inputs get the right plan for a bounded count of work."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from heliostat.model.demand import Locality, Strategy
from heliostat.planner.packing.layout import Layout
from heliostat.planner.packing.linear_program import Programme
from tests.planner.planning import launched, plan_for, unmet
from tests.support.values import gang, label, node, node_type, spec_of, tasks

IN_ONE_RACK = Locality("rack", Strategy.STRICT_PACK)


@pytest.fixture
def work(monkeypatch):
    """Counts the packings, the items that they are given, and the columns that HiGHS is given."""
    counts = Counter()
    packed, add = Layout.packed, Programme.add

    def counted_packing(layout, wanted, *rest):
        counts.update(packings=int(wanted.any()), items=int((wanted > 0).sum()))
        return packed(layout, wanted, *rest)

    def counted_columns(programme, costs, *rest):
        counts.update(columns=len(costs))
        add(programme, costs, *rest)

    monkeypatch.setattr(Layout, "packed", counted_packing)
    monkeypatch.setattr(Programme, "add", counted_columns)
    return counts


def varied_tasks(shapes):
    rng = random.Random(shapes)
    return [tasks(12, {"CPU": rng.choice([1, 2, 3]), "disk": n + 1}) for n in range(shapes)]


def with_copies(count, markup, max_workers=100):
    """Three types, and then copies of them that each cost a little more than the last."""
    return [
        node_type(
            f"{cpu}-{n}", {"CPU": cpu, "disk": disk}, max_workers, price=price * (1 + markup * n)
        )
        for n in range(count)
        for cpu, disk, price in ((8, 400, 1.1), (16, 200, 1.5), (64, 1600, 6.5))
    ]


@pytest.mark.parametrize("shapes", [20, 70])
def test_more_expensive_copies_of_node_types_add_nothing_to_the_price(shapes, work):
    few = plan_for(spec_of(*with_copies(1, 0)), *varied_tasks(shapes))
    alone = work.pop("columns")
    many = plan_for(spec_of(*with_copies(150, 0.01)), *varied_tasks(shapes))
    assert many.unmet == ()
    assert many.price_per_hour <= few.price_per_hour * 1.01
    assert work["columns"] <= 10 * alone


def test_more_expensive_types_are_bought_in_order_as_the_cheaper_run_out():
    types = [node_type(f"t{n}", {"CPU": 4}, 2, price=1 + n / 100) for n in range(80)]
    plan = plan_for(spec_of(*types), tasks(4 * 20, {"CPU": 1}))
    assert launched(plan) == {f"t{n}": 2 for n in range(10)}


def test_more_expensive_type_is_bought_for_its_label():
    rare = node_type("rare", {"CPU": 8}, price=99, labels={"disk": "ssd"})
    spec = spec_of(*with_copies(20, 0.01), rare)
    plan = plan_for(spec, tasks(1, {"CPU": 1}, label("disk", "ssd")), tasks(7, {"CPU": 1}))
    assert launched(plan) == {"rare": 1}


def test_many_types_of_which_none_is_dominated_stay_a_small_programme(work):
    sizes = [(8 + n % 40, 2000 - 7 * n) for n in range(240)]
    types = [node_type(f"{c}-{d}", {"CPU": c, "disk": d}, price=c + d / 50) for c, d in sizes]
    plan = plan_for(spec_of(*types), *varied_tasks(90))
    amounts = [dict(each.bundle.shape) for each in varied_tasks(90)]
    perfect = sum(12 * (each["CPU"] + each["disk"] / 50) for each in amounts) / 10_000
    assert plan.unmet == ()
    assert plan.price_per_hour <= perfect * 1.03
    assert work["columns"] < 240 * 90


@pytest.mark.parametrize("racks", [20, 80])
def test_each_gang_is_packed_once_however_many_racks_are_too_full(racks, work):
    kind = node_type("gpu", {"CPU": 64, "GPU": 4}, price=9)
    nodes = [
        # Only the last five racks have four nodes with free GPUs.
        node(f"{r}-{n}", kind, free={"CPU": 9 + n, "GPU": 4}, labels={"rack": str(r)})
        for r in range(racks)
        for n in range(4 if r >= racks - 5 else 3)
    ]
    gangs = [
        gang("PACK", *[{"GPU": 4, "CPU": 1 + n}] * 4, id=str(n), locality=IN_ONE_RACK)
        for n in range(5)
    ]
    plan = plan_for(spec_of(kind), *nodes, *gangs)
    used = {(g, p.instance_id.split("-")[0]) for p in plan.placements for g, _ in p.gang_bundles}
    assert (launched(plan), plan.unmet) == ({}, ())
    assert used == {(n, str(racks - 5 + n)) for n in range(5)}
    assert work["packings"] == 5 + 1


def test_gangs_go_to_the_cheapest_of_many_racks_for_sale(work):
    types = [
        node_type(f"r{n}", {"GPU": 4}, 3, price=100 - n, labels={"rack": str(n)}) for n in range(60)
    ]
    gangs = [gang("PACK", *[{"GPU": 4}] * 3, id=str(n), locality=IN_ONE_RACK) for n in range(4)]
    assert launched(plan_for(spec_of(*types), *gangs)) == {f"r{n}": 3 for n in range(56, 60)}
    assert work["packings"] <= 2 * 4 + 1


def test_gang_finds_the_roomy_rack_behind_many_that_only_seem_to_fit():
    kind = node_type("cpu", {"CPU": 16}, labels={"rack": "new"}, max_workers=0)
    free = {str(rack): (6, 3) for rack in range(20)} | {"roomy": (6, 6)}
    nodes = [
        node(f"{rack}-{n}", kind, free={"CPU": cpu}, labels={"rack": rack})
        for rack, cpus in free.items()
        for n, cpu in enumerate(cpus)
    ]
    plan = plan_for(
        spec_of(kind), *nodes, gang("PACK", {"CPU": 5}, {"CPU": 4}, locality=IN_ONE_RACK)
    )
    assert {each.instance_id for each in plan.placements} == {"roomy-0", "roomy-1"}


def test_strict_spread_gangs_in_different_racks_each_keep_their_bundles_apart():
    types = [node_type(n, {"CPU": 2}, 2, price=1, labels={"rack": n}) for n in "ab"]
    spread = gang("STRICT_SPREAD", *[{"CPU": 1}] * 2, locality=IN_ONE_RACK)
    plan = plan_for(spec_of(*types), *(replace(spread, id=str(n)) for n in range(5)))
    assert (launched(plan), unmet(plan)) == ({"a": 2, "b": 2}, [(1, "NO_LOCALITY", False)])


@pytest.mark.parametrize("count", [300, 900])
def test_long_queue_of_gangs_fills_the_maximum_in_order_with_few_packings(count, work):
    large = node_type("large", {"CPU": 64, "GPU": 8, "disk": 10_000}, price=10)
    small = node_type("small", {"CPU": 8, "GPU": 1, "disk": 1250}, price=1)
    gangs = [gang("PACK", {"CPU": 1}, {"GPU": 1, "disk": n + 1}, id=str(n)) for n in range(count)]
    last = gang("PACK", {"CPU": 2}, {"CPU": 3}, id="last")
    plan = plan_for(spec_of(large, small, max_workers=20), *gangs, last)
    assert launched(plan) == {"large": 20}
    assert [each.position for each in plan.unmet] == list(range(160, count))
    assert work["packings"] <= 8
    assert work["items"] <= 2 * 160


def test_gangs_are_not_tried_when_nothing_can_be_bought_or_placed(work):
    kind = node_type("cpu", {"CPU": 8}, 1)
    gangs = [gang("PACK", {"CPU": 1}, {"CPU": 1 + n / 1000}, id=str(n)) for n in range(200)]
    plan = plan_for(spec_of(kind), node("busy", kind, free={"CPU": 1.5}), *gangs)
    assert (len(plan.unmet), work["packings"]) == (200, 0)


def test_spread_gang_with_more_bundles_than_the_maximum_leaves_the_rest_their_large_nodes():
    types = node_type("small", {"CPU": 4}, price=1), node_type("large", {"CPU": 32}, price=10)
    wide = gang("STRICT_SPREAD", {"CPU": 1}, *[{"CPU": 2}] * 2)
    others = [gang("PACK", {"CPU": 3 + n / 100}, id=str(n)) for n in range(16)]
    plan = plan_for(spec_of(*types, max_workers=2), wide, *others)
    assert (launched(plan), [each.position for each in plan.unmet]) == ({"large": 2}, [0])
