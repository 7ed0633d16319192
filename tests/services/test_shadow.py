"""Shadow mode through the command line, beside a scripted autoscaler on a stand-in GCS."""

import asyncio
import json

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.errors import RefusedError
from heliostat.model.provider import Phase
from heliostat.model.write_status import Mode
from heliostat.shadow import launches
from heliostat_state import keys
from tests.cli.processes import heliostat
from tests.services.stack import apply, plan
from tests.state.caller import state_service
from tests.state.stand_in import WORKER, node, v1_status, want_cpus


def report_launches(gcs, version, turn, hosts):
    if version == "v1":
        report = {"pending_launches": {"gpu": hosts}, "node_type_mapping": {"10.0.0.1": "gpu"}}
        gcs.store[keys.V1_STATUS] = v1_status("head", turn, **report)
    else:
        gcs.autoscaling_state = ray_pb.AutoscalingState(
            last_seen_cluster_resource_state_version=turn,
            pending_instance_requests=[{"ray_node_type_name": "gpu", "count": hosts}],
        )


async def command(stack, *words):
    return await asyncio.to_thread(heliostat, *words, "--address", stack.peer.address)


@pytest.mark.real_time
@pytest.mark.parametrize("version", ["v1", "v2"])
async def test_launcher_file_of_any_provider_is_compared_by_rays_reports(
    monkeypatch, gcs, stack, version
):
    monkeypatch.setattr(launches, "QUIET_S", 0)
    stack.config["provider"]["type"] = "aws"
    stack.write_config()
    stack.provider = None
    want_cpus(gcs, 1)
    async with stack.running(mirror=gcs.address, mode=Mode.SHADOW):
        await stack.until(stack.status, lambda s: s.plan.launches, "a plan")
        report_launches(gcs, version, 1, hosts=1)
        await stack.until_states(RUNNING=1, REQUESTED=1)
        await stack.until(stack.status, lambda s: s.shadow.differences, "a difference")

        joined = node(WORKER, CPU=4, GPU=1)
        joined.node_ip_address, joined.ray_node_type_name = "10.0.0.1", "gpu" * (version == "v2")
        gcs.state.node_states.append(joined)
        want_cpus(gcs, 0)
        await stack.until_states(RUNNING=2)
        # Ray read the cluster just before the node joined.
        report_launches(gcs, version, 2, hosts=1)
        text = (await command(stack, "shadow")).stdout
        data = json.loads((await command(stack, "shadow", "-o", "json")).stdout)
        await stack.until_states(RUNNING=2)
        (event,) = await stack.events(kind=telemetry_pb2.EVENT_KIND_SHADOW)
    assert "Ray launched 1 x gpu; Heliostat would have launched 1 x cpu" in text
    (difference,) = data["differences"]
    assert (difference["heliostat_hosts"], difference["price_per_hour"]) == ({"cpu": 1}, -4)
    assert event.reason.message.endswith("-4.00 an hour")
    assert gcs.writes == []


@pytest.mark.real_time
async def test_shadow_mode_leaves_the_provider_alone_whoever_asks(gcs, stack):
    want_cpus(gcs, 1)
    async with stack.running(mirror=gcs.address):
        await stack.until_states(STARTING=1)
    stack.cloud.set_phase("cpu-1", Phase.EXITED)
    stack.cloud.changes.clear()
    gcs.writes.clear()
    async with stack.running(mirror=gcs.address, mode=Mode.SHADOW):
        await stack.until_states(STOPPED=1)
        await stack.until(stack.status, lambda s: s.healthy and s.plan.launches, "a plan")
        with pytest.raises(RefusedError, match="shadow mode"):
            await apply(stack, await plan(stack, "by-hand", cpu=1))
        text = (await command(stack, "status")).stdout
    assert "If it acted: launch 1 x" in text
    assert "beside Ray's autoscaler: 0 agreements" in text
    assert (stack.cloud.changes, gcs.writes) == ([], [])


@pytest.mark.real_time
async def test_it_is_unhealthy_but_alive_until_another_autoscaler_reports(monkeypatch, gcs, stack):
    for name in ("MIN_SILENCE_S", "GRACE_S"):
        monkeypatch.setattr(f"heliostat_state.gcs.shadowed_autoscaler.{name}", 0.1)

    async def serves(name):
        check = health_pb2_grpc.HealthStub(stack.peer.channel).Check
        reply = await stack.peer.call(check, health_pb2.HealthCheckRequest(service=name))
        return reply.status == reply.SERVING

    async with stack.running(mirror=gcs.address, mode=Mode.SHADOW):
        await stack.until(stack.status, lambda s: "shadow mode" in s.problem, "the alarm")
        await stack.until(lambda: serves(""), lambda is_serving: not is_serving, "bad health")
        assert await serves("liveness")
        done = await command(stack, "status")
        assert done.returncode == 1
        assert "unhealthy: nothing is scaling this cluster" in done.stdout
        report_launches(gcs, "v2", 1, hosts=0)
        await stack.until(stack.status, lambda s: s.healthy, "the alarm to end")
    assert gcs.writes == []


async def test_state_service_in_shadow_mode_refuses_every_write(gcs):
    gcs.state.node_states.append(node(WORKER, CPU=1))
    async with state_service(gcs.address, read_only=True) as caller:
        await caller.fresh()
        for write in (
            caller.publish("a"),
            caller.drain(WORKER),
            caller.request_cpus(1),
            caller.resize(WORKER, {"CPU": 2}),
        ):
            with pytest.raises(RefusedError, match="shadow mode"):
                await write
    assert gcs.writes == []


async def test_there_is_no_report_outside_shadow_mode(stack):
    async with stack.running():
        await stack.until(stack.status, lambda s: s.rounds and s.provider_type, "a round")
        with pytest.raises(RefusedError, match="--mode shadow"):
            await stack.peer.call(
                stack.autoscaler.GetShadowReport, autoscaler_pb2.GetShadowReportRequest()
            )


@pytest.mark.real_time
async def test_pause_and_resume_commands_show_the_reason_as_text(stack):
    async with stack.running():
        paused = await command(stack, "pause", "--for", "1h30m", "--reason", "[red]a\x1b[2J")
        pause = (await stack.fleet()).standing.pause
        resumed = await command(stack, "resume", "-o", "json")
    assert paused.stdout.rstrip().endswith(": [red]a\\x1b[2J")
    assert pause.end_time.seconds - pause.start_time.seconds == 5400
    assert json.loads(resumed.stdout)["was_paused"]


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["pause", "--for", "30"], "--for must be a time with a unit"),
        (["pause", "--for", "0s"], "above zero"),
        (["run", "--mode", "shadow"], "needs --config"),
    ],
)
def test_bad_flag_is_named(words, text):
    done = heliostat(*words)
    assert (done.returncode, text in done.stderr) == (2, True), done.stderr
