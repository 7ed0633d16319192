"""Reading a GCS, against the stand-in."""

import asyncio
import random
import time

import pytest
from structlog.testing import capture_logs

from heliostat import errors
from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat.feeds.snapshot import SnapshotFeed
from heliostat.notify import CHANGES_KEPT
from heliostat.wire.ray_state import read_snapshot
from heliostat_state import keys
from heliostat_state.gcs import credentials
from heliostat_state.gcs.mirror import Mirror
from heliostat_state.service import StateService
from tests.state.caller import state_service
from tests.state.stand_in import HEAD, WORKER, node, stand_in_gcs
from tests.support.ports import free_port
from tests.support.waiting import eventually

# Field 99, a varint, which no message of ours declares.
UNKNOWN_FIELD = b"\x98\x06\x07"


def demand(cpus, *selectors):
    entry = ray_pb.ResourceRequestByCount(count=1, request={"resources_bundle": {"CPU": cpus}})
    for values in selectors:
        entry.request.label_selectors.add().label_constraints.add(
            label_key="zone", operator=ray_pb.LABEL_OPERATOR_IN, label_values=values
        )
    return entry


def idle_for(milliseconds):
    state = ray_pb.ClusterResourceState(node_states=[node(WORKER, ray_pb.IDLE, CPU=1)])
    state.node_states[0].idle_duration_ms = milliseconds
    return state


async def test_watcher_gets_the_snapshot_at_once_and_then_each_change(gcs, mirror):
    stream = mirror.watch()
    first = (await stream.read()).snapshot
    assert (first.source, first.cluster_id) == (state_pb.SOURCE_GCS, gcs.cluster_id.hex())
    await gcs.polled()
    gcs.state.pending_resource_requests.append(demand(4))
    second = (await stream.read()).snapshot
    assert second.version != first.version
    assert list(second.state.pending_resource_requests) == [demand(4)]


async def test_state_is_left_out_for_a_reader_that_has_it_or_only_needs_waking(mirror):
    version = (await mirror.snapshot()).version
    assert not (await mirror.snapshot(known_version=version)).HasField("state")
    assert (await mirror.snapshot(known_version="another")).HasField("state")
    assert not (await mirror.watch(omit_state=True).read()).snapshot.HasField("state")


async def test_reordering_changes_neither_the_version_nor_the_order_that_readers_see(gcs, mirror):
    gcs.state.pending_resource_requests.extend([demand(1, ["a", "b"]), demand(2)])
    await gcs.polled()
    before = await mirror.snapshot()
    gcs.state.node_states.reverse()
    gcs.state.ClearField("pending_resource_requests")
    gcs.state.pending_resource_requests.extend([demand(2), demand(1, ["b", "a"])])
    await gcs.polled()
    after = await mirror.snapshot()
    assert after.version == before.version
    assert [each.node_id for each in after.state.node_states] == [HEAD, WORKER]
    assert after.state.pending_resource_requests == before.state.pending_resource_requests
    assert after.observe_time.ToNanoseconds() > before.observe_time.ToNanoseconds()


def test_order_of_fallback_selectors_is_content():
    mirror = Mirror()
    for selectors in ((["a"], ["b"]), (["b"], ["a"])):
        state = ray_pb.ClusterResourceState(pending_resource_requests=[demand(1, *selectors)])
        assert mirror.update(state, 0, 0) == []


def test_growing_idle_time_is_shown_but_is_not_news():
    mirror = Mirror()
    mirror.update(idle_for(5000), 100, 100)
    assert mirror.update(idle_for(4950), 100.1, 100.1) is None
    assert mirror.update(idle_for(15_000), 110, 110) is None
    assert mirror.state().node_states[0].idle_duration_ms == 15_000


