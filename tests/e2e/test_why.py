"""`why` on real Ray: what holds a node, what a job waits for, and a drain by someone else."""

import pytest
from ray.core.generated import autoscaler_pb2 as ray_pb

from heliostat.api.autoscaler.v1.autoscaler_pb2 import ExplainRequest
from heliostat.api.autoscaler.v1.autoscaler_pb2_grpc import AutoscalerServiceStub
from heliostat.api.autoscaler.v1.listings_pb2 import ListJobsRequest, ListNodesRequest
from heliostat.api.state.v1.drains_pb2 import DEATH_CAUSE_PREEMPTED
from tests.support.waiting import wait_until

pytestmark = pytest.mark.ray

DEADLINE_MS = 4_000_000_000_000


def ask(cluster, method, request):
    return cluster._ask("autoscaler", AutoscalerServiceStub, method, request)


def why(cluster, subject, holds):
    def probe():
        answer = ask(cluster, "Explain", ExplainRequest(subject=subject))
        return holds(answer) and answer

    return wait_until(probe, f"the explanation of {subject}")


def test_node_is_explained_by_its_holders_and_its_drain_and_a_job_by_what_it_waits_for(cluster):
    cluster.configure({"small": {"resources": {"CPU": 2}, "max_workers": 1}})
    cluster.run()
    cluster.driver("create_group", bundles=[{"CPU": 2}], strategy="PACK")
    cluster.driver("start_actor", name="model", bundle=0, num_cpus=1)
    instance_id = cluster.driver("locate_actor", name="model")
    cluster.driver("submit_tasks", count=2, num_cpus=1)

    answer = why(cluster, instance_id, lambda each: len(each.holders) == 2)
    group, actor = answer.holders
    assert "2 of 2 CPUs" in group.message
    assert (actor.in_group, actor.holder.class_name) == (True, "Resident")
    assert "bundle_group" not in str(answer)
    job = why(cluster, group.holder.job.id, lambda each: "TYPE_MAXIMUM" in str(each.work)).work[0]
    assert dict(job.resources) == {"CPU": 2}
    assert job.waiting[0].holder.class_name.endswith("held_task")

    def listed_job():
        jobs = ask(cluster, "ListJobs", ListJobsRequest()).jobs
        return next((each for each in jobs if each.name == job.name and each.pending == 2), None)

    listed = wait_until(listed_job, "the job in the list")
    assert (listed.nodes, listed.resources) == (job.nodes, job.resources)
    assert listed.cost_per_hour == pytest.approx(job.cost_per_hour)
    assert (listed.unmet, listed.pending_reason.code) == (True, "TYPE_MAXIMUM")
    assert listed.pending_since_time == job.waiting[0].holder.since_time
    head, worker = ask(cluster, "ListNodes", ListNodesRequest()).nodes
    assert (head.head, worker.id, worker.share_used) == (True, instance_id, 1)
    assert worker.cost_per_hour == pytest.approx(listed.cost_per_hour)
    assert why(cluster, head.id, lambda each: each.instance_id == "head").node.id == head.id

    request = ray_pb.DrainNodeRequest(
        node_id=cluster.live_workers()[instance_id].node_id,
        reason=ray_pb.DRAIN_NODE_REASON_PREEMPTION,
        reason_message="spot notice",
        deadline_timestamp_ms=DEADLINE_MS,
    )
    assert cluster.ask_gcs("DrainNode", request).is_accepted
    (drain,) = why(
        cluster, instance_id, lambda x: any(d.deadline_time.seconds for d in x.drains)
    ).drains
    assert (drain.by_heliostat, drain.deadline_time.ToMilliseconds()) == (False, DEADLINE_MS)
    cluster.driver("remove_group")
    (death,) = why(cluster, instance_id, lambda x: any(d.death_cause for d in x.drains)).drains
    assert (death.death_cause, death.reason.message) == (DEATH_CAUSE_PREEMPTED, "spot notice")
