"""A driver's or an owner's node stays, although the GCS's lists are old, slow or failing."""

import asyncio

import pytest

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1 import gcs_pb2
from heliostat_autoscaler.actor_cache import GIVE_UP_AFTER_S, MAX_AGE_S
from tests.services.test_why_holders import Site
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
