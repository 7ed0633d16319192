"""The four services together."""

import shutil
from unittest import mock

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from heliostat.api.instances.v1 import instances_pb2
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.model.provider import Phase
from heliostat.planner.plan import plan_round
from heliostat_autoscaler import loop
from tests.support.waiting import eventually

EIGHT_CPUS = [(8, {"CPU": 1})]


async def drained(stack, name):
    """Play an idle node until it is asked to leave."""

    async def asked():
        return (await stack.beat(name, idle_s=100)).HasField("drain")

    await eventually(asked, f"a drain of {name}")


async def test_cluster_grows_for_demand_and_shrinks_when_idle(stack):
    async with stack.running():
        await stack.beat("head", waiting=[(3, {"CPU": 1})])
        await stack.until_states(STARTING=1)
        (name,) = stack.cloud.machines
        await stack.until(stack.published, lambda s: s.pending_instances, "a pending instance")
        await stack.beat(name)
        await stack.beat("head")
        await stack.until_states(RUNNING=1)
        await drained(stack, name)
        await stack.until_states(DRAINING=1)
        assert name in stack.cloud.machines
        await stack.beat(name, idle_s=100, stopped=True)
        await stack.until_states()
        assert not stack.cloud.machines

        def is_gone(events):
            return events and events[-1].to_state == instances_pb2.INSTANCE_STATE_GONE

        events = await stack.until(stack.events, is_gone, "the whole history")
    story = [
        instances_pb2.InstanceState.Name(each.to_state).removeprefix("INSTANCE_STATE_")
        if each.kind == telemetry_pb2.EVENT_KIND_INSTANCE
        else each.reason.code
        for each in events
    ]
    assert " ".join(story) == (
        "DEMAND QUEUED STARTING RUNNING IDLE_TIMEOUT DRAIN_REQUESTED DRAINING STOPPED DELETING GONE"
    )
    assert len({each.decision_id for each in events}) == 2


async def test_work_that_lands_during_a_drain_keeps_its_machine(stack):
    async with stack.running():
        await stack.beat("head", waiting=[(1, {"CPU": 1})])
        await stack.until_states(STARTING=1)
        (name,) = stack.cloud.machines
        await stack.beat("head")
        await stack.beat(name, idle_s=100)
        await stack.until_states(DRAINING=1)
        assert not (await stack.beat(name)).HasField("drain")
        await stack.jump_clock(3600)
        await stack.until_states(RUNNING=1)
        assert list(stack.cloud.machines) == [name]


async def test_idle_timeout_falls_due_with_no_change_to_wake_the_loop(stack):
    stack.config["idle_timeout_minutes"] = 101 / 60
    stack.write_config()
    async with stack.running():
        await stack.beat("head", waiting=[(1, {"CPU": 1})])
        await stack.until_states(STARTING=1)
        await stack.beat("head")
        with mock.patch.object(loop, "QUIET_ROUND_S", 3600):
            await stack.beat("cpu-1", idle_s=100)
            await stack.until_states(DRAINING=1)


async def test_lost_reply_from_the_provider_buys_once(stack):
    stack.cloud.lose_replies = 1
    async with stack.running():
        await stack.beat("head", waiting=EIGHT_CPUS)
        await stack.until_states(STARTING=2)
        await stack.until(stack.published, lambda s: len(s.pending_instances) == 2, "a round")
    assert len(stack.cloud.changes) == 1


@pytest.mark.parametrize("journal", ["kept", "deleted", "damaged"])
@pytest.mark.parametrize("state", ["REQUESTED", "STARTING"])
async def test_restart_buys_nothing_twice(stack, journal, state):
    stack.cloud.makes_machines = state == "STARTING"
    async with stack.running():
        await stack.beat("head", waiting=EIGHT_CPUS)
        await stack.until_states(**{state: 2})
    if journal == "deleted":
        shutil.rmtree(stack.folder / "state")
    elif journal == "damaged":
        (stack.folder / "state" / "journal.sqlite").write_bytes(b"not a database" * 100)
    async with stack.running():
        await stack.beat("head", waiting=EIGHT_CPUS)
        await stack.until(
            stack.status, lambda s: s.plan.summary.code == "WAITING_FOR_NODES", "a plan"
        )
        remembered = {bool(each.decision_id) for each in (await stack.fleet()).instances}
    assert (len(stack.cloud.changes), stack.cloud.targets["cpu"]) == (1, 2)
    assert remembered == {journal == "kept"}


async def test_refused_type_is_reported_to_ray_and_the_next_type_takes_over(stack):
    stack.cloud.quotas["cpu"] = 1
    stack.config["provider"]["heliostat"]["accelerator_wait_s"] = 0
    stack.write_config()
    async with stack.running():
        await stack.beat("head", waiting=EIGHT_CPUS)
        await stack.until_states(STARTING=2)
        state = await stack.until(
            stack.published, lambda s: s.failed_instance_requests, "a failure"
        )
    assert +stack.cloud.targets == {"cpu": 1, "gpu": 1}
    (failed,) = state.failed_instance_requests
    assert (failed.ray_node_type_name, failed.count) == ("cpu", 1)
    assert failed.reason == "the quota for cpu is 1"


