"""Which cluster a sender reports as, and how that cluster begins and ends."""

import asyncio
import time

import pytest

from heliostat.api.telemetry.v1.cluster_info_pb2 import ClusterInfo
from heliostat.errors import PermissionDeniedError
from heliostat_telemetry.hub_sender.sender import GOODBYE_PATIENCE_S
from tests.hub.rig import hour, info
from tests.hub_sender.rig import condition, event_ids, settle, total

pytestmark = pytest.mark.virtual_time

FIRST, SECOND, UNKNOWN = info(uid="first-cluster"), info(uid="second-cluster"), ClusterInfo()


async def of(hub, cluster):
    uid = cluster.uid
    return (
        await condition(hub, uid),
        await total(hub, cluster=uid),
        await event_ids(hub, cluster=uid),
    )


async def test_job_of_a_few_seconds_is_accounted_for(site):
    async with site.hub() as hub:
        async with site.sender(FIRST) as sender:
            await sender.work(0.2, events="ab")
            sender.terminate()
        assert await of(hub, FIRST) == ("ENDED", 0.2, ["a", "b"])


async def test_sender_that_crashes_says_no_goodbye(site):
    async with site.hub() as hub:
        async with site.sender():
            await settle(1)
        await settle(8)
        assert await condition(hub) == "SILENT"


async def test_goodbye_reaches_a_hub_that_is_just_starting_again(site):
    async def late_hub():
        await asyncio.sleep(100 + GOODBYE_PATIENCE_S / 2)
        async with site.hub() as hub:
            await asyncio.sleep(20)
            return await of(hub, FIRST)

    answer = asyncio.create_task(late_hub())
    async with site.sender(FIRST) as sender:
        await sender.work(100, events=range(1000, 3500))
        sender.terminate()
    assert await answer == ("ENDED", 100, [str(n) for n in range(1000, 3500)])


async def test_exit_does_not_wait_long_for_a_hub_that_is_down_and_the_next_start_finishes(site):
    async with site.sender(FIRST) as sender:
        await sender.work(40, events="a")
        sender.terminate()
        began_s = time.time()
    assert time.time() - began_s < GOODBYE_PATIENCE_S + 1
    async with site.hub() as hub, site.sender(UNKNOWN):
        await settle()
        assert await of(hub, FIRST) == ("ENDED", 40, ["a"])


async def test_telemetry_service_alone_waits_for_the_last_calls_of_other_processes(site):
    async def last_call(sender):
        await asyncio.sleep(1)
        await sender.meter(hour(1), hour(1) + 5)

    async with site.hub() as hub:
        async with site.sender(FIRST, runs_alone=True) as sender:
            await settle(1)
            sender.terminate()
            call = asyncio.create_task(last_call(sender))
        await call
        assert await of(hub, FIRST) == ("ENDED", 5, [])


async def test_cluster_is_unhealthy_while_its_autoscaler_gives_no_status(site):
    async with site.hub() as hub, site.sender() as sender:
        await settle(1)
        sender.is_pushing = False
        await settle(4)
        assert await condition(hub) == "UNHEALTHY"
        assert "no autoscaler service has given" in (await hub.cluster("train")).cluster.problem
        sender.is_pushing = True
        await settle()
        assert await condition(hub) == "HEALTHY"


async def test_raycluster_whose_autoscaler_never_comes_up_is_listed(site):
    async with site.hub() as hub, site.sender(UNKNOWN, known=("vision", "train", "the-uid")):
        await settle(1)
        assert await condition(hub) == "UNHEALTHY"
        assert (await hub.cluster("train")).cluster.info == info(uid="the-uid")


async def test_time_from_before_the_first_known_id_goes_to_that_cluster(site):
    async with site.hub() as hub:
        async with site.sender(UNKNOWN) as sender:
            await sender.work(70, events="a")
            assert "id is not known yet" in (await sender.push()).problem
            sender.terminate()
        assert not (await hub.clusters(include_ended=True)).clusters
        async with site.sender(FIRST) as sender:
            await sender.work(5, events="b")
            sender.terminate()
        assert await of(hub, FIRST) == ("ENDED", 75, ["a", "b"])


@pytest.mark.parametrize("hub_is_down", [False, True])
async def test_new_ray_cluster_in_the_same_folder_ends_the_old_one(site, hub_is_down):
    async def replace_the_cluster(sender):
        await sender.work(50, events="ab")
        await asyncio.sleep(61)
        sender.become(SECOND)
        # The autoscaler acts before its status arrives.
        await sender.record("c")
        await sender.push()
        await sender.work(20, events="d")

    async with site.sender(FIRST) as sender:
        if hub_is_down:
            await replace_the_cluster(sender)
        async with site.hub() as hub:
            if not hub_is_down:
                await replace_the_cluster(sender)
            await settle(3)
            assert await of(hub, FIRST) == ("ENDED", 50, ["a", "b"])
            assert await of(hub, SECOND) == ("HEALTHY", 20, ["c", "d"])


