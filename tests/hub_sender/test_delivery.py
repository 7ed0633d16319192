"""The hub ends up with each moment and each event once, whatever happens on the way."""

import asyncio
import itertools
import shutil
import time

import pytest

from heliostat.api.telemetry.v1 import cost_pb2, telemetry_pb2
from heliostat.errors import InvalidInputError, LimitExceededError, UnavailableError
from heliostat_telemetry.database_thread import DatabaseThread
from heliostat_telemetry.event_store import Retention
from heliostat_telemetry.hub_sender import delivery
from heliostat_telemetry.hub_sender.link import HubLink
from tests.hub import rig as hub_rig
from tests.hub.rig import DAY_S, HOUR_S, hour
from tests.hub_sender.rig import INTERVAL_S, Site, condition, event_ids, settle, total

pytestmark = pytest.mark.virtual_time


@pytest.fixture
def few_health_checks(monkeypatch):
    """One for each second of a day would be most of the test's work."""
    monkeypatch.setattr("heliostat.rpc.server.HEALTH_INTERVAL_S", 600)


async def test_status_costs_events_savings_and_models_reach_the_hub(site):
    site.models = list(hub_rig.models("chat-7b").records)
    async with site.hub() as hub, site.sender() as sender:
        sender.savings = hub_rig.savings(70)
        await sender.work(45, events=["a", "b"])
        await settle()
        found = await hub.cluster("train")
        assert (found.cluster.info, found.status) == (sender.cluster, sender.status)
        assert (found.savings, list(found.models)) == (sender.savings, site.models)
        assert (await total(hub), await event_ids(hub)) == (45, ["a", "b"])
        reporting = await sender.push()
        assert (reporting.address, reporting.problem) == (site.address, "")
        assert time.time() - reporting.last_report_time.seconds < 1.2 * INTERVAL_S


async def test_what_has_not_changed_is_not_sent_again(site, wire):
    site.models = list(hub_rig.models("chat-7b").records)
    async with site.hub(), site.sender() as sender:
        await sender.work(10, events=["a"])
        await settle()
        wire.sent.clear()
        await settle(10)
        assert 9 <= len(wire.sent) <= 11
        assert len({round(b - a, 2) for (a, _), (b, _) in itertools.pairwise(wire.sent)}) > 3
        for _, each in wire.sent:
            fields = {field.name for field, _ in each.ListFields()}
            assert not fields & {"events", "cost_steps", "savings", "models"}
        sender.savings = hub_rig.savings(5)
        await settle(4)
        assert sum(each.HasField("savings") for _, each in wire.sent) == 1


async def test_day_of_outage_loses_nothing_and_is_caught_up_in_bounded_reports(
    site, wire, few_health_checks
):
    async with site.sender() as sender:
        async with site.hub():
            await sender.work(60, events=["before"])
            await settle()
        wire.sent.clear()
        names = [f"{n:05}" for n in range(24 * 150)]
        for n in range(24):
            await sender.work(HOUR_S, f"job-{n}", names[n * 150 : (n + 1) * 150])
        assert "cannot reach the hub" in (await sender.push()).problem
        assert len(wire.sent) < 1.05 * DAY_S / INTERVAL_S
        async with site.hub() as hub:
            await settle(3)
            assert await total(hub) == DAY_S + 60
            assert await event_ids(hub) == [*names, "before"]
            jobs = (await hub.cost(group_by=cost_pb2.GROUP_BY_JOB)).groups
            assert [x.cost for x in jobs if "job-" in x.name] == [pytest.approx(HOUR_S)] * 24
            assert (await condition(hub), (await sender.push()).problem) == ("HEALTHY", "")
    assert max(each.ByteSize() for _, each in wire.sent) < 600 * 2**10


def test_senders_spread_over_an_interval_in_an_outage(tmp_path):
    link = HubLink(Site(tmp_path).connection)
    arrivals = []
    for _ in range(1000):
        times = itertools.accumulate(link.pause_s(failures=n) for n in itertools.count(1))
        arrivals.append(int(next(each for each in times if each > 300) - 300))
    assert max(map(arrivals.count, arrivals)) < 100
    assert max(arrivals) < 2 * INTERVAL_S


async def test_cluster_that_joins_late_sends_its_whole_ledger(site, wire):
    async with site.sender() as sender:
        for ago in range(1, 24 * 120, 12):
            await sender.meter(hour(ago), hour(ago) + 10)
        async with site.hub() as hub:
            await settle(3)
            assert await total(hub) == 2400
    assert max(len(each.cost_steps) for _, each in wire.sent) == 100


