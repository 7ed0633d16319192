"""`why` on what holds a node, on jobs, actors and Serve apps, and on drains."""

import asyncio
import contextlib
import json
import re
import time

import pytest

from heliostat.api.autoscaler.v1 import chain_pb2, explanation_pb2
from heliostat.api.autoscaler.v1.autoscaler_pb2 import ExplainResponse
from heliostat.api.autoscaler.v1.savings_pb2 import ListSavingsRequest
from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1.autoscaler_service_pb2_grpc import AutoscalerStateServiceStub
from heliostat.api.state.v1 import drains_pb2
from heliostat.errors import NotFoundError, UnavailableError
from heliostat.model.provider import ObservedInstance, Phase
from heliostat.wire.times import seconds
from heliostat_autoscaler.savings import LOOK_EVERY_S
from heliostat_cli import queries
from heliostat_cli.render.plan import plan_view
from heliostat_cli.render.reports import as_data
from heliostat_cli.render.status import status_view
from heliostat_cli.render.why import why_view
from heliostat_state.gcs.source import GcsSource
from tests.cli.test_on_call import HOSTILE, SPELT_OUT, printed
from tests.services.stack import RESOURCES
from tests.state import work
from tests.state.stand_in import node

HOUR_S = 3600
GIB = 2**30


class Site:
    """A cluster whose GPU nodes cost 12 an hour."""

    def __init__(self, stack, gcs):
        self.stack, self.gcs, self.now_s = stack, gcs, time.time()
        self.policy = stack.config["provider"]["heliostat"]
        self.policy |= {"prices": {"cpu": 1, "gpu": 12}, "load_lag_s": 0}

    def add_node(self, name):
        kind = name.partition("-")[0]
        added = node(name.encode().ljust(28), object_store_memory=4 * GIB, **RESOURCES[kind])
        added.instance_id, added.ray_node_type_name = name, kind
        self.gcs.state.node_states.append(added)
        cloud = self.stack.cloud
        cloud.machines[name] = ObservedInstance(name, kind, Phase.UP, self.now_s)
        cloud.targets[kind] = len(cloud.of_type(kind))
        return added.node_id

    def job(self, name, ended_h=None):
        ended_s = None if ended_h is None else self.ago(ended_h)
        return work.add_job(self.gcs, name, started_s=self.ago(10), ended_s=ended_s)

    def forget_actor(self, on, name="embedder", gpus=0.1):
        job, resources = self.job("train-7", ended_h=3), {"GPU": gpus} if gpus else {}
        more = {"name": name, "detached": True, "since_s": self.ago(9)}
        return work.add_actor(self.gcs, job, on, resources, **more)

    def want(self, count, resources):
        asked = {"resources_bundle": resources}
        self.gcs.state.pending_resource_requests.add(count=count, request=asked)

    def ago(self, hours):
        return self.now_s - hours * HOUR_S

    @contextlib.asynccontextmanager
    async def running(self):
        self.stack.write_config()
        async with self.stack.running(mirror=self.gcs.address):
            await self.stack.until(self.stack.status, lambda s: s.healthy, "a plan")
            yield

    async def why(self, subject, holds=lambda _: True):
        return await self.stack.until(lambda: self.stack.explain(subject), holds, "the answer")

    async def drain(self, node_id, **fields):
        method = AutoscalerStateServiceStub(self.stack.peer.channel).DrainNode
        reason = ray_pb.DRAIN_NODE_REASON_PREEMPTION
        request = ray_pb.DrainNodeRequest(node_id=node_id, reason=reason, **fields)
        await self.stack.peer.call(method, request)


@pytest.fixture
def site(stack, gcs):
    return Site(stack, gcs)


def text(answer):
    return " ".join(printed(why_view(answer), 400).split())


def so_far(answer):
    return [round(x.cost_so_far, 1) if x.HasField("cost_so_far") else None for x in answer.holders]


