"""A cluster's own timeline: from the control loop to the answer, and the store over a month."""

import asyncio
import itertools
import math
import time

import pytest

from heliostat.api.autoscaler.v1.autoscaler_pb2 import PauseRequest
from heliostat.api.telemetry.v1 import telemetry_pb2_grpc
from heliostat.api.telemetry.v1.timeline_pb2 import RecordTimelineRequest, TimelinePoint
from heliostat.errors import InvalidInputError
from heliostat.storage import open_database
from heliostat.wire.timeline import point_of
from heliostat.wire.times import timestamp
from heliostat_telemetry import event_store
from heliostat_telemetry.timeline_store import Sample, TimelineQuery, TimelineStore
from tests.services.stack import Stack

HOUR_S, DAY_S = 3600, 86_400
NOW = 20_000 * DAY_S


@pytest.fixture
def stack(tmp_path):
    return Stack(tmp_path)


@pytest.fixture
def database(tmp_path):
    with open_database(tmp_path / "history.sqlite", event_store.MIGRATIONS) as opened:
        yield opened


def sample(start_s, length_s=5, **figures):
    return Sample.of(TimelinePoint(**figures), start_s, start_s + length_s)


def shown(timeline, figure):
    return {each.start_time.seconds - NOW: getattr(each, figure) for each in timeline.points}


async def test_the_latest_point_has_the_figures_of_the_status(stack):
    async with stack.running():
        await stack.beat("head", waiting=[(3, {"GPU": 1}), (2, {"TPU": 1})])
        await stack.until_states(STARTING=3)
        await stack.beat("gpu-1")
        await stack.beat("gpu-2", idle_s=1)
        await asyncio.sleep(15)
        last, status = (await stack.timeline()).points[-1], await stack.status()
    last.ClearField("start_time")
    assert last == point_of(status)
    assert (last.busy_nodes, last.idle_nodes, last.pending, last.unmet) == (2, 1, 5, 2)
    assert (last.starting_nodes > 0, last.cost_per_hour > last.idle_per_hour > 0) == (True, True)


async def test_work_that_a_pause_leaves_waiting_has_no_node_on_its_way(stack):
    async with stack.running():
        await stack.beat("head")
        await stack.peer.call(stack.autoscaler.Pause, PauseRequest())
        await stack.beat("head", waiting=[(3, {"GPU": 1})])
        await asyncio.sleep(15)
        last, status = (await stack.timeline()).points[-1], await stack.status()
    assert (last.pending, last.unmet, point_of(status).unmet) == (3, 3, 3)


async def test_work_that_waits_between_two_samples_shows_and_a_restart_leaves_a_gap(stack):
    async with stack.running():
        await stack.beat("head")
        await asyncio.sleep(21 - time.time() % 5)
        await stack.beat("head", waiting=[(40, {"TPU": 1})])
        await asyncio.sleep(2)
        await stack.beat("head")
        await asyncio.sleep(20)
    await asyncio.sleep(100)
    async with stack.running():
        await stack.beat("head")
        await asyncio.sleep(20)
        timeline = await stack.timeline()
    assert [each.pending for each in timeline.points if each.pending] == [40]
    starts = [each.start_time.seconds for each in timeline.points]
    (gap_s,) = (b - a for a, b in itertools.pairwise(starts) if b - a != timeline.step.seconds)
    assert 100 <= gap_s <= 115


async def test_nothing_is_on_record_while_the_cluster_cannot_be_read(stack):
    async with stack.running():
        await asyncio.sleep(30)
        assert not (await stack.timeline()).points


