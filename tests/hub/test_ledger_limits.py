"""The hub's costs take bounded space, and a cluster that sends nonsense harms no other."""

import math

import pytest

from heliostat.cost.groups import GroupBy
from heliostat.cost.steps import DAY_S, HOUR_S, MAX_PER_HOUR, MAX_ROWS
from heliostat.errors import InvalidInputError, LimitExceededError
from heliostat.wire.cost import write_range, write_step
from heliostat_telemetry.hub.ledger import name_limits, rollups, store
from tests.hub.ledger_rig import DAY_0, Hub, spending, step

approx = pytest.approx
TABLES = ("costs", "charges", "team_costs", "covered", "steps", "ledgers", "cost_names")


@pytest.fixture
def hub():
    return Hub()


def count(hub, *tables):
    return sum(hub.database.execute(f"SELECT count(*) FROM {x}").fetchone()[0] for x in tables)


def test_hours_become_days_a_few_at_a_time_and_days_go_after_three_years(hub, monkeypatch):
    monkeypatch.setattr(store, "_ROWS_PER_COMPACTION", 100)
    hours = [step(spending({("a", "x", "chat"): 1}), n * HOUR_S) for n in range(24)]
    for name in "abcd":
        hub.store(hub.cluster(name), *hours)
    hub.now_s += DAY_S + 1
    hub.compact()
    assert count(hub, "steps") == 4 * 24
    hub.now_s += DAY_S
    assert hub.ledger.compact(hub.now_s)
    assert 4 < count(hub, "steps") < 4 * 24
    hub.now_s = DAY_0 + store.DAYS_KEPT_S
    hub.compact()
    assert (count(hub, "steps"), hub.rows(GroupBy.TEAM)) == (4, {"x": 96})
    hub.now_s += rollups.BLOCK_S
    hub.compact()
    assert (count(hub, *TABLES), hub.ask().HasField("range")) == (0, False)


def test_cluster_that_outlives_the_retention_keeps_its_newer_days(hub):
    hub.now_s += store.DAYS_KEPT_S - DAY_S
    days = [step(spending({"a": 1}), n * DAY_S, step_s=DAY_S) for n in range(80)]
    hub.store(cluster := hub.cluster("old"), *days)
    hub.now_s += rollups.BLOCK_S
    hub.compact()
    hub.store(cluster, *days)
    kept = 80 - (-DAY_0 % rollups.BLOCK_S) // DAY_S
    assert kept < 80
    assert hub.ask().cost == hub.ask(cluster="old").cost == kept
    assert not hub.ask(cluster="old").gaps