def codes(waiting):
    return [x.reason.code for x in waiting.chain.steps if x.stage == chain_pb2.STAGE_HELIOSTAT]


async def test_forgotten_actor_carries_the_whole_node_since_its_job_ended(site):
    site.forget_actor(site.add_node("gpu-1"))
    async with site.running():
        answer, actor, job = [await site.why(x) for x in ("gpu-1", "embedder", "train-7")]
    assert re.fullmatch(
        r"detached actor embedder, from job train-7, which ended 3 h ago; 10% of the GPU; "
        r"36\.0\d so far",
        answer.holders[0].message,
    )
    assert answer.holders[0].message in text(answer)
    assert "stays only for work that is left over" in text(answer)
    assert 0 < answer.holders[0].cost_per_hour < 1.2
    for (each,) in (actor.work, job.work):
        assert (so_far(each), dict(each.resources)) == ([36], {"GPU": 0.1})
        assert (each.nodes_kept_alone, each.kept_alone_per_hour) == (1, 12)
        assert each.cost_per_hour == pytest.approx(answer.holders[0].cost_per_hour)
    assert (
        "job train-7 ended 3 h ago; what it left behind runs on 1 node and holds 0.1 GPU"
        in text(job)
    )
    assert work.SECRET not in f"{answer}{actor}{job}"


async def test_serve_apps_and_rays_own_actors_are_not_called_left_behind(site, gcs):
    on = site.add_node("gpu-1")
    first, second, data = (site.job(name, ended_h=1) for name in ("first", "second", "data"))
    work.save_serve_checkpoint(gcs, {"chat": first, "asr": second})
    for app in ("chat", "asr"):
        work.add_replica(gcs, first, on, {"GPU": 0.25}, app=app)
    work.add_actor(gcs, first, on, name="cache", detached=True)
    work.add_actor(gcs, data, on, detached=True, namespace="_dataset_stats_actor")
    async with site.running():
        said = [text(await site.why(x)) for x in ("first", "second", "data")]
    assert "what it deployed (Serve app chat), with its other work, runs on 1 node" in said[0]
    assert "what it deployed (Serve app asr) runs on 1 node and holds 0.25 GPU" in said[1]
    assert "what Ray started for its own use runs on 1 node" in said[2]
    assert "asr" not in said[0]
    assert "left behind" not in "".join(said)


async def test_holders_share_the_node_by_what_they_hold_and_the_largest_is_first(site, gcs):
    on, live = site.add_node("gpu-1"), site.job("etl")
    site.forget_actor(on)
    work.add_actor(gcs, live, on, {}, name="cache", since_s=site.ago(5))
    work.add_task(gcs, live, on, {"GPU": 0.3}, function="embed", since_s=site.ago(2))
    async with site.running():
        answer, whole = await site.why("gpu-1"), await site.why("")
    assert [x.holder.name or x.holder.class_name for x in answer.holders] == [
        "embed",
        "embedder",
        "cache",
    ]
    assert so_far(answer) == [12 * 2 * 3 / 4, 12 * 3 / 4, None]
    assert [*answer.left_over_nodes, *whole.left_over_nodes] == []


async def test_actor_that_reserves_nothing_carries_the_node_and_an_estimate_is_marked(site, gcs):
    del site.policy["prices"]
    on = site.add_node("gpu-1")
    site.forget_actor(on, gpus=0)
    async with site.running():
        answer = await site.why("gpu-1")
    (actor,), (left,) = answer.holders, answer.left_over_nodes
    assert actor.cost_so_far == pytest.approx(3 * left.cost_per_hour, rel=0.01)
    assert actor.estimated
    assert re.search(r"no resources reserved; an estimated [\d.]+ so far", actor.message)


async def test_use_that_no_holder_explains_is_not_blamed_on_a_forgotten_actor(site, gcs):
    site.forget_actor(site.add_node("gpu-1"))
    gcs.state.node_states[1].available_resources["GPU"] = 0
    async with site.running():
        answer = await site.why("gpu-1")
    assert (so_far(answer), list(answer.left_over_nodes)) == ([3.6], [])


