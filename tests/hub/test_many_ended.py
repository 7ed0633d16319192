"""No turn on the database thread grows with the clusters that have ended, by SQLite's steps."""

import asyncio
import time

import pytest

from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.storage import open_database
from heliostat_telemetry.event_store import Retention
from heliostat_telemetry.hub import event_retention, report_store, schema, shared_thread, slices
from heliostat_telemetry.hub.ledger.store import HubLedger
from heliostat_telemetry.hub.report_store import Arrival, ReportStore
from tests.hub.rig import DAY_S, event, info, models, report, running_hub, savings, status

pytestmark = pytest.mark.virtual_time

FILTERS = [{}, {"namespace": "vision"}, {"namespace": "speech"}]
FILTERS += [{"cluster": "nightly"}, {"cluster": "same-uid"}]
EVENT_FILTERS = [{}, {"node_type": "cpu"}, {"node_type": "gpu"}, {"instance_id": "worker-1"}]
EVENT_FILTERS += [{"decision_id": "d"}, {"kind": telemetry_pb2.EVENT_KIND_REMOVAL}]


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_ROWS", 10)
    monkeypatch.setattr(event_retention, "BATCH", 10)
    monkeypatch.setattr(shared_thread, "TURN_S", 0)


def fill(folder, runs):
    """A RayJob's runs, of 20 days ago. Every other one went silent. The last run is number 0."""
    with open_database(folder / schema.FILE_NAME, schema.MIGRATIONS) as database, database:
        store = ReportStore(database, HubLedger(database), Retention())
        for number in reversed(range(runs)):
            at_s = time.time() - 20 * DAY_S - number * 1000
            cluster = info(f"run-{number}", owner_name="nightly", uid=f"same-uid-{number}")
            ids = {"node_type": "cpu", "instance_id": "worker-1", "decision_id": "d"}
            parts = {
                "status": status(number),
                "savings": savings(number + 1),
                "models": models("x"),
            }
            sent = report(cluster, events=[event(number, at_s, **ids)], **parts)
            sent.goodbye = number % 2 == 0
            store.store(sent, Arrival(at_s, 30))
            store.mark_silent(at_s + 500)


async def longest_turns(folder, runs):
    fill(folder, runs)
    longest = {}
    async with running_hub(folder) as hub:
        service, steps, turns = hub.service, [], []
        timed = service.disk._timed

        def counted(work):
            steps.clear()
            try:
                return timed(work)
            finally:
                turns.append(len(steps))

        async def measure(name, call):
            turns.clear()
            answer = await call
            longest[name] = max(turns)
            return answer

        async def upkeep(job):
            while await service.disk.upkeep(job):
                pass

        # The upkeep with which a hub starts is then over.
        await asyncio.sleep(1)
        service.disk._timed = counted
        service._database._connection.set_progress_handler(lambda: steps.append(1), 1)
        await measure("report", hub.report(report("live", "speech", events=[event("a")])))
        await measure("new run", hub.report(report("live", status=status())))
        await measure("budgets", hub.budgets())
        await measure(
            "metrics", service.disk.upkeep_in_steps(service.clusters.current(time.time()))
        )
        for scope in FILTERS:
            for ended in (False, True):
                asked = scope | {"include_ended": ended}
                page = await measure(f"clusters {asked}", hub.clusters(page_size=3, **asked))
                more = hub.clusters(page_size=3, page_token=page.next_page_token, **asked)
                await measure(f"next page {asked}", more)
                await measure(f"savings {asked}", hub.savings(**asked))
                await measure(f"models {asked}", hub.models(page_size=3, **asked))
            for about in EVENT_FILTERS:
                request = telemetry_pb2.ListEventsRequest(page_size=3, **scope, **about)
                await measure(
                    f"events {scope} {about}", hub.call(hub.events_stub.ListEvents, request)
                )
            for text in ("RUN-10", "nowhere"):
                asked = scope | {"query": text, "include_ended": True}
                await measure(f"search {asked}", hub.clusters(page_size=3, **asked))
        await measure("one", hub.cluster("nightly"))
        await measure("silence", hub.cost())
        reports, later_s = service._reports, time.time() + 30 * DAY_S
        reports._retention._retention = Retention(max_events=50)
        await measure("excess events", upkeep(lambda: reports.prune_events(time.time())))
        await measure("mark silent", upkeep(lambda: reports.mark_silent(later_s)))
        await measure("settle", upkeep(service._shares.settle))
        for when_s in (time.time(), later_s):
            for job in (reports.prune_events, reports.prune_details, reports.prune_clusters):
                name = f"{job.__name__} {when_s == later_s}"
                await measure(name, upkeep(lambda job=job, when_s=when_s: job(when_s)))
        counts = [(each.condition, each.clusters) for each in (await hub.clusters()).counts]
        assert sum(count for _, count in counts) <= 2
    return longest


