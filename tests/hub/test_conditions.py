"""Which clusters a hub lists, in what order, and what it says of each."""

import asyncio
import time

import pytest

from heliostat.api.autoscaler.v1 import plan_pb2
from heliostat.api.hub.v1 import hub_pb2
from heliostat.errors import InvalidInputError
from heliostat.model.write_status import NEVER_DRAINS
from heliostat.wire.times import seconds, timestamp
from heliostat_telemetry.hub import cluster_queries, listings
from heliostat_telemetry.hub.report_store import STUCK_AFTER_S
from heliostat_telemetry.hub.service import PRUNE_INTERVAL_S
from tests.hub.rig import (
    DAY_S,
    event,
    hour,
    info,
    models,
    report,
    running_hub,
    savings,
    status,
    step,
)

pytestmark = pytest.mark.virtual_time


@pytest.fixture
async def hub(tmp_path):
    async with running_hub(tmp_path) as client:
        yield client


def waiting(kind=plan_pb2.DEMAND_KIND_REQUEST, **fields):
    demand = {"kind": kind, "count": 5, "description": "{8 GPU}"}
    unmet = demand | {"reason": {"message": "no node type has a GPU"}}
    return status(demand=[demand], plan={"unmet": [unmet]}, **fields)


async def conditions(hub, **filters):
    return [
        (each.info.name, hub_pb2.ClusterCondition.Name(each.condition).rpartition("_")[2])
        for each in (await hub.clusters(**filters)).clusters
    ]


async def keep_reporting(hub, statuses, for_s):
    until_s = time.time() + for_s
    while True:
        for name, each in statuses.items():
            await hub.report(report(name, status=each))
        if time.time() > until_s:
            return
        await asyncio.sleep(30)


async def test_trouble_comes_first_and_then_the_most_expensive(hub):
    await hub.report(report("gone", status=status(100), goodbye=True))
    await hub.report(report("quiet", status=status(50)))
    statuses = {
        "cheap": status(1),
        "expensive": status(8),
        "blocked": waiting(per_hour=2),
        "broken": status(1, problem="the GCS is down"),
    }
    await keep_reporting(hub, statuses, STUCK_AFTER_S)

    assert await conditions(hub, include_ended=True) == [
        ("broken", "UNHEALTHY"),
        ("blocked", "STUCK"),
        ("quiet", "SILENT"),
        ("expensive", "HEALTHY"),
        ("cheap", "HEALTHY"),
        ("gone", "ENDED"),
    ]
    answer = await hub.clusters()
    broken, blocked, quiet, *_, last = answer.clusters
    assert last.info.name == "cheap"
    assert broken.problem == "the GCS is down"
    assert blocked.problem == "5 x {8 GPU} cannot start: no node type has a GPU"
    assert (blocked.pending, blocked.unmet) == (5, 5)
    assert quiet.condition_time == quiet.last_report_time
    assert seconds(broken.condition_time) == seconds(broken.first_report_time)
    assert [each.clusters for each in answer.counts] == [1, 1, 1, 2, 1]
    assert (answer.cost.per_hour, answer.cost.idle_share) == (12, 0.25)


async def test_a_cluster_says_why_heliostat_holds_back(hub):
    await hub.report(report("a", status=status(standing={"hold": {"message": "it is paused"}})))
    await hub.report(report("b", status=status(standing={"mode": "MODE_SCALE_UP_ONLY"})))
    await hub.report(report("c", status=status(standing={"mode": "MODE_ACTIVE"})))
    holds = [each.hold for each in (await hub.clusters()).clusters]
    assert holds == ["it is paused", NEVER_DRAINS.message, ""]


async def test_a_healthy_cluster_says_why_its_work_waits(hub):
    async def said(name):
        cluster = (await hub.cluster(name)).cluster
        return cluster.problem, cluster.waiting_reason

    why = "5 x {8 GPU} cannot start: no node type has a GPU"
    for name in ("blocked", "served", "quiet", "gone"):
        await hub.report(report(name, status=waiting()))
        assert await said(name) == ("", why)
    assert {condition for _, condition in await conditions(hub)} == {"HEALTHY"}
    await hub.report(report("gone", goodbye=True))
    await keep_reporting(hub, {"blocked": waiting(), "served": status()}, STUCK_AFTER_S)
    assert await said("blocked") == (why, "")
    assert await said("served") == await said("gone") == ("", "")
    assert (await said("quiet"))[1] == ""


