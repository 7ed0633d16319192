"""No caller can take so much of a server that the loop, or another caller, goes without."""

import asyncio
import threading

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from heliostat.api.state.v1 import state_pb2, state_pb2_grpc
from heliostat.errors import LimitExceededError
from heliostat.rpc import concurrency
from heliostat.rpc.request_size import MAX_REQUEST_BYTES, parse_request
from heliostat_autoscaler import service, what_if
from heliostat_state.heartbeats import node_table, report
from heliostat_state.servicer import StateServicer
from tests.input.server import request_of
from tests.support.waiting import eventually

WHAT_IF = "AutoscalerService.WhatIf"
WATCH = "StateService.WatchSnapshot"
FULL = "RESOURCE_EXHAUSTED"


async def test_request_beyond_the_size_limit_is_refused(server):
    assert (await server.outcome(WHAT_IF, bytes(MAX_REQUEST_BYTES + 1)))[0] == FULL
    assert await server.scales_up()


async def test_small_request_that_would_be_huge_in_memory_is_not_parsed(server):
    one = request_of(WHAT_IF, {"extra_requests": [{}]}).SerializeToString()
    code, details = await server.outcome(WHAT_IF, one * 5_000_000)
    assert (code, details) == (FULL, "the request has more than the limit of 1,000,000 fields")


async def test_state_of_ten_thousand_nodes_is_within_the_limits():
    amounts = {f"a-resource-with-a-long-name-{n}": 1.0 for n in range(8)}
    labels = {f"ray.io/a-label-{n}": "v" * 30 for n in range(8)}
    node = {"total_resources": amounts, "available_resources": amounts, "labels": labels}
    request = request_of(WHAT_IF, {"state": {"node_states": [node | {"instance_id": "i" * 60}]}})
    request.state.MergeFromString(request.state.SerializeToString() * 9999)
    raw = request.SerializeToString()
    assert len(raw) < MAX_REQUEST_BYTES / 2
    assert len((await parse_request(raw, request.FromString)).state.node_states) == 10_000


