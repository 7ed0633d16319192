"""The heartbeat protocol, over gRPC."""

import math

import pytest

from heliostat import errors
from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat.model.demand import Strategy
from heliostat.wire.ray_state import MAX_COUNT, read_snapshot
from heliostat_state.service import StateService
from tests.state.caller import PREEMPTION, floor_of, pending_types, state_service

BUSY = {"total_resources": {"CPU": 2}}
IDLE = BUSY | {"available_resources": {"CPU": 2}, "idle_duration": {"seconds": 60}}
CPU = {"resources": {"CPU": 1}}
IN_ZONE = {"label_constraints": [{"label_key": "zone", "operator": 1, "label_values": ["a"]}]}


def group(*bundles, **fields):
    return {"pending_placement_groups": [{"bundles": bundles, **fields}]}


async def test_no_data_differs_from_a_cluster_whose_nodes_were_all_pruned():
    async with state_service(heartbeat_timeout_s=0.3) as caller:
        stream = caller.watch()
        assert (await stream.read()).snapshot.freshness == state_pb.FRESHNESS_NO_DATA
        assert (await caller.summary()).capacity == ""
        with pytest.raises(errors.UnavailableError, match="no node has sent a heartbeat"):
            await caller.status()
        reply = await caller.heartbeat("a", waiting_bundles=[CPU], **BUSY)
        assert reply.timeout.ToMilliseconds() == 300
        while (snapshot := (await stream.read()).snapshot).state.node_states:
            pass
        assert snapshot.freshness == state_pb.FRESHNESS_FRESH
        assert not snapshot.state.pending_resource_requests
        summary = await caller.summary()
        assert (summary.capacity, summary.HasField("idle_durations")) == ("0 CPUs", False)


async def test_node_is_listed_as_a_gcs_would_list_it(fed):
    named = {"ip": "10.0.0.1", "instance_id": "i-1", "node_type": "small", "labels": {"zone": "a"}}
    reply = await fed.heartbeat("AB" * 28, **named, **IDLE)
    await fed.heartbeat("head", is_head=True)
    assert reply.node_id == b"\xab" * 28
    nodes = {node.is_head: node for node in read_snapshot((await fed.fresh()).state, "", 100).nodes}
    worker = nodes[False]
    assert (worker.ip, worker.instance_id, worker.node_type, worker.labels) == (*named.values(),)
    assert worker.available == worker.total == {"CPU": 20_000}
    assert 30 < worker.idle_since_s <= 40
    assert nodes[True].idle_since_s is None


async def test_demand_is_summed_over_nodes_and_replaced_by_each_heartbeat(fed):
    picky = CPU | {"label_selectors": [IN_ZONE]}
    await fed.heartbeat("a", waiting_bundles=[CPU | {"count": 100}])
    await fed.heartbeat("a", waiting_bundles=[CPU, CPU | {"count": 2}, picky])
    await fed.heartbeat("b", infeasible_bundles=[CPU, {"resources": {"GPU": 1}, "count": 0}])
    requests = read_snapshot((await fed.snapshot()).state, "", 0).demand.requests
    assert {str(bundle): copies for bundle, copies in requests} == {
        "{1 CPU}": 4,
        "{1 CPU} on zone in (a)": 1,
    }


async def test_summed_demand_stays_within_what_readers_accept(fed):
    for name in "ab":
        await fed.heartbeat(name, waiting_bundles=[CPU | {"count": MAX_COUNT}])
    assert read_snapshot((await fed.snapshot()).state, "", 0).demand.requests[0].copies == MAX_COUNT


@pytest.mark.parametrize("strategy", Strategy)
async def test_placement_group_takes_ray_form_and_counts_once(fed, strategy):
    bundle = CPU | {"count": 2, "label_selectors": [IN_ZONE]}
    for name in "ab":
        await fed.heartbeat(name, **group(bundle, id="train:1", strategy=strategy.value))
    state = (await fed.snapshot()).state
    [raw], [gang] = state.pending_gang_resource_requests, read_snapshot(state, "", 0).demand.gangs
    assert raw.details == f"{gang.id}:{strategy.name}|PENDING"
    assert (gang.strategy, len(bytes.fromhex(gang.id))) == (strategy, 18)
    assert list(map(str, gang.bundles)) == ["{1 CPU} on zone in (a)"] * 2
    strict = strategy.name.startswith("STRICT")
    assert [len(each.placement_constraints) for each in raw.requests] == [strict] * 2


async def test_groups_without_an_id_are_told_apart_and_keep_their_ids(fed):
    async def ids(*groups):
        await fed.heartbeat("a", pending_placement_groups=groups)
        return {
            each.details for each in (await fed.snapshot()).state.pending_gang_resource_requests
        }

    small, large = {"bundles": [CPU]}, {"bundles": [CPU, CPU]}
    before, after = await ids(large, small, small), await ids(small, small)
    assert (len(before), len(after)) == (3, 2)
    assert after < before