async def test_bad_requests_are_refused_by_name(stack):
    now = timestamp(time.time())

    async def record(length_s=5, start_s=now.seconds, count=1, **figures):
        point = TimelinePoint(start_time=timestamp(start_s), **figures)
        samples = [{"point": point, "end_time": timestamp(start_s + length_s)}] * count
        method = telemetry_pb2_grpc.TelemetryServiceStub(stack.peer.channel).RecordTimeline
        await stack.peer.call(method, RecordTimelineRequest(samples=samples))

    async with stack.running(autoscaler=False):
        for words, call in {
            "end_time must be after": stack.timeline(start_time=now, end_time=now),
            "max_points must not": stack.timeline(max_points=-1),
            "start_time must be a time": stack.timeline(start_time={"seconds": -1}),
            "are for a hub": stack.timeline(cluster="train"),
            "at most 1,000": record(count=1001),
            "within 300 s": record(length_s=301),
            "a day ahead": record(start_s=now.seconds + 2 * DAY_S),
            "point.cost_per_hour must be": record(cost_per_hour=math.nan),
        }.items():
            with pytest.raises(InvalidInputError, match=words):
                await call
        assert not (await stack.timeline()).points


def test_means_are_over_the_time_on_record_and_no_moment_counts_twice(database):
    store = TimelineStore(database)
    leader = [sample(NOW, 10, busy_nodes=1, pending=4), sample(NOW + 40, 10, busy_nodes=4)]
    store.add(leader)
    store.add([*leader, sample(NOW + 45, 10, busy_nodes=10, pending=2)])
    timeline = store.answer(TimelineQuery(NOW, NOW + 180, 3))
    assert (timeline.step.seconds, shown(timeline, "pending")) == (60, {0: 4})
    assert shown(timeline, "busy_nodes") == {0: (10 * 1 + 10 * 4 + 5 * 10) / 25}
    assert shown(store.answer(TimelineQuery(NOW + 45, NOW + 99, 99)), "busy_nodes") == {
        45: 4,
        50: 10,
    }


def test_a_clock_that_is_set_back_does_not_stop_the_record(database):
    store = TimelineStore(database)
    store.add([sample(NOW + HOUR_S, busy_nodes=1), sample(NOW, busy_nodes=2)])
    assert shown(store.answer(TimelineQuery(NOW, NOW + 60, 99)), "busy_nodes") == {0: 2}


def test_a_month_is_thinned_but_keeps_its_means_its_peaks_and_its_gaps(database):
    store, began_s = TimelineStore(database), NOW - 31 * DAY_S
    busy_day_s, lost_day_s, peak_s = NOW - 20 * DAY_S, NOW - 10 * DAY_S, NOW - 5 * DAY_S
    store.add(
        sample(
            start_s,
            300,
            cost_per_hour=8 * (0 <= start_s - busy_day_s < 6 * HOUR_S),
            pending=900 * (start_s == peak_s + 600),
        )
        for start_s in range(began_s, NOW, 300)
        if not 0 <= start_s - lost_day_s < DAY_S
    )
    store.prune(NOW - 30 * DAY_S)
    assert database.execute("SELECT count(*) FROM timeline").fetchone()[0] < 1200

    days = store.answer(TimelineQuery(None, NOW, 30))
    expected = {-n * DAY_S: 0 for n in range(1, 31) if n != 10}
    assert shown(days, "cost_per_hour") == expected | {busy_day_s - NOW: 2}
    assert shown(days, "pending") == expected | {peak_s - NOW: 900}
    # An old quarter of an hour is one point, and not many that each seem to have had the peak.
    old = store.answer(TimelineQuery(peak_s, peak_s + 900, 200))
    assert (old.step.seconds, shown(old, "pending")) == (HOUR_S, {peak_s - NOW: 900})
    for length_s, step_s in {900: 5, HOUR_S: 20, 6 * HOUR_S: 120, DAY_S: 600}.items():
        recent = store.answer(TimelineQuery(NOW - length_s, NOW, 200))
        assert (recent.step.seconds, len(recent.points)) == (step_s, length_s // step_s)
    assert len(store.answer(TimelineQuery(NOW - DAY_S - 7, NOW + 7, 1)).points) == 1
