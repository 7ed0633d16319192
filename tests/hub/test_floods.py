"""One cluster, namespace or reader that asks too much of a hub harms no other."""

import asyncio
import contextlib
import gc
import shutil
import threading
import time
import tracemalloc
from collections import Counter
from types import SimpleNamespace

import grpc
import pytest

from heliostat.errors import InvalidInputError, LimitExceededError, TimedOutError, UnavailableError
from heliostat.rpc import interceptor
from heliostat_telemetry.hub import disk_shares, event_retention, intake
from heliostat_telemetry.hub.grant import Grant
from heliostat_telemetry.hub.service import PRUNE_INTERVAL_S
from tests.hub.rig import TOKEN, event, hour, info, models, report, running_hub, status, step
from tests.support.waiting import eventually

virtual_time = pytest.mark.virtual_time


@pytest.fixture
async def hub(tmp_path):
    async with running_hub(tmp_path) as client:
        yield client


@contextlib.asynccontextmanager
async def thread_held(hub):
    """Whatever comes meanwhile has to queue."""
    release = threading.Event()
    job = asyncio.create_task(hub.service.disk.upkeep(release.wait))
    await asyncio.sleep(0)
    try:
        yield
    finally:
        release.set()
        await job


def waiting_for_thread(hub):
    return hub.service.disk._turns._root.waiting


async def test_a_report_passes_a_queue_of_slow_queries_and_of_another_namespaces_reports(
    hub, monkeypatch
):
    done = []

    def noting(name_of, work):
        def noted(*arguments):
            done.append(name_of(*arguments))
            time.sleep(0.01)
            return work(*arguments)

        return noted

    queries, store = hub.service.clusters, hub.service._reports
    slow = noting(lambda *_: "query", queries._rows)
    monkeypatch.setattr(queries, "_rows", slow)
    monkeypatch.setattr(store, "store", noting(lambda x, *_: x.cluster.namespace, store.store))
    async with hub.as_caller() as reader, hub.as_caller() as flooder:
        async with thread_held(hub):
            calls = [reader.clusters() for _ in range(40)]
            calls += [flooder.report(report(f"invented-{n}", "noisy")) for n in range(100)]
            flood = asyncio.gather(*calls)
            await eventually(lambda: waiting_for_thread(hub) >= 14, "the flood to queue")
            calm = asyncio.create_task(hub.report(report()))
            await eventually(lambda: waiting_for_thread(hub) >= 15, "the report to queue")
        await asyncio.gather(flood, calm)
    assert done.index("vision") < 10
    assert Counter(done) == {"query": 40, "noisy": 100, "vision": 1}


async def test_senders_that_never_send_their_reports_hold_up_nobody(hub):
    async def nothing():
        await asyncio.Event().wait()
        yield b""

    async with grpc.aio.insecure_channel(hub.address) as stalled:
        method = stalled.stream_unary("/heliostat.api.hub.v1.HubService/Report")
        token = (("authorization", f"Bearer {TOKEN}"),)
        calls = [method(nothing(), metadata=token) for _ in range(100)]
        room = hub.service._intake._room._root
        await eventually(lambda: room.waiting + room.holding == 100, "the calls to arrive")
        await hub.report(report())
        assert not any(each.done() for each in calls)


async def test_a_caller_who_hangs_up_keeps_its_turn_until_its_work_is_done(hub, monkeypatch):
    began, release = threading.Event(), threading.Event()

    def slow_part(*_):
        began.set()
        release.wait(30)
        return []

    monkeypatch.setattr(hub.service.clusters, "_rows", slow_part)
    query = asyncio.create_task(hub.clusters())
    turns = hub.service.disk._turns._root
    await eventually(began.is_set, "the query")
    query.cancel()
    with pytest.raises(TimedOutError):
        await hub.peer.call(hub.stub.Report, report(), timeout_s=0.2)
    assert turns.children["queries"].holding == 1
    release.set()


async def test_refused_reports_do_not_stay_in_memory(hub):
    large = report(events=[event("", message="x" * 15_000)] * 100)
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(20):
            with pytest.raises(InvalidInputError, match=r"events\[0\]\.id"):
                await hub.report(large)
        held = tracemalloc.take_snapshot()
    finally:
        tracemalloc.stop()
        gc.enable()
    read = held.filter_traces([tracemalloc.Filter(True, interceptor.__file__)]).traces
    assert sum(each.size for each in read) < 4 * large.ByteSize()


async def test_a_report_that_would_swell_in_memory_is_not_parsed(hub):
    with pytest.raises(InvalidInputError, match="more than the limit of 200,000 fields"):
        await hub.report(report(cost_steps=[{"charges": [{}] * 250_000}]))


