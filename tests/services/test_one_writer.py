"""Two Heliostats, or one and Ray's autoscaler, on a stand-in GCS."""

import asyncio
import contextlib
import itertools
import shutil

import pytest
from structlog.testing import capture_logs

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.errors import RefusedError
from heliostat_instances import lease_renewer
from heliostat_state import keys, writer_lease
from heliostat_state.gcs import detect_ray_autoscaler
from tests.services.stack import Stack, apply, plan
from tests.state.stand_in import v1_status, want_cpus
from tests.support.waiting import eventually


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(lease_renewer, "RENEW_S", 0.1)
    monkeypatch.setattr(writer_lease, "HOLD_S", 1.5)
    monkeypatch.setattr(writer_lease, "LAPSE_S", 2.0)
    monkeypatch.setattr(detect_ray_autoscaler, "MIN_SILENCE_S", 1.5)


@pytest.fixture
def other(stack, tmp_path):
    (tmp_path / "other").mkdir()
    second = Stack(tmp_path / "other")
    second.cloud = stack.cloud
    return second


async def until_hold(stack, code):
    def holds(status):
        return status.healthy and status.standing.hold.code == code

    return await stack.until(stack.status, holds, f"the hold to be {code!r}")


@contextlib.asynccontextmanager
async def rays_autoscaler(gcs, version):
    async def report():
        for turn in itertools.count(1):
            if version == "v1":
                gcs.store[keys.V1_STATUS] = v1_status("cpu", turn)
            elif gcs.autoscaling_state.autoscaler_state_version <= 2:
                gcs.autoscaling_state = ray_pb.AutoscalingState(
                    last_seen_cluster_resource_state_version=turn, autoscaler_state_version=2
                )
            await asyncio.sleep(0.1)

    task = asyncio.create_task(report())
    try:
        yield
    finally:
        task.cancel()


async def test_second_heliostat_says_who_writes_and_takes_over_when_that_one_stops(
    hasty, gcs, stack, other
):
    async with contextlib.AsyncExitStack() as first:
        await first.enter_async_context(stack.running(mirror=gcs.address))
        await until_hold(stack, "")
        await stack.pause_instances()
        async with other.running(mirror=gcs.address):
            want_cpus(gcs, 2)
            await other.until(other.status, lambda s: s.plan.launches, "a plan")
            status = await until_hold(other, "OTHER_WRITER")
            assert "another Heliostat holds this cluster: process" in status.standing.hold.message
            with pytest.raises(RefusedError, match="another Heliostat"):
                await apply(other, await plan(other, "by-hand", cpu=1))
            assert not stack.cloud.changes
            await first.aclose()
            await other.until_states(STARTING=2)


@pytest.mark.parametrize("keeping_storage", [True, False])
async def test_gcs_restart_leaves_the_same_one_writer(hasty, gcs, stack, other, keeping_storage):
    async with stack.running(mirror=gcs.address):
        await until_hold(stack, "")
        async with other.running(mirror=gcs.address):
            await until_hold(other, "OTHER_WRITER")
            gcs.answering.clear()
            await stack.until(stack.fleet, lambda f: f.standing.hold.code == "UNCONFIRMED", "it")
            gcs.restart(keeping_storage=keeping_storage)
            want_cpus(gcs, 1)
            gcs.answering.set()
            await stack.until_states(STARTING=1)
            await other.until_states(STARTING=1)
            holds = {(await each.fleet()).standing.hold.code for each in (stack, other)}
    assert (holds, len(stack.cloud.changes)) == ({"", "OTHER_WRITER"}, 1)


@pytest.mark.parametrize(("folder", "hold"), [("kept", ""), ("deleted", "OTHER_WRITER")])
async def test_restart_after_a_crash_waits_only_if_the_folder_is_gone(
    hasty, monkeypatch, gcs, stack, folder, hold
):
    monkeypatch.setattr(lease_renewer.LeaseRenewer, "release", lambda _: asyncio.sleep(0))
    async with stack.running(mirror=gcs.address):
        await until_hold(stack, "")
    if folder == "deleted":
        shutil.rmtree(stack.folder / "state")
    want_cpus(gcs, 1)
    with capture_logs() as logs:
        async with stack.running(mirror=gcs.address):
            await stack.until_states(STARTING=1)
    assert next((log["code"] for log in logs if log["event"] == "standing"), "") == hold


@pytest.mark.parametrize("version", ["v1", "v2"])
async def test_ray_that_starts_later_stops_us_until_it_has_gone(hasty, gcs, stack, version):
    async with stack.running(mirror=gcs.address):
        await until_hold(stack, "")
        for count in (1, 2, 3):
            want_cpus(gcs, count)
            await stack.until(stack.published, lambda s, n=count: len(s.pending_instances) == n, "")
        async with rays_autoscaler(gcs, version):
            status = await until_hold(stack, "OTHER_WRITER")
            assert f"Ray's own autoscaler ({version})" in status.standing.hold.message
            gcs.writes.clear()
            want_cpus(gcs, 4)
            await stack.until(stack.status, lambda s: s.plan.launches, "a plan")
            await gcs.polled()
            assert (gcs.writes, stack.cloud.targets["cpu"]) == ([], 3)
        await stack.until_states(STARTING=4)
        await eventually(lambda: len(gcs.autoscaling_state.pending_instances) == 4, "our report")
    with capture_logs() as logs:
        async with stack.running(mirror=gcs.address):
            await until_hold(stack, "")
    assert "standing" not in {log["event"] for log in logs}


async def test_read_only_v1_monitor_gets_a_warning_and_scaling_goes_on(gcs, stack):
    gcs.store[keys.V1_STATUS] = status = v1_status("node_" + "0f" * 28, 1)
    want_cpus(gcs, 1)
    async with stack.running(mirror=gcs.address):
        await stack.until_states(STARTING=1)
        assert "--no-monitor" in (await stack.fleet()).warnings[0]
    assert gcs.store[keys.V1_STATUS] == status
