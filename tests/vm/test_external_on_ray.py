"""Real Ray scales up and down through Ray's `FakeMultiNodeProvider`."""

import contextlib
import os

import psutil
import pytest
import yaml

from heliostat_instances.providers.process import process_tree
from heliostat_instances.providers.process.head import LocalHead
from tests.e2e.cluster import SERVICES, Cluster
from tests.e2e.processes import HELIOSTAT
from tests.support.ports import free_address
from tests.support.programs import ROOT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.ray

HEAD = "ray.head.default"


@pytest.fixture
def cluster(tmp_path):
    with LocalHead(node_type=HEAD) as head, contextlib.closing(Cluster(head, tmp_path)) as opened:
        opened.env["RAY_FAKE_CLUSTER"] = "1"
        opened.env["PYTHONPATH"] += f"{os.pathsep}{ROOT}"
        yield opened


def node_type(**resources):
    resources["object_store_memory"] = 80 * 2**20
    return {"resources": resources, "node_config": {}, "max_workers": 4}


def test_tasks_make_nodes_come_and_go(cluster):
    document = {
        "cluster_name": "fake",
        "max_workers": 8,
        "idle_timeout_minutes": 0.025,
        "head_node_type": HEAD,
        "provider": {
            "type": "external",
            "module": "tests.vm.local_nodes.FakeMultiNodeProvider",
            "gcs_address": cluster.head.address,
            "head_node_id": "head",
            "launch_multiple": True,
            "disable_node_updaters": True,
        },
        "available_node_types": {
            HEAD: {"resources": {"CPU": 0}, "node_config": {}},
            "small": node_type(CPU=1),
            "special": node_type(CPU=0, special=1),
        },
    }
    cluster.config.write_text(yaml.safe_dump(document))
    address = free_address()
    cluster.addresses = dict.fromkeys(SERVICES, address)
    flags = f"--gcs-address={cluster.head.address}", f"--autoscaling-config={cluster.config}"
    server = cluster.start("run", address, HELIOSTAT, "run", f"--listen={address}", *flags)
    heliostat, started = psutil.Process(server._process.pid), set()
    try:
        cluster.driver("submit_tasks", count=1, num_cpus=1)
        cluster.driver("submit_tasks", count=1, num_cpus=0, resources={"special": 1})
        cluster.wait_for_tasks(2)
        started = process_tree.with_descendants(heliostat.children())
        wait_until(lambda: cluster.instances().keys() == cluster.live_workers().keys(), "the fleet")
        assert not cluster.status_command()["warnings"]
        assert len(set(cluster.driver("finish_tasks"))) == 2
        wait_until(lambda: not cluster.live_workers(), "every node to be drained")
        wait_until(lambda: not cluster.instances(), "every instance to be deleted")
        assert cluster.joined() == cluster.launches() == {"small": 1, "special": 1}
        wait_until(
            lambda: not any(map(process_tree.is_alive, started)), "the nodes' processes to end"
        )
        assert server.terminate() == 0
    finally:
        # The plugin's nodes would outlive Heliostat.
        started |= process_tree.with_descendants([heliostat])
        process_tree.kill_all(lambda: filter(process_tree.is_alive, started))
