"""What a hub says of a cluster's nodes, jobs and decisions."""

import asyncio
import hashlib
import math
import time
import zlib

import pytest

from heliostat.api.autoscaler.v1 import chain_pb2, explanation_pb2
from heliostat.api.hub.v1 import report_pb2
from heliostat.api.instances.v1 import instances_pb2
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.errors import InvalidInputError, NotFoundError
from heliostat.explain.clock_marks import pack
from heliostat.wire.times import seconds, timestamp
from heliostat_telemetry.hub import disk_shares
from tests.hub import rig
from tests.hub.rig import MARK, explanations, running_hub

pytestmark = pytest.mark.virtual_time

DECISION = "3f9a1c2e" * 4


def with_(content, cluster="train", **parts):
    return rig.report(cluster, explanations=pack(content), **{"status": rig.status()} | parts)


def unchanged(content):
    check = {"digest": pack(content).digest, "check_time": timestamp(time.time())}
    return rig.report(explanations=check)


def change(number, to_state, message, instance_id="cpu-1", ago_s=600):
    return rig.event(
        number,
        time.time() - ago_s + number,
        message,
        kind=telemetry_pb2.EVENT_KIND_INSTANCE,
        instance_id=instance_id,
        node_type="cpu",
        decision_id=DECISION,
        to_state=getattr(instances_pb2, f"INSTANCE_STATE_{to_state}"),
    )


def launch_of(instance_id="cpu-1"):
    fields = {"decision_id": DECISION, "node_type": "cpu", "count": 1}
    return [
        rig.event(0, time.time() - 600, "for 2 tasks", **fields),
        change(1, "STARTING", "it starts", instance_id),
        change(2, "RUNNING", "it has joined", instance_id),
    ]


def story(answer):
    return [step.reason.message for step in answer.explanation.chains[0].steps]


async def test_node_has_its_events_and_then_what_the_cluster_reported(tmp_path):
    async with running_hub(tmp_path) as hub:
        await hub.report(with_(explanations(nodes=["cpu-1"]), events=launch_of()))
        answer = await hub.explain("cpu-1")
        assert await hub.explain("10.0.0.0") == answer
    assert story(answer) == [
        'launched 1 node of type "cpu" for 2 tasks',
        "it starts",
        "it has joined",
        "the node stays until that work ends",
    ]
    assert (answer.explanation.node.id, len(answer.explanation.history)) == ("cpu-1", 3)
    assert (answer.outdated, answer.explanation.warnings) == (False, [])


async def test_ages_and_costs_grow_while_the_cluster_only_confirms_the_content(tmp_path):
    content = explanations(["train-7"], ["cpu-1"])
    async with running_hub(tmp_path) as hub:
        await hub.report(with_(content))
        await asyncio.sleep(3 * 3600)
        await hub.report(unchanged(explanations(["what the hub never got"])))
        assert (await hub.explain("cpu-1")).explanation.warnings == [
            "the cluster last reported its jobs and nodes 3 h ago"
        ]
        assert (await hub.report(unchanged(content))).explanations_digest == pack(content).digest
        node, job, listed = (
            await hub.explain("cpu-1"),
            await hub.explain("train-7"),
            await hub.nodes(),
        )
        assert seconds(listed.report_time) == pytest.approx(time.time(), abs=5)
    (holder,) = node.explanation.holders
    assert holder.message == "actor a; started 4 h ago; 2.00 so far"
    assert holder.cost_so_far == pytest.approx(2, abs=0.01)
    assert listed.listing.nodes[0].cost_so_far == pytest.approx(8, abs=0.01)
    assert job.explanation.work[0].message == "job train-7 has been waiting for 4 h"
    assert not node.outdated


async def test_name_that_looks_like_a_mark_stays_as_it_is(tmp_path):
    name = f"{'a' * 16}(since 5.0)"
    async with running_hub(tmp_path) as hub:
        await hub.report(with_(explanations([name])))
        (work,) = (await hub.explain(name)).explanation.work
    assert work.message == f"job {name} has been waiting for 60 min"


