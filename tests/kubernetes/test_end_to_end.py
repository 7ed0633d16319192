"""Heliostat as KubeRay's sidecar, with a real API server and real Ray.

The operator and the kubelet are stand-ins. One cluster serves every test. Its tasks and actors are
never retried, so work that loses its pod fails the test.
"""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.processes import Driver
from tests.kubernetes.live_cluster import IDLE_TIMEOUT_S, LiveCluster
from tests.kubernetes.manifests import group
from tests.kubernetes.pods import HEAD_GROUP, REPLICA_NAME
from tests.support.waiting import wait_until

pytestmark = pytest.mark.ray

NO_ROOM = "0/3 nodes are available: 3 Insufficient nvidia.com/gpu."
EDIT_INTERVAL_S = 0.25
GROUPS = (
    group("small", rayStartParams={"resources": '"{\\"small\\": 1}"'}),
    group("slice", numOfHosts=2, resources={"slice": "1"}),
    group("gpu", limits={"nvidia.com/gpu": 1}),
    group("reserved"),
)
SMALL = {"num_cpus": 1, "resources": {"small": 1}}


@pytest.fixture(scope="module")
def shared(api_server, tmp_path_factory):
    namespace = api_server.new_namespace()
    live = LiveCluster(api_server, namespace, tmp_path_factory.mktemp("pods"), GROUPS)
    live.kubelet.unschedulable = {"gpu": NO_ROOM, "reserved": "0/3 nodes are available."}
    with live.running():
        yield live
    assert live.kubelet.sidecar.returncode == 0


@pytest.fixture
def cluster(shared):
    with shared.checked():
        yield shared
    assert not shared.operator.warnings


@pytest.fixture
def driver(cluster, tmp_path):
    with contextlib.closing(Driver(cluster.kubelet.head.env, tmp_path)) as opened:
        yield opened


def deleted(cluster):
    return sorted(deletion.name for deletion in cluster.operator.deletions)


def node_type(status, name):
    return next(each for each in status.node_types if each.name == name)


def test_tasks_scale_a_group_from_zero_and_back(cluster, driver):
    (head,) = cluster.operator.pods()
    assert list(cluster.live_nodes()) == list(cluster.operator.pods(HEAD_GROUP)) == [head]

    driver("submit_tasks", count=2, **SMALL)
    wait_until(lambda: driver("running_tasks") == 2, "both tasks to run")
    assert cluster.groups()["small"]["replicas"] == 2
    pods = sorted(cluster.operator.pods("small"))
    assert sorted(driver("finish_tasks")) == pods

    cluster.wait_for_pods("small")
    assert deleted(cluster) == pods
    assert list(cluster.live_nodes()) == list(cluster.operator.pods()) == [head]


def test_busy_pod_is_never_deleted_even_above_the_maximum(cluster, driver):
    names = ("first", "second", "last")
    for name in names:
        driver("start_actor", name=name, **SMALL)
    first, second, last = (driver("locate_actor", name=name) for name in names)

    driver("kill_actor", name="first")
    cluster.wait_for_pods("small", second, last)

    cluster.set_fields("small", maxReplicas=0)
    try:
        cluster.wait_for_status(lambda s: not node_type(s, "small").max_workers, "the new maximum")
        driver("kill_actor", name="second")
        cluster.wait_for_pods("small", last)
        assert driver("locate_actor", name="last") == last
        assert deleted(cluster) == sorted([first, second])

        driver("kill_actor", name="last")
        cluster.wait_for_pods("small")
    finally:
        cluster.set_fields("small", maxReplicas=10)


def test_concurrent_edits_and_reordered_groups_do_no_harm(cluster, driver):
    """All the while, someone moves every group to another index and raises a number."""
    done = threading.Event()

    def rotate(groups):
        groups.append(groups.pop(0))
        next(g for g in groups if g["groupName"] == "reserved")["maxReplicas"] += 1

    def keep_editing():
        edits = 0
        while not done.wait(EDIT_INTERVAL_S):
            cluster.edit(rotate)
            edits += 1
        return edits

    before = cluster.groups()["reserved"]["maxReplicas"]
    with ThreadPoolExecutor(1) as pool:
        editing = pool.submit(keep_editing)
        try:
            driver("submit_tasks", count=2, **SMALL)
            cluster.set_fields("reserved", replicas=1, minReplicas=1)
            wait_until(lambda: driver("running_tasks") == 2, "both tasks to run")
            pods = sorted(driver("finish_tasks"))
            cluster.wait_for_pods("small")
        finally:
            done.set()

    groups = cluster.groups()
    assert editing.result() >= len(groups)
    assert groups["reserved"]["maxReplicas"] == before + editing.result()
    assert {name: g["replicas"] for name, g in groups.items() if g["replicas"]} == {"reserved": 1}
    assert deleted(cluster) == pods

    cluster.set_fields("reserved", minReplicas=0, maxReplicas=0)
    cluster.wait_for_pods("reserved")


def test_multi_host_replica_comes_and_goes_whole(cluster, driver):
    driver("start_actor", name="trainer", resources={"slice": 1})
    busy = driver("locate_actor", name="trainer")
    hosts = cluster.operator.pods("slice")
    (idle,) = hosts.keys() - {busy}
    assert len({pod["metadata"]["labels"][REPLICA_NAME] for pod in hosts.values()}) == 1
    assert cluster.groups()["slice"]["replicas"] == 1

    def long_idle():
        node = cluster.live_nodes().get(idle)
        return node and node.idle_duration_ms > 5 * IDLE_TIMEOUT_S * 1000

    wait_until(long_idle, "the idle host to outlast its timeout")
    assert not deleted(cluster)

    driver("kill_actor", name="trainer")
    cluster.wait_for_pods("slice")
    assert deleted(cluster) == sorted(hosts)


def test_status_says_why_a_pod_waits_and_a_lower_maximum_cancels_it(cluster, driver):
    driver("start_actor", name="model", num_gpus=1)
    cluster.wait_for_status(lambda status: NO_ROOM in str(status), "the scheduler's message")
    assert NO_ROOM in cluster.status_command()
    (pod,) = cluster.operator.pods("gpu")

    cluster.set_fields("gpu", maxReplicas=0)
    cluster.wait_for_pods("gpu")
    assert deleted(cluster) == [pod]
