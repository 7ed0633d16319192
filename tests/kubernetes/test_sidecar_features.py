"""In-place resize and idle termination in the sidecar, with a real API server and real Ray.

The operator and the kubelet are stand-ins.
"""

import contextlib
import json

import pytest

from tests.e2e.processes import Driver
from tests.kubernetes.api_server import cluster_path
from tests.kubernetes.live_cluster import NAME, LiveCluster
from tests.kubernetes.manifests import group
from tests.kubernetes.ray_kubelet import RayKubelet
from tests.kubernetes.resizing_kubelet import ResizingKubelet
from tests.support.values import GIB
from tests.support.waiting import wait_until

pytestmark = pytest.mark.ray

LIMITS = {"max-cpu": "3500m", "max-memory": "2Gi", "resize-timeout": 60}


class Kubelet(ResizingKubelet, RayKubelet):
    pass


@pytest.fixture(scope="module")
def shared(api_server, tmp_path_factory):
    namespace, folder = api_server.new_namespace(), tmp_path_factory.mktemp("pods")
    live = LiveCluster(api_server, namespace, folder, [group("small")], kubelet=Kubelet)
    path = cluster_path(namespace, NAME)
    annotations = {"ray.io/ippr": json.dumps({"groups": {"small": LIMITS}})}
    api_server.request("PATCH", path, {"metadata": {"annotations": annotations}})
    with live.running():
        yield live, path


@pytest.fixture
def cluster(shared):
    with shared[0].checked() as live:
        yield live


@pytest.fixture
def driver(cluster, tmp_path):
    with contextlib.closing(Driver(cluster.kubelet.head.env, tmp_path)) as opened:
        yield opened


def note(cluster, code):
    def has_it(status):
        return [each.message for each in status.plan.notes if each.code == code]

    return has_it(cluster.wait_for_status(has_it, f"a note with the code {code}"))[0]


def test_pod_grows_under_a_running_actor_and_nothing_is_launched(cluster, driver):
    driver("start_actor", name="first", num_cpus=1)
    pod = driver("locate_actor", name="first")
    driver("submit_tasks", count=2, num_cpus=1)
    wait_until(lambda: driver("running_tasks") == 2, "both tasks to run")
    assert driver("finish_tasks") == [pod, pod]
    total = cluster.live_nodes()[pod].total_resources
    assert (total["CPU"], total["memory"]) == (3.5, 2 * GIB)
    assert cluster.groups()["small"]["replicas"] == 1
    driver("kill_actor", name="first")
    cluster.wait_for_pods("small")
    assert [each.name for each in cluster.operator.deletions] == [pod]


def test_work_that_fits_only_a_grown_pod_gets_another_if_the_first_cannot_grow(cluster, driver):
    cluster.kubelet.cpus_in_use = 63
    driver("start_actor", name="small", num_cpus=1)
    first = driver("locate_actor", name="small")
    cluster.operator.pause()
    driver("start_actor", name="large", num_cpus=2)
    assert "had room for only 1 CPU" in note(cluster, "CANNOT_RESIZE")
    cluster.kubelet.cpus_in_use = 0
    cluster.operator.resume()
    second = driver("locate_actor", name="large")
    assert cluster.operator.pods("small").keys() == {first, second}
    assert second != first
    for name in ("small", "large"):
        driver("kill_actor", name=name)
    cluster.wait_for_pods("small")


def test_detached_actor_keeps_the_cluster_and_then_it_is_suspended(api_server, shared, tmp_path):
    """It comes last, since it ends the cluster."""
    cluster, path = shared

    def set_policy(policy):
        options = {"timeoutSeconds": 2, "policy": policy}
        api_server.request("PATCH", path, {"spec": {"idleTerminationOptions": options}})

    def drive(method, **arguments):
        with contextlib.closing(Driver(cluster.kubelet.head.env, tmp_path)) as driver:
            driver(method, **arguments)

    drive("start_detached_actor", name="cache")
    set_policy("Delete")
    wait_until(
        lambda: "the detached actor 'cache'" in cluster.status_command(), "status to name it"
    )
    drive("kill_detached_actor", name="cache")
    assert "Role needs the verb `delete`" in note(cluster, "IDLE_TERMINATION_FAILED")

    set_policy("Suspend")
    wait_until(lambda: not cluster.operator.pods(), "all pods to go")
    assert api_server.request("GET", path)["spec"]["idleSuspend"] is True
    wait_until(lambda: "CLUSTER_SUSPENDED" in cluster.kubelet.sidecar_log.read_text(), "the log")
