"""A hub explains a cluster's jobs and nodes as the cluster does, and that costs both little."""

import asyncio
import contextlib
import time
import zlib

import pytest

from heliostat.api.autoscaler.v1.listings_pb2 import ListJobsRequest, ListNodesRequest
from heliostat.api.hub.v1.report_pb2 import PackedExplanations
from heliostat.explain.clock_marks import pack
from heliostat.wire.report_limits import MAX_EXPLANATIONS_BYTES
from heliostat.wire.times import seconds
from heliostat_autoscaler.reporting import hub_explanations
from tests.hub import rig as hub_rig
from tests.hub_sender.rig import condition, event_ids, settle
from tests.hub_sender.test_beside_scaling import Cluster
from tests.services.test_why_holders import Site
from tests.state import work
from tests.state.stand_in import stand_in_gcs

pytestmark = pytest.mark.virtual_time


@pytest.fixture
async def ray(tmp_path, monkeypatch):
    async with stand_in_gcs() as gcs:
        del gcs.state.node_states[1:]
        yield Site(Cluster(tmp_path / "cluster", monkeypatch), gcs)


@contextlib.asynccontextmanager
async def reporting(site, ray):
    ray.stack.write_config()
    async with ray.stack.run(site.connection, gcs_address=ray.gcs.address):
        await settle()
        yield


def add_waiting_job(ray, name):
    work.add_actor(ray.gcs, ray.job(name), None, {"TPU": 1}, since_s=ray.ago(3))


def words(answer):
    chains = [*answer.chains, *(x.chain for each in answer.work for x in each.waiting)]
    return [
        answer.summary,
        *(x.message.rpartition("; ")[0] for x in (*answer.holders, *answer.left_over_nodes)),
        *(x.message for x in (*answer.work, *answer.drains)),
        *(step.reason.message for chain in chains for step in chain.steps),
        *answer.warnings,
    ]


def contents(wire):
    return [x.explanations.content for _, x in wire.sent if x.explanations.content]


async def test_hub_uses_the_clusters_words_and_time_alone_sends_nothing(site, ray, wire):
    ray.forget_actor(ray.add_node("gpu-1"))
    work.add_actor(ray.gcs, ray.job("etl"), ray.add_node("cpu-1"), {"CPU": 1}, since_s=ray.ago(5))
    add_waiting_job(ray, "queued")
    ray.want(1, {"TPU": 1})
    stack = ray.stack
    async with site.hub() as hub:
        async with reporting(site, ray):
            wire.sent.clear()
            await asyncio.sleep(360)
            assert (len(wire.sent) > 10, contents(wire)) == (True, [])
            nodes = await stack.peer.call(stack.autoscaler.ListNodes, ListNodesRequest())
            jobs = await stack.peer.call(stack.autoscaler.ListJobs, ListJobsRequest())
            assert (await hub.jobs()).listing == jobs
            assert [x.id for x in (await hub.nodes()).listing.nodes] == [x.id for x in nodes.nodes]
            assert (len(nodes.nodes), len(jobs.jobs)) == (3, 3)
            for subject in [x.id for x in nodes.nodes] + [x.name for x in jobs.jobs]:
                on_hub = (await hub.explain(subject)).explanation
                assert words(on_hub) == words(await stack.explain(subject)), subject
            answer = await hub.explain("gpu-1")
            assert time.time() - seconds(answer.report_time) < 60
            so_far = 12 * (seconds(answer.report_time) - ray.ago(3)) / 3600
            (holder,), (left,) = answer.explanation.holders, answer.explanation.left_over_nodes
            assert [holder.cost_so_far, left.cost_so_far] == pytest.approx([so_far] * 2)
            assert holder.message.endswith(f"ended 3.1 h ago; 10% of the GPU; {so_far:.2f} so far")
            add_waiting_job(ray, "later")
            await settle()
            assert len(contents(wire)) == 1
        answer = await hub.explain("later")
    assert answer.outdated
    assert answer.explanation.work[0].waiting


async def test_waiting_jobs_come_first_in_a_cluster_that_does_not_fit(site, ray, wire, monkeypatch):
    monkeypatch.setattr(hub_explanations, "MAX_EXPLANATIONS_BYTES", most := 12_000)
    for number in range(30):
        job, gpus = ray.job(f"job-{number}"), {"GPU": (number + 1) / 40}
        work.add_actor(ray.gcs, job, ray.add_node(f"gpu-{number}"), gpus, since_s=ray.ago(1))
    for name in "abc":
        add_waiting_job(ray, name)
    async with site.hub() as hub, reporting(site, ray):
        whole = [
            name
            for name in ("a", "b", "c", "job-29", "gpu-0", "job-0", "gpu-29")
            if "room" not in str((await hub.explain(name)).explanation.warnings)
            and not (await hub.explain(name)).outdated
        ]
        nodes = await hub.nodes()
    assert whole == ["a", "b", "c", "job-29", "gpu-0"]
    assert 0 < nodes.unreported == 31 - len(nodes.listing.nodes)
    assert most * 0.75 < len(zlib.decompress(contents(wire)[-1])) <= most


async def test_holders_of_many_jobs_leave_room_for_why_each_of_them_waits(site, ray):
    node_id, names = ray.add_node("gpu-1"), [f"job-{number}" for number in range(12)]
    for job in map(ray.job, names):
        work.add_actor(ray.gcs, job, None, {"TPU": 1})
        for number in range(12):
            work.add_actor(ray.gcs, job, node_id, {}, name=f"actor-{number}", since_s=ray.ago(1))
    async with site.hub() as hub, reporting(site, ray):
        found = [(await hub.explain(name)).explanation.work[0] for name in names]
    # Each has its driver too.
    assert {(len(x.holders), x.holders_omitted, len(x.waiting)) for x in found} == {(8, 5, 1)}


async def test_new_hub_gets_the_content_again(site):
    async with site.sender() as sender:
        sender.explanations = pack(hub_rig.explanations(["train-7"]))
        for name in ("first", "second"):
            async with site.hub(name) as hub:
                await settle(4)
                assert [each.name for each in (await hub.jobs()).listing.jobs] == ["train-7"]


@pytest.mark.parametrize("size", [10, MAX_EXPLANATIONS_BYTES + 1])
async def test_wrong_explanations_are_left_out_and_the_rest_arrives(site, wire, size):
    async with site.hub() as hub, site.sender() as sender:
        sender.explanations = PackedExplanations(content=b"x" * size, digest=b"x")
        await sender.record("e1")
        await settle(4)
        assert (await condition(hub), await event_ids(hub)) == ("HEALTHY", ["e1"])
        assert len(contents(wire)) == (size == 10)
        assert ("refuses a report's explanations" in (await sender.push()).problem) == (size == 10)
