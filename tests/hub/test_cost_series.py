"""A chart of costs agrees with the table below it, on a hub and in a cluster's own ledger."""

import functools
import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heliostat.api.telemetry.v1 import cost_pb2
from heliostat.api.telemetry.v1.cost_pb2 import GetCostRequest, GetCostSeriesRequest
from heliostat.cost.groups import GroupBy
from heliostat.cost.meter import Period
from heliostat.cost.steps import DAY_S, HOUR_S
from heliostat.errors import InvalidInputError
from heliostat.wire.times import seconds, timestamp
from heliostat_telemetry.cost_request import read_query, read_series_query
from heliostat_telemetry.cost_servicer import CostServicer
from heliostat_telemetry.hub.ledger import bounds, query_plan
from heliostat_telemetry.hub.selection import Selection
from tests.hub import rig
from tests.hub.ledger_rig import DAY_0, Hub, own_ledger, spending, step

approx = functools.partial(pytest.approx, abs=1e-7)
JOB, TEAM, APP, NODE_TYPE, CLUSTER, NAMESPACE = GroupBy
IDLE = "(idle)"
DAYS = 100


def request(start_s=None, end_s=None, **fields):
    times = [timestamp(None if each is None else DAY_0 + each) for each in (start_s, end_s)]
    return GetCostRequest(start_time=times[0], end_time=times[1], **fields)


class OfCluster:
    def __init__(self, ledger):
        self._servicer = CostServicer(ledger, disk=None)

    def table(self, query):
        return self._servicer._answer(read_query(query))

    def series(self, query, **fields):
        asked = read_series_query(GetCostSeriesRequest(query=query, **fields))
        return self._servicer._series(asked)


class OfHub:
    def __init__(self, hub, selection=None):
        self._ledger, self._selection = hub.ledger, selection or Selection()

    def table(self, query):
        return self._ledger.answer(query, self._selection)

    def series(self, query, **fields):
        asked = self._ledger.series(GetCostSeriesRequest(query=query, **fields), self._selection)
        while asked.read_more():
            pass
        return asked.answer()


def costs(answer):
    return {each.group.name: list(each.costs) for each in answer.series}


def edges(answer):
    return [(seconds(x.start_time) - DAY_0, seconds(x.end_time) - DAY_0) for x in answer.steps]


@pytest.fixture(scope="module")
def ledgers():
    """Clusters with gaps, idle spells and unknown jobs, in steps of every length."""
    hub, rng = Hub(), random.Random(0)
    hub.now_s = DAY_0 + DAYS * DAY_S
    for number in range(6):
        own, cluster = own_ledger(), hub.cluster(f"c{number}", f"n{number % 3}", "xy"[number % 2])
        own.describe_cluster(f"c{number}", "")
        for day in sorted(rng.uniform(since, DAYS - 0.1) for since in [number * 9, 97] * 15):
            owners = [
                (rng.choice(["", *"jklm"]), rng.choice(["", *"xyz"]), rng.choice(["", *"pq"]))
                for _ in range(rng.randrange(4))
            ]
            jobs = {each if each[0] else "": rng.random() for each in owners}
            sums = spending(jobs, idle=rng.random() * 9, head=0.1, node_type=rng.choice("abc"))
            start_s = DAY_0 + round(day * DAY_S)
            own.add([Period(start_s, start_s + 900, *sums)])
        hub.send(cluster, own)
        own.compact(hub.now_s)
    selections = (Selection(), Selection(frozenset({"n0", "n1"})), Selection(None, "c1"))
    return [OfCluster(own), *(OfHub(hub, each) for each in selections)]


moments = st.one_of(st.integers(-DAY_S, DAYS * DAY_S), st.integers(97 * DAY_S, 101 * DAY_S))


@settings(max_examples=150, deadline=None)
@given(
    source=st.integers(0, 3),
    stretch=st.lists(moments, min_size=2, max_size=2, unique=True).map(sorted),
    by=st.sampled_from(GroupBy),
    share_idle=st.booleans(),
    node_type=st.sampled_from(["", "", "a"]),
    most=st.sampled_from([1, 2, 20]),
    max_steps=st.sampled_from([1, 5, 20]),
)
def test_series_add_up_to_their_rows_and_steps_to_their_own_totals(
    ledgers, source, stretch, by, share_idle, node_type, most, max_steps
):
    ledger, by = ledgers[source], CLUSTER if by is NAMESPACE and not source else by
    asked = {"group_by": by, "share_idle": share_idle, "node_type": node_type}
    query = request(*stretch, **asked, max_groups=most)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(query_plan, "BATCH_ROWS", 500)
        patch.setattr(bounds, "LEAST_ROWS", 0)
        answer, table = ledger.series(query, max_steps=max_steps), ledger.table(query)
    rows = {each.name: each.cost for each in table.groups}
    if by is NODE_TYPE and (small := [x.name for x in table.groups[most:] if x.kind == 1]):
        rows["(smaller node types)"] = sum(map(rows.pop, small))
    else:
        assert [each.group for each in answer.series] == list(table.groups)
    assert {name: sum(each) for name, each in costs(answer).items()} == approx(rows)
    steps = edges(answer)
    assert len(steps) <= max_steps
    assert [steps[0][0], steps[-1][1]] == stretch
    assert all(one[1] == other[0] for one, other in itertools.pairwise(steps))
    is_shared_over_the_range = share_idle and by in (JOB, APP, *[TEAM] * (not source))
    for number, each in enumerate(steps):
        alone = ledger.table(request(*each, **asked))
        drawn = {name: costs[number] for name, costs in costs(answer).items()}
        assert sum(drawn.values()) == approx(alone.cost)
        assert min(drawn.values(), default=0) >= 0
        if not is_shared_over_the_range:
            found = {identity(row): row.cost for row in alone.groups}
            for series in answer.series:
                # The names of a hub's apps depend on which others are in the answer.
                if series.group.kind != 2 and not (by is APP and source in (1, 2)):
                    assert series.costs[number] == approx(found.get(identity(series.group), 0))