@pytest.mark.parametrize(("before_ms", "gap_s", "after_ms"), [(60_000, 0.1, 20), (500, 2, 900)])
def test_idle_time_that_restarted_between_two_polls_is_news(before_ms, gap_s, after_ms):
    mirror = Mirror()
    mirror.update(idle_for(before_ms), 100, 100)
    assert mirror.update(idle_for(after_ms), 100 + gap_s, 100 + gap_s)


def test_a_run_of_short_tasks_between_polls_becomes_news():
    mirror = Mirror()
    news = [mirror.update(idle_for(20 + poll % 2), poll / 10, poll / 10) for poll in range(10)]
    assert any(news[1:])


async def test_fields_that_we_do_not_declare_reach_readers_and_count_as_change(gcs, mirror):
    for message in (gcs.state, gcs.state.node_states[1]):
        version = (await mirror.snapshot()).version
        message.MergeFromString(UNKNOWN_FIELD)
        await gcs.polled()
        assert (await mirror.snapshot()).version != version
    state = (await mirror.status()).cluster_resource_state
    assert state.SerializeToString().endswith(UNKNOWN_FIELD)
    assert state.node_states[1].SerializeToString().endswith(UNKNOWN_FIELD)


@pytest.mark.real_time
async def test_state_over_four_mebibytes_arrives_whole(gcs, mirror):
    gcs.state.node_states[1].labels["large"] = "x" * 5 * 2**20
    snapshot = await mirror.until(lambda s: s.state.ByteSize() > 5 * 2**20, "the large state")
    assert snapshot.state.node_states[1].labels == gcs.state.node_states[1].labels


async def test_polls_back_off_when_each_is_slow(gcs):
    gcs.poll_delay_s = 0.08
    async with state_service(gcs.address) as caller:
        await caller.fresh()
        began_s = time.monotonic()
        await gcs.polled()
        assert time.monotonic() - began_s > 1.2


@pytest.mark.real_time
async def test_gcs_that_starts_later_is_found_and_its_absence_is_logged_once():
    port = free_port()
    with capture_logs() as logs:
        async with state_service(f"127.0.0.1:{port}") as caller:
            snapshot = await caller.until(lambda s: "refused" in s.problem, "the cause")
            assert snapshot.freshness == state_pb.FRESHNESS_NO_DATA
            assert not snapshot.HasField("state")
            assert caller.service.is_healthy()
            assert await caller.summary() == state_pb.LoadSummary(freshness=snapshot.freshness)
            for _ in range(3):
                with pytest.raises(errors.UnavailableError, match="connection refused"):
                    await caller.publish("small")
            async with stand_in_gcs(port):
                assert (await caller.fresh()).problem == ""
                events = [log["event"] for log in logs if log["event"].startswith("gcs_problem")]
    assert events == ["gcs_problem_started", "gcs_problem_ended"]


@pytest.mark.real_time
async def test_hanging_gcs_makes_the_snapshot_stale_but_not_empty(impatient, gcs, mirror):
    stream = mirror.watch()
    fresh = (await stream.read()).snapshot
    gcs.answering.clear()
    stale = (await stream.read()).snapshot
    assert stale.freshness == state_pb.FRESHNESS_STALE
    assert stale.version != fresh.version
    assert stale.state.node_states == fresh.state.node_states
    assert gcs.address in stale.problem
    assert stale.age.ToMilliseconds() >= 700
    assert mirror.service.is_healthy()
    assert (await mirror.summary()).freshness == state_pb.FRESHNESS_STALE
    with pytest.raises(errors.UnavailableError, match="no fresh snapshot"):
        await mirror.status()
    gcs.answering.set()
    assert (await stream.read()).snapshot.freshness == state_pb.FRESHNESS_FRESH


@pytest.mark.parametrize("like_ray_2_47", [False, True])
async def test_replaced_cluster_is_news_even_with_equal_content(gcs, mirror, like_ray_2_47):
    gcs.like_ray_2_47 = like_ray_2_47
    stream = mirror.watch()
    await stream.read()
    gcs.restart(keeping_storage=False)
    snapshot = (await stream.read()).snapshot
    assert snapshot.cluster_id == gcs.cluster_id.hex()
    assert snapshot.freshness == state_pb.FRESHNESS_FRESH