async def test_no_turn_is_longer_with_four_times_as_many_ended_clusters(tmp_path):
    few, many = [await longest_turns(tmp_path / str(runs), runs) for runs in (110, 440)]
    assert {name: (few[name], n) for name, n in many.items() if n > 1.2 * few[name] + 50} == {}


@pytest.mark.parametrize("scope", [x for x in FILTERS if x != {"namespace": "speech"}])
async def test_answers_are_whole_across_slices(tmp_path, scope):
    fill(tmp_path, 125)
    names = [f"run-{number}" for number in range(125)]
    async with running_hub(tmp_path) as hub:
        seen, token = [], ""
        while token or not seen:
            page = await hub.clusters(page_size=17, page_token=token, include_ended=True, **scope)
            seen, token = seen + [each.info.name for each in page.clusters], page.next_page_token
            assert [each.clusters for each in page.counts] == [62, 63]
        assert seen == names
        assert [each.cluster.name for each in await hub.events(page_size=17, **scope)] == names
        listed = (await hub.models(include_ended=True, **scope)).models
        assert [each.cluster.name for each in listed] == names[:100]
        found = await hub.savings(include_ended=True, **scope)
        assert [each.saving.per_month for each in found.savings] == [*range(125, 25, -1)]
        assert (found.omitted, found.clusters) == (25, 125)
        (warning,) = (await hub.cost(**scope)).warnings
        assert warning.startswith("62 clusters stopped")
        assert warning.endswith("run-117, vision/run-115 and 57 more")
        latest = await hub.cluster("nightly")
        assert (latest.cluster.info.name, latest.other_matches) == ("run-0", 124)


@pytest.mark.parametrize("scope", [x for x in FILTERS if x != {"namespace": "speech"}])
async def test_search_finds_each_match_once_across_slices_and_pages(tmp_path, scope):
    fill(tmp_path, 125)
    async with running_hub(tmp_path) as hub:
        seen, token, asked = [], "", scope | {"query": "7", "include_ended": True}
        while token or not seen:
            page = await hub.clusters(page_size=4, page_token=token, **asked)
            seen, token = seen + [each.info.name for each in page.clusters], page.next_page_token
            assert [each.clusters for each in page.counts] == [62, 63]
    assert seen == [f"run-{number}" for number in range(125) if "7" in str(number)]


def test_pruning_goes_on_in_the_next_round_from_where_it_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(report_store, "_SLICES_A_ROUND", 2)
    fill(tmp_path, 35)
    with open_database(tmp_path / schema.FILE_NAME, schema.MIGRATIONS) as database:
        store = ReportStore(database, HubLedger(database), Retention(max_age_s=DAY_S))
        database.execute("DELETE FROM events WHERE id = '0'")
        left = []
        for _ in range(2):
            while store.prune_clusters(time.time()):
                pass
            left += database.execute("SELECT count(*) FROM clusters").fetchone()
    assert left == [35, 34]
