"""The stand-in keeps the real operator's hazards, which other tests rely on meeting."""

import pytest

from tests.kubernetes import pods as shapes
from tests.kubernetes.api_server import cluster_path
from tests.kubernetes.kubelets import write_status
from tests.kubernetes.manifests import group, ray_cluster
from tests.kubernetes.operator import Operator


class Stepped:
    def __init__(self, api, namespace):
        self.operator = Operator(api, namespace)
        self._api, self._path = api, cluster_path(namespace)

    def create(self, *groups, **fields):
        self._api.request("POST", self._path, ray_cluster("c", *groups, **fields))
        self.step()

    def change(self, **fields):
        """Of the first group."""
        at = "/spec/workerGroupSpecs/0"
        patch = [{"op": "add", "path": f"{at}/{k}", "value": v} for k, v in fields.items()]
        self._api.request("PATCH", f"{self._path}/c", patch)
        self.step()

    def step(self):
        self.operator.reconcile()
        self.operator.kubelet.sync(self._api, list(self.operator.pods().values()))

    def stored(self):
        return self._api.request("GET", f"{self._path}/c")

    def pods(self):
        return sorted(self.operator.pods("a"))


@pytest.fixture
def cluster(api_server, namespace):
    return Stepped(api_server, namespace)


def test_replicas_are_clamped_and_not_written_back(cluster):
    cluster.create(group("a", replicas=5, maxReplicas=2))
    assert len(cluster.pods()) == 2
    assert cluster.stored()["spec"]["workerGroupSpecs"][0]["replicas"] == 5


@pytest.mark.parametrize(("in_tree", "left"), [(True, 2), (False, 1)])
def test_surplus_is_kept_only_with_in_tree_autoscaling(cluster, in_tree, left):
    cluster.create(group("a", replicas=2), enableInTreeAutoscaling=in_tree)
    cluster.change(replicas=1)
    assert len(cluster.pods()) == left


def test_listed_pod_is_replaced_and_stays_listed(cluster):
    cluster.create(group("a", replicas=1))
    listed = {"workersToDelete": cluster.pods()}
    cluster.change(scaleStrategy=listed)
    (replacement,) = cluster.pods()
    assert replacement not in listed["workersToDelete"]
    assert cluster.stored()["spec"]["workerGroupSpecs"][0]["scaleStrategy"] == listed


def test_terminating_pod_blocks_its_group(cluster):
    cluster.create(group("a", replicas=1))
    stuck = cluster.pods()
    cluster.operator.kubelet.stuck.update(stuck)
    cluster.change(replicas=0, scaleStrategy={"workersToDelete": stuck})
    cluster.change(replicas=2)
    assert cluster.pods() == stuck

    cluster.operator.kubelet.stuck.clear()
    cluster.step()
    cluster.step()
    assert len(cluster.pods()) == 2


def test_failed_host_takes_its_replica_with_it(cluster, api_server):
    cluster.create(group("a", replicas=2, numOfHosts=2))
    pods = cluster.operator.pods("a")
    index = {name: pod["metadata"]["labels"][shapes.REPLICA_INDEX] for name, pod in pods.items()}
    failed = next(name for name in pods if index[name] == "0")
    write_status(api_server, pods[failed], {"phase": "Failed"})
    cluster.step()
    assert cluster.pods() == sorted(name for name in pods if index[name] == "1")


def test_refused_pod_raises_replica_failure(cluster):
    cluster.create(group("a", replicas=1, limits={"nvidia.com/gpu": "500m"}))
    (condition,) = cluster.stored()["status"]["conditions"]
    assert (condition["type"], condition["reason"]) == ("ReplicaFailure", "FailedCreateWorkerPod")
    assert "must be an integer" in condition["message"]


def test_invalid_spec_is_not_reconciled(cluster):
    cluster.create(group("a", minReplicas=3, maxReplicas=2))
    assert cluster.operator.warnings == {"a has minReplicas above maxReplicas"}
    assert not cluster.operator.pods()
