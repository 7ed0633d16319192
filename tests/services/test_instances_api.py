"""The instances service as any caller meets it."""

import asyncio
import sqlite3
from unittest import mock

import pytest

from heliostat.api.instances.v1 import instances_pb2
from heliostat.errors import InvalidInputError, RefusedError, StaleError, UnavailableError
from heliostat_instances.journal import Journal
from tests.services.stack import apply, plan
from tests.support.waiting import eventually


async def test_repeated_request_is_applied_once_even_after_a_restart(stack):
    async with stack.running(autoscaler=False):
        request = await plan(stack, "once", cpu=2)
        answers = await asyncio.gather(*(apply(stack, request) for _ in range(5)))
        assert sorted(each.repeated for each in answers) == [False, True, True, True, True]
        await stack.until_states(STARTING=2)
    async with stack.running(autoscaler=False):
        assert (await apply(stack, request)).repeated
        with pytest.raises(InvalidInputError, match="used for a different plan"):
            await apply(stack, await plan(stack, "once", cpu=1))
    assert stack.cloud.targets["cpu"] == 2


async def test_of_two_plans_on_the_same_versions_only_one_is_applied(stack):
    async with stack.running(autoscaler=False):
        first, second = await plan(stack, "first", cpu=1), await plan(stack, "second", cpu=1)
        await apply(stack, first)
        with pytest.raises(StaleError, match="instances_version is out of date"):
            await apply(stack, second)


async def test_plan_made_on_an_old_config_is_stale(stack):
    async with stack.running(autoscaler=False):
        request = await plan(stack, "old", cpu=1)
        stack.config["max_workers"] = 5
        stack.write_config()
        await stack.until(stack.fleet, lambda fleet: fleet.spec.max_workers == 5, "the reload")
        with pytest.raises(StaleError, match="spec_version is out of date"):
            await apply(stack, request)


async def test_plan_with_one_bad_part_changes_nothing(stack):
    async with stack.running(autoscaler=False):
        with pytest.raises(RefusedError, match="no fresh snapshot"):
            await apply(stack, await plan(stack, "mixed", cpu=1, remove=["x"]))
        with pytest.raises(InvalidInputError, match="request_id"):
            await apply(stack, await plan(stack, "", cpu=1))
        assert not (await stack.fleet()).instances


async def test_unanswered_drain_is_no_permission(stack):
    async with stack.running(autoscaler=False):
        await apply(stack, await plan(stack, "up", cpu=1))
        await stack.until_states(STARTING=1)
        await stack.beat("cpu-1", idle_s=100)
        await stack.until_states(RUNNING=1)
        request = await plan(stack, "down", remove=["cpu-1"], cluster_id=await stack.cluster_id())
        real = stack.peer.call

        async def dropping_drains(method, request, **options):
            if type(request).__name__ == "DrainNodeRequest":
                raise UnavailableError("no answer")
            return await real(method, request, **options)

        with mock.patch.object(stack.peer, "call", dropping_drains):
            await apply(stack, request)
            await stack.until_states(RUNNING=1)
        fleet = await stack.fleet()
    assert (fleet.instances[0].reason.code, fleet.totals.drain_errors) == ("DRAIN_FAILED", 1)
    assert list(stack.cloud.machines) == ["cpu-1"]


async def test_fleet_that_is_still_unknown_does_not_look_empty(stack):
    stack.cloud.listing_fails = True
    async with stack.running(autoscaler=False):

        async def refusal():
            with pytest.raises(UnavailableError) as caught:
                await stack.peer.call(stack.instances.GetFleet, instances_pb2.GetFleetRequest())
            return "the fake cloud is down" in str(caught.value)

        await eventually(refusal, "the provider's own error")


async def test_journal_that_cannot_be_written_stops_no_launch_and_catches_up(stack):
    real = Journal.write

    def full_disk(journal, step, plans):
        with mock.patch("heliostat_instances.journal.write_instance") as encode:
            encode.side_effect = sqlite3.OperationalError("database or disk is full")
            real(journal, step, plans)

    async with stack.running(autoscaler=False):
        with mock.patch.object(Journal, "write", full_disk):
            await apply(stack, await plan(stack, "first", cpu=1))
            await stack.until_states(STARTING=1)
            assert "disk is full" in (await stack.fleet()).warnings[0]
        await apply(stack, await plan(stack, "second", cpu=1))
        await stack.until_states(STARTING=2)
    async with stack.running(autoscaler=False):
        assert {each.decision_id for each in (await stack.fleet()).instances} == {"first", "second"}