async def test_too_many_entries_are_refused(server):
    def repeated(name, fields, copies):
        return request_of(name, fields).SerializeToString() * (copies + 1)

    beat = "StateService.Heartbeat"
    for name, fields, most in (
        (WHAT_IF, {"state": {"node_states": [{}]}}, what_if.MAX_NODES),
        (WHAT_IF, {"extra_requests": [{}]}, what_if.MAX_SHAPES),
        (WHAT_IF, {"extra_gangs": [{"requests": [{}] * 100}]}, what_if.MAX_BUNDLES // 100),
        (beat, {"node_id": "a", "waiting_bundles": [{}]}, report.MAX_ENTRIES),
        (beat, {"node_id": "a", "ip": "1" * (report.MAX_NAME_CHARS + 1)}, 0),
    ):
        code, details = await server.outcome(name, repeated(name, fields, most))
        assert (code, "the limit is" in details) == (FULL, True), fields


def test_heartbeats_together_have_a_limit_that_leaving_nodes_free():
    nodes, labels = node_table.NodeTable(10), {"a": "x" * 1_000_000}

    def hear(name, now_s=0):
        request = state_pb2.HeartbeatRequest(node_id=str(name), labels=labels)
        nodes.hear(report.read_report(request), now_s)

    for name in [*range(node_table.MAX_ROSTER_BYTES // 1_000_000), 0]:
        hear(name)
    with pytest.raises(LimitExceededError, match="heartbeats of all nodes"):
        hear("another")
    nodes.prune(11)
    hear("another", 11)
    assert len(nodes.live) == 1


async def test_clients_cannot_crowd_out_the_services_watches(server):
    watches = [server.start(WATCH, {"omit_state": True}) for _ in range(concurrency.MAX_WATCHERS)]
    await asyncio.gather(*(each.read() for each in watches))
    assert (await server.outcome("InstancesService.WatchFleet", {}))[0] == FULL

    own = server.stack.peer
    method = state_pb2_grpc.StateServiceStub(own.channel).WatchSnapshot
    renewed = own.watch(method, state_pb2.WatchSnapshotRequest(omit_state=True))
    assert isinstance(await anext(renewed), state_pb2.WatchSnapshotResponse)
    await renewed.aclose()
    assert await server.scales_up()

    async def has_room():
        return (await server.outcome(WATCH, {}))[0] == "OK"

    watches[0].cancel()
    await eventually(has_room, "the place of a watcher who left")


async def test_watchers_of_health_have_a_share_of_their_own(server):
    watch = health_pb2_grpc.HealthStub(server.client.channel).Watch
    names = ["", *map(str, range(1, concurrency.MAX_HEALTH_WATCHERS))]
    watches = [watch(health_pb2.HealthCheckRequest(service=name)) for name in names]
    known, unknown, *_ = await asyncio.gather(*(each.read() for each in watches))
    assert (known.status, unknown.status) == (known.SERVING, known.SERVICE_UNKNOWN)
    with pytest.raises(grpc.aio.AioRpcError, match=FULL):
        await watch(health_pb2.HealthCheckRequest()).read()
    assert (await server.outcome(WATCH, {}))[0] == "OK"


async def test_what_ifs_take_one_thread_even_when_callers_give_up(server, monkeypatch):
    began, release = [], threading.Event()
    monkeypatch.setattr(
        service,
        "what_if",
        lambda *given: (began.append(1), release.wait(30), what_if.what_if(*given))[-1],
    )
    try:
        first = server.start(WHAT_IF, {})
        await eventually(lambda: began, "the first plan")
        first.cancel()
        assert await server.scales_up()
        calls = [asyncio.create_task(server.outcome(WHAT_IF, {})) for _ in range(8)]
        refused = len(calls) + 1 - concurrency.MAX_WHAT_IFS
        await eventually(lambda: sum(each.done() for each in calls) == refused, "the refusals")
        assert len(began) == 1
    finally:
        release.set()
    codes = [code for code, _ in await asyncio.gather(*calls)]
    assert sorted(codes) == ["OK"] * (concurrency.MAX_WHAT_IFS - 1) + [FULL] * refused


def deaf_watch(channel):
    return state_pb2_grpc.StateServiceStub(channel).WatchSnapshot(state_pb2.WatchSnapshotRequest())


def narrow_channel(server):
    """Its window does not grow, so the server soon finds that nobody reads."""
    return grpc.aio.insecure_channel(server.client.address, [("grpc.http2.bdp_probe", 0)])


async def test_watcher_that_never_reads_holds_up_nobody_and_has_no_queue(server, monkeypatch):
    whole, fill = [], StateServicer._update

    def counted(self, *, with_state):
        whole.extend([1] * with_state)
        return fill(self, with_state=with_state)

    monkeypatch.setattr(StateServicer, "_update", counted)
    reader = server.start(WATCH, {"omit_state": True})
    await reader.read()
    async with narrow_channel(server) as channel:
        deaf = deaf_watch(channel)
        await eventually(lambda: whole, "the first update")
        for change in range(30):
            await server.stack.beat("cpu-1", labels={"a": f"{change:500000}"})
            assert await reader.read()
        assert await server.scales_up()
        # What the transport takes, and one more that waits.
        assert len(whole) <= 12
        assert not deaf.done()


async def test_updates_that_nobody_reads_have_a_limit_in_all(server, caplog):
    for node in range(10):
        await server.stack.beat(f"cpu-{node}", labels={"a": "x" * 1_000_000})
    async with narrow_channel(server) as channel:
        deaf = [deaf_watch(channel) for _ in range(10)]
        refused = len(deaf) - concurrency.MAX_UNREAD_BYTES // 10_000_000
        await eventually(lambda: sum(each.done() for each in deaf) == refused, "the refusals")
        assert {(await each.code()).name for each in deaf if each.done()} == {FULL}
        assert (await server.outcome(WATCH, {"omit_state": True}))[0] == "OK"
        assert await server.scales_up()

    async def is_served():
        return (await server.outcome(WATCH, {}))[0] == "OK"

    await eventually(is_served, "the room of watchers who left")
    assert not [each for each in caplog.records if each.exc_info]
