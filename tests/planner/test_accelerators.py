"""One rule for plain work and accelerator nodes, with or without prices."""

import math
from dataclasses import replace

import pytest

from heliostat.model.fleet import Backoff
from heliostat.model.spec import Spare
from tests.planner.planning import Rounds, launched, plan_for, unmet
from tests.support.values import NOW, gang, node, node_type, spec_of, tasks


@pytest.fixture(params=["priced", "unpriced", "cheaper GPUs"])
def types(request):
    cpu, gpu = {"priced": (1, 12), "unpriced": (None, None), "cheaper GPUs": (1, 0.5)}[
        request.param
    ]
    return (
        node_type("cpu", {"CPU": 8}, max_workers=1, price=cpu),
        node_type("gpu", {"CPU": 32, "GPU": 1}, max_workers=4, price=gpu),
    )


def backlog_over_time(types, lengths, **policy):
    """The launches of a round every 50 s, beside a full CPU node."""
    rounds = Rounds(spec_of(*types, load_lag_s=0, **policy))
    full = node("full", types[0])
    return [launched(rounds.plan(full, tasks(n, {"CPU": 1}), after_s=50)) for n in lengths]


def test_plain_work_goes_to_the_plain_type_while_that_has_room(types):
    assert launched(plan_for(spec_of(*types), tasks(8, {"CPU": 1}))) == {"cpu": 1}


def test_backlog_that_has_not_shrunk_for_five_minutes_gets_accelerator_nodes(types):
    assert backlog_over_time(types, [40] * 7) == [{}] * 6 + [{"gpu": 2}]


def test_backlog_that_shrinks_however_slowly_gets_none(types):
    assert not any(backlog_over_time(types, range(5000, 4960, -1)))


def test_backlog_that_shrinks_after_growing_at_first_gets_none(types):
    assert not any(backlog_over_time(types, [10, *range(9000, 5000, -100)]))


def test_bursts_that_each_end_get_none(types):
    assert not any(backlog_over_time(types, [900, 900, 900, 0] * 10))


def test_policy_can_say_at_once_or_never(types):
    assert backlog_over_time(types, [40], accelerator_wait_s=0) == [{"gpu": 2}]
    assert not any(backlog_over_time(types, [40] * 40, accelerator_wait_s=math.inf))


def test_waiting_work_says_when_accelerator_nodes_come(types):
    plan = Rounds(spec_of(*types)).plan(tasks(9, {"CPU": 1}))
    assert (launched(plan), unmet(plan)) == ({"cpu": 1}, [(1, "TYPE_MAXIMUM", False)])
    assert plan.unmet[0].reason.message.endswith("unless its backlog stops shrinking for 5 min")


def test_plain_type_that_is_backed_off_is_waited_for_too(types):
    backoff = Backoff("cpu", 1, 1, "no capacity", NOW - 9, NOW - 1, NOW + 4)
    plan = Rounds(spec_of(*types)).plan(tasks(1, {"CPU": 1}), backoffs=[backoff])
    assert (launched(plan), unmet(plan)) == ({}, [(1, "BACKING_OFF", False)])


def test_one_shot_plan_takes_the_wait_to_be_over(types):
    work = node("full", types[0]), tasks(9, {"CPU": 1})
    assert launched(plan_for(spec_of(*types), *work)) == {"gpu": 1}
    assert launched(plan_for(spec_of(*types, accelerator_wait_s=math.inf), *work)) == {}


@pytest.mark.parametrize("wait_s", [300, math.inf])
@pytest.mark.parametrize(
    "work",
    [
        tasks(1, {"CPU": 16}),
        gang("PACK", *[{"CPU": 4}] * 4),
        gang("STRICT_PACK", *[{"CPU": 4}] * 4),
        gang("STRICT_SPREAD", *[{"CPU": 1}] * 2),
    ],
)
def test_work_that_can_never_run_otherwise_gets_one_at_once(types, work, wait_s):
    plan = Rounds(spec_of(*types, accelerator_wait_s=wait_s)).plan(work)
    assert ("gpu" in launched(plan), plan.unmet) == (True, ())


def test_group_that_would_fit_once_other_work_ends_waits(types):
    rounds = Rounds(spec_of(*types, load_lag_s=0))
    work = node("full", types[0]), gang("PACK", *[{"CPU": 4}] * 2)
    assert [launched(rounds.plan(*work, after_s=150)) for _ in range(3)] == [{}, {}, {"gpu": 1}]


def test_plain_work_uses_the_cpus_of_a_node_that_accelerator_work_has_bought(types):
    plan = Rounds(spec_of(*types)).plan(tasks(1, {"GPU": 1}), tasks(30, {"CPU": 1}))
    assert (launched(plan), plan.unmet) == ({"gpu": 1}, ())


def test_spare_cpus_never_buy_an_accelerator_node(types):
    spec = spec_of(replace(types[0], max_workers=1), types[1], spare=(Spare(tasks(9, {"CPU": 1})),))
    assert launched(plan_for(spec)) == {"cpu": 1}
