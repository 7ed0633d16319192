"""Writing to a GCS and the guards before it, against the stand-in."""

import asyncio
import json
import math
from unittest.mock import AsyncMock

import pytest
from structlog.testing import capture_logs

from heliostat import errors
from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1 import gcs_pb2
from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat.model.demand import LabelRule
from heliostat.model.resources import HEAD_RESOURCE
from heliostat.wire.ray_state import read_snapshot
from heliostat_state import keys
from heliostat_state.gcs import tables
from heliostat_state.gcs.resource_requests import ResourceRequests
from tests.state.caller import IDLE_TERMINATION, PREEMPTION, floor_of, pending_types
from tests.state.stand_in import HEAD, WORKER, node
from tests.support.waiting import eventually


@pytest.mark.parametrize("stored_version", [0, 41, 2**63 - 1])
async def test_published_state_replaces_whatever_was_stored(gcs, mirror, stored_version):
    gcs.autoscaling_state.autoscaler_state_version = stored_version
    await gcs.polled()
    for node_type in ("first", "second"):
        await mirror.publish(node_type)
        assert pending_types(gcs.autoscaling_state) == [node_type]
        assert pending_types((await mirror.status()).autoscaling_state) == [node_type]


@pytest.mark.parametrize("keeping_storage", [False, True])
async def test_keys_are_set_once_and_again_after_a_restart(gcs, mirror, keeping_storage):
    request = state_pb.AdvertiseMetricsRequest(address="127.0.0.1:44217")
    await mirror.call(mirror.ours.AdvertiseMetrics, request)
    assert gcs.store == {keys.METRICS_ADDRESS: b"127.0.0.1:44217"}
    await mirror.publish("small")
    gcs.store.clear()
    await mirror.publish("small")
    await gcs.polled()
    assert gcs.store == {}
    gcs.restart(keeping_storage=keeping_storage)
    await gcs.polled()
    await mirror.publish("small")
    assert gcs.store == {keys.AUTOSCALER_V2: b"1", keys.METRICS_ADDRESS: b"127.0.0.1:44217"}


async def test_cluster_config_is_forwarded_with_fields_that_we_do_not_declare(gcs, mirror):
    request = ray_pb.ReportClusterConfigRequest(cluster_config={"max_resources": {"CPU": 8}})
    request.cluster_config.MergeFromString(b"\x98\x06\x07")
    await mirror.call(mirror.rays.ReportClusterConfig, request)
    assert [each.SerializeToString() for each in gcs.writes] == [request.SerializeToString()]


async def test_request_resources_that_changed_last_wins(gcs, mirror):
    await mirror.request_cpus(3)
    assert floor_of(await mirror.snapshot()) == [({"CPU": 1}, 3)]
    gcs.store[keys.RESOURCE_REQUEST] = b'[{"GPU": 1}, {"GPU": 1.0}, {}]'
    await mirror.until(lambda s: floor_of(s) == [({"GPU": 1}, 2)], "the key to win")
    gcs.state.cluster_resource_constraints[0].resource_requests[0].count = 4
    await mirror.until(lambda s: floor_of(s) == [({"CPU": 1}, 4)], "the constraint to win")
    gcs.store[keys.RESOURCE_REQUEST] = b"[]"
    await mirror.until(lambda s: floor_of(s) == [], "the key to clear it")
    gcs.store[keys.RESOURCE_REQUEST] = b'[{"TPU": 1}]'
    await mirror.request_cpus(4)
    assert floor_of(await mirror.snapshot()) == [({"CPU": 1}, 4)]


async def test_unreadable_request_is_logged_and_the_last_good_one_stays(gcs, mirror):
    gcs.store[keys.RESOURCE_REQUEST] = b'[{"GPU": 1}]'
    good = await mirror.until(floor_of, "the request")
    with capture_logs() as logs:
        gcs.store[keys.RESOURCE_REQUEST] = b"[{"
        await eventually(lambda: logs, "the warning")
    assert [log["event"] for log in logs] == ["resource_request_ignored"]
    assert (await mirror.snapshot()).version == good.version