async def test_lists_are_filtered_and_paged_and_say_what_is_missing(tmp_path):
    content = explanations(["Train-7", "eval"], ["cpu-1", "cpu-2", "cpu-10"])
    content.nodes.total, content.jobs.omitted, content.nodes.nodes[1].state = 50, 3, "idle"
    async with running_hub(tmp_path) as hub:
        await hub.report(rig.report())
        assert not (await hub.nodes()).HasField("report_time")
        assert not (await hub.jobs()).HasField("report_time")
        assert (await hub.jobs()).listing.unavailable
        await hub.report(with_(content))

        async def ids(**query):
            return [each.id for each in (await hub.nodes(**query)).listing.nodes]

        first = await hub.nodes(page_size=2)
        assert (first.listing.total, first.unreported) == (3, 47)
        assert await ids(page_token=first.listing.next_page_token) == ["cpu-10"]
        assert await ids(query="cpu-1") == ["cpu-1", "cpu-10"]
        assert await ids(state="idle") == await ids(query="10.0.0.1") == ["cpu-2"]
        assert await ids(node_type="gpu") == []
        assert (await hub.jobs()).listing.omitted == 3
        found = (await hub.jobs(query="tRAIN")).listing
        assert ([x.name for x in found.jobs], "3 jobs" in found.warnings[0]) == (["Train-7"], True)
        with pytest.raises(InvalidInputError, match="page_token"):
            await hub.nodes(page_token="x")
        with pytest.raises(NotFoundError, match=r"in vision/train; .* no room for all"):
            await hub.explain("cpu-3")
        with pytest.raises(InvalidInputError, match="subject"):
            await hub.explain("")


async def test_what_had_no_room_is_explained_from_its_totals_or_its_events(tmp_path):
    content = explanations(["train-7"], ["cpu-1"])
    del content.of_jobs["train-7"], content.of_nodes["cpu-1"]
    content.nodes.total = 2
    async with running_hub(tmp_path) as hub:
        await hub.report(with_(content, events=launch_of("cpu-2")))
        job, listed, unlisted = [
            (await hub.explain(each)).explanation for each in ("train-7", "cpu-1", "cpu-2")
        ]
    assert job.work[0].message.endswith("some of its work has been waiting for 60 min")
    assert job.work[0].waiting[0].chain.steps[0].reason.message == "cpu is at its maximum"
    assert listed.summary == "cpu-1 (cpu) is busy: tasks are running"
    assert unlisted.summary == "cpu-2 (cpu) last changed 10 min ago: it has joined"
    assert all("room" in each.warnings[0] for each in (job, listed, unlisted))


async def test_events_after_the_last_list_win_over_it(tmp_path):
    async with running_hub(tmp_path) as hub:
        await hub.report(with_(explanations(nodes=["cpu-1"]), events=launch_of()))
        await asyncio.sleep(20)
        await hub.report(rig.report(events=[change(3, "GONE", "it was idle", ago_s=10)]))
        answer = await hub.explain("cpu-1")
    assert answer.explanation.summary == "cpu-1 (cpu) is gone: it was idle"
    assert (answer.HasField("report_time"), answer.explanation.holders) == (False, [])


async def test_decision_is_found_by_the_start_of_its_id_and_only_in_its_own_cluster(tmp_path):
    twin = rig.info("other", uid=rig.info().uid + "0")
    near = rig.event(9, decision_id=DECISION[:6] + "0" * 26)
    async with running_hub(tmp_path) as hub:
        await hub.report(rig.report(twin, events=[near, change(5, "GONE", "of the twin")]))
        await asyncio.sleep(1)
        await hub.report(rig.report(events=launch_of()))
        answer = await hub.explain("3F9A")
        await hub.report(rig.report(events=[near]))
        with pytest.raises(InvalidInputError, match="2 decision ids begin"):
            await hub.explain("3f9a")
    assert answer.explanation.decision_id == DECISION
    assert story(answer)[1:] == ["cpu-1: it starts", "cpu-1: it has joined"]
    assert answer.explanation.chains[0].steps[0].stage == chain_pb2.STAGE_HELIOSTAT


async def test_links_to_a_rayjob_still_tell_something_after_its_last_report(tmp_path):
    async with running_hub(tmp_path) as hub:
        await hub.report(with_(explanations(["train-7", "eval"], ["cpu-1"]), events=launch_of()))
        await asyncio.sleep(60)
        await hub.report(with_(explanations(["eval"], ["cpu-1"])))
        await asyncio.sleep(60)
        costs = [rig.step(rig.hour(), 3, job="short")]
        await hub.report(with_(explanations(), goodbye=True, cost_steps=costs))
        await asyncio.sleep(1680)
        job, node, short = [await hub.explain(each) for each in ("train-7", "cpu-1", "short")]
    assert job.explanation.work[0].message == (
        "as last reported, 30 min ago: job train-7 has been waiting for 60 min"
    )
    assert "it held nothing and waited for nothing" in job.explanation.warnings[1]
    assert node.explanation.summary.startswith("cpu-1 (cpu) is gone")
    assert short.explanation.work[0].message == "job short has cost 3.00, without idle cost"
    assert short.explanation.work[0].kind == explanation_pb2.WORK_KIND_JOB
    for each in (job, node, short):
        assert each.outdated
        assert each.explanation.warnings[0].startswith("the cluster ended 28 min ago")