def changed(**fields):
    message = write_step(step(spending({"a": 1})))
    for name, value in fields.items():
        if name == "range":
            message.range.CopyFrom(write_range(*(DAY_0 + each for each in value)))
        elif name == "covered":
            del message.covered[:]
            message.covered.extend(write_range(DAY_0 + a, DAY_0 + b) for a, b in value)
        else:
            setattr((message.entries if name == "cost" else message.charges)[0], name, value)
    return message


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (changed(cost=math.nan), "must be from 0"),
        (changed(cost=math.inf), "must be from 0"),
        (changed(cost=-1), "must be from 0"),
        (changed(cost=1e15), "an hour in money"),
        (changed(cpu_hours=1e11), "an hour in money"),
        (changed(sampled_cost=math.nan), "must be from 0"),
        (changed(cost=0.5), "more than their entry"),
        (changed(range=(0, 0)), "whole UTC hour"),
        (changed(range=(0, 60)), "whole UTC hour"),
        (changed(range=(1, 3601)), "whole UTC hour"),
        (changed(range=(3600, 3600 + DAY_S)), "whole UTC hour"),
        (changed(covered=[]), "from 1 to 1,000"),
        (changed(covered=[(n, n + 0.5) for n in range(1001)]), "from 1 to 1,000"),
        (changed(covered=[(5, 5)]), "run forwards"),
        (changed(covered=[(0, 3601)]), "within its range"),
        (changed(covered=[(0, 20), (10, 30)]), "without overlaps"),
        (write_step(step(spending(head=1), 2 * DAY_S)), "25.0 hours into the future"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_step_is_refused_with_its_cause_and_nothing_is_stored(hub, message, cause):
    with pytest.raises(InvalidInputError, match=cause):
        hub.store(hub.cluster("bad"), step(spending(head=1), HOUR_S), message)
    assert count(hub, *TABLES) == 0


def test_largest_amount_leaves_no_trace_once_it_is_replaced(hub):
    for name, namespace in (("neighbour", "ml"), ("stranger", "other")):
        hub.store(hub.cluster(name, namespace), step(spending({("a", namespace): 0.1})))
    bad = hub.cluster("bad", "ml")
    for _ in range(20):
        hub.store(bad, step(spending({("a", "ml"): MAX_PER_HOUR / 2, ("b", "ghost"): 0.3})))
        hub.store(bad, step(spending()))
    assert hub.ask(namespaces={"other"}).cost == hub.ask(cluster="neighbour").cost == 0.1
    rows = {each.name: each.cost for each in hub.ask(GroupBy.TEAM).groups}
    assert rows == {"ml": approx(0.1, abs=1e-6), "other": 0.1}


@pytest.mark.parametrize("by", [GroupBy.TEAM, GroupBy.APP, GroupBy.NODE_TYPE])
def test_endless_names_keep_their_money_and_take_no_room_from_others(hub, by, monkeypatch):
    for kind in name_limits.LIMITS:
        monkeypatch.setitem(name_limits.LIMITS, kind, name_limits.Limit(5, 12))

    def send(cluster, name, hour):
        team, app, node_type = (
            name if by is each else "usual"
            for each in (GroupBy.TEAM, GroupBy.APP, GroupBy.NODE_TYPE)
        )
        sums = spending({("job", team, app): 1}, node_type=node_type)
        hub.store(cluster, step(sums, hour * HOUR_S))

    def flood(name):
        cluster = hub.cluster(name, "ml")
        for hour in range(20):
            send(cluster, f"{name}-{hour}", hour)

    flood("bad")
    send(neighbour := hub.cluster("neighbour", "ml"), "neighbour's", 0)
    for number in range(4):
        flood(f"bad{number}")
    send(neighbour, "neighbour's", 1)
    send(hub.cluster("stranger", "other"), "stranger's", 0)
    rows = hub.rows(by)
    assert (rows["neighbour's"], rows["stranger's"], sum(rows.values())) == (2, 1, 103)
    column = by.name.lower()
    query = f"SELECT count(DISTINCT {column}) FROM charges WHERE key < 0"
    assert hub.database.execute(query).fetchone() == (12 + 2,)
    assert hub.rows(by, cluster="bad3") == {f"bad3-{hour}": 1 for hour in range(20)}


def test_node_type_keeps_its_costs_after_generated_names_have_filled_the_rollups(hub, monkeypatch):
    monkeypatch.setitem(name_limits.LIMITS, "node_type", name_limits.Limit(5, 12))
    for n in range(15):
        sums = spending({("job", "x"): 1}, node_type=f"workers-{n}")
        hub.store(hub.cluster(f"job{n}"), step(sums))
    big = hub.cluster("big")
    for cost, end_s in ((20, 1800), (40, HOUR_S)):
        hub.store(big, step(spending({("job", "x"): cost}, node_type="h100"), 0, end_s))
    for _ in range(2):
        assert [each.node_type for each in hub.ask(cluster="big").entries] == ["h100"]
        for cluster in ("", "big"):
            assert hub.rows(GroupBy.NODE_TYPE, cluster=cluster)["h100"] == 40
            for by in (None, *GroupBy):
                assert hub.ask(by, cluster=cluster, node_type="h100").cost == 40
        assert hub.rows(GroupBy.TEAM) == {"x": 55}
        assert {x.node_type: x.cost for x in hub.ask().entries}["(other node types)"] == 43
        hub.now_s += 10 * DAY_S
        hub.compact()


def test_name_that_gets_into_the_rollups_later_takes_its_money_along(hub, monkeypatch):
    monkeypatch.setitem(name_limits.LIMITS, "team", name_limits.Limit(1, 12))
    first = hub.cluster("first")
    hub.store(first, step(spending({("job", "x"): 1})))
    hub.store(first, step(spending({("job", "y"): 2}), HOUR_S, HOUR_S + 60))
    hub.store(hub.cluster("second"), step(spending({("job", "y"): 8})))
    assert hub.rows(GroupBy.TEAM) == {"x": 1, "y": 8, "(smaller teams)": 2}
    hub.store(first, step(spending({("job", "y"): 4}), HOUR_S))
    assert hub.rows(GroupBy.TEAM) == {"x": 1, "y": 12}


def test_currency_that_never_stops_changing_makes_few_pools(hub):
    cluster = hub.cluster("bad", team="x")
    for minute in range(1, 40):
        hub.store(cluster, step(spending(head=minute), 0, minute * 60), currency=f"C{minute}")
    assert count(hub, "pools") == name_limits.LIMITS["pool"].cluster + 1
    assert hub.rows(GroupBy.TEAM, share_idle=True) == approx({"x": 39})


def test_endless_jobs_lose_their_names_and_their_teams_stay_exact(hub):
    jobs = {(f"job-{n}", "xy"[n % 2]): 1 for n in range(3000)} | {("train", "z"): 50}
    hub.store(hub.cluster("busy"), step(spending(jobs)))
    assert count(hub, "charges") <= MAX_ROWS + 3 * len(rollups.STEPS_S)
    assert hub.rows(GroupBy.TEAM) == {"x": 1500, "y": 1500, "z": 50}
    assert hub.rows(GroupBy.JOB)["train"] == 50


def test_cluster_with_many_rows_names_fewer_jobs_and_is_not_refused(hub, monkeypatch):
    monkeypatch.setattr(store, "MAX_CLUSTER_ROWS", 1000)
    monkeypatch.setattr(store, "CROWDED_STEP_ROWS", 10)
    cluster = hub.cluster("busy")
    for hour in range(0, 24 * 30, 6):
        hub.now_s = DAY_0 + (hour + 1) * HOUR_S
        hub.store(cluster, step(spending({f"{hour}-{n}": 1 for n in range(20)}), hour * HOUR_S))
        hub.compact()
    assert hub.ask(GroupBy.JOB).cost == 120 * 20


def test_endless_ledger_ids_keep_their_money_in_few_steps_and_are_then_refused(hub, monkeypatch):
    monkeypatch.setattr(store, "MAX_OTHERS_DAY_ROWS", 200)
    monkeypatch.setattr(store, "MAX_CLUSTER_ROWS", 3000)
    bad = hub.cluster("bad")

    def flood(seconds):
        for n in seconds:
            hub.store(bad, *[step(spending(head=1), n, n + 1)] * 2, ledger_id=str(n))

    flood(range(40))
    assert (hub.ask().cost, count(hub, "steps")) == (40, 5)
    with pytest.raises(LimitExceededError, match="3,000 rows"):
        flood(range(40, 80))
    hub.store(hub.cluster("neighbour"), step(spending(head=1)))
    assert hub.ask(cluster="neighbour").cost == 1