async def test_group_is_followed_by_what_runs_in_it_and_no_raw_name_is_shown(site, gcs, stack):
    on, job = site.add_node("gpu-1"), site.job("tune")
    group = work.add_group(gcs, job, [(on, {"GPU": 1, "CPU": 2})], since_s=site.ago(1))
    work.add_actor(gcs, job, on, {"GPU": 1}, class_name="Trial", group=group)
    work.add_task(gcs, job, None, {"GPU": 1}, group=group)
    raw = f"GPU_group_{group.placement_group_id.hex()}"
    site.want(1, {raw: 1, raw.replace("GPU", "bundle"): 0.001})
    gcs.state.node_states[1].node_activity.append(f"Resource: {raw} currently in use.")
    async with site.running():
        answers = [await site.why(subject) for subject in ("gpu-1", "tune", "gpu", "")]
        status = await stack.status()
    of_node, (of_job,) = answers[0], answers[1].work
    assert [(x.in_group, x.cost_per_hour > 0) for x in of_node.holders] == [
        (False, True),
        (True, False),
    ]
    assert so_far(of_node) == [12, None]
    assert "in it: 1 actor of class Trial" in text(of_node)
    assert dict(of_job.resources) == {"GPU": 1, "CPU": 2}
    assert "when its placement group has room" in str(of_job.waiting)
    shown = [printed(status_view(status, None)), printed(plan_view(status.plan))]
    shown += [*map(text, answers), *(json.dumps(as_data(x)) for x in (status, *answers))]
    assert not re.findall(r"\w+_group_\w*[0-9a-f]{8}|currently in use", " ".join(shown))


@pytest.mark.parametrize("instance_id", ["head", ""])
async def test_head_is_charged_only_for_what_is_held_and_rays_own_actors_come_last(
    site, gcs, instance_id
):
    head, job = gcs.state.node_states[0], site.job("etl")
    head.instance_id, head.ray_node_type_name = instance_id, "head"
    head.total_resources["CPU"] = head.available_resources["CPU"] = 4
    site.policy["prices"]["head"] = 8
    own = {"name": "SERVE_CONTROLLER_ACTOR", "class_name": "ServeController", "namespace": "serve"}
    work.add_actor(gcs, job, head.node_id, {}, detached=True, **own)
    work.add_actor(gcs, job, head.node_id, {"CPU": 1}, name="cache", since_s=site.ago(1))
    async with site.running():
        answer, of_job = await site.why("head"), await site.why("etl")
    assert so_far(answer) == [2, None, None]
    assert "Holds head actor cache" in text(of_job)
    assert "ServeController" not in text(of_job)
    assert re.search("actor cache.*the driver of job etl.*Ray's own actor ServeCon", text(answer))


async def test_long_list_of_holders_is_cut_and_counted(site, gcs):
    on, job = site.add_node("cpu-1"), site.job("etl")
    for number in range(130):
        work.add_actor(gcs, job, on, {"CPU": 0.0001 * (number + 1)}, name=f"actor-{number}")
    async with site.running():
        answer = await site.why("cpu-1")
    assert (len(answer.holders), answer.holders_omitted) == (100, 30)
    assert re.findall(r"actor-(\d+)", text(answer)) == [str(n) for n in range(129, 119, -1)]
    assert "and 120 more" in text(answer)


async def test_overview_points_at_the_nodes_that_only_left_over_work_keeps(site, gcs):
    for name in ("cpu-1", "gpu-1", "gpu-2"):
        on = site.add_node(name)
        site.forget_actor(on, f"on-{name}", gpus=0)
    work.add_actor(gcs, site.job("etl"), on, {})
    async with site.running():
        whole, of_type = await site.why(""), await site.why("cpu")
        polled = await queries.explain(site.stack.peer, "", plan_only=True)
    assert (len(polled.plan.kept), len(polled.left_over_nodes)) == (4, 0)
    assert [(x.instance_id, x.cost_per_hour) for x in whole.left_over_nodes] == [
        ("gpu-1", 12),
        ("cpu-1", 1),
    ]
    assert [each.instance_id for each in of_type.left_over_nodes] == ["cpu-1"]
    assert "gpu-1 the node costs 12.00 an hour" in text(whole)


