"""What a hub makes of reports: stored once, all or none, and in whatever order they come."""

import asyncio
import math
import time

import pytest

from heliostat.api.hub.v1 import hub_pb2, report_pb2
from heliostat.api.telemetry.v1 import cost_pb2, telemetry_pb2
from heliostat.errors import InvalidInputError, NotFoundError, RefusedError
from heliostat.wire.times import seconds, timestamp
from heliostat_telemetry.hub.report_store import OVERTAKING_S
from tests.hub.rig import (
    DAY_S,
    event,
    hour,
    info,
    models,
    report,
    running_hub,
    savings,
    status,
    step,
)

pytestmark = pytest.mark.virtual_time


@pytest.fixture
async def hub(tmp_path):
    async with running_hub(tmp_path) as client:
        yield client


async def test_a_report_can_be_read_back_after_a_restart(tmp_path):
    sent = report(
        info(owner_kind="RayJob", owner_name="nightly"),
        status=status(per_hour=4, nodes=3),
        savings=savings(70),
        models=models("llama"),
        events=[event("a"), event("b")],
        cost_steps=[step(hour(), 3, 1)],
    )
    async with running_hub(tmp_path) as hub:
        answer = await hub.report(sent)
    assert answer.progress.last_event_id == "b"
    assert seconds(answer.progress.cost_end_time) == hour(0)
    assert answer.report_interval.seconds == 30

    async with running_hub(tmp_path) as hub:
        found = await hub.cluster("nightly")
        assert (await hub.report(report(sent.cluster))).progress == answer.progress
        assert {each.id: each.cluster for each in await hub.events()} == dict.fromkeys(
            "ab", sent.cluster
        )
    assert (found.status, found.savings) == (sent.status, sent.savings)
    assert found.models == sent.models.records
    brief = found.cluster
    assert (brief.info, brief.version, brief.nodes) == (sent.cluster, "1.2.3", 3)
    assert (brief.cost.per_hour, brief.total_cost, brief.savings_per_month) == (4, 4, 70)


async def test_a_late_copy_of_a_report_changes_nothing(hub):
    first = report(status=status(1), events=[event("a")], cost_steps=[step(hour(2), 2)])
    progress = (await hub.report(first)).progress
    second = report(
        status=status(5),
        events=[event("b")],
        cost_steps=[step(hour(1), 3)],
        continues_from=progress,
    )
    progress = (await hub.report(second)).progress

    for again in (second, first):
        assert (await hub.report(again)).progress == progress
    assert [each.id for each in await hub.events()] == ["b", "a"]
    assert (await hub.cost()).cost == 5
    assert (await hub.cluster("train")).status.cost.per_hour == 5


async def test_the_cursor_passes_events_that_the_hub_already_has(hub):
    events = [event("a"), event("b")]
    await hub.report(report(events=events))
    answer = await hub.report(report(events=events, ledger_id="another"))
    assert answer.progress.last_event_id == "b"
    assert len(await hub.events()) == 2


async def test_clusters_can_share_event_ids_names_and_even_uids(hub):
    for cluster in (info(uid="one"), info(uid="two"), info(namespace="speech", uid="one")):
        await hub.report(report(cluster, events=[event("a")]))
    assert len(await hub.events()) == 3
    assert len(await hub.events(namespace="vision")) == 2
    assert len(await hub.events(namespace="vision", cluster="one")) == 1
    found = await hub.cluster("train", namespace="vision")
    assert (found.cluster.info.uid, found.other_matches) == ("two", 1)


@pytest.mark.parametrize("lost", ["events", "costs"])
async def test_a_hub_that_has_less_than_it_once_said_leaves_no_hole(hub, lost):
    had = (await hub.report(report(events=[event("a")], cost_steps=[step(hour(3), 1)]))).progress
    said = report_pb2.Progress(
        last_event_id="b" if lost == "events" else "a",
        cost_end_time=timestamp(hour(1 if lost == "costs" else 2)),
    )
    later = {"events": [event("c")], "cost_steps": [step(hour(1), 4)], "status": status(9)}

    assert (await hub.report(report(continues_from=said, **later))).progress == had
    assert [each.id for each in await hub.events()] == ["a"]
    assert (await hub.cost()).cost == 1
    assert (await hub.cluster("train")).status.cost.per_hour == 9


async def test_a_sender_that_missed_an_answer_goes_on(hub):
    had = (await hub.report(report(events=[event("a")]))).progress
    await hub.report(report(events=[event("b")], continues_from=had))
    answer = await hub.report(report(events=[event("b"), event("c")], continues_from=had))
    assert answer.progress.last_event_id == "c"


async def test_the_hub_asks_for_savings_and_models_until_it_has_them(hub):
    assert (await hub.report(report(status=status()))).wants_everything
    assert not (await hub.report(report(savings=savings(), models=models()))).wants_everything
    overtaken = report(savings=savings(5), send_time=timestamp(time.time() - 1))
    assert (await hub.report(overtaken)).wants_everything


