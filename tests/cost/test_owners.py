"""Work is charged for what it holds, and the rows of every report add up to the bill."""

import random
from dataclasses import replace

import pytest

from heliostat.cost.accounts import Activity, Amount, each_second, paid_machines
from heliostat.cost.groups import GroupBy, GroupKind, break_down
from heliostat.cost.meter import Period
from heliostat.cost.owners import Charge, add_to, charges_each_second, within
from heliostat.model.cluster_view import ClusterView
from heliostat.model.holders import Owner, OwnerUsage
from heliostat.model.rate_card import PER_ACCELERATOR, PER_CPU, PER_GIB
from heliostat.model.resources import HEAD_RESOURCE, to_shape
from heliostat.planner.plan import make_plan
from heliostat.wire.cost import read_period, write_period
from tests.support.values import (
    GIB,
    NOW,
    fixed,
    fleet_of,
    instance,
    node,
    node_type,
    snapshot_of,
    spec_of,
)

CPU = node_type("cpu", {"CPU": 8, "memory": 32 * GIB}, price=4.0)
GPU = node_type(
    "gpu", {"CPU": 8, "GPU": 2, "memory": 32 * GIB, "accelerator_type:L4": 1}, price=12.0
)
HEAD = node_type("head", {"CPU": 2, HEAD_RESOURCE: 1}, 0, price=1.0)
HOST = 8 * PER_CPU + 32 * PER_GIB
GPUS_SHARE = 2 * PER_ACCELERATOR["L4"] / (2 * PER_ACCELERATOR["L4"] + HOST)
IDLE, OVERHEAD, UNATTRIBUTED = "(idle)", "(head and starting nodes)", "(unattributed)"


def holding(name, kind, **held):
    free = {key: units / 10_000 - held.get(key, 0) for key, units in kind.resources.items()}
    return node(name, kind, free=free)


def holds(job, *, tasks=None, parents=0, team="", app="", **reserved):
    shapes = to_shape(fixed(reserved)), to_shape(fixed(tasks or {}))
    return OwnerUsage(Owner(job, team, app), *shapes, parents * 10_000)


def rates(*nodes, kinds=(CPU, GPU, HEAD), starting=(), team=""):
    """Each of `nodes` is a node, followed by what was seen on it."""
    spec = replace(spec_of(*kinds), team_label=team)
    machines = [instance(each.instance_id, each.node_type) for each, *_ in nodes]
    machines += [instance(f"new-{n}", kind, "STARTING") for n, kind in enumerate(starting)]
    snapshot = snapshot_of(*(each for each, *_ in nodes))
    view = ClusterView(spec, fleet_of(*machines), snapshot)
    plan = make_plan(spec, view.fleet, snapshot, NOW)
    usage = {each.id: tuple(seen) for each, *seen in nodes}
    charges = {}
    for key, charge in charges_each_second(view, paid_machines(view, plan), usage):
        add_to(charges, key, charge)
    return each_second(view, plan), charges


def an_hour(sums, by=GroupBy.JOB, **options):
    rows = break_down(*sums, by, "prod", **options).rows
    return pytest.approx({group.name: row.charge.money * 3600 for group, row in rows})


def test_jobs_that_fill_a_node_three_to_one_pay_all_of_it_although_they_ask_for_no_memory():
    sums = rates((holding("a", CPU, CPU=8), holds("big", CPU=6), holds("small", tasks={"CPU": 2})))
    assert an_hour(sums) == {"big": 3, "small": 1}
    rows = dict(break_down(*sums, GroupBy.JOB).rows)
    assert [(x.charge.sampled_money * 3600, x.charge.cpu_seconds) for x in rows.values()] == [
        (0, 6),
        (pytest.approx(1), 2),
    ]


def test_actor_on_a_tenth_of_a_gpu_pays_for_that_and_the_rest_of_the_node_is_idle():
    amounts, _ = sums = rates((holding("a", GPU, GPU=0.2), holds("train-7", GPU=0.2)))
    held = 12 * GPUS_SHARE / 10
    assert an_hour(sums) == {"train-7": held, IDLE: 12 - held}
    assert {key.activity: each.money * 3600 for key, each in amounts.items()} == pytest.approx(
        {Activity.BUSY: held, Activity.IDLE_UNUSED: 12 - held}
    )
    assert sum(each.host_seconds for each in amounts.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("used", "expected"),
    [
        (3, {"busy": 1.5, IDLE: 2.5}),
        (4, {"busy": 1.5, "nested": 0.5, IDLE: 2}),
        (6, {"busy": 1.5, "nested": 1.5, IDLE: 1}),
    ],
    ids=["all are blocked", "some are blocked", "none is blocked"],
)
def test_tasks_that_may_be_blocked_give_way_to_those_that_run(used, expected):
    seen = holds("nested", tasks={"CPU": 3}, parents=3), holds("busy", tasks={"CPU": 3})
    assert an_hour(rates((holding("a", CPU, CPU=used), *seen))) == expected


