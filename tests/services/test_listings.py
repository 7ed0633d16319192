"""`ListNodes` and `ListJobs`, and that they agree with the status, `Explain` and the ledger."""

import asyncio
import time
from collections import Counter
from dataclasses import replace

import pytest

from heliostat.api.autoscaler.v1.explanation_pb2 import WORK_KIND_JOB, WORK_KIND_SERVE_APP
from heliostat.api.autoscaler.v1.listings_pb2 import ListJobsRequest, ListNodesRequest
from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.telemetry.v1 import cost_pb2, cost_pb2_grpc
from heliostat.errors import InvalidInputError, UnavailableError
from heliostat.explain import list_queries
from heliostat.model.provider import ObservedInstance, Phase, WaitReason
from heliostat.model.write_status import Mode
from heliostat.wire.times import seconds, timestamp
from heliostat_autoscaler.explain import named_work
from heliostat_state.gcs.holders import lookups
from tests.services.test_why_holders import Site
from tests.state import work
from tests.state.stand_in import HEAD

ODD_NAME = "=</script>../%2F&# \u202e'\""


@pytest.fixture
def site(stack, gcs):
    return Site(stack, gcs)


async def nodes(stack, **fields):
    return await stack.peer.call(stack.autoscaler.ListNodes, ListNodesRequest(**fields))


async def jobs(stack, query=""):
    return await stack.peer.call(stack.autoscaler.ListJobs, ListJobsRequest(query=query))