async def test_instances_are_listed_in_pages_and_watched(stack):
    async with stack.running(autoscaler=False):
        watch = stack.peer.watch(stack.instances.WatchFleet, instances_pb2.WatchFleetRequest())
        assert not (await anext(watch)).fleet.instances
        await apply(stack, await plan(stack, "five", cpu=5))
        assert len((await anext(watch)).fleet.instances) == 5
        await watch.aclose()
        await stack.until_states(STARTING=5)
        pages, request = [], instances_pb2.ListInstancesRequest(page_size=2, node_type="cpu")
        while not pages or request.page_token:
            page = await stack.peer.call(stack.instances.ListInstances, request)
            pages.append([each.id for each in page.instances])
            request.page_token = page.next_page_token
        assert pages == [["cpu-1", "cpu-2"], ["cpu-3", "cpu-4"], ["cpu-5"]]
        request.page_token = "made up"
        with pytest.raises(InvalidInputError, match="page_token"):
            await stack.peer.call(stack.instances.ListInstances, request)


async def idle_nodes(stack, count):
    await stack.beat("head")
    await apply(stack, await plan(stack, "launch", cpu=count))
    await stack.until_states(STARTING=count)
    names = [each.id for each in (await stack.fleet()).instances]
    for name in names:
        await stack.beat(name, idle_s=999)
    await stack.until_states(RUNNING=count)
    return names


async def test_node_that_turns_busy_holds_up_no_other_removal(stack):
    async with stack.running(autoscaler=False):
        busy, *others = await idle_nodes(stack, 10)
        await stack.beat(busy)
        fields = {"remove": [busy, *others], "cluster_id": await stack.cluster_id()}
        with pytest.raises(RefusedError, match=f"{busy} is not idle"):
            await apply(stack, await plan(stack, "whole", **fields))
        # The launch needs all ten places, so it has to be planned again.
        answer = await apply(stack, await plan(stack, "part", cpu=10, allow_partial=True, **fields))
        assert (answer.skipped_instance_ids, answer.launches_skipped) == ([busy], True)
        await stack.until_states(RUNNING=1, DRAINING=9)


@pytest.mark.parametrize(
    ("drain", "error", "message"),
    [
        (instances_pb2.DRAIN_GRACEFUL, RefusedError, "has not been unready"),
        (instances_pb2.DRAIN_EVICT, RefusedError, "has not been beyond a maximum"),
        (instances_pb2.DRAIN_CLOSE, RefusedError, "may hold more than plain tasks"),
        (9, InvalidInputError, "no kind of drain"),
    ],
)
async def test_caller_cannot_force_a_drain_on_a_busy_node(stack, drain, error, message):
    async with stack.running(autoscaler=False):
        [name] = await idle_nodes(stack, 1)
        await stack.beat(name)
        request = await plan(stack, "x", cpu=1, remove=[name], cluster_id=await stack.cluster_id())
        request.removals[0].drain = drain
        with pytest.raises(error, match=message):
            await apply(stack, request)


async def test_reader_that_accepts_a_delta_gets_only_what_has_changed(stack):
    async def since(version):
        request = instances_pb2.GetFleetRequest(known_version=version, accept_delta=True)
        return await stack.peer.call(stack.instances.GetFleet, request)

    async with stack.running(autoscaler=False):
        gone, *others = await idle_nodes(stack, 3)
        version = (await stack.fleet()).version
        await stack.beat(gone, stopped=True)
        await stack.until_states(RUNNING=2, STOPPED=1)
        delta = await since(version)
        assert (delta.is_delta, [each.id for each in delta.fleet.instances]) == (True, [gone])
        await stack.jump_clock(61)
        await stack.until_states(RUNNING=2)
        delta = await since(version)
        assert (delta.removed_instance_ids, list(delta.fleet.instances)) == ([gone], [])
        for unknown in ("", "another-run-7", version + "9" * 5000):
            whole = await since(unknown)
            assert (whole.is_delta, [each.id for each in whole.fleet.instances]) == (False, others)
