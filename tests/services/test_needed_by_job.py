"""A driver's or an owner's node stays, although the GCS's lists are old, slow or failing."""

import asyncio
import re

import pytest

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1 import gcs_pb2
from heliostat.rpc.channel import DEFAULT_TIMEOUT_S
from heliostat_autoscaler.actor_cache import GIVE_UP_AFTER_S, MAX_AGE_S
from tests.services.test_why_holders import Site, text
from tests.state import work
from tests.support.waiting import eventually


@pytest.fixture
def site(stack, gcs):
    """The first of its two nodes has long been idle, and holds a driver. The second is busy."""
    made = Site(stack, gcs)
    work.add_job(gcs, "etl", on=made.add_node("gpu-1"))
    made.add_node("gpu-2")
    set_idle(gcs, 1, 600)
    return made


def set_idle(gcs, number, seconds):
    node = gcs.state.node_states[number]
    node.status, node.idle_duration_ms = ray_pb.IDLE, seconds * 1000
    return node.node_id


async def until_kept(site, name, code="NEEDED_BY_JOB"):
    await site.why(name, lambda x: [each.reason.code for each in x.plan.kept] == [code])


async def test_driver_that_connects_after_a_list_was_read_is_not_missed(site, gcs):
    on = set_idle(gcs, 2, 50)
    async with site.running():
        await until_kept(site, "gpu-1")
        work.add_job(gcs, "late", on=on)
        await asyncio.sleep(10)
        set_idle(gcs, 2, 61)
        await until_kept(site, "gpu-2")
    assert not gcs.drains


async def test_drains_wait_for_a_failing_list_and_then_spare_only_known_owners(site, gcs):
    async with site.running():
        await until_kept(site, "gpu-1")
        gcs.failing = {"jobs"}
        await asyncio.sleep(MAX_AGE_S)
        other = set_idle(gcs, 2, 600)
        await asyncio.sleep(GIVE_UP_AFTER_S - 2 * MAX_AGE_S)
        await until_kept(site, "gpu-2", "MAY_BE_NEEDED_BY_JOB")
        await asyncio.sleep(3 * MAX_AGE_S)
        await until_kept(site, "gpu-1")
    assert list(gcs.drains) == [other]


async def test_long_outage_of_the_gcs_is_not_taken_for_a_failing_list(site, gcs):
    async with site.running():
        await until_kept(site, "gpu-1")
        gcs.answering.clear()
        await asyncio.sleep(GIVE_UP_AFTER_S + 2 * MAX_AGE_S)
        work.add_job(gcs, "meanwhile", on=set_idle(gcs, 2, 600))
        gcs.failing = {"jobs"}
        gcs.answering.set()
        await asyncio.sleep(2 * MAX_AGE_S)
        await until_kept(site, "gpu-2", "MAY_BE_NEEDED_BY_JOB")
    assert not gcs.drains


async def test_busy_node_is_not_evicted_while_an_idle_one_waits_for_the_list(site, gcs):
    site.policy["over_maximum_deadline_s"] = 0
    site.stack.config["available_node_types"]["gpu"]["max_workers"] = 1
    work.end_job(gcs.jobs[0])
    gcs.state.node_states[1].status = ray_pb.RUNNING
    gcs.list_delay_s, idle = 1, set_idle(gcs, 2, 20)
    async with site.running():
        await eventually(lambda: gcs.drains, "a drain")
    assert list(gcs.drains) == [idle]


async def test_removal_that_is_only_shown_does_not_have_the_list_read_more_often(site, gcs):
    def readings():
        return sum(isinstance(x, gcs_pb2.GetAllJobInfoRequest) for x in gcs.list_requests)

    async def readings_in(seconds):
        before = readings()
        await asyncio.sleep(seconds)
        return readings() - before

    async with site.running():
        await until_kept(site, "gpu-1")
        await site.stack.pause_instances()
        without = await readings_in(4 * MAX_AGE_S)
        set_idle(gcs, 2, 600)
        await site.stack.until(site.stack.status, lambda x: x.plan.removals, "the removal")
        assert await readings_in(4 * MAX_AGE_S) <= without + 2


async def test_status_and_the_drain_say_that_the_list_fails(site, gcs):
    async with site.running():
        await until_kept(site, "gpu-1")
        gcs.failing = {"jobs"}
        await asyncio.sleep(2 * MAX_AGE_S)
        set_idle(gcs, 2, 600)
        await until_kept(site, "gpu-2", "MAY_BE_NEEDED_BY_JOB")
        [note] = (await site.stack.status()).plan.notes
        assert re.match(r"the list of actors fails, so drains wait for .* min", note.message)
        assert "no jobs today" in note.message
        assert "has failed to list its actors for 10 min" in text(await site.why("gpu-2"))
        assert "when the GCS last listed them" in text(await site.why("gpu-1"))
        await asyncio.sleep(GIVE_UP_AFTER_S)
        assert "the GCS could not say for certain" in text(await site.why("gpu-2"))


async def test_drivers_are_spared_although_actors_have_never_been_listed(site, gcs):
    gcs.failing, other = {"live actors"}, set_idle(gcs, 2, 600)
    async with site.running():
        await asyncio.sleep(GIVE_UP_AFTER_S + 2 * MAX_AGE_S)
        assert list(gcs.drains) == [other]
        work.end_job(gcs.jobs[0])
        await asyncio.sleep(2 * MAX_AGE_S)
        assert len(gcs.drains) == 2


async def test_short_outages_do_not_keep_drains_waiting_for_ever(site, gcs):
    gcs.failing, other = {"live actors"}, set_idle(gcs, 2, 600)
    async with site.running():
        for _ in range(3):
            await asyncio.sleep(GIVE_UP_AFTER_S / 2)
            gcs.answering.clear()
            await asyncio.sleep(MAX_AGE_S)
            gcs.answering.set()
    assert list(gcs.drains) == [other]


async def test_slow_list_has_as_long_while_a_busy_node_drains(site, gcs):
    gcs.list_delay_s, busy = DEFAULT_TIMEOUT_S / 4, gcs.state.node_states[2]
    work.add_actor(gcs, gcs.jobs[0], busy.node_id, {"GPU": 1})
    # One idle node takes over from the draining one, and the other is due to go.
    work.add_job(gcs, "other", on=site.add_node("gpu-3"))
    set_idle(gcs, 3, 900)
    async with site.running():
        await site.drain(busy.node_id)
        await asyncio.sleep(GIVE_UP_AFTER_S + 4 * MAX_AGE_S)
        await until_kept(site, "gpu-3")
        assert not (await site.stack.status()).plan.notes
    assert list(gcs.drains) == [busy.node_id]


async def test_why_says_that_a_drivers_node_may_be_evicted(site, gcs):
    site.policy["over_maximum_deadline_s"] = 3600
    site.stack.config["available_node_types"]["gpu"]["max_workers"] = 1
    async with site.running():
        await until_kept(site, "gpu-1")
        assert "Heliostat evicts the newest nodes" in text(await site.why("gpu-1"))
