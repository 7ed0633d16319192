"""Plans on real Ray, which places work by its own rules and not by our packing."""

import json
import subprocess
from collections import Counter

import pytest

from heliostat.api.telemetry.v1.telemetry_pb2 import EVENT_KIND_LAUNCH, EVENT_KIND_REMOVAL
from tests.e2e.processes import HELIOSTAT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.ray

TYPES = {
    "small": {"resources": {"CPU": 2}},
    "large": {"resources": {"CPU": 8}, "labels": {"disk": "ssd"}},
    "gpu": {"resources": {"CPU": 2, "GPU": 2}},
}
PRICES = {"small": 0.15, "large": 0.4, "gpu": 2}


def offline_plan(cluster):
    """`snapshot` straight from the GCS, piped into `plan`."""
    env = cluster.env | {"HELIOSTAT_TOKEN": cluster.head.token}
    options = {"env": env, "capture_output": True, "text": True, "check": True, "timeout": 60}
    state = subprocess.run([HELIOSTAT, "snapshot", "--address", cluster.head.address], **options)
    command = [HELIOSTAT, "plan", "--config", cluster.config, "--state", "-", "--output", "json"]
    return json.loads(subprocess.run(command, input=state.stdout, **options).stdout)


def test_mixed_workload_finishes_on_the_nodes_planned_with_no_flapping(cluster):
    # A node that waits for a remainder must not time out meanwhile on a slow machine.
    cluster.configure(
        {name: entry | {"idle_timeout_s": 60} for name, entry in TYPES.items()}, prices=PRICES
    )
    cluster.driver("submit_tasks", count=2, num_cpus=1)
    cluster.driver("submit_tasks", count=1, num_cpus=3, label_selector={"disk": "ssd"})
    cluster.driver("submit_tasks", count=3, num_cpus=0, num_gpus=0.5)
    cluster.driver("start_actor", name="model", num_cpus=1, num_gpus=1)
    cluster.driver("create_group", bundles=[{"CPU": 2}] * 2, strategy="STRICT_PACK")
    cluster.driver("start_actor", name="trainer", bundle=0, num_cpus=2)

    def is_all_listed(state):
        requests = state.pending_resource_requests
        loose = sum(x.count for x in requests if "group" not in str(x.request.resources_bundle))
        return loose == 7 and state.pending_gang_resource_requests

    wait_until(lambda: is_all_listed(cluster.ray_state()), "Ray to list all the demand")
    planned = Counter(offline_plan(cluster)["launch"])
    assert planned == {"large": 1, "gpu": 2}
    cluster.run()
    wait_until(lambda: cluster.driver("running_tasks") == 6, "every task to run", timeout_s=150)
    places = {cluster.driver("locate_actor", name=name) for name in ("model", "trainer")}
    places.update(cluster.driver("finish_tasks"))
    *later, first = events = cluster.events(EVENT_KIND_LAUNCH)
    assert {e.node_type: e.count for e in events if e.decision_id == first.decision_id} == planned
    # Ray may scatter the small tasks so that something large is left over. That gets one node.
    assert cluster.joined() == cluster.launches()
    assert (cluster.joined() - planned).total() <= 1, later
    assert places <= cluster.live_workers().keys()
    assert not cluster.events(EVENT_KIND_REMOVAL)


def test_work_that_fits_only_on_paper_gets_one_more_node_which_leaves_if_ray_ignores_it(cluster):
    cluster.configure({"gpu": {"resources": {"GPU": 4}}}, fit_patience_s=8)
    cluster.run()
    cluster.driver("submit_tasks", count=4, num_cpus=0, num_gpus=0.6)
    wait_until(lambda: cluster.driver("running_tasks") == 4, "a task on each device")
    # The node reports 1.6 GPUs free and no device has more than 0.4. Ray queues the actor there.
    cluster.driver("start_actor", name="late", num_cpus=0, num_gpus=0.6)

    def is_reported(status):
        return [each.reason.code for each in status.plan.unmet] == ["NOT_SCHEDULED"]

    cluster.wait_for_status(is_reported, "the actor to be reported as stuck")
    cluster.wait_for_hosts("busy", gpu=1)
    assert cluster.launches() == {"gpu": 2}
    assert "Ray left this work pending" in cluster.events(EVENT_KIND_LAUNCH)[0].reason.message
    assert set(cluster.driver("finish_tasks")) == {cluster.driver("locate_actor", name="late")}
