"""A drain with no deadline comes with a placement group that keeps the node up for its results."""

import asyncio

import pytest

from heliostat import errors
from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1 import gcs_pb2
from heliostat_state.gcs.client import ClusterReplacedError, GcsClient
from heliostat_state.gcs.placeholders import cleanup, groups
from tests.state.caller import IDLE_TERMINATION, PREEMPTION, state_service
from tests.state.stand_in import HEAD, WORKER, node
from tests.support.waiting import eventually

ADDRESS = "node:10.0.0.2"
RUNNING_JOB, ENDED_JOB = b"\x02\0\0\0", b"\x01\0\0\0"
BUSY = "Busy workers on node."
# These tests run in virtual time.
LONG_S = 2 * cleanup.ABANDONED_AFTER_S


@pytest.fixture(autouse=True)
def worker(gcs):
    """It runs a task that asks for no resources."""
    gcs.jobs = [{"job_id": ENDED_JOB, "is_dead": True}, {"job_id": RUNNING_JOB}]
    head, worker = gcs.state.node_states
    worker.CopyFrom(node(WORKER, CPU=2, memory=2**34, object_store_memory=2**30, **{ADDRESS: 1}))
    worker.node_ip_address = "10.0.0.2"
    worker.node_activity.append(BUSY)
    head.total_resources[ADDRESS] = head.available_resources[ADDRESS] = 1
    return worker


def kinds(gcs):
    return [type(each) for each in gcs.writes]


async def until_removed(gcs):
    await eventually(lambda: not gcs.groups, "the placeholder to be removed", LONG_S)


async def test_node_gets_its_placeholder_before_the_drain_and_only_once(gcs, mirror):
    for _ in range(2):
        assert (await mirror.drain(WORKER, PREEMPTION)).is_accepted
    assert kinds(gcs) == [gcs_pb2.CreatePlacementGroupRequest, *[ray_pb.DrainNodeRequest] * 2]
    spec = gcs.writes[0].placement_group_spec
    assert (spec.creator_job_id, spec.placement_group_id[14:]) == (RUNNING_JOB, RUNNING_JOB)


@pytest.mark.parametrize(("reason", "deadline_ms"), [(IDLE_TERMINATION, 0), (PREEMPTION, 5000)])
async def test_other_drains_get_no_placeholder(gcs, mirror, reason, deadline_ms):
    await mirror.drain(WORKER, reason, deadline_timestamp_ms=deadline_ms)
    assert kinds(gcs) == [ray_pb.DrainNodeRequest]


@pytest.mark.parametrize("actors", [[], [{"job_id": ENDED_JOB}]])
async def test_job_that_has_ended_is_named_only_while_it_has_an_actor(gcs, mirror, actors):
    gcs.jobs = gcs.jobs[:1]
    gcs.actors = [gcs_pb2.ActorTableData(state="ALIVE", **each) for each in actors]
    assert (await mirror.drain(WORKER, PREEMPTION)).is_accepted
    assert [group_id[14:] for group_id in gcs.groups] == [each["job_id"] for each in actors]


async def test_job_of_a_replaced_cluster_is_not_named_to_the_new_gcs(gcs, worker, monkeypatch):
    async def list_and_be_replaced(client):
        gcs.restart(keeping_storage=False)
        await client.identify()
        return RUNNING_JOB

    monkeypatch.setattr(groups, "job_in_use", list_and_be_replaced)
    async with GcsClient(gcs.address) as client:
        await client.identify()
        with pytest.raises(ClusterReplacedError):
            await groups.place_on(client, worker)
    assert gcs.writes == []


@pytest.mark.parametrize("elsewhere", [HEAD, b"nowhere"])
async def test_node_that_does_not_get_its_placeholder_is_not_drained(gcs, mirror, elsewhere):
    gcs.place_groups_on = elsewhere
    with pytest.raises(errors.UnavailableError, match="is not drained"):
        await mirror.drain(WORKER, PREEMPTION)
    assert kinds(gcs) == [gcs_pb2.CreatePlacementGroupRequest, gcs_pb2.RemovePlacementGroupRequest]


@pytest.mark.parametrize("address_left", [1, 0.5, 0])
async def test_readers_do_not_see_the_placeholder(gcs, mirror, worker, address_left):
    worker.available_resources[ADDRESS] = address_left
    await gcs.polled()
    before = await mirror.node(WORKER)
    await mirror.drain(WORKER, PREEMPTION)
    after = await mirror.node(WORKER)
    assert worker.total_resources != before.total_resources
    for field in ("total_resources", "available_resources", "dynamic_labels"):
        assert getattr(after, field) == getattr(before, field)


async def test_address_that_only_the_activity_shows_in_use_is_not_asked_for(gcs, mirror, worker):
    worker.node_activity.append(f"Resource: {ADDRESS} currently in use.")
    await mirror.drain(WORKER, PREEMPTION)
    assert [group.bundles[0].unit_resources for group in gcs.groups.values()] == [{"memory": 1}]


async def test_placeholder_stays_for_tasks_and_then_for_objects(gcs, mirror, worker):
    await mirror.drain(WORKER, PREEMPTION)
    await asyncio.sleep(LONG_S)
    assert gcs.groups

    # The report of the task's end can come before that of its result.
    worker.node_activity.remove(BUSY)
    await asyncio.sleep(1.5)
    worker.available_resources["object_store_memory"] -= 2**20
    await asyncio.sleep(LONG_S)
    assert gcs.groups

    worker.available_resources["object_store_memory"] += 2**20
    await until_removed(gcs)


@pytest.mark.parametrize("read_only", [False, True])
async def test_next_service_removes_the_placeholder_unless_it_is_a_shadow(gcs, worker, read_only):
    async with state_service(gcs.address) as first:
        await first.drain(WORKER, PREEMPTION)
    worker.node_activity.remove(BUSY)
    async with state_service(gcs.address, read_only=read_only):
        await asyncio.sleep(2 * cleanup.EMPTY_FOR_S)
    assert bool(gcs.groups) == read_only


async def test_placeholder_of_a_drain_that_failed_is_removed_in_the_end(gcs, mirror):
    gcs.drain_failure = ("RpcError", "the raylet went away")
    with pytest.raises(errors.UnavailableError):
        await mirror.drain(WORKER, PREEMPTION)
    await asyncio.sleep(cleanup.ABANDONED_AFTER_S / 2)
    assert gcs.groups
    await until_removed(gcs)


async def test_placeholder_whose_node_has_died_is_no_demand_and_is_removed(gcs, mirror, worker):
    await mirror.drain(WORKER, PREEMPTION)
    worker.CopyFrom(node(WORKER, ray_pb.DEAD))
    [ours], users = gcs.groups, b"u" * 18
    for group_id in (ours, users):
        details = f"{group_id.hex()}:STRICT_PACK|RESCHEDULING"
        gcs.state.pending_gang_resource_requests.add(details=details)
        gcs.state.placement_group_load.placement_group_data.add(placement_group_id=group_id)
    await gcs.polled()
    shown = (await mirror.snapshot()).state
    assert len(shown.placement_group_load.placement_group_data) == 1
    await until_removed(gcs)
    assert shown.pending_gang_resource_requests == gcs.state.pending_gang_resource_requests
    assert shown.pending_gang_resource_requests[0].details.startswith(users.hex())
