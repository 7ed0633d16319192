"""What the planner prefers, and in which order."""

import random
from dataclasses import replace

import pytest

from heliostat.model.demand import Locality, Strategy
from tests.planner.planning import kept, launched, plan_for, removed, unmet
from tests.support.values import GIB, bundle, gang, label, node, node_type, spec_of, tasks

CPU = node_type("cpu", {"CPU": 8}, price=0.4)
GPU = node_type("gpu", {"CPU": 8, "GPU": 1}, price=3)


def zone(name, price=1.0, **fields):
    return node_type(name, {"GPU": 1}, price=price, labels={"zone": name}, **fields)


def test_cheapest_mix_beats_every_single_type():
    compute = node_type("compute", {"CPU": 16, "memory": 16 * GIB}, price=0.6)
    memory = node_type("memory", {"CPU": 4, "memory": 64 * GIB}, price=0.5)
    demand = tasks(32, {"CPU": 1}), tasks(4, {"CPU": 1, "memory": 16 * GIB})
    assert launched(plan_for(spec_of(compute, memory), *demand)) == {"compute": 2, "memory": 1}


@pytest.mark.parametrize("shapes", [1, 3, 60])
def test_equal_price_means_fewer_nodes(shapes):
    sizes = [
        node_type(f"x{n}", {"CPU": n, "disk": 100 * n}, 999, price=n / 20) for n in (4, 16, 64)
    ]
    demand = [tasks(1800 // shapes, {"CPU": 1, "disk": 1 + n}) for n in range(shapes)]
    assert launched(plan_for(spec_of(*sizes), *demand)) == {"x64": 28, "x4": 2}


def test_serving_more_comes_before_price():
    large = node_type("large", {"CPU": 64}, price=100)
    plan = plan_for(spec_of(CPU, large, max_workers=2), tasks(70, {"CPU": 1}))
    assert (launched(plan), plan.unmet) == ({"cpu": 1, "large": 1}, ())


def test_priority_settles_only_ties_unless_it_is_strict():
    twin = replace(CPU, name="twin", priority=1)
    dear = replace(CPU, name="dear", priority=5, price_per_hour=9, max_workers=2)
    demand = tasks(24, {"CPU": 1})
    assert launched(plan_for(spec_of(CPU, twin, dear), demand)) == {"twin": 3}
    strict = spec_of(CPU, twin, dear, strict_priority=True)
    assert launched(plan_for(strict, demand)) == {"dear": 2, "twin": 1}


def test_spending_cap_counts_running_workers_and_says_so():
    spec = spec_of(CPU, GPU, max_price_per_hour=3.8)
    plan = plan_for(spec, node("n", GPU), tasks(99, {"CPU": 8}))
    assert (launched(plan), unmet(plan)) == ({"cpu": 2}, [(97, "SPENDING_CAP", False)])
    assert "is 3.80, the workers already cost 3.80 an hour" in plan.unmet[0].reason.message


def test_minimum_is_met_even_above_the_spending_cap():
    spec = spec_of(replace(GPU, min_workers=2), max_price_per_hour=1)
    assert launched(plan_for(spec, tasks(5, {"GPU": 1}))) == {"gpu": 2}


@pytest.mark.parametrize("device", ["GPU", "TPU", "neuron_cores", "accelerator_type:X"])
def test_without_prices_no_accelerator_is_bought_for_plain_work(device):
    # The plain type wastes 3 of 8 CPUs, and the cluster has room for more only on the other.
    plain, special = node_type("plain", {"CPU": 8}), node_type("special", {"CPU": 500, device: 1})
    plan = plan_for(spec_of(plain, special, max_workers=50), tasks(100, {"CPU": 5}))
    assert (launched(plan), plan.prices_estimated) == ({"plain": 50}, True)
    assert "estimated" in plan.launches[0].reason.message


def test_plain_work_rides_on_accelerator_nodes_that_are_bought_anyway():
    spec = spec_of(replace(CPU, price_per_hour=None), replace(GPU, price_per_hour=None))
    plan = plan_for(spec, tasks(1, {"GPU": 1}), tasks(16, {"CPU": 1}))
    assert launched(plan) == {"gpu": 1, "cpu": 1}


def test_floor_keeps_the_cheap_idle_nodes_and_lets_the_dear_ones_go():
    idle = node("dear", GPU, idle_s=100), node("cheap", CPU, idle_s=900)
    plan = plan_for(spec_of(CPU, GPU), *idle, floor=[tasks(8, {"CPU": 1})])
    assert (list(removed(plan)), kept(plan)) == (["dear"], {"cheap": "REQUESTED_RESOURCES"})


def test_demand_runs_on_the_node_that_the_floor_needs_anyway():
    one, eight = node_type("one", {"GPU": 1}, price=4), node_type("eight", {"GPU": 8}, price=30)
    plan = plan_for(spec_of(one, eight), tasks(7, {"GPU": 1}), floor=[tasks(1, {"GPU": 8})])
    assert launched(plan) == {"eight": 1}


@pytest.mark.parametrize("seed", [236, 423, *range(20)])
def test_dearer_twin_is_bought_only_when_the_cheaper_is_at_its_maximum(seed):
    rng = random.Random(seed)
    most, resources = rng.randint(1, 5), {"CPU": rng.choice([16, 64]), "GPU": 4}
    spec = spec_of(
        node_type("dear", resources, price=12), node_type("cheap", resources, most, price=9)
    )
    demand = [
        tasks(
            rng.choice([3, 7, 20, 40]),
            {"CPU": rng.choice([1, 2, 3, 5]), "GPU": rng.choice([0, 0.25, 1])},
        )
        for _ in range(rng.randint(1, 3))
    ]
    hosts = launched(plan_for(spec, *demand))
    assert hosts["cheap"] == min(hosts.total(), most)


def test_fallback_selectors_are_used_in_order_whatever_the_price():
    spec = spec_of(zone("a", 9, max_workers=2), zone("b", 5, max_workers=2), zone("c", 1))
    order = [label("zone", name) for name in ("nowhere", "a", "b", "c")]
    assert launched(plan_for(spec, tasks(3, {"GPU": 1}, *order))) == {"a": 2, "b": 1}


def test_preference_gives_way_to_work_that_has_no_fallback():
    spec = spec_of(zone("a", max_workers=2), zone("b"))
    flexible = tasks(2, {"GPU": 1}, label("zone", "a"), label("zone", "b"))
    plan = plan_for(spec, flexible, tasks(2, {"GPU": 1}, label("zone", "a")))
    assert (launched(plan), plan.unmet) == ({"a": 2, "b": 2}, ())


def located(strategy, bundles, selector=(), key="zone"):
    return gang(
        "PACK", *[{"GPU": 1}] * bundles, locality=Locality(key, Strategy[strategy], selector)
    )


def test_locality_keeps_a_gang_in_the_cheapest_zone_that_holds_all_of_it():
    spec = spec_of(zone("a", 1, max_workers=2), zone("b", 2), zone("c", 3))
    assert launched(plan_for(spec, located("STRICT_PACK", 3))) == {"b": 3}
    assert launched(plan_for(spec, located("STRICT_PACK", 3, label("zone", "c")))) == {"c": 3}
    assert launched(plan_for(spec, located("STRICT_SPREAD", 2))) == {"a": 1, "b": 1}
    assert launched(plan_for(spec, located("PACK", 3))) == {"a": 2, "b": 1}


def test_locality_counts_the_nodes_that_a_zone_already_has():
    spec = spec_of(zone("a", 1), zone("b", 2))
    there = [node(name, spec.node_types["b"], idle_s=1) for name in "xy"]
    assert launched(plan_for(spec, *there, located("STRICT_PACK", 3))) == {"b": 1}


def test_partly_lost_gang_stays_in_its_zone_or_keeps_out_of_those_it_has():
    spec = spec_of(zone("a", 1), zone("b", 2), zone("c", 3))
    for strategy, survivor, expected in (("STRICT_PACK", "b", "b"), ("STRICT_SPREAD", "a", "b")):
        holder = node("n", spec.node_types[survivor], labels={"_PG_g": ""})
        assert launched(plan_for(spec, holder, located(strategy, 1))) == {expected: 1}


def test_gang_with_a_choice_of_zones_leaves_the_other_gang_its_only_one():
    spec = spec_of(zone("a", 1, max_workers=2), zone("b", 2, max_workers=2))
    plain = gang("PACK", *[bundle({"GPU": 1}, label("zone", "a"))] * 2)
    for bound in (plain, located("STRICT_PACK", 2, label("zone", "a"))):
        plan = plan_for(spec, located("STRICT_PACK", 2), bound)
        assert (launched(plan), plan.unmet) == ({"a": 2, "b": 2}, ())


def test_gang_that_no_zone_can_hold_buys_nothing():
    spec = spec_of(zone("a", max_workers=2), zone("b", max_workers=2))
    for strategy in ("STRICT_PACK", "STRICT_SPREAD"):
        plan = plan_for(spec, located(strategy, 3))
        assert (launched(plan), unmet(plan)) == ({}, [(1, "NO_LOCALITY", False)])


def test_locality_on_a_label_that_no_type_declares_is_planned_as_ray_plans_it():
    assert launched(plan_for(spec_of(zone("a")), located("STRICT_PACK", 2, key="rack"))) == {"a": 2}


def test_idle_node_makes_way_for_the_type_that_is_needed():
    plan = plan_for(
        spec_of(CPU, GPU, max_workers=1), node("n", CPU, idle_s=99), tasks(1, {"GPU": 1})
    )
    assert (launched(plan), removed(plan), plan.unmet) == ({"gpu": 1}, {"n": "IDLE_TIMEOUT"}, ())


def test_idle_node_is_not_traded_for_one_of_its_own_type():
    other = node_type("other", {"x": 1}, price=1)
    idle = node("keep", CPU, idle_s=99), node("go", other, idle_s=99)
    plan = plan_for(
        spec_of(CPU, GPU, other, max_workers=2),
        *idle,
        gang("PACK", {"CPU": 8}, {"CPU": 1, "GPU": 1}),
    )
    assert (launched(plan), list(removed(plan)), kept(plan)) == (
        {"gpu": 1},
        ["go"],
        {"keep": "WAITING_FOR_GANG"},
    )