async def test_repeated_heartbeat_does_not_change_the_version(fed):
    for name in "ab":
        await fed.heartbeat(name, **IDLE, **group(CPU))
    version = (await fed.snapshot()).version
    await fed.heartbeat("a", **IDLE, **group(CPU))
    assert (await fed.snapshot()).version == version


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"node_id": " "}, "node_id"),
        ({"total_resources": {"CPU": math.nan}}, "total_resources: 'CPU' is nan"),
        ({"total_resources": {"CPU": math.inf}}, "total_resources: 'CPU' is inf"),
        ({"total_resources": {"": 1}}, "total_resources: a resource has no name"),
        (BUSY | {"available_resources": {"CPU": -1}}, "available_resources: 'CPU' is -1"),
        (BUSY | {"available_resources": {"CPU": 3}}, "more than the 2.0 in total_resources"),
        (BUSY | {"available_resources": {"GPU": 1}}, "available_resources: 'GPU'"),
        ({"idle_duration": {"seconds": -1}}, "idle_duration"),
        ({"idle_duration": {"seconds": 2**62}}, "idle_duration"),
        ({"waiting_bundles": [CPU, CPU | {"count": -1}]}, "waiting_bundles[1].count"),
        ({"infeasible_bundles": [{"resources": {"a": -1}}]}, "infeasible_bundles[0].resources"),
        (
            {"waiting_bundles": [{"label_selectors": [{"label_constraints": [{}]}]}]},
            "waiting_bundles[0].label_selectors",
        ),
        (group(), "pending_placement_groups[0].bundles"),
        (group(CPU | {"count": 10**9}), "pending_placement_groups[0].bundles"),
        (group(CPU, strategy=9), "pending_placement_groups[0].strategy"),
    ],
)
async def test_malformed_heartbeat_names_the_field_and_changes_nothing(fed, fields, text):
    with pytest.raises(errors.InvalidInputError) as raised:
        await fed.heartbeat(**{"node_id": "a"} | fields)
    assert text in str(raised.value)
    assert (await fed.snapshot()).freshness == state_pb.FRESHNESS_NO_DATA


@pytest.mark.parametrize(
    "fields",
    [{"labels": {"a": "x" * 2**20}}, group({"resources": {"x" * 5000: 1}, "count": 10_000})],
    ids=["as sent", "once expanded"],
)
async def test_heartbeat_that_is_too_large_is_refused(fed, fields):
    with pytest.raises(errors.LimitExceededError, match="limit"):
        await fed.heartbeat("a", **fields)


@pytest.mark.parametrize("timeout_s", [0, -1, math.nan, math.inf])
def test_senseless_timeout_is_refused(timeout_s):
    with pytest.raises(errors.InvalidInputError, match="heartbeat timeout"):
        StateService(None, timeout_s)


async def test_drain_travels_in_the_reply_and_ends_in_a_dead_node(fed):
    node_id = (await fed.heartbeat("a", instance_id="i-1", **BUSY)).node_id
    refused = await fed.drain(node_id)
    assert not refused.is_accepted
    assert "CPU" in refused.rejection_reason_message
    drained = await fed.drain(
        node_id, PREEMPTION, reason_message="spot", deadline_timestamp_ms=5000
    )
    assert drained.is_accepted
    assert (await fed.node(node_id)).status == ray_pb.DRAINING
    reply = await fed.heartbeat("a", instance_id="i-1", **BUSY)
    assert reply.drain == state_pb.Drain(reason=PREEMPTION, message="spot", deadline={"seconds": 5})
    await fed.heartbeat("a", instance_id="i-1", stopped=True, **BUSY)
    dead = ray_pb.NodeState(node_id=node_id, instance_id="i-1", status=ray_pb.DEAD)
    assert await fed.node(node_id) == dead
    assert (await fed.drain(node_id)).is_accepted
    assert not (await fed.summary()).nodes


async def test_guards_hold_without_a_gcs(fed):
    head = (await fed.heartbeat("head", is_head=True, **IDLE)).node_id
    await fed.heartbeat("head", **IDLE)
    with pytest.raises(errors.RefusedError, match="head"):
        await fed.drain(head, PREEMPTION)
    with pytest.raises(errors.NotFoundError):
        await fed.drain(b"u" * 28)
    with pytest.raises(errors.InvalidInputError):
        await fed.drain(head, 0)
    with pytest.raises(errors.RefusedError, match="needs a GCS"):
        await fed.resize(head, {"CPU": 1})


async def test_floor_and_published_state_are_kept_without_a_gcs(fed):
    await fed.heartbeat("a")
    before = await fed.snapshot()
    await fed.request_cpus(3)
    after = await fed.snapshot()
    assert floor_of(after) == [({"CPU": 1}, 3)]
    assert after.version != before.version
    for node_type in ("first", "second"):
        await fed.publish(node_type)
        assert pending_types((await fed.status()).autoscaling_state) == [node_type]
    assert (await fed.snapshot()).version == after.version