async def test_only_work_that_waits_without_a_break_is_stuck(hub):
    def host(stall_s):
        stall = {"stall_time": timestamp(time.time() + stall_s)}
        return status(waiting=[{"node_type": "gpu", "hosts": 2, "detail": "no quota", **stall}])

    statuses = {
        "served-once": waiting(),
        "spare-only": waiting(plan_pb2.DEMAND_KIND_SPARE),
        "booting": host(DAY_S),
        "stalled": host(-1),
    }
    await keep_reporting(hub, statuses, STUCK_AFTER_S - 60)
    assert {condition for _, condition in await conditions(hub)} == {"HEALTHY"}
    await hub.report(report("served-once", status=status()))
    await keep_reporting(hub, statuses, 90)

    assert [name for name, condition in await conditions(hub) if condition == "STUCK"] == [
        "stalled"
    ]
    problem = (await hub.cluster("stalled")).cluster.problem
    assert problem == '2 hosts of node type "gpu" did not start: no quota'


async def test_work_that_moves_is_not_stuck(hub):
    def held(code, fits=False, **hosts):
        demand = {"kind": plan_pb2.DEMAND_KIND_REQUEST, "count": 5}
        unmet = demand | {"reason": {"code": code}, "fits_live_nodes": fits}
        node_types = [{"name": "cpu", "busy": 2, **hosts}]
        return status(demand=[demand], plan={"unmet": [unmet]}, node_types=node_types)

    def retried(each):
        each.backoffs.add(node_type="gpu", message="no capacity")
        each.node_types.add(name="gpu", starting=1)
        return each

    moving = {
        "capped": held("SPENDING_CAP", fits=True),
        "growing": held("UPSCALING_SPEED", starting=2),
        "short": held("SHORT_BACKLOG"),
        "retried-for-no-work": retried(held("TYPE_MAXIMUM", fits=True)),
    }
    stuck = {
        "capped-out": held("SPENDING_CAP"),
        "not-growing": held("UPSCALING_SPEED", starting=2, pending=2),
        "failing": held("BACKING_OFF", fits=True),
        "retried": retried(status(demand=waiting().demand)),
    }
    await keep_reporting(hub, moving | stuck, STUCK_AFTER_S)
    expected = dict.fromkeys(moving, "HEALTHY") | dict.fromkeys(stuck, "STUCK")
    assert dict(await conditions(hub)) == expected
    problem = (await hub.cluster("retried")).cluster.problem
    assert problem == 'launches of node type "gpu" fail: no capacity'


async def test_time_in_which_the_hub_was_down_makes_no_cluster_silent(tmp_path):
    async with running_hub(tmp_path) as hub:
        await hub.report(report("before", status=status()))
        await keep_reporting(hub, {"during": status()}, 150)
    await asyncio.sleep(DAY_S)
    async with running_hub(tmp_path) as hub:
        await asyncio.sleep(100)
        assert await conditions(hub) == [("before", "SILENT"), ("during", "HEALTHY")]
        await asyncio.sleep(50)
        assert await conditions(hub) == [("before", "SILENT"), ("during", "SILENT")]
        await hub.report(report("before", status=status()))
        assert await conditions(hub) == [("during", "SILENT"), ("before", "HEALTHY")]


async def test_costs_warn_of_the_silent_clusters_that_they_cover(hub):
    await hub.report(report("quiet", status=status(), cost_steps=[step(hour(), 1)]))
    await hub.report(report("gone", "speech", cost_steps=[step(hour(), 1)], goodbye=True))
    assert not (await hub.cost()).warnings
    await asyncio.sleep(150)

    assert (await hub.cost()).warnings == [
        "1 cluster stopped reporting without a goodbye, so any later cost is missing: vision/quiet"
    ]
    assert not (await hub.cost(namespace="speech")).warnings
    assert not (await hub.cost(end_time=timestamp(hour()))).warnings


async def test_a_repeated_goodbye_keeps_the_end_time_and_hides_no_successor(hub):
    old, new = info(uid="old-cluster"), info(uid="new-cluster")
    await hub.report(report(old, status=status(), goodbye=True))
    (ended,) = (await hub.clusters(include_ended=True)).clusters
    await asyncio.sleep(60)
    await hub.report(report(new, status=status()))
    await asyncio.sleep(1)
    await hub.report(report(old, goodbye=True))
    assert (await hub.cluster("old-cluster")).cluster == ended
    assert (await hub.cluster("train")).cluster.info == new


async def test_a_cluster_that_has_long_been_silent_is_listed_with_the_ended(hub, monkeypatch):
    monkeypatch.setattr(cluster_queries, "SILENT_LISTED_S", 300)
    await hub.report(report("quiet", status=status()))
    await keep_reporting(hub, {"alive": status()}, 300)
    assert await conditions(hub) == [("alive", "HEALTHY")]
    assert await conditions(hub, include_ended=True) == [("alive", "HEALTHY"), ("quiet", "SILENT")]


