"""When the services end an idle cluster, and what they say until then."""

import asyncio

import pytest

from heliostat.api.ray.v1 import gcs_pb2
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.errors import RefusedError
from heliostat.model.write_status import Mode
from tests.config.manifests import edited
from tests.services.stack import Stack
from tests.support.fake_provider import FakeProvider
from tests.support.waiting import eventually

TIMEOUT_S = 40
ACTOR = gcs_pb2.ActorTableData(state="ALIVE", is_detached=True, name="cache", ray_namespace="app")


def configured(stack, policy="Suspend"):
    """Returns the list to which each ending of the cluster adds its time."""
    ended = []

    class Provider(FakeProvider):
        async def end_cluster(self, options, *, dry_run):
            if stack.refusal:
                raise RefusedError(stack.refusal)
            if not dry_run:
                ended.append(stack.clock())

    options = f"{{timeoutSeconds: {TIMEOUT_S}, policy: {policy}}}"
    fields = ("\nspec:", f"\nspec:\n  idleTerminationOptions: {options}")
    stack.write_config(edited(fields, ("minReplicas: 1", "minReplicas: 0")))
    stack.provider, stack.refusal = Provider, ""
    return ended


async def note(stack, code):
    async def find():
        return [x.message for x in (await stack.status()).plan.notes if x.code == code]

    return (await eventually(find, f"a note with the code {code}", 120))[0]


async def history(stack):
    events = await stack.events(kind=telemetry_pb2.EVENT_KIND_IDLE_TERMINATION)
    return [each.reason.code for each in events]


async def ends_a_whole_timeout_from_now(stack, ended):
    now_s = stack.clock()
    assert not ended
    await eventually(lambda: ended, "the cluster to be ended", 3 * TIMEOUT_S)
    assert ended[0] >= now_s + TIMEOUT_S


@pytest.mark.parametrize(("policy", "outcome"), [("Suspend", "suspended"), ("Delete", "deleted")])
async def test_detached_actor_keeps_the_cluster_and_the_wait_begins_at_its_end(
    stack, gcs, policy, outcome
):
    ended = configured(stack, policy)
    gcs.actors.append(ACTOR)
    async with stack.running(mirror=gcs.address):
        assert "the detached actor 'cache'" in await note(stack, "CLUSTER_IN_USE")
        await asyncio.sleep(2 * TIMEOUT_S)
        gcs.actors.clear()
        waiting = asyncio.create_task(ends_a_whole_timeout_from_now(stack, ended))
        outlook = await note(stack, "CLUSTER_IDLE")
        assert f"it will be {outcome} at" in outlook
        assert outlook in [each.message for each in (await stack.explain("")).plan.notes]
        await waiting
        assert await eventually(lambda: history(stack), "the event") == [
            f"CLUSTER_{outcome.upper()}"
        ]


async def driver_comes_and_goes(stack, gcs):
    gcs.jobs.append(gcs_pb2.JobTableData(job_id=b"\1\0\0\0", is_dead=True, end_time=1))


async def job_without_a_driver_comes_and_goes(stack, gcs):
    gcs.store[b"_ray_internal_job_info_echo", b"job"] = b"{}"


async def cluster_is_replaced(stack, gcs):
    gcs.restart(keeping_storage=False)


async def gcs_is_silent(stack, gcs):
    gcs.answering.clear()
    await asyncio.sleep(2 * TIMEOUT_S)
    gcs.answering.set()


async def provider_cannot_be_read(stack, gcs):
    stack.cloud.listing_fails = True
    await asyncio.sleep(2 * TIMEOUT_S)
    stack.cloud.listing_fails = False


async def scaling_is_paused(stack, gcs):
    await stack.pause_instances()
    assert "scaling is paused" in await note(stack, "IDLE_TERMINATION_HELD")
    await asyncio.sleep(2 * TIMEOUT_S)
    await stack.resume_instances()


async def clock_jumps(stack, gcs):
    await stack.jump_clock(3600)


@pytest.mark.parametrize(
    "interruption",
    [
        driver_comes_and_goes,
        job_without_a_driver_comes_and_goes,
        cluster_is_replaced,
        gcs_is_silent,
        provider_cannot_be_read,
        scaling_is_paused,
        clock_jumps,
    ],
)
async def test_wait_begins_again_when(stack, gcs, interruption):
    ended = configured(stack)
    async with stack.running(mirror=gcs.address):
        await note(stack, "CLUSTER_IDLE")
        await asyncio.sleep(TIMEOUT_S / 2)
        await interruption(stack, gcs)
        await ends_a_whole_timeout_from_now(stack, ended)


async def test_wait_begins_again_after_a_restart(stack, gcs):
    ended = configured(stack)
    async with stack.running(mirror=gcs.address):
        await note(stack, "CLUSTER_IDLE")
    await asyncio.sleep(2 * TIMEOUT_S)
    async with stack.running(mirror=gcs.address):
        await ends_a_whole_timeout_from_now(stack, ended)


@pytest.mark.parametrize(
    ("mode", "cause"), [(Mode.SHADOW, "shadow mode"), (Mode.SCALE_UP_ONLY, "scale-up-only mode")]
)
async def test_only_the_active_mode_ends_a_cluster(stack, gcs, mode, cause):
    ended = configured(stack)
    async with stack.running(mirror=gcs.address, mode=mode):
        await asyncio.sleep(2 * TIMEOUT_S)
        assert cause in await note(stack, "IDLE_TERMINATION_HELD")
    assert not ended


async def test_standby_ends_no_cluster(stack, gcs, tmp_path_factory):
    standby = Stack(tmp_path_factory.mktemp("standby"))
    ended = configured(standby)
    async with stack.running(mirror=gcs.address):
        await stack.until(stack.status, lambda status: status.healthy, "the writer")
        async with standby.running(mirror=gcs.address):
            await asyncio.sleep(2 * TIMEOUT_S)
            assert "Heliostat" in await note(standby, "IDLE_TERMINATION_HELD")
    assert not ended


async def test_missing_permission_is_reported_before_the_time_is_up_and_recorded_once(stack, gcs):
    ended = configured(stack, "Delete")
    stack.refusal, began_s = "the Role lacks delete", stack.clock()
    async with stack.running(mirror=gcs.address):
        assert stack.refusal in await note(stack, "IDLE_TERMINATION_FAILED")
        assert stack.clock() < began_s + TIMEOUT_S
        await asyncio.sleep(2 * TIMEOUT_S)
        assert await history(stack) == ["IDLE_TERMINATION_FAILED"]
        stack.refusal = ""
        await eventually(lambda: ended, "the cluster to be deleted")