@pytest.mark.parametrize("restarts", [False, True])
async def test_time_that_arrives_behind_the_cursor_is_sent(site, wire, restarts):
    async with site.hub() as hub:
        async with site.sender() as sender:
            for ago in (9, 5, 4, 1):
                await sender.meter(hour(ago), hour(ago) + 100)
            await settle()
            wire.sent.clear()
            await sender.meter(hour(9) + 500, hour(9) + 520)
            await sender.meter(hour(7), hour(7) + 3)
            if not restarts:
                await settle()
        if restarts:
            assert await total(hub) == 400
            async with site.sender():
                await settle()
        assert await total(hub) == 423
    assert sum(len(each.cost_steps) for _, each in wire.sent) == 2


@pytest.mark.parametrize("sender_restarts", [False, True])
async def test_hub_that_is_restored_from_an_older_copy_is_filled_again(site, sender_restarts):
    async def report_more_than_the_copy_has(sender):
        async with site.hub():
            await sender.meter(hour(3), hour(3) + 50)
            await sender.work(20, events=["a"])
            await settle()
        shutil.copytree(site.folder / "hub", site.folder / "copy")
        async with site.hub():
            sender.savings = hub_rig.savings(9)
            await sender.meter(hour(5), hour(5) + 7)
            await sender.work(100, events=["b"])
            sender.become(hub_rig.info(uid="the-second-cluster"))
            await sender.push()
            await sender.work(30, events=["c"])
            await settle(3)

    async def check(sender):
        sender.savings = hub_rig.savings(9)
        async with site.hub("copy") as hub:
            await sender.work(5, events=["d"])
            await settle(4)
            assert (await total(hub), await event_ids(hub)) == (212, ["a", "b", "c", "d"])
            assert await event_ids(hub, cluster="the-second-cluster") == ["c", "d"]
            assert (await hub.cluster("the-second-cluster")).savings.per_month == 9
            assert await condition(hub, hub_rig.info().uid) == "ENDED"

    async with site.sender() as sender:
        await report_more_than_the_copy_has(sender)
        if not sender_restarts:
            await check(sender)
    if sender_restarts:
        async with site.sender(sender.cluster) as sender:
            await check(sender)


async def test_sender_killed_between_any_two_steps_loses_and_doubles_nothing(tmp_path, monkeypatch):
    """A step is a call to the hub or a piece of work on the disk. The second cluster is new."""
    steps_left = 0

    def fatal(function, is_senders):
        async def step(owner, *arguments):
            nonlocal steps_left
            if not is_senders(owner):
                return await function(owner, *arguments)
            if steps_left > 0:
                result = await function(owner, *arguments)
                if steps_left := steps_left - 1:
                    return result
            return await asyncio.Event().wait()

        return step

    is_senders = lambda disk: "reports to the hub" in disk._name  # noqa: E731
    monkeypatch.setattr(DatabaseThread, "run", fatal(DatabaseThread.run, is_senders))
    monkeypatch.setattr(HubLink, "report", fatal(HubLink.report, bool))
    monkeypatch.setattr("heliostat_telemetry.hub_sender.backlog.MAX_BATCH", 2)
    second = hub_rig.info(uid="the-second-cluster")
    for limit in itertools.count(1):
        (folder := tmp_path / str(limit)).mkdir()
        site, steps_left = Site(folder), limit
        async with site.hub() as hub:
            async with site.sender() as sender:
                await sender.work(3, events="abc")
                sender.become(second)
                await sender.push()
                await sender.work(3, events="de")
            was_killed, steps_left = steps_left <= 0, 10**6
            async with site.sender(second) as sender:
                await sender.work(3, events="f")
                sender.terminate()
            assert (await total(hub), await event_ids(hub)) == (9, list("abcdef")), limit
            listed = (await hub.clusters()).clusters
            assert not listed, limit
        if not was_killed:
            break
    assert limit > 20


@pytest.mark.parametrize("restarts", [False, True])
async def test_events_that_were_pruned_before_they_were_sent_become_one_gap(site, restarts):
    few = Retention(max_events=5)
    async with site.sender(retention=few) as sender:
        async with site.hub():
            await sender.record("first")
            await settle()
        await sender.record(*range(10, 22))
        if not restarts:
            async with site.hub():
                await settle()
    async with site.hub() as hub, site.sender(retention=few):
        await settle()
        (gap,) = await hub.events(kind=telemetry_pb2.EVENT_KIND_GAP)
        assert gap.count == 7
        assert set(await event_ids(hub)) == {gap.id, "first", *map(str, range(17, 22))}


async def test_history_that_age_has_emptied_shows_a_gap_only_if_something_was_unsent(
    site, few_health_checks
):
    async with site.sender(retention=Retention(max_age_s=300)) as sender:
        async with site.hub() as hub:
            await sender.record("a")
            await asyncio.sleep(1000)
            await sender.record("b")
            await settle()
            assert await event_ids(hub) == ["a", "b"]
        await sender.record("c", "d")
        await asyncio.sleep(1000)
        async with site.hub() as hub:
            await settle()
            await sender.record("e")
            await settle()
            (gap,) = await hub.events(kind=telemetry_pb2.EVENT_KIND_GAP)
            assert (gap.count, set(await event_ids(hub))) == (2, {gap.id, "a", "b", "e"})