async def test_pages_miss_and_repeat_no_cluster_while_their_order_changes(hub):
    names = [f"c{number}" for number in range(12)]
    for number, name in enumerate(names):
        await hub.report(report(name, status=status(number % 3 * 1e-7), goodbye=number > 6))
    seen, token = [], ""
    while token or not seen:
        page = await hub.clusters(page_size=2, page_token=token, include_ended=True)
        seen += [each.info.name for each in page.clusters]
        token = page.next_page_token
        await hub.report(report(f"new-{len(seen)}", status=status(problem="it is new")))
        await hub.report(report(seen[-1], status=status(), goodbye=True))
        await hub.report(report("c0", status=status(problem="it has just failed")))
    assert sorted(seen) == sorted(names)
    assert seen[7:] == names[:6:-1]


async def test_a_page_token_is_for_the_same_filters_and_for_a_while(hub, monkeypatch):
    monkeypatch.setattr(listings, "MAX_KEYS", 5)
    for namespace in ("vision", "speech"):
        await hub.report(report("train", namespace))
    first, second, third = [(await hub.clusters(page_size=1)).next_page_token for _ in range(3)]
    for _ in range(2):
        assert len((await hub.clusters(page_token=second)).clusters) == 1
    for fields in ({"page_token": first}, {"page_token": third, "namespace": "vision"}):
        with pytest.raises(InvalidInputError, match="page_token is not one"):
            await hub.clusters(**fields)


async def test_upkeep_that_fails_is_a_warning_and_is_tried_again(hub, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(hub.service._reports._retention, "prune", lambda _: 1 / 0)
        await asyncio.sleep(PRUNE_INTERVAL_S + 1)
        assert "could not drop old events: ZeroDivision" in (await hub.clusters()).warnings[0]
    await asyncio.sleep(PRUNE_INTERVAL_S)
    assert not (await hub.clusters()).warnings


async def test_savings_are_the_largest_of_all_clusters_with_the_running_first(hub):
    await hub.report(report("gone", savings=savings(9000), goodbye=True))
    for number in range(110):
        await hub.report(report(f"c{number}", savings=savings(number + 1)))
    await hub.report(report("many", "speech", savings=savings(500, 400, 0.5)))

    answer = await hub.savings()
    assert [each.saving.per_month for each in answer.savings] == [500, 400, *range(110, 12, -1)]
    assert (answer.omitted, answer.clusters, answer.per_month) == (13, 111, 900.5 + 55 * 111)
    with_ended = await hub.savings(include_ended=True)
    assert (with_ended.savings, with_ended.per_month) == (answer.savings, answer.per_month)
    assert [each.saving.per_month for each in (await hub.savings(cluster="gone")).savings] == [9000]
    assert len((await hub.savings(namespace="speech")).savings) == 3


@pytest.mark.parametrize("page_size", [1, 2, 3, 100])
async def test_models_come_in_pages_across_clusters(hub, page_size):
    for name, deployments in {"a": "xyz", "b": "", "c": "x", "d": "xy"}.items():
        await hub.report(report(name, models=models(*deployments)))
    await hub.report(report("gone", models=models("x"), goodbye=True))
    seen, token = [], ""
    while token or not seen:
        page = await hub.models(page_size=page_size, page_token=token)
        seen += [each.cluster.name + each.record.model.deployment for each in page.models]
        token = page.next_page_token
    assert seen == ["dx", "dy", "cx", "ax", "ay", "az"]


async def test_an_ended_cluster_loses_its_details_and_keeps_its_name_and_cost(tmp_path):
    parts = {"status": status(), "savings": savings(5), "models": models("x")}
    async with running_hub(tmp_path, history_days=300 / DAY_S) as hub:
        costs = [step(hour(), 3)]
        await hub.report(report(**parts, events=[event("a")], cost_steps=costs, goodbye=True))
        await hub.report(report("alive", **parts))
        await hub.report(report("cost-nothing", **parts, events=[event("a")], goodbye=True))
        await keep_reporting(hub, {"alive": status()}, PRUNE_INTERVAL_S)

        old = await hub.cluster("train")
        assert [field.name for field, _ in old.ListFields()] == ["cluster"]
        assert (old.cluster.info.name, old.cluster.total_cost) == ("train", 3)
        assert not await hub.events()
        assert await conditions(hub, include_ended=True) == [
            ("alive", "HEALTHY"),
            ("train", "ENDED"),
        ]
        assert (await hub.cluster("alive")).savings == parts["savings"]