async def test_back_off_survives_a_restart(stack):
    async with stack.running():
        await stack.beat("head", waiting=[(1, {"GPU": 1})])
        await stack.until_states(STARTING=1)
        await stack.beat("head")
        stack.cloud.set_phase("gpu-1", Phase.EXITED, "no driver")
        await stack.until_states()
    async with stack.running():
        (backoff,) = (await stack.fleet()).backoffs
    assert backoff.message == "the instance ended before it had joined Ray: no driver"


async def test_only_what_fits_no_node_by_its_resources_is_published_as_infeasible(stack):
    stack.config["max_workers"] = 0
    stack.write_config()
    rule = {"label_key": "zone", "operator": "LABEL_OPERATOR_IN", "label_values": ["nowhere"]}
    picky = {"resources": {"CPU": 2}, "label_selectors": [{"label_constraints": [rule]}]}
    async with stack.running():
        waiting = [(1, {"CPU": 1}), (5, {"GPU": 2})]
        await stack.beat("head", waiting=waiting, infeasible_bundles=[picky])
        state = await stack.until(stack.published, lambda s: s.infeasible_resource_requests, "it")
        assert len((await stack.status()).plan.unmet) == 3
    assert [dict(r.resources_bundle) for r in state.infeasible_resource_requests] == [{"GPU": 2}]


async def test_scaling_goes_on_without_telemetry(stack):
    async with stack.running(telemetry=False):
        await stack.beat("head", waiting=EIGHT_CPUS)
        await stack.until_states(STARTING=2)
        status = await stack.until(stack.status, lambda s: s.warnings and s.healthy, "a warning")
    assert "events are not being stored" in status.warnings[0]


async def test_unreadable_provider_is_not_taken_for_an_empty_one(stack):
    async with stack.running():
        await stack.beat("head", waiting=EIGHT_CPUS)
        await stack.until_states(STARTING=2)
        stack.cloud.listing_fails = True
        status = await stack.until(stack.status, lambda s: not s.healthy, "the outage to show")
        assert any("the fake cloud is down" in warning for warning in status.warnings)
        await stack.until_states(STARTING=2)
        stack.cloud.listing_fails = False
        await stack.until(stack.status, lambda s: s.healthy and not s.warnings, "recovery")
    assert len(stack.cloud.changes) == 1


async def test_failed_rounds_fail_the_health_check_and_the_loop_goes_on(stack):
    async def health():
        method = health_pb2_grpc.HealthStub(stack.peer.channel).Check
        answer = await stack.peer.call(method, health_pb2.HealthCheckRequest())
        return health_pb2.HealthCheckResponse.ServingStatus.Name(answer.status)

    async with stack.running():
        with mock.patch.object(loop, "plan_round", side_effect=ZeroDivisionError) as planner:
            await stack.beat("head", waiting=EIGHT_CPUS)
            status = await stack.until(stack.status, lambda s: "Zero" in s.problem, "a failure")
            assert (status.healthy, await health()) == (False, "SERVING")
            await stack.jump_clock(61)
            await stack.until(health, lambda answer: answer == "NOT_SERVING", "a failed check")
            planner.side_effect = plan_round
            await stack.until_states(STARTING=2)
            await stack.until(health, lambda answer: answer == "SERVING", "a passed check")


async def test_config_is_reloaded_and_a_bad_one_keeps_the_last_good(stack):
    async with stack.running():
        await stack.beat("head")
        stack.config["available_node_types"]["gpu"]["min_workers"] = 1
        stack.write_config()
        await stack.until_states(STARTING=1)
        good = await stack.fleet()
        stack.write_config("max_workers: [")
        bad = await stack.until(stack.fleet, lambda fleet: fleet.warnings, "the error to show")
        assert (bad.spec, bad.spec_version) == (good.spec, good.spec_version)
        assert "the last good config stays in use" in bad.warnings[0]
        stack.config["cluster_name"] = "another"
        stack.write_config()
        await stack.until(stack.fleet, lambda f: "cannot change" in f.warnings[0], "a refusal")
        del stack.config["cluster_name"]
        stack.write_config()
        await stack.until(stack.fleet, lambda fleet: not fleet.warnings, "the error to clear")


async def test_nothing_is_launched_into_a_cluster_that_the_state_service_does_not_watch(stack):
    async with stack.running(gcs_address="localhost:6379"):
        await stack.beat("head", waiting=EIGHT_CPUS)
        status = await stack.until(
            stack.status, lambda s: "--gcs-address" in s.problem, "a refusal"
        )
    assert "join the GCS at 127.0.0.1:6379, but the state service watches no GCS" in status.problem
    assert not stack.cloud.changes


async def test_status_names_a_node_that_crashed_and_one_that_is_not_managed(stack):
    async with stack.running():
        await stack.beat("head", waiting=[(1, {"CPU": 1})])
        await stack.until_states(STARTING=1)
        await stack.beat("head")
        await stack.beat("cpu-1")
        await stack.beat("gpu-stranger")
        await stack.until_states(RUNNING=1)
        await stack.beat("cpu-1", stopped=True)
        status = await stack.until(stack.status, lambda s: len(s.warnings) == 2, "two warnings")
    crash, stranger = status.warnings
    assert crash.startswith("cpu-1 (cpu) ended ")
    assert stranger.startswith("1 node of a configured type will never be removed")
