"""What the hub answers about the costs of many clusters."""

import asyncio
import random
import threading

import pytest

from heliostat.api.telemetry.v1.cost_pb2 import GROUP_KIND_SMALLER, GetCostRequest
from heliostat.cost.groups import GroupBy
from heliostat.cost.meter import Period
from heliostat.cost.steps import DAY_S, HOUR_S
from heliostat.errors import InvalidInputError
from heliostat.wire.times import seconds
from heliostat_telemetry.cost_request import Query
from heliostat_telemetry.cost_servicer import CostServicer
from heliostat_telemetry.hub.ledger import bounds, query_plan, tally
from heliostat_telemetry.hub.ledger.cost_query import CostQuery
from heliostat_telemetry.hub.selection import Selection
from tests.hub import rig
from tests.hub.ledger_rig import DAY_0, Hub, own_ledger, own_rows, spending, step

approx = pytest.approx
IDLE, HEAD = "(idle)", "(head and starting nodes)"
JOB, TEAM, APP, NODE_TYPE, CLUSTER, NAMESPACE = GroupBy


@pytest.fixture
def hub():
    return Hub()


@pytest.fixture(scope="module")
def fleet():
    """Clusters that come and go over 100 days, with ledgers in the same steps as the hub's."""
    hub, ledgers, rng = Hub(), [], random.Random(0)
    hub.now_s = DAY_0 + 100 * DAY_S + 5000
    for number in range(12):
        own, cluster = own_ledger(), hub.cluster(f"c{number}", f"n{number % 3}", "xy"[number % 2])
        days = [rng.uniform(number * 4, 100 - number * 3) for _ in range(25)]
        for day in sorted([*days, *(rng.uniform(97, 100) for _ in range(number % 2 * 20))]):
            jobs = {(f"j{number}-{n}", rng.choice("xyz")): rng.random() for n in range(2)}
            sums = spending(jobs, idle=rng.random(), head=0.1, node_type=rng.choice("ab"))
            start_s = DAY_0 + round(day * DAY_S)
            own.add([Period(start_s, start_s + 300, *sums)])
        hub.send(cluster, own, hourly_from_s=DAY_0 + 50 * DAY_S)
        # It keeps minutes for 2 days and hours for 90.
        with pytest.MonkeyPatch.context() as patch:
            tiers = ((60, -DAY_S), (HOUR_S, 2 * DAY_S), (DAY_S, 1000 * DAY_S))
            patch.setattr("heliostat_telemetry.cost_store.TIERS", tiers)
            own.compact(hub.now_s)
        ledgers.append(own)
    hub.compact()
    return hub, ledgers


@pytest.mark.parametrize("seed", range(12))
def test_rows_are_the_sums_of_the_clusters_own_reports_for_any_range(fleet, seed, monkeypatch):
    monkeypatch.setattr(query_plan, "BATCH_ROWS", 500)
    (hub, ledgers), rng = fleet, random.Random(seed)
    days = [rng.uniform(-5, 50), rng.randrange(100), rng.uniform(50, 100), rng.uniform(98, 101)]
    stretch = sorted(each * DAY_S for each in rng.sample([*days, rng.uniform(98, 100)], 2))
    for by in (JOB, TEAM, NODE_TYPE):
        assert hub.rows(by, *stretch) == approx(own_rows(ledgers, by, *stretch))
    shared = own_rows(ledgers, JOB, *stretch, share_idle=True)
    assert hub.rows(JOB, *stretch, share_idle=True) == approx(shared)
    own = [each.sums(*(DAY_0 + edge for edge in stretch), "a") for each in ledgers]
    for by in (None, *GroupBy):
        answer = hub.ask(by, *stretch, node_type="a", share_idle=bool(by))
        assert answer.cost == approx(sum(x.money for each in own for x in each.amounts.values()))
        assert answer.prorated_cost == approx(sum(each.prorated_money for each in own))