async def test_history_that_was_begun_anew_is_sent_from_its_start(site):
    async with site.hub() as hub:
        async with site.sender() as sender:
            await sender.record("a", "b")
            await settle()
        (site.folder / "state" / "history.sqlite").write_text("damaged" * 1000)
        async with site.sender() as sender:
            await sender.record("c", "d", "e")
            await settle()
        assert await event_ids(hub) == list("abcde")


async def test_event_that_the_hub_refuses_becomes_a_gap_and_holds_up_no_other(site, wire):
    def check(request):
        if any(each.reason.message == "poison" for each in request.events):
            raise InvalidInputError("it is poison")

    wire.check = check
    async with site.hub() as hub, site.sender() as sender:
        await sender.work(1, events=[*range(300), hub_rig.event("bad", message="poison"), "last"])
        await settle(3)
        (gap,) = await hub.events(kind=telemetry_pb2.EVENT_KIND_GAP)
        assert (gap.id, gap.count, len(await hub.events())) == ("bad", 1, 302)
        assert "it is poison" in gap.reason.message
        assert await total(hub) == 1
    assert len(wire.sent) < 30


async def test_step_that_the_hub_refuses_holds_up_no_other_and_is_tried_again_later(site, wire):
    bad_hour, bad_owner = hour(3), hour(2)

    def check(request):
        for each in request.cost_steps:
            start_s = each.range.start_time.seconds
            if start_s == bad_hour or (start_s == bad_owner and each.charges):
                raise InvalidInputError("it is poison")

    wire.check = check
    async with site.hub() as hub, site.sender() as sender:
        for ago in (4, 3, 2, 1):
            await sender.meter(hour(ago), hour(ago) + 10)
        await settle(4)
        assert await total(hub) == 30
        jobs = (await hub.cost(group_by=cost_pb2.GROUP_BY_JOB)).groups
        assert [each.cost for each in jobs if "train" in each.name] == [pytest.approx(20)]
        assert "cost_steps" in (await sender.push()).problem
        assert len(wire.sent) < 25
        wire.check = lambda request: None
        await asyncio.sleep(delivery.FIRST_HOLD_S)
        assert (await total(hub), (await sender.push()).problem) == (40, "")


async def test_savings_that_the_hub_refuses_hold_up_nothing_else(site, wire):
    async with site.hub() as hub, site.sender() as sender:
        sender.savings = hub_rig.savings(float("inf"))
        await sender.work(10, events=["a"])
        await settle(8)
        assert (await total(hub), await event_ids(hub)) == (10, ["a"])
        assert await condition(hub) == "HEALTHY"
        assert "savings.savings[0]" in (await sender.push()).problem
    assert len(wire.sent) < 22


async def test_nothing_is_dropped_while_the_hub_refuses_every_report(site, wire):
    def refuse(request):
        raise InvalidInputError("cluster.name is wrong")

    async with site.hub() as hub, site.sender() as sender:
        await settle(1)
        wire.check = refuse
        await sender.work(10, events="abcd")
        await settle(10)
        assert (await sender.push()).problem == "cluster.name is wrong"
        assert len(wire.sent) < 50
        wire.check = lambda request: None
        await settle(3)
        assert (await total(hub), await event_ids(hub)) == (10, list("abcd"))
        assert not await hub.events(kind=telemetry_pb2.EVENT_KIND_GAP)


async def test_cluster_that_has_no_room_on_the_hubs_disk_is_not_silent(site, wire):
    def check(request):
        if request.events:
            raise LimitExceededError("the namespace has used its share")

    wire.check = check
    async with site.hub() as hub, site.sender() as sender:
        await sender.record("a")
        await settle(10)
        assert await condition(hub) == "HEALTHY"
        assert "its share" in (await sender.push()).problem


async def test_secret_in_an_event_of_the_first_release_does_not_leave(site, wire):
    async with site.hub(), site.sender() as sender:
        await sender.record(hub_rig.event("a", message="a command exited with 1: hunter2"))
        await settle()
    sent = b"".join(each.SerializeToString() for _, each in wire.sent)
    assert b"a command exited with 1" in sent
    assert b"hunter2" not in sent


async def test_default_policy_is_passed_on_and_outlasts_an_outage(site):
    (policy := site.folder / "policy.yaml").write_text("optimize_for: cost\n")
    async with site.sender() as sender:
        with pytest.raises(UnavailableError, match="has not answered yet"):
            await sender.default_policy()
        async with site.hub(policy=policy):
            await settle(1)
        await settle()
        answer = await sender.default_policy()
        assert "optimize_for" in answer.policy
        assert answer.hub_address == site.address