async def test_idle_node_that_a_queued_actor_keeps_names_it_and_so_does_savings(site, gcs, stack):
    on, job = site.add_node("gpu-1"), site.job("typo", ended_h=1)
    work.add_actor(gcs, job, None, {"GPU": 8}, name="toobig", detached=True).address.node_id = on
    idle = gcs.state.node_states[1]
    idle.status, idle.idle_duration_ms = ray_pb.IDLE, 600_000
    async with site.running():
        answer = await site.why(
            "gpu-1", lambda x: [each.reason.code for each in x.plan.kept] == ["NEEDED_BY_JOB"]
        )
        found = await stack.peer.call(stack.autoscaler.ListSavings, ListSavingsRequest())
    assert "actor toobig, from job typo, which ended 60 min ago; not started" in text(answer)
    assert [each.instance_id for each in answer.left_over_nodes] == ["gpu-1"]
    [saving] = found.savings
    assert "toobig" in saving.summary
    assert saving.per_month == pytest.approx(12 * 730)


async def test_node_with_only_objects_says_how_much_since_when_and_whose(site, gcs, stack):
    site.add_node("cpu-1")
    site.job("etl")
    site.job("over", ended_h=1)
    holder = gcs.state.node_states[1]
    holder.available_resources["object_store_memory"] -= 1.5 * GIB
    holder.node_activity.append("Resource: object_store_memory currently in use.")
    async with site.running():
        assert not (await site.why("cpu-1")).objects.HasField("since_time")
        await asyncio.sleep(LOOK_EVERY_S)
        await stack.jump_clock(600)
        answer, running, ended = [await site.why(x) for x in ("cpu-1", "etl", "over")]
    assert "it may own the objects that keep cpu-1" in text(running)
    assert "objects" not in text(ended)
    assert answer.objects.size_bytes == 1.5 * GIB
    assert [each.name for each in answer.objects.possible_owners] == ["etl"]
    for words in ("1.5 GiB", "at least 10 min", "could be job etl;", "`ray memory"):
        assert words in text(answer)


async def test_waiting_job_gets_the_plans_reason_for_each_thing_that_it_waits_for(site, gcs, stack):
    stack.config["available_node_types"]["gpu"]["max_workers"] = 1
    job, other = site.job("train"), site.job("other")
    for _ in range(3):
        work.add_task(gcs, job, None, {"GPU": 1}, function="step", since_s=site.ago(3))
    work.add_actor(gcs, job, None, {"TPU": 1}, name="critic", since_s=site.ago(2))
    work.add_group(gcs, job, [(None, {"CPU": 4})] * 2, since_s=site.ago(1))
    work.add_task(gcs, other, None, {"FPGA": 1})
    for count, resources in ((3, {"GPU": 1}), (1, {"TPU": 1}), (1, {"FPGA": 1})):
        site.want(count, resources)
    async with site.running():
        answer = await site.why("train", lambda a: str(a).count("has not joined Ray yet") >= 2)
        by_id = await site.why(job.job_id.hex())
    tasks, actor, group = answer.work[0].waiting
    assert (set(codes(tasks)), codes(actor)) == ({"TYPE_MAXIMUM", "DEMAND"}, ["NO_TYPE_FITS"])
    assert set(codes(group)) == {"DEMAND"}
    assert 'of type "cpu"' in " ".join(each.reason.message for each in group.chain.steps)
    assert seconds(tasks.chain.steps[0].time) == pytest.approx(site.ago(3))
    assert "3 tasks of function step (1 GPU each) have been waiting for up to 3 h" in text(answer)
    assert "FPGA" not in text(answer)
    assert by_id.work[0].job == answer.work[0].job