@virtual_time
async def test_too_many_reports_are_refused_for_that_cluster_and_that_minute(hub, monkeypatch):
    monkeypatch.setattr(intake, "MAX_CLUSTER_REPORTS", 5)
    monkeypatch.setattr(intake, "MAX_NAMESPACE_REPORTS", 8)
    await asyncio.sleep(61 - time.monotonic() % 60)
    for _ in range(5):
        await hub.report(report("noisy"))
    for _ in range(5):
        # It is refused before it is parsed, or it would be for the missing ledger_id.
        with pytest.raises(LimitExceededError, match="'noisy' has sent its limit of 5 reports"):
            await hub.report(report("noisy", ledger_id=""))
    for number in range(3):
        await hub.report(report(f"neighbour-{number}"))
    with pytest.raises(LimitExceededError, match="namespace 'vision' has sent its limit of 8"):
        await hub.report(report("invented"))
    await hub.report(report("other", "speech"))

    await asyncio.sleep(60)
    await hub.report(report("noisy"))


@virtual_time
async def test_a_cluster_that_had_to_wait_is_asked_to_report_less_often(hub):
    async def interval_after(wait_s):
        async with hub.service.disk._turns.turn("upkeep"):
            answer = asyncio.create_task(hub.report(report()))
            await asyncio.sleep(wait_s)
        return (await answer).report_interval.seconds

    assert [await interval_after(wait_s) for wait_s in (0.5, 3.5, 60)] == [30, 60, 330]
    await asyncio.sleep(330)
    assert not (await hub.cluster("train")).cluster.problem


@virtual_time
async def test_a_report_whose_sender_is_about_to_give_up_costs_no_work(hub):
    async with hub.service.disk._turns.turn("upkeep"):
        late = asyncio.create_task(hub.peer.call(hub.stub.Report, report("late"), timeout_s=10))
        await asyncio.sleep(5)
        recent = asyncio.create_task(hub.peer.call(hub.stub.Report, report(), timeout_s=10))
        await asyncio.sleep(4)
    with pytest.raises(UnavailableError, match="too busy"):
        await late
    await recent
    assert [each.info.name for each in (await hub.clusters()).clusters] == ["train"]


@virtual_time
@pytest.mark.parametrize(
    ("writes", "calls", "silent"),
    [(None, 1, set()), ({"vision"}, 1, {"speech"}), (None, 5, {"vision", "speech"})],
    ids=["any namespace", "one namespace", "a flood"],
)
async def test_time_in_which_the_hub_was_too_busy_makes_no_cluster_silent(
    hub, monkeypatch, writes, calls, silent
):
    async def silent_namespaces():
        return {each.info.namespace for each in (await hub.clusters()).clusters if each.problem}

    for namespace in ("vision", "speech"):
        await hub.report(report("train", namespace))
    with monkeypatch.context() as patch:
        patch.setattr(
            intake, "current_grant", SimpleNamespace(get=lambda: Grant("a", None, writes))
        )
        patch.setattr(hub.service.disk, "report", lambda *_: asyncio.Event().wait())
        for _ in range(20):
            tries = (hub.peer.call(hub.stub.Report, report()) for _ in range(calls))
            await asyncio.gather(*tries, return_exceptions=True)
    assert await silent_namespaces() == silent
    await asyncio.sleep(150)
    assert await silent_namespaces() == {"vision", "speech"}


@virtual_time
async def test_a_namespace_can_invent_only_so_many_clusters(hub, monkeypatch):
    monkeypatch.setattr(disk_shares, "MAX_NAMESPACE_REPORTING", 3)
    monkeypatch.setattr(disk_shares, "MAX_NAMESPACE_NEW_A_DAY", 5)
    for namespace, ends, most in (("a", False, 3), ("b", True, 5)):
        for number in range(most):
            await hub.report(report(f"c{number}", namespace, goodbye=ends))
        with pytest.raises(LimitExceededError, match=f"namespace '{namespace}' has reached"):
            await hub.report(report("one-more", namespace))
        await hub.report(report("c0", namespace))


@pytest.fixture
def volume(tmp_path, monkeypatch):
    """The hub is told that it has 20 MiB. Returns how much of that is free."""

    def free():
        return 20 * 2**20 - (tmp_path / "hub.sqlite").stat().st_size

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free()))
    return lambda: free() / (20 * 2**20)


async def fill(hub, make_report):
    """Returns the refusal."""
    for number in range(500):
        try:
            await hub.report(make_report(number))
        except LimitExceededError as refusal:
            return str(refusal)
    raise AssertionError("nothing was refused")


def large_events(number):
    return [event(f"{number}-{n}", message="x" * 15_000) for n in range(20)]


