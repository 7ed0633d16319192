"""The races between a removal and new work, with a real API server and real Ray.

The operator and the kubelet are stand-ins. Tasks are never retried, so work that loses its pod
fails the test.
"""

import contextlib

import pytest
from ray.core.generated import autoscaler_pb2 as ray_pb

from tests.e2e.processes import Driver
from tests.e2e.proxy import proxy_to
from tests.kubernetes.live_cluster import NAME, LiveCluster
from tests.kubernetes.manifests import group
from tests.kubernetes.role_rules import without_verb
from tests.support.ports import free_port
from tests.support.waiting import wait_until

pytestmark = pytest.mark.ray

NO_ROOM = "0/3 nodes are available: 3 Insufficient cpu."
# Longer than Heliostat takes to read a new policy, so that it never applies to a later pod.
SHORT_START_TIMEOUT_S = 4
GROUPS = (
    *(
        group(name, maxReplicas=1, resources={name: "1"})
        for name in ("cancelled", "unpatched", "hung", "late", "drained")
    ),
    group("slice", maxReplicas=1, numOfHosts=2, resources={"slice": "1"}),
)
"""One for each test, since a failed launch backs its group off."""


@pytest.fixture(scope="module")
def gcs_port():
    return free_port()


@pytest.fixture(scope="module")
def gcs_proxy(gcs_port):
    with proxy_to(f"127.0.0.1:{gcs_port}") as proxy:
        yield proxy


@pytest.fixture(scope="module")
def namespace(api_server):
    return api_server.new_namespace()


@pytest.fixture(scope="module")
def shared(api_server, namespace, tmp_path_factory, gcs_port, gcs_proxy):
    folder = tmp_path_factory.mktemp("pods")
    live = LiveCluster(api_server, namespace, folder, GROUPS, gcs_port, gcs_proxy.address)
    with live.running():
        yield live


@pytest.fixture
def cluster(shared):
    with shared.checked():
        yield shared


@pytest.fixture
def driver(cluster, tmp_path):
    with contextlib.closing(Driver(cluster.kubelet.head.env, tmp_path)) as opened:
        yield opened


def launch_for_a_task(cluster, driver, name):
    """Returns its pod. From here on the operator is slow, and deletes nothing."""
    driver("submit_tasks", count=1, resources={name: 1})
    (pod,) = wait_until(lambda: cluster.operator.pods(name), "its pod")
    cluster.operator.pause()
    return pod


def named_for_deletion(cluster, name):
    return cluster.groups()[name].get("scaleStrategy", {}).get("workersToDelete", [])


def cancel_an_unschedulable_pod(cluster, driver, name):
    cluster.kubelet.unschedulable[name] = NO_ROOM
    pod = launch_for_a_task(cluster, driver, name)
    cluster.set_fields(name, maxReplicas=0)
    wait_until(lambda: named_for_deletion(cluster, name) == [pod], "the cancellation")
    return pod


def wait_for_the_task(driver):
    wait_until(lambda: driver("running_tasks"), "the task to run")


def test_cancelled_pod_that_gets_a_host_before_the_operator_acts_never_starts_ray(cluster, driver):
    pod = cancel_an_unschedulable_pod(cluster, driver, "cancelled")
    del cluster.kubelet.unschedulable["cancelled"]
    (container,) = wait_until(
        lambda: cluster.operator.pods()[pod]["status"].get("containerStatuses"), "the kubelet"
    )
    assert container["state"] == {"waiting": {"reason": "InvalidImageName"}}

    cluster.operator.resume()
    cluster.wait_for_pods("cancelled")
    assert (cluster.kubelet.starts[pod], driver("running_tasks")) == ([], 0)


def test_without_the_patch_status_warns_and_a_pod_whose_node_joins_is_kept(
    api_server, namespace, cluster, driver
):
    with without_verb(api_server, namespace, NAME, "patch", "pods"):
        pod = cancel_an_unschedulable_pod(cluster, driver, "unpatched")
        del cluster.kubelet.unschedulable["unpatched"]
        wait_for_the_task(driver)
        wait_until(lambda: not named_for_deletion(cluster, "unpatched"), "its name to be removed")
        cluster.operator.resume()
        assert "allow Heliostat to get and patch pods" in cluster.status_command()
        assert driver("finish_tasks") == [pod]
        cluster.wait_for_pods("unpatched")


def test_overdue_pod_is_stopped_before_the_operator_acts_and_cannot_join_late(cluster, driver):
    cluster.kubelet.hanging.add("hung")
    pod = launch_for_a_task(cluster, driver, "hung")
    cluster.set_policy(start_timeout_s=SHORT_START_TIMEOUT_S)
    wait_until(lambda: named_for_deletion(cluster, "hung") == [pod], "the start timeout")
    cluster.set_policy()
    cluster.kubelet.hanging.clear()

    def has_ended():
        return cluster.operator.pods()[pod]["status"]["phase"] == "Failed"

    wait_until(lambda: has_ended() or pod in cluster.live_nodes(), "it to end or to join")
    assert pod not in cluster.live_nodes()
    cluster.operator.resume()
    wait_for_the_task(driver)
    assert driver("finish_tasks") != [pod]
    cluster.wait_for_pods("hung")


