"""The image's entry point, run from the checkout. `make test-kubelet` builds the image itself."""

import os
import signal

import httpx2
import yaml

from tests.cli.processes import environment
from tests.cli.sidecars import PATH, running
from tests.kubernetes.api_server import cluster_path
from tests.state.stand_in import stand_in_gcs
from tests.support.ports import free_address
from tests.support.programs import ROOT
from tests.support.waiting import eventually


async def test_sidecar_waits_for_its_cluster_scales_it_and_outlives_a_kill(
    api_server, namespace, tmp_path
):
    logs = tmp_path / "ray" / "session_1" / "logs"
    (logs / "events").mkdir(parents=True)
    (tmp_path / "ray" / "session_latest").symlink_to("session_1")
    metrics = free_address()
    token = api_server.default_role_account(namespace, "demo")
    env = api_server.in_cluster_env(tmp_path / "account", namespace, token) | {
        "PATH": PATH,
        "RAY_TMPDIR": str(tmp_path),
        "RAY_AUTH_TOKEN": "for-ray",
        "HELIOSTAT_LISTEN": free_address(),
        "AUTOSCALER_METRIC_PORT": metrics.split(":")[1],
    }
    line = f"ray kuberay-autoscaler --cluster-name demo --cluster-namespace {namespace}"

    def replicas():
        stored = api_server.request("GET", cluster_path(namespace, "demo"))
        return {each["groupName"]: each["replicas"] for each in stored["spec"]["workerGroupSpecs"]}

    async with stand_in_gcs() as gcs:
        gcs.token, gcs.state.cluster_session_name = "for-ray", "session_1"
        del gcs.state.node_states[1:]
        demand = gcs.state.pending_resource_requests.add(count=1)
        demand.request.resources_bundle["CPU"] = 2
        with running(tmp_path, ["/bin/bash", "-c", "--", line], environment(env)) as sidecar:
            await eventually(lambda: '"demo" not found' in sidecar.text(), "a first try", 60)
            cluster = yaml.safe_load(
                (ROOT / "examples/kuberay/sidecar-raycluster.yaml").read_text()
            )
            cluster["spec"]["headGroupSpec"]["rayStartParams"]["port"] = gcs.address.split(":")[1]
            api_server.request("POST", cluster_path(namespace), cluster)
            await eventually(lambda: replicas() == {"small": 1, "large": 0}, "a small worker", 60)

            await eventually(lambda: metrics.encode() in gcs.store.values(), "the metrics' address")
            bearer = {"Authorization": "Bearer for-ray"}
            async with httpx2.AsyncClient(trust_env=False, headers=bearer) as http:
                assert "autoscaler_active_nodes" in (await http.get(f"http://{metrics}/")).text
            events = logs / "events" / "event_AUTOSCALER.log"
            await eventually(lambda: events.exists() and "small" in events.read_text(), "an event")

            os.kill(sidecar.events("sidecar_started")[-1]["pid"], signal.SIGKILL)
            demand.count = 2
            await eventually(lambda: replicas() == {"small": 2, "large": 0}, "one more", 60)
            assert sidecar.stop() == 0
    assert sidecar.events("stopped")
    assert (logs / "monitor.log").read_text() == sidecar.text()
    assert any(tmp_path.glob(f"ray/heliostat_{namespace}_demo/*/journal.sqlite"))
