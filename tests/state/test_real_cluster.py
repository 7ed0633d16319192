"""One real cluster, a head and a worker with token auth on, behind the service."""

import asyncio
import math
import sys
from importlib import metadata

import grpc
import pytest
from ray.core.generated import autoscaler_pb2 as rays_own
from ray.core.generated import autoscaler_pb2_grpc as rays_own_grpc

from heliostat import errors
from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat.model.provider import Change, GroupChange
from heliostat.model.resources import HEAD_RESOURCE, UNIT
from heliostat.model.spec import ClusterSpec, NodeType
from heliostat.rpc.auth import Security
from heliostat_instances.providers.process.head import LocalHead
from heliostat_instances.providers.process.provider import ProcessProvider
from heliostat_state.gcs.mirror import Mirror
from tests.state.caller import PREEMPTION, floor_of, pending_types, state_service
from tests.state.real_ray import ray_status, read_directly, request_resources
from tests.support.waiting import eventually

pytestmark = pytest.mark.ray

SPEC = ClusterSpec("state", "process", {"small": NodeType("small", {"CPU": 2 * UNIT}, 1)}, "", 1)


@pytest.fixture(scope="module")
def head():
    with LocalHead() as started:
        yield started


@pytest.fixture
async def caller(head, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", head.token)
    async with state_service(head.address) as started:
        await started.fresh()
        yield started


@pytest.fixture
async def worker(head, caller, tmp_path):
    """The id of a worker node that is idle."""

    def idle_workers(snapshot):
        idle = (node for node in snapshot.state.node_states if node.status == ray_pb.IDLE)
        return [node.node_id for node in idle if node.ray_node_type_name == "small"]

    provider = ProcessProvider(SPEC.name, head.address, tmp_path, env=head.env)
    try:
        revision = (await provider.observe()).revision
        assert not await provider.apply(Change(revision, {"small": GroupChange(1)}), SPEC)
        yield idle_workers(await caller.until(idle_workers, "the worker to join"))[0]
    finally:
        await provider.remove_all()


def head_of(state):
    [node] = [node for node in state.node_states if HEAD_RESOURCE in node.total_resources]
    return node


async def test_idle_cluster_is_mirrored_and_wakes_no_watcher(head, caller):
    await caller.until(lambda s: head_of(s.state).status == ray_pb.IDLE, "an idle head")
    stream = caller.watch()
    first = (await stream.read()).snapshot
    mirrored = head_of(first.state)
    actual = head_of((await read_directly(head)).cluster_resource_state)
    assert (mirrored.node_id, mirrored.labels) == (actual.node_id, actual.labels)
    assert mirrored.total_resources == actual.total_resources
    goal_ms = mirrored.idle_duration_ms + 3000
    later = await caller.until(
        lambda s: head_of(s.state).idle_duration_ms > goal_ms, "three of the raylet's reports"
    )
    assert later.version == first.version
    await caller.request_cpus(7)
    assert floor_of((await stream.read()).snapshot) == [({"CPU": 1}, 7)]


@pytest.mark.parametrize(
    ("token", "account"),
    [(None, "Heliostat found none in RAY_AUTH_TOKEN"), ("wrong", "Heliostat sent RAY_AUTH")],
)
async def test_missing_or_wrong_token_is_explained(head, monkeypatch, token, account):
    if token:
        monkeypatch.setenv("RAY_AUTH_TOKEN", token)
    async with state_service(head.address) as caller:
        snapshot = await caller.until(lambda s: account in s.problem, "the explanation")
    assert snapshot.freshness == state_pb.FRESHNESS_NO_DATA


async def test_state_published_after_our_restart_is_not_discarded(head, caller):
    for _ in range(3):
        await caller.publish("before")
    async with state_service(head.address) as restarted:
        await restarted.publish("after")
    assert pending_types((await read_directly(head)).autoscaling_state) == ["after"]


async def test_calls_that_would_crash_ray_leave_it_running(head, caller, worker):
    head_id = head_of((await caller.snapshot()).state).node_id
    ahead = ray_pb.GetClusterResourceStateRequest(last_seen_cluster_resource_state_version=2**62)
    reply = await caller.call(caller.rays.GetClusterResourceState, ahead)
    assert head_of(reply.cluster_resource_state).node_id == head_id
    for refused, error in (
        (lambda: caller.drain(worker.hex().encode()), errors.InvalidInputError),
        (lambda: caller.drain(worker, 0), errors.InvalidInputError),
        (lambda: caller.drain(worker, 7), errors.InvalidInputError),
        (lambda: caller.drain(head_id), errors.RefusedError),
        (lambda: caller.drain(head_id, PREEMPTION), errors.RefusedError),
        (lambda: caller.resize(b"short", {"CPU": 1}), errors.InvalidInputError),
        (lambda: caller.resize(worker, {"CPU": math.nan}), errors.InvalidInputError),
        (lambda: caller.resize(head_id, {HEAD_RESOURCE: 0}), errors.InvalidInputError),
    ):
        with pytest.raises(error):
            await refused()

    # Only a live raylet, reached through a live GCS, can answer a resize.
    for node_id in (head_id, worker):
        assert (await caller.resize(node_id, {"CPU": 3})).total_resources["CPU"] == 3
        assert (await caller.node(node_id)).total_resources["CPU"] == 3
    with pytest.raises(errors.InvalidInputError, match="GPU"):
        await caller.resize(worker, {"GPU": 1})

    async def accepted():
        return (await caller.drain(worker)).is_accepted

    await eventually(accepted, "a proper drain to be accepted")
    assert (await caller.node(worker)).status in (ray_pb.DRAINING, ray_pb.DEAD)
    actual = head_of((await read_directly(head)).cluster_resource_state)
    assert actual.status in (ray_pb.IDLE, ray_pb.RUNNING)


async def test_request_resources_with_the_v2_flag_on_is_the_constraint(head, caller):
    await request_resources(head, "bundles=[{'GPU': 1}] * 2")
    await caller.until(lambda s: floor_of(s) == [({"GPU": 1}, 2)], "the request")


WAITING_GROUPS = """
import ray, ray.util, sys
ray.init()
ray.get(ray.util.placement_group([{"memory": ray.cluster_resources()["memory"]}]).ready())
ray.util.placement_group([{"memory": 2**20}])
ray.util.placement_group([{"GPU": 1}] * 2, "STRICT_SPREAD")
sys.stdin.read()
"""


async def test_waiting_placement_groups_are_all_gangs_and_their_retries_wake_no_watcher(
    head, caller
):
    def attempts(state):
        groups = state.placement_group_load.placement_group_data
        return sum(group.stats.scheduling_attempt for group in groups)

    async def has_retried():
        return attempts((await read_directly(head)).cluster_resource_state) > attempts(first.state)

    def is_settled(snapshot):
        is_full = not head_of(snapshot.state).available_resources.get("memory")
        return is_full and len(snapshot.state.pending_gang_resource_requests) == 2

    driver = await asyncio.create_subprocess_exec(
        sys.executable, "-c", WAITING_GROUPS, env=head.env, stdin=asyncio.subprocess.PIPE
    )
    try:
        first = await caller.until(is_settled, "both placement groups to wait")
        groups = first.state.placement_group_load.placement_group_data
        gangs = first.state.pending_gang_resource_requests
        assert {each.placement_group_id.hex(): len(each.bundles) for each in groups} == {
            each.details.partition(":")[0]: len(each.requests) for each in gangs
        }
        await eventually(has_retried, "the GCS to try a group again")
        later = (await read_directly(head)).cluster_resource_state
        # The driver's own workers come and go.
        later.ClearField("node_states")
        first.state.ClearField("node_states")
        mirror = Mirror()
        assert [mirror.update(state, 0, 0) for state in (first.state, later)] == [[], None]
    finally:
        await driver.communicate(b"")
    await caller.until(lambda s: not s.state.pending_gang_resource_requests, "the groups to go")


async def test_snapshot_has_the_version_that_the_gcs_reports(caller):
    await caller.until(lambda s: s.ray_version == metadata.version("ray"), "Ray's version")


async def test_rays_own_stub_calls_us_in_the_same_process(caller):
    async with grpc.aio.insecure_channel(caller.address) as channel:
        stub = rays_own_grpc.AutoscalerStateServiceStub(channel)
        request = rays_own.ReportAutoscalingStateRequest()
        request.autoscaling_state.pending_instances.add(instance_id="i-1")
        await stub.ReportAutoscalingState(request, timeout=10)
        reply = await stub.GetClusterStatus(rays_own.GetClusterStatusRequest(), timeout=10)
    assert reply.autoscaling_state.pending_instances[0].instance_id == "i-1"
    assert reply.cluster_resource_state.cluster_session_name.startswith("session_")


@pytest.mark.parametrize("source", ["gcs", "heartbeats"])
async def test_ray_status_works_against_us_with_and_without_a_token(head, monkeypatch, source):
    monkeypatch.setenv("RAY_AUTH_TOKEN", head.token)

    async def status(token, *flags):
        gcs_address = head.address if source == "gcs" else None
        async with state_service(gcs_address, Security(token), heartbeat_timeout_s=240) as caller:
            if source == "heartbeats":
                bundles = [{"resources": {"GPU": 1}, "count": 2}]
                await caller.heartbeat(
                    "a",
                    node_type="head",
                    total_resources={"CPU": 2},
                    waiting_bundles=bundles,
                    pending_placement_groups=[{"strategy": "STRICT_PACK", "bundles": bundles}],
                )
            await caller.fresh()
            await caller.publish("large")
            auth = {"RAY_AUTH_TOKEN": token} if token else {"RAY_AUTH_MODE": "disabled"}
            return await ray_status(head.env | auth, caller.address, *flags)

    plain, verbose = await asyncio.gather(status(None), status("our-own-token", "-v"))
    for output in (plain, verbose):
        assert "1 head" in output
        assert "large, 1 launching" in output
    assert "Node: " in verbose
    if source == "heartbeats":
        assert "{'GPU': 1.0}: 2+ pending tasks/actors" in plain
        assert "(STRICT_PACK): 1+ pending placement groups" in plain