async def test_service_that_is_only_read_writes_nothing(gcs, mirror):
    await asyncio.gather(mirror.status(), mirror.summary(), mirror.key(*keys.AUTOSCALER_V2))
    gcs.restart(keeping_storage=False)
    await gcs.polled()
    assert gcs.writes == []


@pytest.mark.real_time
@pytest.mark.parametrize("place", ["named", "home", "kubernetes"])
async def test_refused_token_is_read_again_and_never_shown(gcs, tmp_path, monkeypatch, place):
    path = tmp_path / (".ray/auth_token" if place == "home" else "token")
    if place == "named":
        monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(path))
    if place == "kubernetes":
        monkeypatch.setenv("RAY_ENABLE_K8S_TOKEN_AUTH", "true")
        monkeypatch.setattr(credentials, "KUBERNETES_TOKEN_PATH", path)
    gcs.token = "secret-new"
    with capture_logs() as logs:
        async with state_service(gcs.address) as caller:
            await caller.until(lambda s: str(path) in s.problem, "where we looked")
            path.parent.mkdir(exist_ok=True)
            path.write_text("secret-old\n")
            refused = await caller.until(lambda s: "the one in" in s.problem, "what we sent")
            path.write_text("secret-new\n")
            await caller.fresh()
    assert "secret" not in refused.problem + str(logs)


async def test_tls_without_its_files_is_refused_at_start(monkeypatch):
    monkeypatch.setenv("RAY_USE_TLS", "1")
    with pytest.raises(errors.InvalidInputError, match="RAY_TLS_CA_CERT"):
        StateService("127.0.0.1:1")


async def test_service_whose_loop_has_stopped_turning_is_unhealthy(gcs, monkeypatch):
    monkeypatch.setattr("heliostat_state.gcs.poller.STALL_S", 0.05)
    never_run = StateService(gcs.address)
    await eventually(lambda: not never_run.is_healthy(), "the health check to fail")


@pytest.mark.parametrize("seed", range(3))
async def test_reader_of_deltas_ends_up_with_the_whole_state(gcs, mirror, seed):
    chance, nodes = random.Random(seed), gcs.state.node_states
    feed = SnapshotFeed(mirror.peer, time.time)
    for step in range(60):
        position = chance.randrange(1, len(nodes) + 1)
        if position == len(nodes) or chance.random() < 0.3:
            nodes.insert(position, node(bytes([step]) * 27 + b"!", CPU=4))
        elif chance.random() < 0.3:
            del nodes[position]
        else:
            nodes[position].available_resources["CPU"] = chance.randrange(4)
            nodes[position].status = chance.choice([ray_pb.IDLE, ray_pb.RUNNING])
        await gcs.polled()
        if chance.random() < 0.6:
            seen = (await feed.fetch()).snapshot.nodes
            truth = read_snapshot(gcs.state, "", 0).nodes
            assert {n.id: (n.status, n.available) for n in seen} == {
                n.id: (n.status, n.available) for n in truth
            }


async def test_delta_has_only_the_changed_node_unless_the_reader_is_far_behind(gcs, mirror):
    async def since(version):
        request = state_pb.GetSnapshotRequest(known_version=version, accept_delta=True)
        response = await mirror.call(mirror.ours.GetSnapshot, request)
        return response.is_delta, [each.node_id for each in response.snapshot.state.node_states]

    version = (await mirror.snapshot()).version
    for change in range(CHANGES_KEPT + 1):
        gcs.state.node_states[1].available_resources["custom"] = change
        await gcs.polled()
        if change == 3:
            assert await since(version) == (True, [WORKER])
    assert await since(version) == (False, [HEAD, WORKER])
