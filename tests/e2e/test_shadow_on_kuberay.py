"""Shadow mode on a real API server. The test plays Ray's autoscaler, and the GCS is a stand-in."""

import asyncio
import json

import pytest
import yaml

from tests.cli.processes import environment, heliostat
from tests.cli.sidecars import PATH, running
from tests.kubernetes.api_server import cluster_path
from tests.kubernetes.conftest import api_server, namespace
from tests.state.stand_in import stand_in_gcs
from tests.support.ports import free_address, free_port
from tests.support.programs import ROOT
from tests.support.waiting import eventually

pytestmark = pytest.mark.kubernetes
__all__ = ["api_server", "namespace"]


async def test_raycluster_is_compared_and_never_written(api_server, namespace, tmp_path):
    address, path = free_address(), cluster_path(namespace, "demo")
    token = api_server.default_role_account(namespace, "demo")
    env = api_server.in_cluster_env(tmp_path / "account", namespace, token) | {
        "PATH": PATH,
        "RAY_TMPDIR": str(tmp_path),
        "HELIOSTAT_MODE": "shadow",
        "HELIOSTAT_LISTEN": address,
        "AUTOSCALER_METRIC_PORT": str(free_port()),
    }
    manifest = yaml.safe_load((ROOT / "examples/kuberay/sidecar-raycluster.yaml").read_text())
    # As in a cluster that a RayCronJob has made, there is no annotation.
    policy = manifest["metadata"].pop("annotations")["heliostat/policy"]
    manifest["spec"]["autoscalerOptions"]["env"] = [{"name": "HELIOSTAT_POLICY", "value": policy}]
    small, large = groups = manifest["spec"]["workerGroupSpecs"]
    # In any other mode, a name whose pod has gone would be cleared.
    small["scaleStrategy"] = {"workersToDelete": ["gone"]}
    created = api_server.request("POST", cluster_path(namespace), manifest)

    async def ask(command):
        done = await asyncio.to_thread(heliostat, command, "--address", address, "-o", "json")
        return json.loads(done.stdout or "{}")

    async def would_launch():
        return (await ask("status")).get("plan", {}).get("launches")

    async def differences():
        return (await ask("shadow")).get("differences")

    async with stand_in_gcs() as gcs:
        del gcs.state.node_states[1:]
        gcs.state.pending_resource_requests.add(count=1).request.resources_bundle["CPU"] = 2
        names = ["--cluster-name=demo", f"--cluster-namespace={namespace}"]
        words = ["ray", "kuberay-autoscaler", *names, f"--gcs-address={gcs.address}"]
        with running(tmp_path, words, environment(env)) as sidecar:
            await eventually(would_launch, "a plan", 60)
            assert api_server.request("GET", path) == created
            large["replicas"] = 1
            by_ray = api_server.request("PATCH", path, {"spec": {"workerGroupSpecs": groups}})
            (found,) = await eventually(differences, "a difference", 60)
            assert sidecar.stop() == 0
    assert (found["ray_hosts"], found["heliostat_hosts"]) == ({"large": 1}, {"small": 1})
    assert found["price_per_hour"] == pytest.approx(0.10 - 0.32)
    assert (api_server.request("GET", path), gcs.writes) == (by_ray, [])