@pytest.mark.parametrize("share_idle", [False, True])
@pytest.mark.parametrize("by", [JOB, APP, CLUSTER])
@pytest.mark.parametrize("node_type", ["", "a"])
def test_query_that_leaves_cheap_clusters_unread_gives_the_same_rows(
    hub, by, share_idle, node_type, monkeypatch
):
    monkeypatch.setattr(query_plan, "BATCH_ROWS", 120)
    rng = random.Random(0)
    for number in range(80):
        scale, app = 1.2**number, "chat" * (number % 9 == 0)
        owners = [(f"j{number}", "x", app), (f"k{number}",), ("(smaller jobs)",), ("",)]
        jobs = {each: scale * rng.random() for each in owners if rng.random() < 0.6}
        sums = spending(jobs, idle=scale, head=scale / 9, node_type=rng.choice("ab"))
        hub.store(hub.cluster(f"c{number}", f"n{number % 3}"), step(sums, number % 10 * HOUR_S))
    asked = Query(DAY_0 + 1000, DAY_0 + DAY_S, node_type, by, share_idle, most=3)
    answers, reads, read = [], [], query_plan.of_clusters
    monkeypatch.setattr(query_plan, "of_clusters", lambda *x: reads.append(x) or read(*x))
    for uses_rollups in (True, False):
        query = CostQuery(hub.database, asked, Selection(), uses_rollups=uses_rollups)
        while query.read_more():
            pass
        answers.append((query.answer(), len(reads)))
    (quick, some), (thorough, both) = answers
    assert some < both - some
    assert [x.name for x in quick.groups] == [x.name for x in thorough.groups]
    for one, other in zip([quick, *quick.groups], [thorough, *thorough.groups], strict=True):
        for field in one.DESCRIPTOR.fields:
            if field.type == field.TYPE_DOUBLE:
                assert getattr(one, field.name) == approx(getattr(other, field.name), abs=1e-6)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("by", "share_idle"), [(JOB, False), (JOB, True), (CLUSTER, True)])
def test_clusters_that_cost_much_only_at_other_times_or_in_small_jobs_are_not_read(
    hub, by, share_idle, seed, monkeypatch
):
    monkeypatch.setattr(query_plan, "BATCH_ROWS", 1)
    monkeypatch.setattr(bounds, "LEAST_ROWS", 0)
    rng = random.Random(seed)
    for number in range(30):
        cluster, count = hub.cluster(f"c{number}"), rng.choice([1, 20])
        hub.store(cluster, step(spending({"earlier": 1000 * rng.random()})))
        for hour in (2, 3):
            jobs = {f"j{number}-{n}": rng.random() / count for n in range(count)} | {"": 0.1}
            sums = spending(jobs, idle=rng.random() ** 4, head=0.1, node_type=rng.choice("ab"))
            hub.store(cluster, step(sums, hour * HOUR_S))
    asked = {"start_s": HOUR_S, "end_s": 3.5 * HOUR_S, "share_idle": share_idle}
    every, read, add = list(hub.rows(by, **asked).items()), [], tally.Tally.add
    monkeypatch.setattr(tally.Tally, "add", lambda *x: read.append(x) or add(*x))
    largest = list(hub.rows(by, **asked, max_groups=3).items())
    assert dict(largest[:3]) == approx(dict(every[:3]))
    assert len(read) < 10


def test_range_that_cuts_a_day_has_the_clusters_that_ran_in_it(hub):
    hub.now_s += 10 * DAY_S
    for name, hours in (("night", (1, 3)), ("noon", (11, 15)), ("evening", (20, 22))):
        day = step(spending({("job", name): 8}), *(each * HOUR_S for each in hours), DAY_S)
        hub.store(hub.cluster(name), day)
    assert hub.rows(TEAM, 12 * HOUR_S) == approx({"noon": 6, "evening": 8})
    assert hub.ask(TEAM, 12 * HOUR_S).prorated_cost == approx(6)