@pytest.mark.parametrize(("wanted", "is_named"), [(0.5, True), (0.9, False)])
async def test_job_at_a_maximum_is_told_of_the_left_over_actor_in_its_way(
    site, gcs, stack, wanted, is_named
):
    stack.config["available_node_types"]["gpu"]["max_workers"] = 1
    on = site.add_node("gpu-1")
    site.forget_actor(on, gpus=0.75)
    work.add_task(gcs, site.job("live"), on, {"GPU": 0.25})
    work.add_task(gcs, site.job("waiter"), None, {"GPU": wanted})
    site.want(1, {"GPU": wanted})
    async with site.running():
        answer = await site.why("waiter", lambda a: "TYPE_MAXIMUM" in str(a.work))
    said = "left-over work on gpu-1 holds what it needs: detached actor embedder, from job train-7"
    assert (said in text(answer)) == is_named


async def test_submitted_job_that_ended_without_a_driver_is_known(site, gcs):
    record = {"entrypoint": work.SECRET, "end_time": round(site.ago(3) * 1000)}
    gcs.store[b"_ray_internal_job_info_shell", b"job"] = json.dumps(record).encode()
    async with site.running():
        answer = await site.why("shell")
    assert text(answer) == "job shell ended 3 h ago; it holds nothing"


async def test_submitted_job_whose_entry_point_has_no_node_is_explained(site, gcs):
    work.add_supervisor(gcs, "queued", None, {"TPU": 1})
    # Ray records no events for this actor, so only our own history says since when it waits.
    gcs.tasks.pop()
    site.want(1, {"TPU": 1})
    async with site.running():
        answer = await site.why("queued", lambda a: "needs room" in str(a.work))
    assert answer.work[0].waiting[0].chain.steps[1].HasField("time")
    assert codes(answer.work[0].waiting[0]) == ["NO_TYPE_FITS"]
    assert "the entry point (1 TPU)" in text(answer)


async def test_name_of_several_kinds_gives_each_of_them(site, gcs):
    on, job, starter = site.add_node("gpu-1"), site.job("gpu"), site.job("deploy", ended_h=1)
    work.add_actor(gcs, job, on, {"CPU": 1}, name="gpu")
    work.add_actor(gcs, site.job("b"), on, {"CPU": 2}, name="gpu", namespace="second")
    for _ in range(2):
        work.add_replica(gcs, starter, on, {"GPU": 0.5}, app="gpu")
    async with site.running():
        answer, deployment = await site.why("gpu"), await site.why("Model")
    assert answer.node_type == "gpu"
    assert [(explanation_pb2.WorkKind.Name(x.kind), dict(x.resources)) for x in answer.work] == [
        ("WORK_KIND_JOB", {"CPU": 1}),
        ("WORK_KIND_SERVE_APP", {"GPU": 1}),
        ("WORK_KIND_ACTOR", {"CPU": 1}),
        ("WORK_KIND_ACTOR", {"CPU": 2}),
    ]
    assert text(answer).count("With the same name") == 4
    assert "2 replicas of deployment Model, in Serve app gpu" in text(deployment)
    assert not answer.left_over_nodes


async def test_ended_job_holds_nothing_and_an_unknown_name_gets_a_suggestion(site):
    site.job("train-7", ended_h=3)
    site.job("nightly-etl")
    async with site.running():
        assert text(await site.why("train-7")) == "job train-7 ended 3 h ago; it holds nothing"
        with pytest.raises(NotFoundError, match="a similar name is 'nightly-etl'"):
            await site.why("nightly-elt")
        with pytest.raises(NotFoundError) as caught:
            await site.why("x" * 100_000)
    assert len(str(caught.value)) < 1000