@pytest.mark.parametrize("team", ["platform", ""])
def test_serve_app_whose_job_is_not_known_has_its_own_row_and_the_clusters_team(team):
    seen = holds("", app="asr", CPU=6), holds("a", team="vision", CPU=2)
    sums = rates((holding("a", CPU, CPU=8), *seen), team=team)
    assert an_hour(sums) == {"(Serve app asr)": 3, "a": 1}
    assert an_hour(sums, GroupBy.TEAM) == {team or "(no team)": 3, "vision": 1}
    assert an_hour(sums, GroupBy.APP) == {"asr": 3, "(no Serve app)": 1}


def test_blocked_task_still_pays_for_its_gpus():
    seen = holds("nested", tasks={"CPU": 8, "GPU": 2}, parents=8), holds("busy", tasks={"CPU": 8})
    sums = rates((holding("a", GPU, CPU=8, GPU=2), *seen))
    assert an_hour(sums) == {"nested": 12 * GPUS_SHARE, "busy": 12 * (1 - GPUS_SHARE)}


def test_work_that_asks_for_more_than_its_share_of_memory_pays_for_it():
    seen = holds("hungry", CPU=2, memory=32 * GIB)
    sums = rates((holding("a", CPU, CPU=2, memory=32 * GIB), seen))
    held = 4 * (2 * PER_CPU + 32 * PER_GIB) / HOST
    assert an_hour(sums) == {"hungry": held, IDLE: 4 - held}


@pytest.mark.parametrize(
    ("used", "seen", "expected"),
    [
        (8, [holds("a", CPU=2)], {"a": 1, UNATTRIBUTED: 3}),
        (8, [], {UNATTRIBUTED: 4}),
        (4, [holds("a", CPU=6), holds("b", CPU=2)], {"a": 1.5, "b": 0.5, IDLE: 2}),
        (4, [holds("t", tasks={"CPU": 8}), holds("a", CPU=2)], {"a": 1, "t": 1, IDLE: 2}),
        (0, [holds("ended", CPU=8)], {IDLE: 4}),
    ],
    ids=["work has begun since", "no list", "work has ended", "tasks are blocked", "all has ended"],
)
def test_list_that_is_out_of_date_charges_nobody_for_more_than_was_held(used, seen, expected):
    assert an_hour(rates((holding("a", CPU, CPU=used), *seen))) == expected


@pytest.mark.parametrize(
    "resources",
    [{"slot": 2}, {"GPU": 2}, {"TPU": 2, "CPU": 2}, {"CPU": 2}, {"memory": 2 * GIB}],
    ids=str,
)
def test_node_of_any_kind_that_one_job_fills_is_charged_to_it_whole(resources):
    kind = node_type("odd", resources, price=5.0)
    sums = rates((holding("a", kind, **resources), holds("job", **resources)), kinds=[kind])
    assert an_hour(sums) == {"job": 5}


@pytest.mark.parametrize(
    ("used", "expected"),
    [
        (8, {"a": 1.5, "b": 0.5, UNATTRIBUTED: 2}),
        (2, {"a": 0.75, "b": 0.25, IDLE: 3}),
        (0, {"a": 0, "b": 0, IDLE: 4}),
    ],
)
def test_charges_of_an_earlier_moment_never_exceed_what_is_held_now(used, expected):
    _, earlier = rates((holding("a", CPU, CPU=4), holds("a", CPU=3), holds("b", CPU=1)))
    amounts, _ = rates((holding("a", CPU, CPU=used),))
    assert an_hour((amounts, within(earlier, amounts))) == expected


def busy_cluster(team=""):
    return rates(
        (holding("head", HEAD, CPU=1), holds("etl", tasks={"CPU": 1})),
        (holding("a", CPU, CPU=8), holds("etl", CPU=8)),
        (holding("b", GPU, CPU=4, GPU=1), holds("up", team="ml", app="chat", CPU=4, GPU=1)),
        (node("c", GPU, idle_s=5),),
        starting=[CPU],
        team=team,
    )


def test_rows_of_each_report():
    sums, unheld = busy_cluster(), {IDLE: 18, OVERHEAD: 4.5}
    assert an_hour(sums) == {"etl": 4.5, "up": 6} | unheld
    assert an_hour(sums, GroupBy.TEAM) == {"ml": 6, "(no team)": 4.5} | unheld
    assert an_hour(busy_cluster("data"), GroupBy.TEAM) == {"ml": 6, "data": 4.5} | unheld
    assert an_hour(sums, GroupBy.APP) == {"chat": 6, "(no Serve app)": 4.5} | unheld
    assert an_hour(sums, GroupBy.NODE_TYPE) == {"gpu": 6, "cpu": 4, "head": 0.5} | unheld
    assert an_hour(sums, GroupBy.CLUSTER) == {"prod": 10.5} | unheld


