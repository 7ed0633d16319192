"""Heliostat on a cluster that stock Ray's v2 autoscaler scales."""

import contextlib
import json
import subprocess

import pytest
import yaml

from benchmarks.rig import contenders
from tests.e2e.cluster import Cluster
from tests.e2e.processes import HELIOSTAT, fetch
from tests.e2e.proxy import proxy_to
from tests.support.ports import free_address
from tests.support.waiting import wait_until

pytestmark = pytest.mark.ray

READS = {"CheckAlive", "GetClusterId", "GetClusterStatus", "InternalKVGet"}
# Ray takes the type that one task fills. The other is cheaper.
PRICES = {"snug": 1.0, "roomy": 0.25}
NODE_TYPES = {
    name: {
        "resources": {"CPU": cpus, "object_store_memory": contenders.OBJECT_STORE_BYTES},
        "node_config": {},
        "max_workers": 2,
    }
    for name, cpus in (("snug", 1), ("roomy", 2))
}


@contextlib.contextmanager
def stock_ray(config):
    """Yields the head and its monitor. Heliostat's policy is in the same file."""
    scenario = contenders.Scenario(max_workers=4, idle_timeout_s=600, nodes_join=True)
    head = contenders._head(config, {"RAY_FAKE_CLUSTER": "1"})
    calls = config.with_name("calls.log")
    document = contenders._config(scenario) | contenders._stock_settings(scenario, head, calls)
    del document["available_node_types"]["worker"]
    document["available_node_types"] |= NODE_TYPES
    document["provider"]["heliostat"] = {"prices": PRICES}
    config.write_text(yaml.safe_dump(document))
    with head:
        yield head, contenders._find_monitor(config)


def has_settled(report):
    return report.last_seen_cluster_resource_state_version and not report.pending_instances


def test_shadow_writes_nothing_and_active_stands_by_until_rays_autoscaler_has_gone(tmp_path):
    with contextlib.ExitStack() as stack:
        head, monitor = stack.enter_context(stock_ray(tmp_path / "stock.yaml"))
        of_shadow, of_active = (stack.enter_context(proxy_to(head.address)) for _ in range(2))
        cluster = Cluster(head, tmp_path, gcs_address=of_active.address)
        stack.callback(cluster.close, nodes_stay=True)
        cluster.configure(NODE_TYPES, prices=PRICES)
        # Its nodes would join through the proxy.
        cluster.boot_hold.touch()
        # Until Ray's monitor has loaded it leaves no trace, and the cluster is free to take.
        wait_until(lambda: has_settled(cluster.published()), "Ray's autoscaler to see its head")
        cluster.run()

        address, metrics = free_address(), free_address()
        cluster.env["AUTOSCALER_METRIC_PORT"] = metrics.split(":")[1]
        flags = [f"--listen={address}", f"--gcs-address={of_shadow.address}"]
        flags += [f"--config={tmp_path / 'stock.yaml'}", f"--state-dir={tmp_path / 'shadow'}"]
        flags += ["--mode=shadow", "--monitor-ip=127.0.0.1"]
        shadow = cluster.start("shadow", address, HELIOSTAT, "run", *flags)

        def report():
            command = [HELIOSTAT, "shadow", "--address", address, "--output=json"]
            return json.loads(subprocess.check_output(command, env=cluster.env, timeout=60))

        wait_until(lambda: "heliostat_shadow" in fetch(f"http://{metrics}/metrics"), "a round")
        cluster.driver("submit_tasks", count=1, num_cpus=1)
        status = cluster.wait_for_status(lambda s: s.plan.launches, "a plan")
        assert "Ray's own autoscaler (v2)" in status.standing.hold.message
        cluster.wait_for_tasks(1)
        assert cluster.joined() == {"snug": 1}
        assert (cluster.instances(), of_active.methods) == ({}, READS)

        # Its nodes would end with it.
        monitor.suspend()
        wait_until(lambda: "shadow_difference" in shadow.log.read_text(), "a difference")
        found = report()
        (difference,) = found["differences"]
        assert (difference["ray_hosts"], difference["heliostat_hosts"]) == (
            {"snug": 1},
            {"roomy": 1},
        )
        assert difference["price_per_hour"] == -0.75
        totals = found["totals"]
        assert totals["heliostat_cost"] == pytest.approx(totals["ray_cost"] / 4)
        assert totals["ray_cost"] > 0
        assert "heliostat_shadow_differences_total" in fetch(f"http://{metrics}/metrics")
        assert shadow.terminate() == 0
        assert of_shadow.methods == READS

        cluster.driver("submit_tasks", count=1, num_cpus=1)

        def launch_is_published():
            pending = {each.instance_id for each in cluster.published().pending_instances}
            return pending & cluster.instances().keys()

        wait_until(launch_is_published, "Heliostat to take over")
        cluster.driver.wait_for_line("Adding 1 node of type roomy: .+")
        assert of_active.methods - READS == {
            "InternalKVPut",
            "InternalKVDel",
            "ReportAutoscalingState",
            "ServerReflectionInfo",
            "GcsPublish",
        }