@pytest.mark.parametrize(
    "value",
    [
        b"\xff",
        b"{}",
        b"[1]",
        b'[{"CPU": "1"}]',
        b'[{"CPU": NaN}]',
        b'[{"CPU": -1}]',
        b'[{"\\ud800": 1}]',
        b'[{"resources": {"CPU": 1}, "label_selector": {"a": 1}}]',
        pytest.param(b"[" * 100_000, id="deep"),
    ],
)
def test_malformed_request_in_the_key_is_an_input_error(value):
    with pytest.raises(errors.InvalidInputError):
        ResourceRequests().see_key(value)


def test_request_in_the_key_keeps_its_label_selector():
    entry = {"resources": {"CPU": 1}, "label_selector": {"a": "x", "b": "!in(z, y)"}}
    floor, state = ResourceRequests(), ray_pb.ClusterResourceState()
    floor.see_key(json.dumps([entry]).encode())
    floor.apply(state)
    [request] = read_snapshot(state, "", 0).demand.floor
    assert request.bundle.selectors == ((LabelRule("a", ("x",)), LabelRule("b", ("y", "z"), True)),)


@pytest.mark.parametrize(("count", "amount"), [(-1, 1), (10**15, 1), (1, math.nan), (1, -1)])
async def test_malformed_constraint_is_not_forwarded(gcs, mirror, count, amount):
    with pytest.raises(errors.InvalidInputError, match=r"resource_requests\[0\]"):
        await mirror.request_cpus(count, amount)
    assert gcs.writes == []


@pytest.mark.parametrize(
    ("node_id", "reason", "deadline_ms", "error", "text"),
    [
        (b"", PREEMPTION, 0, errors.InvalidInputError, "node_id"),
        (WORKER.hex().encode(), PREEMPTION, 0, errors.InvalidInputError, "not hex text"),
        (WORKER, 0, 0, errors.InvalidInputError, "reason"),
        (WORKER, 3, 0, errors.InvalidInputError, "reason"),
        (WORKER, PREEMPTION, -1, errors.InvalidInputError, "deadline"),
        (WORKER, PREEMPTION, 2**63 - 1, errors.InvalidInputError, "deadline"),
        (b"u" * 28, PREEMPTION, 0, errors.NotFoundError, "not in the cluster"),
        (HEAD, IDLE_TERMINATION, 0, errors.RefusedError, "head"),
        (HEAD, PREEMPTION, 0, errors.RefusedError, "head"),
    ],
)
async def test_bad_drain_is_not_forwarded(gcs, mirror, node_id, reason, deadline_ms, error, text):
    with pytest.raises(error, match=text):
        await mirror.drain(node_id, reason, deadline_timestamp_ms=deadline_ms)
    assert gcs.writes == []


async def test_drain_is_decided_on_a_state_read_just_now(gcs, mirror):
    gcs.state.node_states.append(node(b"n" * 28, CPU=1))
    assert (await mirror.drain(b"n" * 28)).is_accepted
    assert (await mirror.node(b"n" * 28)).status == ray_pb.DRAINING
    gcs.state.node_states[1].total_resources[HEAD_RESOURCE] = 1
    with pytest.raises(errors.RefusedError, match="head"):
        await mirror.drain(WORKER)


@pytest.mark.parametrize("state", ["PENDING_CREATION", "RESTARTING"])
async def test_idle_drain_is_refused_only_for_the_node_of_a_starting_actor(gcs, mirror, state):
    others = [bytes([number]) * 28 for number in range(8)]
    gcs.state.node_states.extend(node(each, CPU=1) for each in others)
    assert (await mirror.drain(others.pop(), IDLE_TERMINATION)).is_accepted
    gcs.actors.append(gcs_pb2.ActorTableData(state=state, address={"node_id": WORKER}))
    drains = (mirror.drain(each, IDLE_TERMINATION) for each in (WORKER, *others))
    refused, *accepted = await asyncio.gather(*drains)
    assert all(each.is_accepted for each in accepted)
    assert not refused.is_accepted
    assert "an actor is starting" in refused.rejection_reason_message
    assert WORKER not in [each.node_id for each in gcs.writes]

    # A pre-emption cannot be refused, and a node that is draining has already agreed.
    assert (await mirror.drain(WORKER, PREEMPTION, deadline_timestamp_ms=1)).is_accepted
    assert (await mirror.drain(WORKER, IDLE_TERMINATION)).is_accepted


