"""Heliostat on a cluster that stock Ray's v2 autoscaler scales."""

import contextlib
import json
import subprocess

import pytest
import yaml

from benchmarks.rig import contenders
from heliostat.api.state.v1 import state_pb2
from tests.e2e.cluster import Cluster
from tests.e2e.processes import HELIOSTAT, fetch
from tests.e2e.proxy import proxy_to
from tests.state.caller import state_service
from tests.support.ports import free_address
from tests.support.waiting import eventually, wait_until

pytestmark = pytest.mark.ray

READS = {"CheckAlive", "GetClusterId", "GetClusterStatus", "InternalKVGet"}
# Whether these have been made yet depends on when the cost meter first saw a busy node.
HOLDER_READS = {"GetAllActorInfo", "GetAllJobInfo", "GetTaskEvents"}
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
def stock_ray(config, **env):
    """Yields the head and its monitor. Heliostat's policy is in the same file."""
    scenario = contenders.Scenario(max_workers=4, idle_timeout_s=600, nodes_join=True)
    head = contenders._head(config, {"RAY_FAKE_CLUSTER": "1", **env})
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

        def scrape():
            return fetch(f"http://{metrics}/metrics", head.token)

        def report():
            command = [HELIOSTAT, "shadow", "--address", address, "--output=json"]
            return json.loads(subprocess.check_output(command, env=cluster.env, timeout=60))

        wait_until(lambda: "heliostat_shadow" in scrape(), "a round")
        cluster.driver("submit_tasks", count=1, num_cpus=1)
        status = cluster.wait_for_status(lambda s: s.plan.launches, "a plan")
        assert "Ray's own autoscaler (v2)" in status.standing.hold.message
        cluster.wait_for_tasks(1)
        assert cluster.joined() == {"snug": 1}
        assert (cluster.instances(), of_active.methods - HOLDER_READS) == ({}, READS)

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
        assert "heliostat_shadow_differences_total" in scrape()
        assert shadow.terminate() == 0
        assert of_shadow.methods - HOLDER_READS == READS

        cluster.driver("submit_tasks", count=1, num_cpus=1)

        def launch_is_published():
            pending = {each.instance_id for each in cluster.published().pending_instances}
            return pending & cluster.instances().keys()

        wait_until(launch_is_published, "Heliostat to take over")
        cluster.driver.wait_for_line("Adding 1 node of type roomy: .+")
        assert of_active.methods - READS - HOLDER_READS == {
            "InternalKVPut",
            "InternalKVDel",
            "ReportAutoscalingState",
            "ServerReflectionInfo",
            "GcsPublish",
        }


@pytest.mark.parametrize("is_v2", ["0", "1"], ids=["v1", "v2"])
async def test_shadow_knows_whether_rays_autoscaler_is_at_work(tmp_path, monkeypatch, is_v2):
    for name in ("detect_ray_autoscaler.MIN_SILENCE_S", "shadowed_autoscaler.MIN_SILENCE_S"):
        monkeypatch.setattr(f"heliostat_state.gcs.{name}", 1)
    monkeypatch.setattr("heliostat_state.gcs.shadowed_autoscaler.GRACE_S", 0.1)
    settings = {"RAY_enable_autoscaler_v2": is_v2, "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    with stock_ray(tmp_path / "stock.yaml", **settings) as (head, monitor):
        monkeypatch.setenv("RAY_AUTH_TOKEN", head.token)
        async with state_service(head.address, read_only=True) as caller:

            async def ask():
                await caller.fresh()
                request = state_pb2.GetRayLaunchesRequest()
                return await caller.call(caller.ours.GetRayLaunches, request)

            async def is_absent():
                return (await ask()).autoscaler_absence

            async def is_at_work():
                answer = await ask()
                return answer.version and not answer.autoscaler_absence

            await eventually(is_at_work, "Ray's first report", 60)
            monitor.suspend()
            assert "is reporting" in await eventually(is_absent, "the silence to be noticed", 60)
            monitor.resume()
            await eventually(is_at_work, "Ray to report again", 60)
