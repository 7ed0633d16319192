"""The Python clients, against real services."""

import asyncio
import contextlib
import math
from datetime import UTC, datetime, timedelta
from unittest import mock

import grpc
import pytest
import trustme

from heliostat import errors
from heliostat.api.state.v1.state_pb2 import FRESHNESS_NO_DATA, HeartbeatRequest
from heliostat.api.telemetry.v1 import cost_pb2, cost_pb2_grpc, telemetry_pb2
from heliostat.api.telemetry.v1.telemetry_pb2_grpc import TelemetryServiceStub
from heliostat.client import AsyncClient, AsyncClusterClient, Client, TlsFiles
from heliostat.rpc import channel as peer_module
from heliostat.rpc.auth import Security, Tls
from heliostat.rpc.reconnect import ReplaceableChannel
from heliostat_state.service import StateService
from tests.cli.processes import server
from tests.services.stack import Stack
from tests.support.hosting import hosted
from tests.support.ports import free_address
from tests.support.waiting import eventually, wait_until

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


def head(waiting=0):
    bundles = [{"resources": {"CPU": 1}, "count": waiting}] if waiting else []
    return HeartbeatRequest(node_id="head", node_type="head", is_head=True, waiting_bundles=bundles)


def state_server(security=None, address="127.0.0.1:0"):
    port = int(address.partition(":")[2])
    return hosted(lambda _: [StateService(None, heartbeat_timeout_s=600)], security, port)


class InAThread:
    """The blocking client under the async one's signatures, so that one test drives both."""

    def __init__(self, *args, **kwargs):
        self._client = Client(*args, **kwargs)

    def __getattr__(self, name):
        return lambda *args, **kw: asyncio.to_thread(getattr(self._client, name), *args, **kw)

    async def watch_snapshots(self, **kwargs):
        items = self._client.watch_snapshots(**kwargs)
        while item := await asyncio.to_thread(next, items, None):
            yield item


@pytest.fixture(params=[AsyncClient, InAThread], ids=["async", "blocking"])
async def connect(request):
    async with contextlib.AsyncExitStack() as clients:

        def connecting(*args, **kwargs):
            client = request.param(*args, **kwargs)
            clients.push_async_callback(client.close)
            return client

        yield connecting


@pytest.fixture
async def stack(tmp_path):
    async with Stack(tmp_path).running() as running:
        await running.fleet()
        yield running


async def test_scale_up_is_seen_explained_and_paused(stack, connect):
    client = connect(stack.peer.address)
    await client.heartbeat(head(waiting=8))
    [launch] = await eventually(lambda: client.events(kind=telemetry_pb2.EVENT_KIND_LAUNCH), "it")
    assert (launch.node_type, launch.count) == ("cpu", 2)
    assert len(await client.instances("cpu")) == 2
    assert await client.instances("gpu") == []
    assert (await client.status()).demand[0].count == 8
    assert (await client.plan()).summary.message
    assert (await client.jobs()).unavailable
    assert launch in (await client.explain("cpu")).history
    guess = await client.what_if(extra_requests=[(2, {"GPU": 1})], policy="prices: {gpu: 7}")
    assert guess.plan.price_per_hour == 14
    pause = (await client.pause(90, reason="upgrade")).standing.pause
    assert (pause.reason, pause.end_time.seconds - pause.start_time.seconds) == ("upgrade", 90)
    assert [(await client.resume()).was_paused for _ in range(2)] == [True, False]
    with pytest.raises(errors.NotFoundError, match="nobody"):
        await client.explain("nobody")