async def test_only_the_latest_past_jobs_are_kept(tmp_path):
    async with running_hub(tmp_path) as hub:
        for number in range(6):
            content = explanations([f"job-{number}"])
            content.of_jobs[f"job-{number}"].work[0].message = "x" * 50_000
            await hub.report(with_(content))
        assert (await hub.explain("job-3")).outdated
        with pytest.raises(NotFoundError):
            await hub.explain("job-2")


async def test_last_time_that_there_is_spoils_no_later_report(tmp_path):
    content = explanations(["train-7"])
    content.time.seconds, content.time.nanos = 253_402_300_799, 999_999_999
    async with running_hub(tmp_path) as hub:
        await hub.report(with_(content))
        await hub.report(with_(explanations()))
        assert (await hub.explain("train-7")).report_time.ToDatetime().year == 9999


def packed(raw, compress=zlib.compress):
    content = compress(raw)
    return report_pb2.PackedExplanations(content=content, digest=hashlib.sha256(content).digest())


def edited(edit):
    edit(content := explanations(["a", "b"], ["a", "b"]))
    return pack(content)


WRONG = {
    "larger than 128 KiB": lambda: packed(b"\0" * 2**26),
    "content is larger": lambda: packed(b"\0" * 2**18, bytes),
    "is not compressed": lambda: packed(b"plain", bytes),
    "not compressed Explanations": lambda: packed(b"\x12\x02\xff\xff"),
    "content is not": lambda: packed(b"", lambda raw: zlib.compress(raw)[:-1]),
    "digest": lambda: {"content": pack(explanations()).content, "digest": b"x"},
    "check_time must be a time": lambda: {"check_time": {"seconds": -1}},
    "mark must be": lambda: edited(lambda x: setattr(x, "mark", MARK[:-1])),
    "nodes.total": lambda: edited(lambda x: setattr(x.nodes, "total", -1)),
    "holders[0].cost_so_far must be a finite": lambda: edited(
        lambda x: setattr(x.of_nodes["a"].holders[0], "cost_so_far", math.nan)
    ),
    "jobs[0].resources[0] must be a finite": lambda: edited(
        lambda x: x.jobs.jobs[0].resources.update(GPU=math.inf)
    ),
    "nodes[0].start_time must be a time": lambda: edited(
        lambda x: setattr(x.nodes.nodes[0].start_time, "seconds", 2**60)
    ),
    "plan_duration is not a valid": lambda: edited(
        lambda x: setattr(x.of_jobs["a"].plan.plan_duration, "nanos", 2 * 10**9)
    ),
}


async def test_wrong_explanations_cost_nothing_else_in_the_report(tmp_path):
    async with running_hub(tmp_path) as hub:
        await hub.report(with_(explanations(["good"])))
        for number, (words, make) in enumerate(WRONG.items(), 1):
            parts = {"status": rig.status(number), "events": [rig.event(number)]}
            answer = await hub.report(rig.report(explanations=make(), **parts))
            assert words in answer.explanations_refusal
            assert answer.progress.last_event_id == str(number)
            assert (await hub.cluster("train")).cluster.cost.per_hour == number
            assert [each.name for each in (await hub.jobs()).listing.jobs] == ["good"]


async def test_cluster_beyond_its_share_of_the_disk_still_gets_its_status_in(tmp_path, monkeypatch):
    async with running_hub(tmp_path) as hub:
        await hub.report(rig.report(status=rig.status(), events=map(rig.event, range(500))))
        monkeypatch.setattr(disk_shares, "CLUSTER_TIMES_FREE", 0)
        many = explanations(nodes=[hashlib.sha256(bytes(n)).hexdigest() for n in range(200)])
        answer = await hub.report(with_(many, status=rig.status(7)))
        assert "share of the hub's disk" in answer.explanations_refusal
        assert (await hub.cluster("train")).cluster.cost.per_hour == 7
