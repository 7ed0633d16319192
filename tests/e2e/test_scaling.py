"""Real work makes real nodes come and go, and nothing is bought twice."""

import shutil

import grpc
import pytest

from heliostat.api.instances.v1.instances_pb2 import INSTANCE_STATE_GONE, INSTANCE_STATE_RUNNING
from heliostat.api.telemetry.v1.telemetry_pb2 import (
    EVENT_KIND_GAP,
    EVENT_KIND_INSTANCE,
    EVENT_KIND_LAUNCH,
    EVENT_KIND_REMOVAL,
)
from tests.e2e import otlp
from tests.support.waiting import wait_until

pytestmark = pytest.mark.ray

# Each maximum is well above the need, so that it cannot hide a second purchase.
NODE_TYPES = {
    "small": {"resources": {"CPU": 2}, "max_workers": 6},
    "large": {"resources": {"CPU": 4}, "max_workers": 3},
    "gpu": {"resources": {"CPU": 1, "GPU": 1}, "max_workers": 3},
}
PRICES = {"small": 0.1, "large": 0.5, "gpu": 1.0}
NEEDED = {"small": 2, "large": 1, "gpu": 1}
VERBOSE = "--logging-level=debug"


@pytest.fixture(autouse=True)
def configured(cluster):
    cluster.configure(NODE_TYPES, prices=PRICES)


@pytest.fixture
def traces(cluster):
    with otlp.receiving() as receiver:
        cluster.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = receiver.endpoint
        cluster.env["OTEL_BSP_SCHEDULE_DELAY"] = "200"
        yield receiver


def grow_for_tasks(cluster):
    cluster.driver("submit_tasks", count=4, num_cpus=1)
    cluster.wait_for_tasks(4)
    assert cluster.joined() == {"small": 2}


def grow_for_an_actor_and_a_group(cluster):
    driver = cluster.driver
    driver("start_actor", name="model", num_cpus=1, num_gpus=1)
    driver("create_group", bundles=[{"CPU": 2}] * 2, strategy="STRICT_PACK")
    driver("start_actor", name="member", num_cpus=2, bundle=1)
    places = [driver("locate_actor", name=name) for name in ("model", "member")]
    workers = cluster.live_workers()
    assert [workers[place].ray_node_type_name for place in places] == ["gpu", "large"]

    cluster.wait_for_hosts("busy", **NEEDED)
    # A node can report that it is busy before it reports what its work uses.
    cluster.wait_for_status(lambda status: status.usage["GPU"].used, "the GPU to be in use")
    report = cluster.status_command()
    busy = {each["name"]: each["busy"] for each in report["node_types"] if each["name"] != "head"}
    assert busy == NEEDED
    assert report["usage"]["GPU"] == {"used": 1, "total": 1}


def shrink_to_the_node_of_a_zero_cpu_actor(cluster):
    driver, workers = cluster.driver, cluster.live_workers()
    kept, spare = (name for name, node in workers.items() if node.ray_node_type_name == "small")
    driver("start_actor", name="lodger", num_cpus=0, node_id=workers[kept].node_id.hex())
    assert driver("locate_actor", name="lodger") == kept
    removals_so_far = cluster.removals_of(kept)
    assert set(driver("finish_tasks")) == {kept, spare}
    wait_until(lambda: spare not in cluster.live_workers(), "the idle small node to go")

    # By the time these go, the actor's node has had all its CPUs free for two idle timeouts.
    driver("kill_actor", name="model")
    driver("remove_group")
    cluster.wait_for_hosts("busy", small=1)
    assert list(cluster.live_workers()) == [kept]
    assert cluster.removals_of(kept) == removals_so_far


def stop_and_leave_the_node_running(cluster):
    before = list(cluster.live_workers())
    assert [server.terminate() for server in cluster.servers] == [0] * len(cluster.servers)
    assert [cluster.driver("locate_actor", name="lodger")] == before


def start_again_and_shrink_to_zero(cluster):
    for server in cluster.servers:
        server.start()
    cluster.wait_for_hosts("busy", small=1)
    cluster.driver("kill_actor", name="lodger")
    cluster.wait_for_no_workers()


def entered(cluster, state):
    """The instances that the history shows entering a state."""
    return {e.instance_id for e in cluster.events(EVENT_KIND_INSTANCE) if e.to_state == state}


def check_each_node_was_bought_once(cluster):
    everyone = {node.instance_id for node in cluster.workers()}
    wait_until(lambda: entered(cluster, INSTANCE_STATE_GONE) >= everyone, "the last events")
    assert cluster.joined() == NEEDED
    assert cluster.launches() == NEEDED
    assert entered(cluster, INSTANCE_STATE_RUNNING) == everyone
    assert entered(cluster, INSTANCE_STATE_GONE) == everyone
    assert {event.reason.code for event in cluster.events(EVENT_KIND_REMOVAL)} == {"IDLE_TIMEOUT"}