def identity(row):
    return row.name.split("/")[-1].split(" (c")[0], row.cluster.uid


@pytest.fixture(params=["cluster", "hub"])
def ledger_of(request):
    """Takes the sums of each hour in turn."""

    def made(*hours):
        hub, own = Hub(), own_ledger()
        for number, sums in enumerate(hours):
            own.add([Period(DAY_0 + number * HOUR_S, DAY_0 + (number + 1) * HOUR_S, *sums)])
        hub.send(hub.cluster("one"), own)
        return OfHub(hub) if request.param == "hub" else OfCluster(own)

    return made


def test_share_of_idle_cost_is_drawn_where_the_work_ran_as_far_as_it_fits(ledger_of):
    ledger = ledger_of(spending({"a": 6}, idle=1), spending({"b": 2}, idle=1), spending(idle=2))
    plain = ledger.series(request(group_by=JOB), max_steps=3)
    assert costs(plain) == {"a": approx([6, 0, 0]), "b": approx([0, 2, 0]), IDLE: approx([1, 1, 2])}
    shared = ledger.series(request(group_by=JOB, share_idle=True), max_steps=3)
    assert costs(shared) == {"a": approx([7, 0, 2]), "b": approx([0, 3, 0])}


def test_job_id_that_two_ray_clusters_used_has_a_series_for_each(ledger_of):
    def hour(ray_cluster, money):
        amounts, charges = spending({"02000000": money})
        return amounts, {x._replace(ray_cluster=ray_cluster): each for x, each in charges.items()}

    answer = ledger_of(hour("aa", 2), hour("bb", 1)).series(request(group_by=JOB), max_steps=2)
    assert costs(answer) == {
        "02000000 (Ray cluster aa)": approx([2, 0]),
        "02000000 (Ray cluster bb)": approx([0, 1]),
    }


def test_app_of_the_same_name_in_another_namespace_is_drawn_apart_and_named_as_in_the_table():
    hub = Hub()
    for hour, (namespace, money) in enumerate([("a", 3), ("b", 2), ("c", 1)]):
        sums = spending({("job", "", "chat"): money})
        hub.store(hub.cluster(namespace, namespace), step(sums, hour * HOUR_S))
    answer = OfHub(hub).series(request(group_by=APP, max_groups=1), table_groups=2)
    assert costs(answer) == {"a/chat": approx([3, 0, 0]), "(smaller apps)": approx([0, 2, 1])}
    assert answer.table == hub.ask(APP, max_groups=2)


@pytest.mark.parametrize(
    ("from_day", "days", "of_cluster_s", "of_hub_s"),
    [
        (99.5, 1 / 24, 60, HOUR_S),
        (99, 1, 1800, HOUR_S),
        (97, 0.5, HOUR_S, DAY_S / 2),
        (93, 7, 3 * HOUR_S, DAY_S),
        (70, 30, DAY_S / 2, DAY_S),
        (12, 88, 2 * DAY_S, 6 * DAY_S),
    ],
)
def test_steps_are_the_shortest_that_the_ledger_has(
    ledgers, from_day, days, of_cluster_s, of_hub_s
):
    query = request(from_day * DAY_S, (from_day + days) * DAY_S, group_by=TEAM)
    lengths = [max(to_s - from_s for from_s, to_s in edges(x.series(query))) for x in ledgers[:2]]
    assert lengths == [of_cluster_s, of_hub_s]


def test_empty_ledger_has_no_series_and_steps_are_limited(ledger_of):
    assert ledger_of().series(request(group_by=TEAM)) == cost_pb2.GetCostSeriesResponse()
    ages = request(-DAY_0, 7000 * 365 * DAY_S, group_by=JOB)
    for max_steps, most in ((1, 1), (10**9, 400)):
        answer = ledger_of(spending({"a": 6})).series(ages, max_steps=max_steps)
        assert most / 2 < len(answer.steps) <= most
        assert sum(costs(answer)["a"]) == approx(6)


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"query": {}}, "needs group_by"),
        ({"query": {"group_by": TEAM, "max_groups": 21}}, "from 0 to 20 "),
        ({"query": {"group_by": TEAM}, "max_steps": -1}, "max_steps"),
        ({"query": {"group_by": TEAM}, "table_groups": 20_001}, "table_groups"),
        ({"query": {"group_by": NAMESPACE}}, "only a hub"),
        ({"query": {"group_by": TEAM, "cluster": "prod"}}, "only a hub"),
    ],
)
async def test_bad_request_is_refused(fields, problem):
    with pytest.raises(InvalidInputError, match=problem):
        await CostServicer(own_ledger(), None).GetCostSeries(GetCostSeriesRequest(**fields), None)


@pytest.mark.virtual_time
async def test_hub_serves_the_chart_and_the_table_in_one_call(tmp_path):
    async with rig.running_hub(tmp_path) as hub:
        steps = [rig.step(rig.hour(2), 4, 1, team="x"), rig.step(rig.hour(1), 2, team="y")]
        await hub.report(rig.report(cost_steps=steps))
        answer = await hub.series(query={"group_by": TEAM}, table_groups=100)
        assert answer.table == await hub.cost(group_by=TEAM, max_groups=100)
    assert costs(answer) == {"x": approx([4, 0]), "y": approx([0, 2]), IDLE: approx([1, 0])}
