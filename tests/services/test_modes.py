"""Pausing, and scale-up-only mode."""

import asyncio
import sqlite3
from dataclasses import replace
from unittest import mock

import pytest

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.errors import InvalidInputError, RefusedError, UnavailableError
from heliostat.model.provider import Phase, WaitReason
from heliostat.model.write_status import Mode
from heliostat_instances.journal import Journal
from heliostat_state.heartbeats.source import HeartbeatSource
from tests.services.stack import apply, plan
from tests.support.fake_provider import FakeProvider
from tests.support.waiting import eventually

ONE_CPU = [(1, {"CPU": 1})]


async def pause(stack, **fields):
    request = autoscaler_pb2.PauseRequest(**fields)
    return (await stack.peer.call(stack.autoscaler.Pause, request)).standing


async def resume(stack):
    return await stack.peer.call(stack.autoscaler.Resume, autoscaler_pb2.ResumeRequest())


async def with_a_busy_node(stack):
    await stack.beat("head", waiting=ONE_CPU)
    await stack.until_states(STARTING=1)
    await stack.beat("head")
    await stack.beat("cpu-1")
    await stack.until_states(RUNNING=1)


def set_hindrance(cloud, name, hindrance, **fields):
    cloud.machines[name] = replace(cloud.machines[name], hindrance=hindrance, **fields)
    cloud.version.advance()


async def test_pause_shows_what_would_be_done_and_does_none_of_it_until_resumed(stack):
    async with stack.running():
        await with_a_busy_node(stack)
        assert (await pause(stack, reason="new driver")).hold.code == "PAUSED"
        await stack.beat("head", waiting=[(1, {"GPU": 1})])
        await stack.beat("cpu-1", idle_s=100)
        status = await stack.until(
            stack.status, lambda s: s.plan.launches and s.plan.removals, "a plan"
        )
        assert (status.healthy, status.standing.pause.reason) == (True, "new driver")
        with pytest.raises(RefusedError, match=r"paused until .*: new driver"):
            await apply(stack, await plan(stack, "by-hand", cpu=1))
        assert not (await stack.beat("cpu-1", idle_s=100)).HasField("drain")
        assert len(stack.cloud.changes) == 1

        assert (await resume(stack)).was_paused
        await stack.until_states(STARTING=1, DRAINING=1)
        assert not (await resume(stack)).was_paused
        events = await stack.until(
            lambda: stack.events(kind=telemetry_pb2.EVENT_KIND_STANDING),
            lambda found: len(found) == 2,
            "the history",
        )
    assert [each.reason.code for each in events] == ["PAUSED", "ACTING"]


async def test_pause_outlasts_a_restart_and_ends_on_time(stack):
    async with stack.running():
        await pause(stack, duration={"seconds": 600})
    async with stack.running():
        await stack.beat("head", waiting=ONE_CPU)
        await stack.until(stack.status, lambda s: s.plan.launches and s.healthy, "a plan")
        assert not stack.cloud.changes
        await stack.jump_clock(600)
        await stack.until_states(STARTING=1)


async def test_dead_machine_is_deleted_only_after_the_pause(stack):
    async with stack.running():
        await with_a_busy_node(stack)
        await pause(stack)
        await stack.beat("cpu-1", stopped=True)
        stack.cloud.set_phase("cpu-1", Phase.EXITED)
        await stack.until_states(STOPPED=1)
        assert len(stack.cloud.changes) == 1
        await resume(stack)
        await stack.until_states()


@pytest.mark.parametrize("decision", ["launch", "cancel machine", "cancel request"])
async def test_decision_that_a_pause_overtook_is_not_carried_out_on_resume(stack, decision):
    stack.cloud.makes_machines = decision == "cancel machine"
    state = "STARTING" if stack.cloud.makes_machines else "REQUESTED"
    async with stack.running(autoscaler=False):
        await stack.beat("head")
        await apply(stack, await plan(stack, "first", cpu=1))
        await stack.until_states(**{state: 1})
        if stack.cloud.makes_machines:
            stack.cloud.set_phase("cpu-1", Phase.PENDING)
            await stack.until(stack.fleet, lambda f: f.instances[0].waiting_for_host, "the wait")
        name, cluster_id = (await stack.fleet()).instances[0].id, await stack.cluster_id()
        change = {"cpu": 1} if decision == "launch" else {"remove": [name]}
        with mock.patch.object(FakeProvider, "apply", side_effect=UnavailableError("down")) as sent:
            await apply(stack, await plan(stack, "second", cluster_id=cluster_id, **change))
            await eventually(lambda: sent.called, "a write that fails")
            await stack.pause_instances()
            await stack.resume_instances()
        await stack.until_states(**{state: 1})
    assert (len(stack.cloud.changes), stack.cloud.targets["cpu"]) == (1, 1)


async def test_drain_that_is_under_way_when_a_pause_begins_is_no_crash(stack):
    asked, answer, drain = asyncio.Event(), asyncio.Event(), HeartbeatSource.drain

    async def slow_drain(source, request):
        asked.set()
        await answer.wait()
        return await drain(source, request)

    with mock.patch.object(HeartbeatSource, "drain", slow_drain):
        async with stack.running():
            await with_a_busy_node(stack)
            await stack.beat("cpu-1", idle_s=100)
            await asked.wait()
            await pause(stack)
            stack.cloud.set_phase("cpu-1", Phase.UP, "seen")
            await stack.until(stack.fleet, lambda f: f.instances[0].provider_detail, "a pass")
            answer.set()
            await stack.until_states(DRAINING=1)
            assert (await stack.fleet()).instances[0].reason.code == "IDLE_TIMEOUT"


