import asyncio
import contextlib
import time

import pytest

from heliostat.api.telemetry.v1 import telemetry_pb2, telemetry_pb2_grpc
from heliostat.errors import InvalidInputError
from heliostat.feeds.events import EventSink
from heliostat.model.reason import Reason
from heliostat.wire.times import timestamp
from heliostat_telemetry.event_store import Retention
from heliostat_telemetry.service import open_service
from tests.support.hosting import hosted
from tests.support.waiting import eventually

NOW = time.time()


class Caller:
    def __init__(self, peer):
        self.peer = peer
        self._stub = telemetry_pb2_grpc.TelemetryServiceStub(peer.channel)

    async def record(self, *events):
        request = telemetry_pb2.RecordEventsRequest(events=events)
        return (await self.peer.call(self._stub.RecordEvents, request)).stored

    async def page(self, **query):
        return await self.peer.call(self._stub.ListEvents, telemetry_pb2.ListEventsRequest(**query))

    async def ids(self, **query):
        return [each.id for each in (await self.page(**query)).events]


@contextlib.asynccontextmanager
async def telemetry(folder, **retention):
    with open_service(folder, Retention(**retention)) as service:
        async with hosted(lambda _: [service]) as peer:
            yield Caller(peer)


def event(name, age_s=0, **fields):
    return telemetry_pb2.Event(id=name, time=timestamp(NOW - age_s), **fields)


async def test_events_are_stored_once_and_survive_a_restart(tmp_path):
    first = event("a", 2, reason={"code": "DEMAND", "message": "naïve 'text'; --"})
    async with telemetry(tmp_path) as caller:
        assert await caller.record(first) == 1
        assert await caller.record(first, event("b", 1)) == 1
    async with telemetry(tmp_path) as caller:
        assert list((await caller.page()).events) == [event("b", 1), first]


async def test_pages_are_newest_first_and_do_not_shift_as_events_arrive(tmp_path):
    async with telemetry(tmp_path) as caller:
        await caller.record(event("c", 1), event("a", 2), event("b", 2))
        first = await caller.page(page_size=2)
        await caller.record(event("later"))
        last = await caller.page(page_size=2, page_token=first.next_page_token)
    assert [each.id for each in (*first.events, *last.events)] == ["c", "b", "a"]
    assert last.next_page_token == ""


async def test_set_up_output_that_the_first_release_recorded_is_not_served(tmp_path):
    said = "Ray has exited: its set-up failed: a command exited with 3"
    async with telemetry(tmp_path) as caller:
        await caller.record(
            event("old", reason={"message": f"{said}: password=x | exited with 1: y"})
        )
        assert [each.reason.message for each in (await caller.page()).events] == [said]


async def test_each_filter_narrows_the_list(tmp_path):
    async with telemetry(tmp_path) as caller:
        await caller.record(
            event("launch", 30, kind="EVENT_KIND_LAUNCH", decision_id="d", node_type="gpu"),
            event("move", 20, kind="EVENT_KIND_INSTANCE", decision_id="d", instance_id="i"),
            event("other", 10),
        )
        assert await caller.ids(decision_id="d") == ["move", "launch"]
        assert await caller.ids(decision_id="d", kind="EVENT_KIND_LAUNCH") == ["launch"]
        assert await caller.ids(node_type="gpu") == ["launch"]
        assert await caller.ids(instance_id="i") == ["move"]
        window = {"start_time": timestamp(NOW - 20), "end_time": timestamp(NOW - 10)}
        assert await caller.ids(**window) == ["move"]


async def test_history_is_bounded_by_count_and_by_age(tmp_path):
    async with telemetry(tmp_path, max_events=3, max_age_s=3600) as caller:
        await caller.record(event("ancient", 3601), event("recent", 100))
        assert await caller.ids() == ["recent"]
        await caller.record(*(event(str(n), 10 - n) for n in range(5)))
        assert await caller.ids() == ["4", "3", "2"]


async def test_bad_requests_are_refused_by_field_and_store_nothing(tmp_path):
    async with telemetry(tmp_path) as caller:
        for bad, message in [
            (event(""), r"events\[1\].id"),
            (telemetry_pb2.Event(id="x"), "time is required"),
            (telemetry_pb2.Event(id="x", time={"seconds": 2**60}), "from 1970 to 9999"),
            (event("x", node_type="n" * 20_000), "larger than 16 KiB"),
        ]:
            with pytest.raises(InvalidInputError, match=message):
                await caller.record(event("good"), bad)
        for query in ({"page_size": -1}, {"page_token": "1; DROP"}):
            with pytest.raises(InvalidInputError, match=next(iter(query))):
                await caller.page(**query)
        assert await caller.ids() == []


async def test_full_queue_drops_the_oldest_events_and_records_the_gap(tmp_path):
    async with telemetry(tmp_path) as caller:
        sink = EventSink(caller.peer, queue_size=3)
        for n in range(10):
            sink.emit(telemetry_pb2.EVENT_KIND_LAUNCH, Reason("TEST", str(n)), NOW + n)
        sending = asyncio.create_task(sink.run())
        await eventually(caller.ids, "the events")
        sending.cancel()
        *events, gap = (await caller.page()).events
    assert [each.reason.message for each in events] == ["9", "8", "7"]
    assert (gap.kind, gap.count) == (telemetry_pb2.EVENT_KIND_GAP, 7)