async def test_hostile_names_stay_text(site, gcs):
    on, job = site.add_node("gpu-1"), site.job(HOSTILE, ended_h=1)
    work.add_actor(gcs, job, on, {"GPU": 1}, name=HOSTILE, detached=True, namespace=HOSTILE)
    async with site.running():
        answers = [await site.why(subject) for subject in ("gpu-1", HOSTILE, "")]
    for answer in answers:
        assert SPELT_OUT in text(answer)
        assert "\x1b" not in text(answer)
    assert answers[0].holders[0].holder.name == HOSTILE


async def test_state_service_that_fails_costs_only_the_holders(site, monkeypatch):
    async def fail(*_):
        raise UnavailableError("it is down")

    site.forget_actor(site.add_node("gpu-1"))
    monkeypatch.setattr(GcsSource, "holders", fail)
    async with site.running():
        answer = await site.why("gpu-1")
        with pytest.raises(NotFoundError, match=r"actors and tasks cannot be read: .*it is down"):
            await site.why("train-7")
    assert (answer.plan.kept[0].reason.code, len(answer.holders)) == ("BUSY", 0)
    assert ["it is down" in each for each in answer.warnings] == [True]


async def test_without_a_gcs_it_says_what_it_cannot_know(stack):
    async with stack.running():
        await stack.beat("head")
        await stack.beat("gpu-1")
        await stack.until(stack.status, lambda s: s.usage.get("GPU"), "the node")
        assert "no GCS to ask" in text(await stack.explain("gpu-1"))
        assert not (await stack.explain("")).warnings
        with pytest.raises(NotFoundError, match="no GCS to ask"):
            await stack.explain("train-7")


async def test_drain_by_someone_else_shows_its_deadline_and_then_its_reason(site, gcs):
    on = site.add_node("gpu-1")
    site.forget_actor(on)
    due_s = round(site.now_s) + 1800
    async with site.running():
        await site.drain(on, reason_message=f"spot {HOSTILE}", deadline_timestamp_ms=due_s * 1000)
        answer = await site.why("gpu-1", lambda a: a.drains and a.drains[0].HasField("since_time"))
        whole = await site.why("")
        gcs.state.node_states[1].status = ray_pb.DEAD
        dead = await site.why("gpu-1", lambda a: a.drains and a.drains[0].death_cause)
    for each in (answer, whole):
        (drain,) = each.drains
        assert (drain.by_heliostat, seconds(drain.deadline_time)) == (False, due_s)
        assert "the deadline is in 30 min" in text(each)
    assert answer.holders[0].holder.name == "embedder"
    assert dead.drains[0].death_cause == drains_pb2.DEATH_CAUSE_PREEMPTED
    assert f"spot {SPELT_OUT}" in text(dead)


def test_line_on_a_nodes_death_does_not_repeat_the_headlines_reason():
    reason = "the node has been idle for 6 s"
    death = {"message": f"Ray says that it left: {reason}", "reason": {"message": reason}}
    death["death_cause"] = drains_pb2.DEATH_CAUSE_IDLE
    answer = ExplainResponse(instance_id="a", summary=f"a is gone: {reason}", drains=[death])
    assert text(answer) == f"a is gone: {reason} Death: Ray says that it left"


async def test_own_eviction_shows_its_reason_and_the_deadline_that_ray_was_told(site, gcs, stack):
    on = site.add_node("gpu-1")
    site.forget_actor(on)
    stack.config["available_node_types"]["gpu"]["max_workers"] = 0
    site.policy |= {"over_maximum_deadline_s": 1, "node_grace_s": 600}
    async with site.running():
        await stack.jump_clock(5)
        answer = await site.why(
            "gpu-1",
            lambda a: a.drains and on in gcs.drains and a.drains[0].HasField("deadline_time"),
        )
    (drain,) = answer.drains
    assert (drain.by_heliostat, drain.reason.code) == (True, "EVICTED")
    assert drain.deadline_time.ToMilliseconds() == pytest.approx(
        gcs.drains[on].deadline_timestamp_ms, abs=1
    )
    assert drain.reason.message in text(answer)
    assert "the deadline is in 10 min" in text(answer)