@pytest.mark.parametrize(
    "fields",
    [
        {"duration": {}},
        {"duration": {"seconds": -1}},
        {"duration": {"seconds": 10**11}},
        {"reason": "x" * 501},
    ],
)
async def test_bad_pause_is_refused(stack, fields):
    async with stack.running():
        with pytest.raises(InvalidInputError, match=next(iter(fields))):
            await pause(stack, **fields)
        assert not (await stack.fleet()).standing.HasField("pause")


async def test_pause_that_cannot_be_stored_holds_and_says_so(stack):
    async with stack.running():
        with (
            mock.patch.object(Journal, "write_pause", side_effect=sqlite3.Error("disk full")),
            pytest.raises(UnavailableError, match="a restart would undo that"),
        ):
            await pause(stack)
        assert (await stack.fleet()).standing.HasField("pause")


async def test_scale_up_only_keeps_an_idle_node_and_does_not_count_on_its_room(stack):
    stack.config["max_workers"] = 1
    stack.write_config()
    async with stack.running(mode=Mode.SCALE_UP_ONLY):
        await with_a_busy_node(stack)
        await stack.beat("cpu-1", idle_s=100)
        await stack.beat("head", waiting=[(1, {"GPU": 1})])
        status = await stack.until(stack.status, lambda s: s.plan.unmet, "the demand to wait")
        assert status.plan.unmet[0].reason.code == "CLUSTER_MAXIMUM"
        assert (await stack.explain("cpu-1")).plan.kept[0].reason.code == "SCALE_UP_ONLY"
        # A policy of its own replaces the one in force, but not the mode.
        question = autoscaler_pb2.WhatIfRequest(policy="node_grace_s: 5")
        answer = (await stack.peer.call(stack.autoscaler.WhatIf, question)).plan
        assert (list(answer.launches), list(answer.removals)) == ([], [])
        assert "SCALE_UP_ONLY" in [each.reason.code for each in answer.kept]
        request = await plan(stack, "mine", remove=["cpu-1"], cluster_id=await stack.cluster_id())
        with pytest.raises(RefusedError, match="scale-up-only"):
            await apply(stack, request)
        await stack.until_states(RUNNING=1)


@pytest.mark.parametrize(
    ("mode", "state"), [(Mode.ACTIVE, "DRAINING"), (Mode.SCALE_UP_ONLY, "RUNNING")]
)
async def test_scale_up_only_does_not_retire_a_node_that_is_not_ready(stack, mode, state):
    stack.config["provider"]["heliostat"] |= {"not_ready_grace_s": 10, "replace_preempted": False}
    stack.write_config()
    async with stack.running(mode=mode):
        await with_a_busy_node(stack)
        set_hindrance(stack.cloud, "cpu-1", WaitReason.NOT_READY)
        await stack.until(stack.fleet, lambda f: f.instances[0].hindrance, "the failed check")
        await stack.jump_clock(11)
        await stack.until(stack.fleet, lambda f: not f.standing.HasField("hold"), "a new claim")
        for detail in ("one pass", "and another"):
            stack.cloud.set_phase("cpu-1", Phase.UP, detail)
            await stack.until(
                stack.fleet, lambda f, d=detail: f.instances[0].provider_detail == d, detail
            )
        await stack.until_states(**{state: 1})


async def test_scale_up_only_keeps_a_machine_whose_node_never_joined(stack):
    async with stack.running(mode=Mode.SCALE_UP_ONLY):
        await stack.beat("head", waiting=ONE_CPU)
        await stack.until_states(STARTING=1)
        await stack.beat("head")
        await stack.jump_clock(4000)
        await stack.until_states(LOST=1)
        stack.cloud.set_phase("cpu-1", Phase.EXITED)
        await stack.until_states()
    assert not stack.cloud.machines


async def test_scale_up_only_does_not_finish_an_earlier_runs_deletion_of_such_a_machine(stack):
    async with stack.running():
        await stack.beat("head", waiting=ONE_CPU)
        await stack.until_states(STARTING=1)
        await stack.beat("head")
        with mock.patch.object(FakeProvider, "apply", side_effect=UnavailableError("down")):
            await stack.jump_clock(4000)
            await stack.until_states(DELETING=1)
            await stack.pause_instances()
    async with stack.running(mode=Mode.SCALE_UP_ONLY):
        await stack.beat("head", waiting=[(1, {"GPU": 1})])
        await resume(stack)
        await stack.until_states(DELETING=1, STARTING=1)
    assert "cpu-1" in stack.cloud.machines


async def test_scale_up_only_falls_back_from_a_launch_that_has_no_host(stack):
    async with stack.running(mode=Mode.SCALE_UP_ONLY):
        await stack.beat("head", waiting=ONE_CPU)
        await stack.until_states(STARTING=1)
        set_hindrance(stack.cloud, "cpu-1", WaitReason.UNSCHEDULABLE, phase=Phase.PENDING)
        await stack.jump_clock(301)
        await eventually(lambda: +stack.cloud.targets == {"gpu": 1}, "the other type")