async def test_restart_beside_a_new_ray_cluster_sends_the_old_ones_rest_under_the_old_id(
    site, wire
):
    async with site.hub() as hub:
        async with site.sender(FIRST) as sender:
            await sender.work(50, events="a")
            await sender.record("b")
        await asyncio.sleep(61)
        async with site.sender(SECOND) as sender:
            await sender.work(20, events="c")
            sender.terminate()
        assert await of(hub, FIRST) == ("ENDED", 50, ["a", "b"])
        assert await of(hub, SECOND) == ("ENDED", 20, ["c"])
        wire.sent.clear()
        async with site.sender(UNKNOWN) as sender:
            await settle()
            sender.terminate()
        assert not wire.sent


async def test_clusters_that_meet_within_a_minute_add_up_to_the_ledger(site):
    await asyncio.sleep(60 - time.time() % 60)
    async with site.hub() as hub, site.sender(FIRST) as sender:
        await sender.work(10)
        sender.become(SECOND)
        await sender.push()
        await asyncio.sleep(45)
        await sender.meter(time.time() - 40, time.time(), per_second=100)
        await settle(3)
        assert await total(hub) == 4010


async def test_ray_cluster_that_comes_back_after_another_keeps_both_of_its_stays(site):
    async with site.hub() as hub, site.sender(FIRST) as sender:
        for cluster, event in ((FIRST, "a"), (SECOND, "b"), (FIRST, "c")):
            sender.become(cluster)
            await sender.push()
            await sender.work(10, events=event)
            await settle(3)
        assert await of(hub, FIRST) == ("HEALTHY", 20, ["a", "c"])
        assert await of(hub, SECOND) == ("ENDED", 10, ["b"])


async def test_cluster_that_reports_again_has_not_ended(site):
    async with site.hub() as hub:
        for event in "ab":
            async with site.sender(FIRST) as sender:
                await sender.work(40, events=event)
                assert await condition(hub) == "HEALTHY"
                sender.terminate()
        assert await of(hub, FIRST) == ("ENDED", 80, ["a", "b"])


async def test_stopped_raycluster_stays_ended_and_its_late_costs_arrive(site, wire):
    async with site.sender(FIRST) as sender:
        async with site.hub() as hub:
            await sender.work(40, events="a")
            sender.is_stopped, sender.status.healthy = True, False
            await settle()
            assert await of(hub, FIRST) == ("ENDED", 40, ["a"])
        wire.sent.clear()
        await sender.work(90, events="b")
        async with site.hub() as hub:
            await settle(10)
            assert await of(hub, FIRST) == ("ENDED", 130, ["a", "b"])
            assert all(each.goodbye for _, each in wire.sent)
            assert (await hub.cluster("train")).status.healthy

            sender.is_stopped, sender.status.healthy = False, True
            await settle()
            assert await condition(hub) == "HEALTHY"


async def test_raycluster_that_was_deleted_while_its_sender_was_down_has_ended(site):
    async with site.hub() as hub:
        async with site.sender(FIRST) as sender:
            await sender.work(40)
        async with site.sender(UNKNOWN) as sender:
            sender.is_pushing, sender.is_stopped, sender.status.healthy = True, True, False
            await settle()
            assert await of(hub, FIRST) == ("ENDED", 40, [])


async def test_news_of_a_stop_counts_only_while_it_is_recent_and_of_this_cluster(site):
    async with site.hub() as hub, site.sender(FIRST, known=("vision", "train", "new")) as sender:
        sender.is_stopped = True
        await settle()
        assert await condition(hub) != "ENDED"
        sender.become(info(uid="new"))
        await settle()
        assert await condition(hub) == "ENDED"
        sender.is_pushing = False
        await settle(4)
        assert await condition(hub) == "UNHEALTHY"


async def test_namespace_flag_is_only_for_a_cluster_that_has_none(site):
    async with site.hub() as hub:
        async with site.sender(ClusterInfo(uid="on-vms", name="vms"), namespace="research"):
            await settle(1)
        async with site.sender(FIRST, namespace="research"):
            await settle(1)
        assert (await hub.cluster("vms")).cluster.info == info("vms", "research", uid="on-vms")
        assert (await hub.cluster("train")).cluster.info == FIRST


async def test_cluster_whose_ledger_cannot_be_written_is_listed_and_catches_up_later(site):
    async with site.hub() as hub, site.sender(UNKNOWN) as sender:
        await sender.work(5, events="a")
        sender.files.ledger.execute("PRAGMA query_only = ON")
        sender.cluster, sender.is_pushing = FIRST, True
        await settle(8)
        assert await of(hub, FIRST) == ("HEALTHY", 0, [])
        assert "the ledger cannot be written" in (await sender.push()).problem
        sender.files.ledger.execute("PRAGMA query_only = OFF")
        await settle()
        assert await of(hub, FIRST) == ("HEALTHY", 5, ["a"])


async def test_earlier_cluster_that_the_hub_refuses_does_not_hold_up_the_current_one(site, wire):
    def check(request):
        if request.cluster.uid == FIRST.uid:
            raise PermissionDeniedError("not for that namespace")

    wire.check = check
    async with site.hub() as hub, site.sender(FIRST) as sender:
        await sender.work(5, events="a")
        await asyncio.sleep(61)
        sender.become(SECOND)
        await sender.push()
        wire.sent.clear()
        await sender.work(7, events="b")
        await settle(20)
        assert await of(hub, SECOND) == ("HEALTHY", 7, ["b"])
        assert "an earlier cluster" in (await sender.push()).problem
        assert sum(each.cluster.uid == FIRST.uid for _, each in wire.sent) < 7