def test_idle_gpus_are_shared_among_those_who_use_gpus_and_the_head_among_all():
    sums, with_head = busy_cluster(), 33 / 32.5
    assert an_hour(sums, share_idle=True) == {"etl": 8.5 * with_head, "up": 24 * with_head}
    assert an_hour(sums, GroupBy.NODE_TYPE, share_idle=True) == {"gpu": 24, "cpu": 8, "head": 1}
    assert an_hour(sums, GroupBy.CLUSTER, share_idle=True) == {"prod": 33}


def test_actor_that_reserves_nothing_has_a_row_and_gets_the_node_that_it_keeps():
    sums = rates((holding("a", GPU), holds("hog")), (holding("b", CPU, CPU=2), holds("etl", CPU=2)))
    assert an_hour(sums) == {"hog": 0, "etl": 1, IDLE: 15}
    assert an_hour(sums, share_idle=True) == {"hog": 12, "etl": 4}


def test_small_task_on_a_node_type_does_not_pay_for_all_of_its_idle_workers():
    amounts, charges = rates((holding("a", GPU, CPU=1), holds("tiny", tasks={"CPU": 1})))
    month, big = rates((node("a", GPU, idle_s=5),), (holding("b", CPU, CPU=8), holds("x", CPU=8)))
    brief = {key: Charge().plus(each, 1e-5) for key, each in charges.items()}
    whole = month | {key: Amount().plus(each, 1e-5) for key, each in amounts.items()}
    rows = break_down(whole, big | brief, GroupBy.JOB, share_idle=True).rows
    assert {group.name: row.charge.money * 3600 for group, row in rows} == pytest.approx(
        {"x": 16, "tiny": 0}, abs=0.01
    )


def test_idle_cost_keeps_its_row_when_there_is_nobody_to_share_it():
    assert an_hour(rates((node("c", GPU, idle_s=5),)), share_idle=True) == {IDLE: 12}


def test_job_that_takes_the_name_of_a_special_row_stays_apart_from_it():
    rows = break_down(*rates((holding("a", CPU, CPU=4), holds(IDLE, CPU=4))), GroupBy.JOB).rows
    assert [group.kind for group, _ in rows] == [GroupKind.NAMED, GroupKind.IDLE]


def test_jobs_with_one_id_in_two_ray_clusters_stay_apart_and_submitted_ones_do_not():
    amounts, first = rates((holding("a", CPU, CPU=8), holds("02000000", CPU=2), holds("x", CPU=6)))
    assert an_hour((amounts, first)) == {"02000000": 1, "x": 3}
    both = {key: each.plus(each) for key, each in first.items() if not key.ray_cluster}
    for key, each in first.items():
        if key.ray_cluster:
            both |= {key: each, key._replace(ray_cluster="next"): each}
    assert an_hour(({key: each.plus(each) for key, each in amounts.items()}, both)) == {
        "x": 6,
        "02000000 (Ray cluster cluster)": 1,
        "02000000 (Ray cluster next)": 1,
    }


@pytest.mark.parametrize("seed", range(20))
def test_whatever_was_seen_the_ledger_takes_the_charges_and_the_rows_add_up(seed):
    chance = random.Random(seed)

    def some(kind):
        names = [name for name in ("CPU", "GPU", "memory") if name in kind.resources]
        picked = chance.sample(names, chance.randint(0, len(names)))
        return {x: kind.resources[x] / 10_000 * chance.choice([0.1, 1 / 3, 0.5, 1]) for x in picked}

    def seen(kind):
        jobs = chance.sample("abcde", chance.randint(0, 4))
        return [holds(job, tasks=some(kind), team=job * (job < "c"), **some(kind)) for job in jobs]

    kinds = [HEAD, *chance.choices([CPU, GPU], k=12)]
    sums = rates(*((holding(f"n{n}", x, **some(x)), *seen(x)) for n, x in enumerate(kinds)))
    period = Period(NOW, NOW + 1, sums[0], within(sums[1], sums[0]))
    sent = read_period(write_period(period), "period")
    for by in GroupBy:
        for share_idle in (False, True):
            rows = break_down(sent.amounts, sent.charges, by, share_idle=share_idle).rows
            assert all(row.charge.money >= 0 for _, row in rows)
            assert sum(x.charge.host_seconds for _, x in rows) == pytest.approx(len(kinds))
            bill = sum(each.price_per_hour for each in kinds)
            assert sum(row.charge.money for _, row in rows) * 3600 == pytest.approx(bill)
