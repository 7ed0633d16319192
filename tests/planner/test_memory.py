"""What the planner learns from round to round."""

import pytest

from tests.planner.planning import Rounds, launched, removed, unmet
from tests.support.values import NOW, gang, instance, node, node_type, spec_of, tasks

CPU = node_type("cpu", {"CPU": 8}, max_workers=2000, price=0.4)


def test_work_that_has_landed_but_is_still_listed_is_not_bought_for_again():
    rounds = Rounds(spec_of(CPU, load_lag_s=2))
    starting = [instance(f"n{n}", CPU, "STARTING") for n in range(64)]
    assert launched(rounds.plan(*starting, tasks(64, {"CPU": 8}))) == {}
    cluster = [*(node(f"n{n}", CPU) for n in range(30)), *starting[30:]]
    lagging = rounds.plan(*cluster, tasks(37, {"CPU": 8}), after_s=1)
    assert (launched(lagging), lagging.due_s) == ({}, rounds.now_s + 2)
    assert launched(rounds.plan(*cluster, tasks(37, {"CPU": 8}), after_s=2)) == {"cpu": 3}


def test_work_that_has_landed_is_not_bought_for_until_a_newer_snapshot_lists_it():
    rounds, landed = Rounds(spec_of(CPU, load_lag_s=2)), (node("n", CPU), tasks(1, {"CPU": 8}))
    rounds.plan(*landed)
    unrenewed = rounds.plan(*landed, after_s=2.5, age_s=2.5)
    assert (launched(unrenewed), unrenewed.due_s) == ({}, rounds.now_s + 2.5)
    assert launched(rounds.plan(*landed, after_s=0.5)) == {"cpu": 1}


def test_demand_beyond_the_room_just_taken_is_bought_for_at_once():
    rounds = Rounds(spec_of(CPU))
    rounds.plan(node("n", CPU, idle_s=5))
    assert launched(rounds.plan(node("n", CPU), tasks(24, {"CPU": 1}), after_s=9)) == {"cpu": 2}


def test_node_that_has_long_been_full_earns_no_benefit_of_the_doubt():
    rounds = Rounds(spec_of(CPU))
    rounds.plan(node("n", CPU))
    assert launched(rounds.plan(node("n", CPU), tasks(1, {"CPU": 1}), after_s=9)) == {"cpu": 1}


FOUR = node_type("four", {"GPU": 4}, price=4)
FRACTIONS = tasks(2, {"GPU": 0.6})


def fragmented(name):
    """Four devices with 0.4 free on each, which Ray reports as 1.6."""
    return node(name, FOUR, free={"GPU": 1.6})


@pytest.mark.parametrize("demand", [FRACTIONS, gang("PACK", {"GPU": 0.6}, {"GPU": 0.6})])
def test_demand_that_fits_on_paper_but_stays_pending_gets_a_new_node(demand):
    rounds = Rounds(spec_of(FOUR, load_lag_s=0, fit_patience_s=30))
    believing = rounds.plan(fragmented("a"), fragmented("b"), demand)
    assert (launched(believing), believing.due_s) == ({}, NOW + 30)
    assert launched(rounds.plan(fragmented("a"), fragmented("b"), demand, after_s=29)) == {}
    (launch,) = rounds.plan(fragmented("a"), fragmented("b"), demand, after_s=1).launches
    assert (launch.hosts, "Ray left this work pending" in launch.reason.message) == (1, True)
    coming = instance("c", FOUR, "STARTING")
    assert launched(rounds.plan(fragmented("a"), coming, demand, after_s=999)) == {}


def test_queue_that_is_moving_is_believed():
    rounds = Rounds(spec_of(FOUR, load_lag_s=0, fit_patience_s=30))
    for count in (5, 4, 3, 2):
        plan = rounds.plan(fragmented("a"), tasks(count, {"GPU": 0.1}), after_s=25)
        assert launched(plan) == {}


def test_work_that_never_starts_does_not_buy_without_end():
    rounds, nodes = Rounds(spec_of(FOUR, load_lag_s=0)), [fragmented("n0")]
    for _ in range(20):
        hosts = launched(rounds.plan(*nodes, FRACTIONS, after_s=31))["four"]
        # Other work lands on each new node, and ours never does.
        nodes += [fragmented(f"n{len(nodes)}")] * hosts
    assert len(nodes) == 2


def test_node_that_did_not_help_is_let_go_and_the_work_is_reported():
    rounds = Rounds(spec_of(FOUR, load_lag_s=0))
    rounds.plan(fragmented("a"), FRACTIONS)
    assert launched(rounds.plan(fragmented("a"), FRACTIONS, after_s=30)) == {"four": 1}
    cluster = fragmented("a"), node("new", FOUR, idle_s=999), FRACTIONS
    assert rounds.plan(*cluster, after_s=100).removals == ()
    plan = rounds.plan(*cluster, after_s=30)
    assert (list(removed(plan)), unmet(plan)) == (["new"], [(2, "NOT_SCHEDULED", False)])
    for _ in range(3):
        assert launched(rounds.plan(fragmented("a"), FRACTIONS, after_s=100)) == {}


def test_empty_node_is_always_believed():
    rounds = Rounds(spec_of(FOUR, load_lag_s=0))
    for _ in range(3):
        plan = rounds.plan(node("n", FOUR, idle_s=999), FRACTIONS, after_s=100)
        assert (plan.launches, plan.removals) == ((), ())


def test_doubt_ends_with_the_demand():
    rounds = Rounds(spec_of(FOUR, load_lag_s=0))
    rounds.plan(fragmented("a"), FRACTIONS)
    assert launched(rounds.plan(fragmented("a"), FRACTIONS, after_s=30)) == {"four": 1}
    rounds.plan(fragmented("a"))
    assert launched(rounds.plan(fragmented("a"), FRACTIONS)) == {}