def test_idle_cost_goes_to_those_who_used_the_cluster_or_else_to_its_team(hub):
    used = spending({("a", "x", "chat"): 3, ("b", "y"): 1}, idle=6, head=2)
    hub.store(hub.cluster("used", "ml", "x"), step(used))
    hub.store(hub.cluster("tidy", "ml", "z"), step(spending({("c", "z"): 5})))
    hub.store(hub.cluster("empty", "ml", "w"), step(spending(idle=7, head=1)))
    assert hub.rows(TEAM) == approx({"x": 3, "y": 1, "z": 5, IDLE: 13, HEAD: 3})
    unused = {IDLE: 7, HEAD: 1}
    assert {by: hub.rows(by, share_idle=True) for by in GroupBy} == {
        TEAM: approx({"x": 9, "y": 3, "z": 5, "w": 8}),
        JOB: approx({"a": 9, "b": 3, "c": 5} | unused),
        APP: approx({"chat": 9, "(no Serve app)": 8} | unused),
        NODE_TYPE: approx({"gpu": 22, "head": 3}),
        CLUSTER: approx({"used": 12, "tidy": 5, "empty": 8}),
        NAMESPACE: approx({"ml": 25}),
    }
    assert hub.rows(TEAM, cluster="empty", share_idle=True) == approx({"w": 8})
    assert hub.ledger.team_namespaces(DAY_0 + 5) == {team: {"ml"} for team in "wxyz"}
    assert hub.ledger.team_namespaces(DAY_0 + DAY_S) == {}


def test_row_of_a_cluster_or_a_namespace_is_all_that_it_cost(hub):
    hub.store(hub.cluster("a", "one"), step(spending({("job", "x"): 4}, idle=2, head=1)))
    hub.store(hub.cluster("b", "one"), step(spending({}, idle=8, head=1)))
    hub.store(hub.cluster("c", "two"), step(spending({("job", "x"): 16})))
    assert hub.rows(CLUSTER) == approx({"a": 7, "b": 9, "c": 16})
    assert hub.rows(NAMESPACE) == approx({"one": 16, "two": 16})


def test_rows_of_the_same_name_stay_apart_and_say_where_they_are(hub):
    places = [("train", "a", "11111111-x"), ("train", "a", "22222222-x"), ("train", "b", "3")]
    for cost, (name, namespace, uid) in enumerate([*places, ("other", "a", "4")], 1):
        sums = spending({("02000000", "", "chat"): cost})
        hub.store(hub.cluster(name, namespace, uid=uid), step(sums))
    assert hub.rows(CLUSTER) == {
        "a/train (11111111)": 1,
        "a/train (22222222)": 2,
        "b/train": 3,
        "other": 4,
    }
    assert hub.rows(JOB) == {
        "a/02000000 (train, 11111111)": 1,
        "a/02000000 (train, 22222222)": 2,
        "b/02000000": 3,
        "a/02000000 (other)": 4,
    }
    assert hub.rows(APP) == {"a/chat": 7, "b/chat": 3}
    for by in (JOB, CLUSTER):
        assert [each.cluster.uid[0] for each in hub.ask(by).groups] == list("4321")


def test_name_that_imitates_another_row_does_not_take_its_place(hub):
    names = [("x", "a"), ("x", "b"), ("a/x", ""), (IDLE, ""), ("a/x #2", "")]
    for number, (name, namespace) in enumerate(names):
        sums = spending({("job", "", name): 1}, idle=1)
        hub.store(hub.cluster(f"c{number}", namespace), step(sums))
    rows = hub.rows(APP)
    assert (len(rows), rows[IDLE]) == (6, 5)


@pytest.mark.parametrize("by", [JOB, TEAM, APP, CLUSTER, NAMESPACE])
def test_only_the_most_expensive_have_rows(hub, by, monkeypatch):
    monkeypatch.setattr(query_plan, "BATCH_ROWS", 100)
    monkeypatch.setattr(tally, "MAX_GROUPS", 3)
    for cost in (4, 9, 1, 2, 3, 5, 6, 7, 10, 8):
        name = f"n{cost}"
        hub.store(hub.cluster(name, name), step(spending({(name, name, name): cost})))
    *named, rest = hub.ask(by, max_groups=2).groups
    assert [(each.name, each.cost) for each in named] == [("n10", 10), ("n9", 9)]
    assert (rest.kind, rest.cost) == (GROUP_KIND_SMALLER, 36)


@pytest.mark.parametrize("by", [None, *GroupBy])
@pytest.mark.parametrize("cluster", ["", "train", "secret"])
def test_limited_reader_gets_the_answer_of_a_hub_that_has_nothing_else(by, cluster):
    alone, shared, sums = Hub(), Hub(), spending({("job", "x", "chat"): 2}, idle=1, head=1)
    for name in ("train", "secret"):
        hidden = [step(sums, hour * HOUR_S) for hour in (0, 3, 9)]
        shared.store(shared.cluster(name, "hidden", "x"), *hidden, currency="USD")
    for hub in (alone, shared):
        hub.store(hub.cluster("train", "open", "x"), step(sums, 2 * HOUR_S), step(sums, 4 * HOUR_S))
    for share_idle in {False, bool(by)}:
        options = {"cluster": cluster, "share_idle": share_idle}
        assert shared.ask(by, namespaces={"open"}, **options) == alone.ask(by, **options)