def test_node_that_joins_after_its_timeout_but_before_its_deletion_keeps_its_work(
    api_server, namespace, cluster, driver
):
    def is_kept():
        lines = cluster.kubelet.sidecar_log.read_text().splitlines()
        return any(pod in line and '"JOINED"' in line for line in lines)

    cluster.kubelet.hanging.add("late")
    pod = launch_for_a_task(cluster, driver, "late")
    # The deletion is decided, and cannot be written until the node has joined.
    with without_verb(api_server, namespace, NAME, "patch", "rayclusters", "pods"):
        cluster.set_policy(start_timeout_s=SHORT_START_TIMEOUT_S)
        wait_until(lambda: "cannot write" in cluster.status_command(), "the deletion to be tried")
        cluster.kubelet.hanging.clear()
        wait_for_the_task(driver)
    cluster.operator.resume()
    wait_until(is_kept, "Heliostat to call the deletion off")
    assert (list(cluster.operator.pods("late")), named_for_deletion(cluster, "late")) == ([pod], [])
    assert driver("finish_tasks") == [pod]
    cluster.wait_for_pods("late")


def drain(cluster, driver):
    """Returns the pod, which Heliostat has named and a slow operator has not deleted."""
    pod = launch_for_a_task(cluster, driver, "drained")
    wait_for_the_task(driver)
    assert driver("finish_tasks") == [pod]
    wait_until(lambda: named_for_deletion(cluster, "drained") == [pod], "the pod to be named")
    assert pod not in cluster.live_nodes()
    assert cluster.operator.pods()[pod]["status"]["phase"] == "Running"
    return pod


def test_drained_pod_that_fails_its_liveness_probe_is_not_replaced(cluster, driver):
    pod = drain(cluster, driver)
    cluster.kubelet.failing_liveness.add(pod)
    wait_until(lambda: cluster.operator.pods()[pod]["status"]["phase"] == "Failed", "it to fail")
    cluster.operator.resume()
    cluster.wait_for_pods("drained")
    assert [each.name for each in cluster.operator.deletions] == [pod]


def test_drained_pod_whose_container_restarts_is_kept_for_the_work_that_it_takes(cluster, driver):
    cluster.set_version(None)
    pod = drain(cluster, driver)
    driver("submit_tasks", count=1, resources={"drained": 1})
    wait_until(lambda: cluster.groups()["drained"]["replicas"], "a launch in the pod's place")
    cluster.kubelet.failing_liveness.add(pod)
    wait_until(lambda: driver("running_tasks") == 2, "the second task to run")
    wait_until(lambda: not named_for_deletion(cluster, "drained"), "its name to be taken back")
    cluster.operator.reconcile()
    assert (len(cluster.kubelet.starts[pod]), cluster.operator.deletions) == (2, [])
    cluster.operator.resume()
    assert driver("finish_tasks") == [pod, pod]
    cluster.wait_for_pods("drained")
    lines = cluster.kubelet.sidecar_log.read_text().splitlines()
    assert not [line for line in lines if '"drained"' in line and "LAUNCH_FAILED" in line]


def test_multi_host_replica_is_made_whole_when_one_host_accepts_its_drain_and_one_has_work(
    cluster, driver, gcs_proxy
):
    def nodes(*statuses):
        listed = cluster.live_nodes().items()
        return {
            pod: node.node_id
            for pod, node in listed
            if node.ray_node_type_name == "slice" and node.status in statuses
        }

    def land_work_on_the_second_host():
        wait_until(lambda: len(nodes(ray_pb.IDLE)) == 1, "the first host to leave")
        driver("submit_tasks", count=1, resources={"slice": 1})
        busy.extend(wait_until(lambda: nodes(ray_pb.RUNNING), "the second host to take the task"))

    cluster.set_fields("slice", replicas=1, minReplicas=1)
    assert driver("running_tasks") == 0
    before = wait_until(lambda: len(idle := nodes(ray_pb.IDLE)) == 2 and idle, "both hosts")
    busy, hooks = [], gcs_proxy.before
    hooks["DrainNode"] = lambda: hooks.update(DrainNode=land_work_on_the_second_host)
    cluster.set_fields("slice", minReplicas=0)
    (refused,) = wait_until(lambda: busy, "the second drain")
    (accepted,) = before.keys() - {refused}

    wait_until(lambda: accepted in nodes(ray_pb.IDLE), "Ray to start again on the drained host")
    after = nodes(ray_pb.IDLE, ray_pb.RUNNING)
    assert after[accepted] != before[accepted]
    assert after[refused] == before[refused]
    assert [len(cluster.kubelet.starts[pod]) for pod in (accepted, refused)] == [2, 1]
    assert not cluster.operator.deletions

    driver("submit_tasks", count=1, resources={"slice": 1})
    wait_until(lambda: driver("running_tasks") == 2, "the restarted host to take work")
    assert driver("finish_tasks") == [refused, accepted]
    cluster.wait_for_pods("slice")
    assert sorted(each.name for each in cluster.operator.deletions) == sorted(before)