def _bad_parts():
    unmet = {"unmet": [{"count": 2**62}]}
    return {
        "cluster.uid is required": {"cluster": info(uid="")},
        "cluster.team can have at most 256": {"cluster": info(team="x" * 257)},
        "cluster.namespace must not have a NUL": {"cluster": info(namespace="vision\0x")},
        "ledger_id is required": {"ledger_id": ""},
        "currency can have at most 256": {"currency": "x" * 257},
        "send_time must be a time": {"send_time": {"seconds": -1}},
        "status is larger than 64 KiB": {"status": status(warnings=["x" * 2**16])},
        "status.cost.per_hour must be a finite": {"status": status(math.nan)},
        "status.cost.per_hour must be from 0": {"status": status(1e20)},
        "status.plan.unmet[0].count must be from 0": {"status": status(plan=unmet)},
        "status.cost.idle_share must be within": {"status": status(cost={"idle_share": 1e308})},
        "status.usage[0].used must be a finite": {
            "status": status(usage={"CPU": {"used": math.inf}})
        },
        "status.plan.create_time must be a time": {
            "status": status(plan={"create_time": {"seconds": 2**60}})
        },
        "savings.per_month must be from 0": {"savings": savings(-1)},
        "models is larger than 256 KiB": {"models": models("x" * 2**18)},
        "events[1].id must have from 1": {"events": [event("a"), event("")]},
        "events: one call can record at most 1,000": {"events": map(event, range(1001))},
        "cost_steps: the costs reach": {"cost_steps": [step(hour(-100), 1)]},
        "cost_steps[1]": {"cost_steps": [step(hour(2), 1), step(hour(), -1)]},
        "cost_steps: one report can have at most 100": {"cost_steps": [step(hour(), 1)] * 101},
    }


async def test_a_bad_part_is_named_first_and_nothing_of_its_report_is_stored(hub):
    good = {"status": status(), "events": [event("a")], "cost_steps": [step(hour(), 1)]}
    for words, part in _bad_parts().items():
        with pytest.raises(InvalidInputError) as refusal:
            await hub.report(report(**good | part))
        assert str(refusal.value).startswith(f"the hub at {hub.address}: {words}")
    assert not (await hub.clusters(include_ended=True)).clusters
    assert not await hub.events()


async def test_a_failure_at_the_last_write_undoes_the_whole_report(hub, monkeypatch):
    store = hub.service.ledger.store

    def store_and_fail(*arguments):
        store(*arguments)
        raise InvalidInputError("no")

    monkeypatch.setattr(hub.service.ledger, "store", store_and_fail)
    with pytest.raises(InvalidInputError):
        await hub.report(report(events=[event("a")], cost_steps=[step(hour(), 1)]))
    assert not await hub.events()
    assert (await hub.cost()).cost == 0
    with pytest.raises(NotFoundError, match="no cluster has the name"):
        await hub.cluster("train")


async def _condition(hub):
    return (await hub.cluster("train")).cluster.condition


async def test_a_goodbye_is_taken_back_only_by_a_later_report(hub):
    before = report(status=status())
    await asyncio.sleep(1)
    goodbye = report(status=status(problem="the GCS is down"), goodbye=True)
    for each in (goodbye, before):
        await hub.report(each)
    ended = (await hub.cluster("train")).cluster
    assert (ended.condition, ended.problem) == (hub_pb2.CLUSTER_CONDITION_ENDED, "")
    assert not ended.HasField("cost")

    for each in (report(status=status(), ledger_id="next-head"), goodbye):
        await hub.report(each)
    assert await _condition(hub) == hub_pb2.CLUSTER_CONDITION_HEALTHY


async def test_a_clock_that_ran_ahead_is_pointed_out_and_does_not_freeze_the_status(hub):
    ahead_s = time.time() + 365 * DAY_S
    await hub.report(report(status=status(1), send_time=timestamp(ahead_s)))
    (warning,) = (await hub.cluster("train")).status.warnings
    assert "525,600 minutes ahead of the hub's" in warning

    await asyncio.sleep(OVERTAKING_S)
    await hub.report(report(status=status(2)))
    assert (await hub.cluster("train")).status == status(2)


async def test_an_event_from_the_future_does_not_stay_on_top(hub):
    await hub.report(report("wrong", events=[event("future", time.time() + 365 * DAY_S)]))
    await asyncio.sleep(1)
    await hub.report(report(events=[event("now")]))
    assert [each.id for each in await hub.events()] == ["now", "future"]


async def test_an_ended_cluster_keeps_what_it_had_before_it_wound_down(hub):
    for name in ("fixed", "wound-down"):
        await hub.report(report(name, savings=savings(50), models=models("llama")))
    await hub.report(report("fixed", savings=savings(), models=models()))
    await asyncio.sleep(3700)
    for name in ("fixed", "wound-down"):
        await hub.report(report(name, savings=savings(), models=models()))
    assert not (await hub.savings()).savings

    for name in ("fixed", "wound-down"):
        await hub.report(report(name, savings=savings(), goodbye=True))
    (saving,) = (await hub.savings(include_ended=True)).savings
    (model,) = (await hub.models(include_ended=True)).models
    assert saving.cluster.name == model.cluster.name == "wound-down"


async def test_a_hub_that_is_taken_for_a_telemetry_service_says_so(hub):
    for method, request in (
        (hub.cost_stub.RecordCost, cost_pb2.RecordCostRequest()),
        (hub.events_stub.RecordEvents, telemetry_pb2.RecordEventsRequest()),
    ):
        with pytest.raises(RefusedError, match="give its address with --hub"):
            await hub.call(method, request)


async def test_a_commit_waits_for_the_disk(hub):
    """Killing the process cannot show it, since only the loss of the machine drops its cache."""
    full = 2
    assert hub.service._reports._run("PRAGMA synchronous").fetchone() == (full,)