async def test_lists_have_all_pages_and_times_bound_them(stack, monkeypatch):
    monkeypatch.setattr("heliostat.client.scaling.MAX_PAGE_SIZE", 2)
    times = [NOON + timedelta(minutes=n) for n in range(5)]
    kind = telemetry_pb2.EVENT_KIND_CONFIG
    events = [{"id": str(n), "kind": kind, "time": time} for n, time in enumerate(times)]
    record = TelemetryServiceStub(stack.peer.channel).RecordEvents
    await stack.peer.call(record, telemetry_pb2.RecordEventsRequest(events=events))
    entry = {"node_type": "gpu", "activity": cost_pb2.ACTIVITY_BUSY, "node_hours": 1, "cost": 5}
    period = {"range": {"start_time": NOON, "end_time": times[4]}, "entries": [entry]}
    record = cost_pb2_grpc.CostServiceStub(stack.peer.channel).RecordCost
    await stack.peer.call(record, cost_pb2.RecordCostRequest(periods=[period]))
    async with AsyncClient(stack.peer.address) as client:

        async def ids(**filters):
            return "".join(event.id for event in await client.events(kind=kind, **filters))

        assert [await ids(), await ids(limit=3), await ids(limit=0)] == ["43210", "432", ""]
        assert await ids(start=times[1], end=times[4]) == "321"
        assert (await client.cost(start=NOON, node_type="gpu")).cost == 5
        assert (await client.cost(start=NOON, node_type="cpu")).cost == 0
        await client.heartbeat(head(waiting=20))
        await stack.until_states(STARTING=5)
        assert len({instance.id for instance in await client.instances("cpu")}) == 5


async def test_bad_arguments_are_refused_before_any_call():
    async with AsyncClient(free_address()) as client:
        for call in (
            client.pause(math.nan),
            client.pause(0),
            client.pause(1e300),
            client.explain("\udcff"),
            client.events(limit=-1),
            client.cost(start=datetime(2030, 1, 1)),
            client.what_if(extra_requests=[(2**70, {"CPU": 1})]),
            anext(client.watch_fleet(outage_s=math.nan)),
        ):
            with pytest.raises(errors.InvalidInputError):
                await call
    for arguments in ({"timeout_s": 0}, {"state_address": "http://host:1"}, {"token": " "}):
        with pytest.raises(errors.InvalidInputError):
            Client(**arguments)


async def test_watch_outlasts_a_restart_and_tells_of_it_once(connect):
    breaks = []
    async with state_server() as peer:
        client = connect(peer.address)
        await client.heartbeat(head())
        watch = client.watch_snapshots(on_break=breaks.append)
        assert len((await anext(watch)).state.node_states) == 1
        following = asyncio.ensure_future(anext(watch))
    await eventually(lambda: breaks, "the break")
    async with state_server(address=peer.address):
        assert (await following).freshness == FRESHNESS_NO_DATA
        await client.heartbeat(head(waiting=3))
        assert (await anext(watch)).state.pending_resource_requests[0].count == 3
    assert [type(each) for each in breaks] == [errors.UnavailableError]


async def test_renewed_stream_repeats_no_value(monkeypatch):
    monkeypatch.setattr(peer_module, "WATCH_TIMEOUT_S", 0.2)
    streams = []
    real = peer_module.Peer.translate
    monkeypatch.setattr(peer_module.Peer, "translate", lambda *a: streams.append(a) or real(*a))
    async with state_server() as peer, AsyncClient(peer.address) as client:
        watch = client.watch_snapshots()
        await anext(watch)
        following = asyncio.ensure_future(anext(watch))
        await eventually(lambda: len(streams) >= 2, "two streams to end")
        await client.heartbeat(head())
        assert len((await following).state.node_states) == 1


async def test_watch_raises_a_long_outage_and_any_other_error(connect):
    with pytest.raises(errors.UnavailableError, match="cannot reach the state service"):
        await anext(connect(free_address()).watch_snapshots(outage_s=0.2))
    async with state_server(Security("s3cret")) as peer:
        with pytest.raises(errors.UnauthenticatedError):
            await anext(connect(peer.address, token="wrong").watch_snapshots())
        with pytest.raises(errors.UnsupportedError, match="is not the autoscaler service"):
            await connect(peer.address, token="s3cret").status()