def test_gaps_are_those_within_the_life_of_one_selected_cluster(hub):
    one = hub.cluster("prod")
    hub.store(one, step(spending(head=1), HOUR_S))
    hub.store(one, step(spending(head=1), 4 * HOUR_S), ledger_id="after the head was replaced")
    (gap,) = hub.ask(None, 0, DAY_S, cluster="prod").gaps
    assert [seconds(x) - DAY_0 for x in (gap.start_time, gap.end_time)] == [2 * HOUR_S, 4 * HOUR_S]
    assert not hub.ask(None, 0, DAY_S).gaps
    hub.store(hub.cluster("prod", uid="made again"), step(spending(head=1), 9 * HOUR_S))
    assert not hub.ask(None, 0, DAY_S, cluster="prod").gaps
    assert hub.ask(None, 0, 6 * HOUR_S, cluster="prod").unrecorded.seconds == 2 * HOUR_S


@pytest.mark.parametrize("by", [TEAM, JOB])
def test_sum_of_dollars_and_an_unknown_currency_gets_a_warning(hub, by):
    for hour in (0, 4):
        hub.store(hub.cluster(f"own-{hour}"), step(spending({"a": 1}), hour * HOUR_S))
    hub.store(hub.cluster("estimated"), step(spending(head=1), 2 * HOUR_S), currency="USD")
    mixed, dollars = hub.ask(by), hub.ask(by, HOUR_S, 4 * HOUR_S)
    assert (mixed.currency, "one currency" in mixed.warnings[0]) == ("", True)
    assert (dollars.currency, list(dollars.warnings)) == ("USD", [])


@pytest.mark.parametrize("by", [TEAM, JOB])
def test_rows_add_up_while_reports_arrive_between_a_query_s_batches(hub, by, monkeypatch):
    monkeypatch.setattr(query_plan, "BATCH_ROWS", 1)
    clusters = [hub.cluster(f"c{n}", f"n{n}") for n in range(5)]
    query, minutes = hub.ledger.query(GetCostRequest(group_by=by), Selection()), 0
    while not minutes or query.read_more():
        minutes += 1
        for each in clusters:
            hub.store(each, step(spending({("a", "x"): minutes}, idle=1), 0, minutes * 60))
    answer = query.answer()
    assert minutes > 5
    assert sum(each.cost for each in answer.groups) == approx(answer.cost)


@pytest.mark.parametrize(
    "fields", [{"namespace": "ml"}, {"cluster": "prod"}, {"group_by": NAMESPACE}], ids=str
)
async def test_cluster_s_own_ledger_refuses_what_only_a_hub_can_answer(fields):
    with pytest.raises(InvalidInputError, match="only a hub can"):
        await CostServicer(own_ledger(), disk=None).GetCost(GetCostRequest(**fields), None)


async def test_hub_stores_a_report_in_the_middle_of_a_long_query(tmp_path, monkeypatch):
    monkeypatch.setattr(query_plan, "BATCH_ROWS", 1)
    has_begun, is_stored, read_more = threading.Event(), threading.Event(), CostQuery.read_more

    def goes_on_until_the_report_is_stored(query):
        has_begun.set()
        return read_more(query) or not is_stored.is_set()

    monkeypatch.setattr(CostQuery, "read_more", goes_on_until_the_report_is_stored)
    async with rig.running_hub(tmp_path) as hub:
        for name in "abc":
            await hub.report(rig.report(name, cost_steps=[rig.step(rig.hour(), 2)]))
        asking = asyncio.create_task(hub.cost(group_by=CLUSTER))
        try:
            assert await asyncio.to_thread(has_begun.wait, 30)
            await asyncio.wait_for(hub.report(rig.report("late")), 30)
        finally:
            is_stored.set()
        assert {each.name: each.cost for each in (await asking).groups} == dict.fromkeys("abc", 2)
