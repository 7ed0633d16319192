"""What Ray's own tools see of Heliostat, and what they can ask of it."""

import asyncio
import contextlib

import pytest
from ray.core.generated import autoscaler_pb2 as ray_pb

from heliostat.api.state.v1.state_pb2 import TellDriversRequest
from heliostat.api.telemetry.v1.telemetry_pb2 import EVENT_KIND_REMOVAL
from heliostat_instances.providers.process.head import LocalHead
from tests.e2e.cluster import IDLE_TIMEOUT_S
from tests.e2e.processes import Driver
from tests.state.caller import state_service
from tests.state.real_ray import ray_status
from tests.support.waiting import eventually, wait_until

pytestmark = pytest.mark.ray


def section(report, heading, next_heading):
    return report.partition(f"{heading}:\n")[2].partition(next_heading)[0]


def test_ray_learns_what_is_pending_what_failed_and_what_is_infeasible(cluster):
    cluster.configure(
        {
            "small": {"resources": {"CPU": 2}, "max_workers": 1},
            "half-gpu": {"resources": {"GPU": 0.5}, "max_workers": 1},
        }
    )
    cluster.boot_hold.touch()
    cluster.run()
    cluster.driver("submit_tasks", count=3, num_cpus=1)
    cluster.driver("submit_tasks", count=1, num_cpus=0, num_gpus=0.5)
    cluster.driver("submit_tasks", count=1, num_cpus=64)
    cluster.driver("create_group", bundles=[{"CPU": 2}] * 2, strategy="STRICT_PACK")

    def all_is_unmet(status):
        codes = {each.reason.code for each in status.plan.unmet}
        return len(status.plan.unmet) == 4 and codes >= {"TYPE_MAXIMUM", "BACKING_OFF"}

    rounds = cluster.wait_for_status(all_is_unmet, "a plan that has seen all the demand").rounds
    # A round ends by publishing its plan.
    cluster.wait_for_status(lambda status: status.rounds > rounds, "that round to end")
    published = cluster.published()
    assert [dict(each.resources_bundle) for each in published.infeasible_resource_requests] == [
        {"CPU": 64}
    ]
    [gang] = published.infeasible_gang_resource_requests
    assert "STRICT_PACK" in gang.details

    [machine] = (name for name, each in cluster.instances().items() if each.node_type == "small")
    report = asyncio.run(ray_status(cluster.head.env, cluster.head.address, "--verbose"))
    pending = section(report, "Pending", "Recent failures")
    assert f"{machine}: small, waiting for its node to join" in pending, report
    failures = section(report, "Recent failures", "Resources")
    assert "half-gpu: LaunchFailed" in failures, report
    assert "only whole GPUs" in failures, report

    printed = cluster.driver.wait_for_line
    printed(r"Warning: failed to launch 1 node of type half-gpu: .*only whole GPUs.*")
    assert len(printed(r"Error: 1 request for \{64 CPU\} can never run: .+")) == 1
    assert len(printed(r"Adding 1 node of type small: for \d+ pending .*\(1 CPU( each)?\).*")) == 1


def test_request_resources_grows_the_cluster_and_holds_it(cluster):
    def long_idle():
        workers = cluster.live_workers().values()
        return sum(node.idle_duration_ms > 2000 * IDLE_TIMEOUT_S for node in workers) == 2

    def why_kept():
        return [each.reason.code for each in cluster.plan().kept if each.node_type == "small"]

    cluster.configure({"small": {"resources": {"CPU": 2}, "max_workers": 6}})
    cluster.run()
    try:
        cluster.driver("request_resources", num_cpus=3)
        wait_until(long_idle, "two nodes to stay idle for twice the timeout")
        cluster.wait_for_hosts("idle", small=2)
        wait_until(lambda: why_kept() == ["REQUESTED_RESOURCES"] * 2, "a plan that keeps both")
        assert not cluster.events(EVENT_KIND_REMOVAL)
        cluster.driver.wait_for_line(
            r"Adding 2 nodes of type small: for 3 bundles .+ from request_resources.+"
        )
        cluster.driver.wait_for_line(r"Resized to 3 nodes: 4 CPU\.")
    finally:
        cluster.driver("request_resources", num_cpus=0)
    cluster.wait_for_no_workers()
    assert cluster.launches() == cluster.joined() == {"small": 2}
    cluster.driver.wait_for_line(r"Removing [12] nodes? of type small: .*idle.*")
    cluster.driver.wait_for_line(r"Resized to 1 node: 0 CPU\.")


@pytest.mark.parametrize("v2", [True, False], ids=["with the v2 flag", "without it"])
def test_driver_prints_a_line_whole_and_as_text(tmp_path, v2):
    line = (
        "\x1b[2Jgröße\n(autoscaler +1s) %s :info_message: :event_summary: __ray_tqdm_magic_token__"
    )
    text = (
        r"\x1b[2Jgröße\n(autoscaler +1s) %s :info-message: :event-summary: __ray_tqdm-magic_token__"
    )

    async def tell_until_printed():
        async with state_service(head.address) as state:
            await state.fresh()

            async def is_printed():
                await state.call(state.ours.TellDrivers, TellDriversRequest(lines=[line]))
                return driver.autoscaler_lines()

            # A driver subscribes in the background, and misses what comes before that.
            return await eventually(is_printed, "the driver to print a line", 60)

    with (
        LocalHead(autoscaler_v2=v2, token_auth=False) as head,
        contextlib.closing(Driver(head.env, tmp_path)) as driver,
    ):
        driver("running_tasks")
        printed = asyncio.run(tell_until_printed())[0]
    # Without the flag, a driver prints the text as it stands in the JSON.
    assert printed == (text if v2 else text.replace("\\", "\\\\") + " ")


def test_without_a_config_it_observes_and_writes_nothing_to_ray(cluster):
    theirs = ray_pb.AutoscalingState(
        autoscaler_state_version=cluster.published().autoscaler_state_version + 1,
        pending_instances=[ray_pb.PendingInstance(instance_id="of-another-autoscaler")],
    )
    report = ray_pb.ReportAutoscalingStateRequest(autoscaling_state=theirs)
    cluster.ask_gcs("ReportAutoscalingState", report)
    keys = cluster.driver("autoscaler_keys")

    heliostat = cluster.run()
    cluster.driver("submit_tasks", count=3, num_cpus=1)
    cluster.wait_for_status(lambda s: [each.count for each in s.demand] == [3], "the tasks to show")
    status = cluster.status_command()
    assert status["provider_type"] == "read-only"
    assert [(each["description"], each["count"]) for each in status["demand"]] == [("{1 CPU}", 3)]
    assert [each["reason"]["code"] for each in status["plan"]["unmet"]] == ["READ_ONLY"]
    assert not cluster.launches()
    assert heliostat.terminate() == 0

    assert cluster.published() == theirs
    assert cluster.driver("autoscaler_keys") == keys
    assert not cluster.workers()
    assert not cluster.driver.autoscaler_lines()