async def ledger(stack, *groupings):
    """What it records of the next whole minute."""
    start_s = ((time.time() + 10) // 60 + 1) * 60
    await asyncio.sleep(start_s + 90 - time.time())
    method = cost_pb2_grpc.CostServiceStub(stack.peer.channel).GetCost
    minute = {"start_time": timestamp(start_s), "end_time": timestamp(start_s + 60)}
    requests = (cost_pb2.GetCostRequest(group_by=each, **minute) for each in groupings)
    return [await stack.peer.call(method, each) for each in requests]


def add_nodes_in_every_state(site):
    gcs, job = site.gcs, site.job("etl")
    site.stack.config["idle_timeout_minutes"] = 600
    site.policy |= {"capacity_deadline_s": 36000, "start_timeout_s": 36000}
    work.add_actor(gcs, job, site.add_node("gpu-full"), {"GPU": 1, "CPU": 4})
    work.add_actor(gcs, job, site.add_node("gpu-tenth"), {"GPU": 0.1})
    work.add_group(gcs, job, [(site.add_node("gpu-half"), {"GPU": 0.5})])
    work.add_task(gcs, job, site.add_node("cpu-draining"), {"CPU": 3})
    gcs.state.node_states[-1].status = ray_pb.DRAINING
    site.add_node("cpu-idle")
    gcs.state.node_states[-1].status = ray_pb.IDLE
    gcs.state.node_states[-1].node_ip_address = "10.0.0.77"
    cloud = site.stack.cloud
    cloud.machines["cpu-booting"] = ObservedInstance("cpu-booting", "cpu", Phase.UP, site.now_s)
    cloud.machines["cpu-queued"] = ObservedInstance(
        "cpu-queued", "cpu", Phase.PENDING, site.now_s, hindrance=WaitReason.GATED
    )
    cloud.targets["cpu"] += 2
    site.stack.config["available_node_types"]["cpu"]["min_workers"] = 3
    site.stack.config["available_node_types"]["cpu"]["max_workers"] = 4


async def test_nodes_agree_with_the_status_explain_and_the_ledger(site, stack):
    add_nodes_in_every_state(site)
    site.policy["prices"]["head"] = 0.25
    async with site.running():
        (recorded,) = await ledger(stack, cost_pb2.GROUP_BY_NODE_TYPE)
        listed, status = (await nodes(stack)).nodes, await stack.status()
        answers = [await stack.explain(each.id) for each in listed]
    assert [(each.id, each.state) for each in listed] == [
        ("gpu-tenth", "busy"),
        ("gpu-half", "busy"),
        ("cpu-booting", "starting"),
        ("cpu-idle", "idle"),
        ("cpu-draining", "leaving"),
        (HEAD.hex(), "busy"),
        ("gpu-full", "busy"),
        ("cpu-queued", "pending"),
    ]
    for row in status.node_types:
        own = [each for each in listed if each.node_type == row.name]
        counts = Counter(each.state for each in own)
        counts["starting"] += counts["pending"]
        for state in ("busy", "idle", "starting", "pending", "leaving", "lost"):
            assert counts[state] == getattr(row, state), (row.name, state)
        price = sum(each.cost_per_hour for each in own)
        spent = sum(each.cost for each in recorded.entries if each.node_type == row.name)
        assert price == pytest.approx(row.cost_per_hour) == spent * 60
    for name, whole in status.usage.items():
        parts = [each.usage[name] for each in listed if name in each.usage]
        assert sum(each.used for each in parts) == pytest.approx(whole.used)
        assert sum(each.total for each in parts) == whole.total
    workers = [each for each in listed if not each.head and each.state != "starting"]
    unused = sum(each.cost_per_hour * (1 - each.share_used) for each in workers)
    assert unused == pytest.approx(status.cost.idle_per_hour)
    for summary, answer in zip(listed, answers, strict=True):
        assert answer.node.cost_so_far == pytest.approx(summary.cost_so_far, abs=0.01)
        answer.node.cost_so_far = summary.cost_so_far = 0
        assert answer.node == summary
        assert summary.reason == (answer.plan.kept or [answer.instance])[0].reason
        held = sum(each.cost_per_hour for each in answer.holders)
        assert held == pytest.approx(summary.cost_per_hour * summary.share_used)
    assert listed[0].reason != listed[1].reason


async def test_cost_so_far_counts_from_when_the_machine_got_a_host(site, stack):
    add_nodes_in_every_state(site)
    machines = stack.cloud.machines
    machines["gpu-full"] = replace(machines["gpu-full"], create_time_s=site.ago(2))
    machines["cpu-queued"] = replace(machines["cpu-queued"], create_time_s=site.ago(2))
    async with site.running():
        (queued,) = (await nodes(stack, query="queued")).nodes
        stack.cloud.set_phase("cpu-queued", Phase.UP)
        await asyncio.sleep(36)
    async with site.running():
        listed = {each.id: each for each in (await nodes(stack)).nodes}
    assert not any(map(queued.HasField, ("start_time", "cost_so_far")))
    assert listed["gpu-full"].cost_so_far == pytest.approx(24.12, abs=0.02)
    assert listed["cpu-queued"].cost_so_far == pytest.approx(0.01, abs=0.002)


async def test_nodes_are_filtered_and_paged_and_bad_requests_are_refused(site, stack):
    add_nodes_in_every_state(site)

    async def ids(**fields):
        page = await nodes(stack, **fields)
        assert page.total == len(page.nodes)
        return [each.id for each in page.nodes]

    async with site.running():
        await stack.until(lambda: ids(state="leaving"), bool, "the drain")
        pages = [await nodes(stack, page_size=3)]
        while token := pages[-1].next_page_token:
            pages.append(await nodes(stack, page_size=3, page_token=token))
        assert [(len(each.nodes), each.total) for each in pages] == [(3, 8), (3, 8), (2, 8)]
        assert [each.id for page in pages for each in page.nodes] == await ids()
        assert await ids(node_type="gpu", query="L") == ["gpu-half", "gpu-full"]
        assert await ids(node_type="cpu", state="pending") == ["cpu-queued"]
        assert await ids(query="0.0.77") == await ids(query=b"-idle".hex()) == ["cpu-idle"]
        assert await ids(node_type=ODD_NAME) == await ids(query=ODD_NAME) == []
        for name, value in [("state", "gone"), ("page_token", "-1"), ("page_size", -1)]:
            with pytest.raises(InvalidInputError, match=name):
                await nodes(stack, **{name: value})


@pytest.mark.parametrize("instance_id", ["head", "gpu", "10.0.0.1", ""])
async def test_explain_takes_the_heads_id_whatever_its_instance_is_called(site, stack, instance_id):
    work.add_actor(site.gcs, site.job("etl"), HEAD, name="cache")
    site.add_node("gpu-1")
    head, worker = site.gcs.state.node_states
    head.instance_id, head.node_ip_address = instance_id, "10.0.0.1"
    worker.node_ip_address = head.node_ip_address
    async with site.running():
        (listed,) = (await nodes(stack, node_type="head")).nodes
        answer = await stack.explain(listed.id)
    assert (answer.node, answer.instance_id) == (listed, instance_id or HEAD.hex())
    assert listed.head
    assert "cache" in [each.holder.name for each in answer.holders]


async def test_node_that_has_gone_is_explained_without_a_summary(site, stack):
    site.add_node("gpu-1")
    async with site.running():
        await site.why("gpu-1", lambda answer: answer.node.state == "busy")
        site.gcs.state.node_states[1].status = ray_pb.DEAD
        stack.cloud.machines.clear()
        stack.cloud.targets.clear()
        stack.cloud.version.advance()
        answer = await site.why("gpu-1", lambda answer: "is gone" in answer.summary)
        assert [each.head for each in (await nodes(stack)).nodes] == [True]
    assert not answer.HasField("node")


def add_jobs_of_every_kind(site):
    gcs, first, second = site.gcs, site.add_node("gpu-1"), site.add_node("gpu-2")
    site.policy["prices"]["head"] = 2
    gcs.state.node_states[0].total_resources["CPU"] = 2
    gcs.state.node_states[0].available_resources["CPU"] = 2
    site.forget_actor(first)
    odd = work.add_job(gcs, ODD_NAME, started_s=site.ago(1), team="Vision")
    group = work.add_group(gcs, odd, [(first, {"GPU": 0.5, "CPU": 2}), (second, {"CPU": 1})])
    work.add_actor(gcs, odd, first, {"GPU": 0.5}, group=group)
    work.add_actor(gcs, odd, second, detached=True, namespace="_dataset_stats_actor")
    work.add_task(gcs, odd, HEAD, {"CPU": 1})
    work.add_task(gcs, site.job("gpu"), second, {"CPU": 2})
    deployer = work.add_job(gcs, "deploy", ended_s=site.ago(1), team="speech")
    work.save_serve_checkpoint(gcs, {"asr": deployer})
    work.add_replica(gcs, deployer, second, {"GPU": 0.25}, app="asr")
    work.add_supervisor(gcs, "no-driver", HEAD, team="speech")
    site.job("finished", ended_h=1)


async def test_jobs_agree_with_explain_and_the_ledger(site, stack):
    add_jobs_of_every_kind(site)
    async with site.running():
        recorded = await ledger(stack, cost_pb2.GROUP_BY_JOB, cost_pb2.GROUP_BY_TEAM)
        by_job, by_team = ({x.name: x.cost * 60 for x in each.groups} for each in recorded)
        answer = await jobs(stack)
        explained = [(await stack.explain(each.name)).work for each in answer.jobs]
    assert [(each.kind, each.name, each.team, each.nodes) for each in answer.jobs] == [
        (WORK_KIND_JOB, ODD_NAME, "Vision", 3),
        (WORK_KIND_SERVE_APP, "asr", "speech", 1),
        (WORK_KIND_JOB, "train-7", "", 1),
        (WORK_KIND_JOB, "gpu", "", 2),
        (WORK_KIND_JOB, "no-driver", "speech", 1),
    ]
    assert (answer.unavailable, list(answer.warnings)) == (False, [])
    for summary, (whole,) in zip(answer.jobs, explained, strict=True):
        for name in ("kind", "name", "nodes", "resources", "estimated"):
            assert getattr(summary, name) == getattr(whole, name), (summary.name, name)
        assert (summary.start_time, summary.end_time) == (whole.job.start_time, whole.job.end_time)
        charged = by_job.get("deploy" if summary.name == "asr" else summary.name, 0)
        assert summary.cost_per_hour == pytest.approx(whole.cost_per_hour) == charged
    for team in ("Vision", "speech"):
        price = sum(each.cost_per_hour for each in answer.jobs if each.team == team)
        assert 0 < price == pytest.approx(by_team[team])
    assert work.SECRET not in str(answer)


async def test_jobs_are_searched_beyond_those_that_fit_the_list(site, stack, monkeypatch):
    monkeypatch.setattr(list_queries, "MAX_JOBS", 2)
    add_jobs_of_every_kind(site)
    async with site.running():
        answers = [await jobs(stack, query) for query in ("", "vISION", "NO-DRI", "nothing")]
    assert [([x.name for x in each.jobs], each.omitted) for each in answers] == [
        ([ODD_NAME, "asr"], 3),
        ([ODD_NAME], 0),
        (["no-driver"], 0),
        ([], 0),
    ]


async def test_new_job_is_listed_at_once_although_no_node_has_changed(site, stack):
    async with site.running():
        for _ in range(2):
            assert not (await jobs(stack)).jobs
            await asyncio.sleep(8)
        site.job("new")
        assert [each.name for each in (await jobs(stack)).jobs] == ["new"]


async def test_drivers_of_one_submitted_job_are_one_job(site, gcs, stack):
    on = site.add_node("cpu-1")
    work.add_actor(gcs, site.job("steps", ended_h=1), on, {"CPU": 1}, name="kept", detached=True)
    work.add_task(gcs, site.job("steps"), on, {"CPU": 2})
    async with site.running():
        (listed,) = (await jobs(stack)).jobs
    assert (listed.nodes, dict(listed.resources)) == (2, {"CPU": 3})
    assert (listed.cost_per_hour, listed.HasField("end_time")) == (pytest.approx(0.75), False)


async def test_waiting_jobs_come_first_and_say_why_and_since_when(site, gcs, stack):
    work.add_actor(gcs, site.job("runs"), site.add_node("gpu-1"), {"GPU": 1, "CPU": 4})
    coming, stuck, gang = site.job("coming"), site.job("stuck"), site.job("gang")
    for _ in range(2):
        work.add_task(gcs, coming, None, {"CPU": 2}, since_s=site.ago(1))
    work.add_task(gcs, stuck, None, {"CPU": 2}, since_s=site.ago(3))
    work.add_actor(gcs, stuck, None, {"CPU": 1, "TPU": 1}, since_s=site.ago(2))
    work.add_group(gcs, gang, [(None, {"GPU": 8})], since_s=site.ago(2))
    site.want(3, {"CPU": 2})
    site.want(1, {"CPU": 1, "TPU": 1})
    async with site.running():
        await stack.until_states(RUNNING=1, STARTING=2)
        await asyncio.sleep(2)
        listed = (await jobs(stack)).jobs
        explained = [(await stack.explain(each.name)).work[0] for each in listed[:3]]
    assert [(x.name, x.pending, x.unmet, x.pending_reason.code) for x in listed] == [
        ("stuck", 2, True, "NO_TYPE_FITS"),
        ("gang", 1, True, "NO_TYPE_FITS"),
        ("coming", 2, False, ""),
        ("runs", 0, False, ""),
    ]
    assert "launched 2 nodes" in listed[2].pending_reason.message
    for summary, whole, hours in zip(listed, explained, (3, 2, 1), strict=False):
        assert summary.pending == sum(each.holder.count for each in whole.waiting)
        assert summary.pending_since_time == whole.waiting[0].holder.since_time
        assert seconds(summary.pending_since_time) == pytest.approx(site.ago(hours), abs=0.01)
        said = [step.reason.message for each in whole.waiting for step in each.chain.steps]
        assert any(each.endswith(summary.pending_reason.message[-40:]) for each in said)


async def test_job_is_unmet_while_heliostat_may_not_launch(site, gcs, stack):
    work.add_task(gcs, site.job("etl"), None, {"CPU": 2})
    site.want(1, {"CPU": 2})
    async with stack.running(mirror=gcs.address, mode=Mode.SHADOW):
        status = await stack.until(stack.status, lambda each: each.plan.launches, "a plan")
        (listed,) = (await jobs(stack)).jobs
    assert (listed.unmet, listed.pending_reason.code) == (True, status.standing.hold.code)


async def test_long_queue_of_one_job_does_not_hide_that_another_waits(
    site, gcs, stack, monkeypatch
):
    monkeypatch.setattr(lookups, "MAX_WAITING_BYTES", 20_000)
    work.add_task(gcs, site.job("small"), None, {"TPU": 1})
    large = site.job("large")
    for _ in range(1500):
        work.add_task(gcs, large, None, {"TPU": 2})
    async with site.running():
        answer = await jobs(stack)
    pending = {each.name: each.pending for each in answer.jobs}
    assert pending["small"] == 1 < pending["large"] < 1500
    assert "counts are too low" in answer.warnings[0]


async def test_demand_of_no_known_job_shows_in_the_status_with_its_age(site, gcs, stack):
    async def ages_s():
        await asyncio.sleep(30)
        demand = (await stack.status()).demand
        return {x.description: round(time.time() - seconds(x.since_time), -1) for x in demand}

    site.want(2, {"TPU": 1})
    async with site.running():
        assert await ages_s() == {"{1 TPU}": 30}
        gcs.state.pending_resource_requests[0].count = 5
        site.want(1, {"TPU": 2})
        assert await ages_s() == {"{1 TPU}": 60, "{2 TPU}": 30}
        del gcs.state.pending_resource_requests[0]
        assert await ages_s() == {"{2 TPU}": 60}
        site.want(1, {"TPU": 1})
        assert await ages_s() == {"{1 TPU}": 30, "{2 TPU}": 90}
        assert not (await jobs(stack)).jobs


async def test_lists_say_so_while_the_gcs_does_not_answer(site, gcs, stack):
    work.add_actor(gcs, site.job("etl"), site.add_node("gpu-1"), {"GPU": 1})
    async with site.running():
        assert not (await jobs(stack)).warnings
        gcs.answering.clear()
        for _ in range(30):
            await asyncio.sleep(5)
            answer = await jobs(stack)
            assert answer.jobs or answer.unavailable
        assert answer.unavailable
        assert "cannot be read" in answer.warnings[0]
        page = await nodes(stack)
        assert (page.total, "out of date" in page.warnings[0]) == (2, True)
        gcs.answering.set()
        await asyncio.sleep(30)
        answer = await jobs(stack)
    assert ([each.name for each in answer.jobs], list(answer.warnings)) == (["etl"], [])


async def test_lists_do_not_look_empty_before_the_first_plan_or_without_a_gcs(gcs, stack):
    gcs.answering.clear()
    async with stack.running(mirror=gcs.address):
        assert (await jobs(stack)).unavailable
        with pytest.raises(UnavailableError, match="cannot be listed yet"):
            await nodes(stack)
    async with stack.running():
        await stack.beat("head")
        await stack.until(stack.status, lambda status: status.usage or status.healthy, "a plan")
        answer = await jobs(stack)
    assert answer.unavailable
    assert "no GCS" in answer.warnings[0]


async def test_many_readers_of_a_slow_gcs_share_one_query_and_do_not_wait(site, gcs, stack):
    site.job("etl")
    async with site.running():
        await jobs(stack)
        gcs.list_delay_s = 0.3
        await asyncio.sleep(20)
        del gcs.list_requests[:]
        for _ in range(3):
            began_s = time.monotonic()
            answers = await asyncio.gather(*(jobs(stack) for _ in range(8)))
            assert time.monotonic() - began_s < 0.25
            assert {each.jobs[0].name for each in answers} == {"etl"}
            await asyncio.sleep(5)
    asked = [each for each in gcs.list_requests if "PENDING_NODE_ASSIGNMENT" in str(each)]
    assert len([each for each in asked if "actor_filters" not in str(each)]) == 1


async def test_readers_share_the_explanation_of_a_large_job_only(site, gcs, stack, monkeypatch):
    async def holders(name):
        return len((await stack.explain(name)).work[0].holders)

    monkeypatch.setattr(named_work, "LARGE_WORK_HOLDERS", 2)
    on, large, small = site.add_node("gpu-1"), site.job("large"), site.job("small")
    for name in "abc":
        work.add_actor(gcs, large, on, name=name)
    gcs.list_delay_s = 0.05
    async with site.running():
        assert [await holders("large"), await holders("small")] == [4, 1]
        work.add_actor(gcs, large, on, name="d")
        work.add_actor(gcs, small, on, name="e")
        await stack.until(lambda: holders("small"), lambda count: count == 2, "the new actor")
        del gcs.list_requests[:]
        began_s = time.monotonic()
        await asyncio.gather(*(holders("large") for _ in range(8)))
        assert time.monotonic() - began_s < 0.25
        assert sum("job_filters" in str(each) for each in gcs.list_requests) <= 1
        await stack.until(lambda: holders("large"), lambda count: count == 5, "the new actor")