@pytest.mark.parametrize("is_up", [True, False], ids=["connected", "in an outage"])
async def test_closing_the_client_ends_a_watch_that_waits(connect, is_up):
    async with state_server() as peer:
        client, seen = connect(peer.address if is_up else free_address()), []

        async def follow():
            async for snapshot in client.watch_snapshots(on_break=seen.append):
                seen.append(snapshot)

        following = asyncio.create_task(follow())
        await eventually(lambda: seen, "the watch to begin")
        await client.close()
        await asyncio.wait_for(following, 10)
    assert len(seen) == 1


async def test_client_can_be_closed_between_two_tries_of_a_watch():
    client, closings = AsyncClient(free_address()), []

    def close_soon(_):
        closings.append(asyncio.create_task(client.close()))

    assert [each async for each in client.watch_snapshots(on_break=close_soon)] == []
    await asyncio.gather(*closings)


@pytest.mark.parametrize("kind", ["unary_unary", "unary_stream"])
async def test_no_method_is_looked_up_on_a_closed_channel(kind):
    channel = mock.create_autospec(grpc.aio.Channel, instance=True)
    connection = ReplaceableChannel(lambda: channel)
    method = getattr(connection, kind)("/service/Method")
    await connection.close()
    with pytest.raises(grpc.aio.UsageError, match="closed"):
        method(b"")
    getattr(channel, kind).assert_not_called()


async def test_reader_of_a_watch_can_be_cancelled():
    async with state_server() as peer, AsyncClient(peer.address) as client:
        watch = client.watch_snapshots()
        await anext(watch)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(watch), 0.01)


def test_blocking_client_refuses_a_call_that_could_never_return():
    with Client(free_address()) as client, pytest.raises(RuntimeError, match="callback"):
        next(client.watch_fleet(on_break=lambda _: client.status()))
    with pytest.raises(RuntimeError, match="closed"):
        client.status()


async def test_tls_files_come_from_arguments_before_variables(tmp_path, monkeypatch, connect):
    write_guard, files = trustme.CA(), TlsFiles(*(tmp_path / name for name in TlsFiles._fields))
    leaf = write_guard.issue_cert("127.0.0.1", "localhost")
    pems = (leaf.cert_chain_pems[0], leaf.private_key_pem, write_guard.cert_pem)
    for pem, path in zip(pems, files, strict=True):
        pem.write_to_path(path)
    monkeypatch.setenv("HELIOSTAT_TLS_CA", str(tmp_path / "absent"))
    with pytest.raises(errors.InvalidInputError, match="needs all of"):
        connect()
    address = free_address()
    async with state_server(Security(tls=Tls.load(*files)), address):
        assert (await connect(address, tls=files).heartbeat(head())).node_id
        with pytest.raises(errors.UnavailableError):
            await connect(address, tls=False).heartbeat(head())
        async with AsyncClusterClient(address, tls=files) as clusters:
            with pytest.raises(errors.UnsupportedError, match="has no cluster service"):
                await clusters.list()


@pytest.mark.slow
def test_four_services_are_called_at_their_own_addresses(tmp_path):
    with contextlib.ExitStack() as stack:
        addresses = {}

        def serve(name, *peers):
            flags = [f"--{peer}-address={addresses[peer]}" for peer in peers]
            addresses[name] = stack.enter_context(server(tmp_path, "serve", name, *flags))

        serve("state")
        serve("telemetry", "state")
        serve("instances", "state", "telemetry")
        serve("autoscaler", "state", "telemetry", "instances")
        autoscaler = addresses.pop("autoscaler")
        others = {f"{name}_address": address for name, address in addresses.items()}
        client = stack.enter_context(Client(autoscaler, **others))
        client.heartbeat(HeartbeatRequest(node_id="n", instance_id="i-1", node_type="small"))
        fleet = next(fleet for fleet in client.watch_fleet() if fleet.instances)
        assert [each.id for each in (*fleet.instances, *client.instances())] == ["i-1", "i-1"]
        wait_until(lambda: client.status().healthy, "a good round")
        assert client.pause(reason="apart").standing.pause.reason == "apart"
        wait_until(lambda: client.events(kind=telemetry_pb2.EVENT_KIND_STANDING), "its event")