async def test_idle_drain_is_not_forwarded_if_actors_cannot_be_listed(gcs, mirror, monkeypatch):
    failure = AsyncMock(side_effect=errors.UnavailableError("no list"))
    monkeypatch.setattr(tables, "read_bounded_list", failure)
    with pytest.raises(errors.UnavailableError, match="no list"):
        await mirror.drain(WORKER, IDLE_TERMINATION)
    assert gcs.writes == []


async def test_node_that_could_be_the_head_is_not_drained(gcs, mirror):
    gcs.state.node_states[0].CopyFrom(node(HEAD, CPU=1))
    gcs.state.node_states[1].CopyFrom(node(WORKER))
    for node_id in (HEAD, WORKER):
        with pytest.raises(errors.RefusedError, match="head"):
            await mirror.drain(node_id)
    assert gcs.writes == []


async def test_drain_of_a_dead_node_is_accepted_without_being_forwarded(gcs, mirror):
    gcs.state.node_states[1].CopyFrom(node(WORKER, ray_pb.DEAD))
    assert (await mirror.drain(WORKER)).is_accepted
    with pytest.raises(errors.RefusedError, match="dead"):
        await mirror.resize(WORKER, {"CPU": 1})
    assert gcs.writes == []


@pytest.mark.real_time
async def test_drain_is_an_error_while_the_gcs_hangs(impatient, gcs, mirror):
    gcs.answering.clear()
    with pytest.raises(errors.TimedOutError):
        await mirror.drain(WORKER)
    gcs.answering.set()
    await gcs.polled()
    assert gcs.writes == []


@pytest.mark.parametrize(
    ("details", "error"),
    [("Invalid", errors.InvalidInputError), ("RpcError", errors.UnavailableError)],
)
async def test_failed_drain_is_an_error_with_the_gcs_own_words(gcs, mirror, details, error):
    gcs.drain_failure = (details, "the raylet went away")
    with pytest.raises(error, match="the raylet went away"):
        await mirror.drain(WORKER)


@pytest.mark.parametrize(
    ("node_id", "resources", "error", "text"),
    [
        (b"short", {"CPU": 1}, errors.InvalidInputError, "node_id"),
        (b"u" * 28, {"CPU": 1}, errors.NotFoundError, "not in the cluster"),
        (WORKER, {}, errors.InvalidInputError, "empty"),
        (WORKER, {"CPU": math.nan}, errors.InvalidInputError, "nan"),
        (WORKER, {"CPU": -1}, errors.InvalidInputError, "-1"),
        (HEAD, {HEAD_RESOURCE: 0}, errors.InvalidInputError, "identify nodes"),
        (WORKER, {"CPU": 1}, errors.UnsupportedError, "the GCS"),
    ],
)
async def test_resize_that_cannot_work_says_why(gcs, mirror, node_id, resources, error, text):
    gcs.like_ray_2_47 = True
    with pytest.raises(error, match=text):
        await mirror.resize(node_id, resources)


async def test_only_the_keys_of_ray_status_are_readable_and_none_is_writable(gcs, mirror):
    gcs.store = {keys.AUTOSCALING_ERROR: b"oops", (b"password", b"cluster"): b"hidden"}
    assert (await mirror.key(*keys.AUTOSCALING_ERROR)).value == b"oops"
    assert (await mirror.key(*keys.CLUSTER_METADATA)).status.code == keys.NOT_FOUND
    for key in ((b"password", b"cluster"), (keys.AUTOSCALING_ERROR.name, b"another")):
        with pytest.raises(errors.RefusedError):
            await mirror.key(*key)
    with pytest.raises(errors.RefusedError):
        await mirror.call(mirror.store.InternalKVPut, gcs_pb2.InternalKVPutRequest(key=b"a"))
    assert gcs.writes == []


async def test_heartbeat_is_refused_while_a_gcs_is_mirrored(mirror):
    with pytest.raises(errors.RefusedError, match="mirrors the GCS"):
        await mirror.heartbeat("a")