@virtual_time
@pytest.mark.parametrize("what", ["events", "ledger ids"])
async def test_a_cluster_cannot_fill_the_disk(hub, volume, what):
    def make_report(number):
        if what == "events":
            return report("noisy", events=large_events(number))
        steps = [step(hour(number * 4 + n + 1), 1) for n in range(4)][::-1]
        for each in steps:
            one = each.charges.pop()
            for job in range(50):
                each.charges.add().CopyFrom(one)
                each.charges[-1].job = f"{number}-{job}".ljust(250, "x")
                each.charges[-1].cost = each.charges[-1].node_hours = 0.01
        return report("noisy", ledger_id=f"invented-{number}", cost_steps=steps)

    assert "the cluster 'noisy' has taken its share" in await fill(hub, make_report)
    assert volume() > 0.7
    await hub.report(report("neighbour", events=[event("a")], cost_steps=[step(hour(), 1)]))
    await hub.report(report("noisy", status=status(7)))
    assert (await hub.cluster("noisy")).status == status(7)
    # More samples than a page of the file holds, for which there is no room either.
    for _ in range(150):
        await asyncio.sleep(2)
        await hub.report(report("noisy", status=status(7.1)))


@virtual_time
async def test_a_namespace_cannot_fill_the_disk_and_gets_room_back_as_events_expire(
    tmp_path, volume
):
    async with running_hub(tmp_path, history_days=0.001) as hub:
        refusal = await fill(hub, lambda n: report(info(uid=f"u{n}"), events=large_events(n)))
        assert "the namespace 'vision' has taken its share" in refusal
        assert volume() > 0.1
        await hub.report(report("other", "speech", events=large_events(0)))
        refused, low = (await hub.clusters()).warnings
        assert refused.startswith("reports from the namespace 'vision' are being refused")
        assert "give the hub a larger volume" in low

        await asyncio.sleep(PRUNE_INTERVAL_S + 1)
        await hub.report(report(events=large_events(0)))
        assert not (await hub.clusters()).warnings


@virtual_time
async def test_a_namespace_cannot_fill_the_disk_with_the_models_of_clusters_it_has(hub, volume):
    for number in range(100):
        await hub.report(report(f"c{number}"))
    refusal = await fill(hub, lambda n: report(f"c{n}", models=models("x" * 250_000)))
    assert "the namespace 'vision' has taken its share" in refusal
    await hub.report(report("other", "speech", events=large_events(0)))


async def send_events(hub, name, namespace, count):
    await asyncio.sleep(1)
    events = [event(n, time.time() - 1 + n / 1e4) for n in range(count)]
    await hub.report(report(name, namespace, events=events))


async def events_by_cluster(hub):
    return Counter(each.cluster.name for each in await hub.events())


@virtual_time
async def test_a_cluster_at_its_limit_of_events_loses_its_own_oldest(hub, monkeypatch):
    monkeypatch.setattr(event_retention, "MAX_CLUSTER_EVENTS", 20)
    await send_events(hub, "calm", "vision", 10)
    await send_events(hub, "noisy", "vision", 50)
    assert await events_by_cluster(hub) == {"calm": 10, "noisy": 20}
    assert {int(each.id) for each in await hub.events(cluster="noisy")} == set(range(30, 50))


@virtual_time
async def test_at_the_hubs_limit_of_events_the_noisy_give_way(tmp_path, monkeypatch):
    monkeypatch.setattr(event_retention, "QUIET_CLUSTER_EVENTS", 20)
    async with running_hub(tmp_path, history_events=200) as hub:
        await send_events(hub, "calm", "vision", 10)
        await send_events(hub, "noisy", "vision", 195)
        await asyncio.sleep(PRUNE_INTERVAL_S)
        assert await events_by_cluster(hub) == {"calm": 10, "noisy": 190}

        for number in range(40):
            await send_events(hub, f"invented-{number}", "speech", 10)
        await asyncio.sleep(PRUNE_INTERVAL_S)
        kept = await events_by_cluster(hub)
    assert (kept.total(), kept["calm"], kept["invented-39"], kept["invented-0"]) == (200, 10, 10, 0)
    assert kept["noisy"] >= 70


@pytest.mark.slow
@virtual_time
async def test_a_thousand_clusters_catch_up_on_a_day_at_once(hub):
    steps = [step(hour(ago), 1) for ago in range(24, 0, -1)]

    async def catch_up(number):
        backlog = report(f"c{number}", events=map(event, range(10)), cost_steps=steps)
        async with hub.as_caller() as sender:
            await sender.report(backlog)

    await asyncio.gather(*map(catch_up, range(1000)))
    assert (await hub.cost()).cost == 24_000