def check_tokens_are_needed_and_never_written(cluster):
    with pytest.raises(grpc.RpcError) as refusal:
        cluster.status(token=cluster.head.token)
    assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED
    stored = [path for path in cluster.state_dir.rglob("*") if path.is_file()]
    logs = [server.log for server in cluster.servers]
    assert stored
    assert all(log.stat().st_size for log in logs)
    for token in (cluster.token, cluster.head.token):
        assert not [path for path in stored + logs if token.encode() in path.read_bytes()]


def check_decisions_are_traced_across_services(cluster, traces):
    applied = (("heliostat-autoscaler", "decision"), ("heliostat-instances", "ApplyPlan"))
    launched = (*applied, ("heliostat-instances", "provider.apply"))
    drained = (*applied, ("heliostat-instances", "drain"), ("heliostat-state", "DrainNode"))
    first_launch = cluster.events(EVENT_KIND_LAUNCH)[-1].traceparent
    last_removal = cluster.events(EVENT_KIND_REMOVAL)[0].traceparent
    wait_until(lambda: launched in traces.lineages(first_launch), "the trace of a launch")
    wait_until(lambda: drained in traces.lineages(last_removal), "the trace of a removal")


def test_one_process_scales_up_and_down(cluster):
    cluster.run(VERBOSE)
    grow_for_tasks(cluster)
    grow_for_an_actor_and_a_group(cluster)
    shrink_to_the_node_of_a_zero_cpu_actor(cluster)
    stop_and_leave_the_node_running(cluster)
    start_again_and_shrink_to_zero(cluster)
    check_each_node_was_bought_once(cluster)
    check_tokens_are_needed_and_never_written(cluster)


def test_four_processes_scale_up_and_down_through_a_telemetry_outage(cluster, traces):
    telemetry = cluster.serve(VERBOSE)["telemetry"]
    grow_for_tasks(cluster)

    telemetry.kill()
    grow_for_an_actor_and_a_group(cluster)
    assert any("events are not being stored" in each for each in cluster.status().warnings)
    telemetry.start()
    wait_until(lambda: cluster.launches() == NEEDED, "the autoscaler's queued events")
    wait_until(
        lambda: entered(cluster, INSTANCE_STATE_RUNNING) == set(cluster.live_workers()),
        "the queued events of the instances service",
    )
    assert not cluster.events(EVENT_KIND_GAP)

    shrink_to_the_node_of_a_zero_cpu_actor(cluster)
    stop_and_leave_the_node_running(cluster)
    start_again_and_shrink_to_zero(cluster)
    check_each_node_was_bought_once(cluster)
    check_decisions_are_traced_across_services(cluster, traces)
    check_tokens_are_needed_and_never_written(cluster)


def test_crashes_buy_nothing_twice_with_or_without_the_journal(cluster):
    def restart(*, journal):
        heliostat.kill()
        if not journal:
            shutil.rmtree(cluster.state_dir)
        heliostat.start()

    def wait_for_a_plan_that_waits():
        cluster.wait_for_status(
            lambda status: (
                [each.count for each in status.demand] == [4]
                and status.plan.summary.code == "WAITING_FOR_NODES"
            ),
            "a plan that sees the tasks and waits for nodes",
        )

    def decisions():
        return {name: each.decision_id for name, each in cluster.instances().items()}

    cluster.boot_hold.touch()
    heliostat = cluster.run()
    cluster.driver("submit_tasks", count=4, num_cpus=1)
    wait_until(lambda: len(cluster.published().pending_instances) == 2, "two machines")
    wait_until(lambda: cluster.launches() == {"small": 2}, "their launch to be on record")
    bought = decisions()
    assert all(bought.values())

    restart(journal=True)
    wait_for_a_plan_that_waits()
    assert decisions() == bought
    assert cluster.launches() == {"small": 2}

    restart(journal=False)
    wait_for_a_plan_that_waits()
    assert decisions() == dict.fromkeys(bought, "")
    assert not cluster.workers()
    cluster.boot_hold.unlink()
    cluster.wait_for_tasks(4)
    assert not cluster.launches()

    restart(journal=False)
    cluster.wait_for_hosts("busy", small=2)
    assert set(cluster.driver("finish_tasks")) == set(bought)
    cluster.wait_for_no_workers()
    wait_until(lambda: entered(cluster, INSTANCE_STATE_GONE) == set(bought), "the last events")
    assert cluster.joined() == {"small": 2}
    assert not cluster.launches()
