"""Commands that take the pod's own RayCluster when they are given no file."""

import json

import pytest

from tests.cli.processes import heliostat
from tests.kubernetes.api_server import cluster_path
from tests.kubernetes.manifests import group, ray_cluster
from tests.support.programs import ROOT
from tests.support.waiting import wait_until

WORKLOAD = "{version: 1, duration: 10m, work: [{name: a, resources: {CPU: 4}, count: 1, runs: 1m}]}"


@pytest.fixture
def sidecar_env(api_server, namespace, tmp_path):
    cluster = ray_cluster(
        "demo", group("cpu", 4), annotations={"heliostat/policy": "prices: {cpu: 3}"}
    )
    api_server.request("POST", cluster_path(namespace), cluster)
    token = api_server.default_role_account(namespace, "demo")
    env = api_server.in_cluster_env(tmp_path, namespace, token)
    env |= {"RAY_CLUSTER_NAME": "demo", "RAY_CLUSTER_NAMESPACE": namespace}
    wait_until(lambda: "forbidden" not in heliostat("check", env=env).stderr, "the Role to hold")
    return env


def answer(*words, env):
    done = heliostat(*words, "--output", "json", env=env)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def test_check_reads_the_cluster_and_the_policy_that_is_in_force(sidecar_env, namespace, tmp_path):
    def price(env):
        return answer("check", env=env)["planning"]["cpu"]["price_per_hour"]

    (tmp_path / "policy").write_text("prices: {cpu: 5}")
    chart = {"HELIOSTAT_RAYCLUSTER": f"{namespace}/demo", "RAY_CLUSTER_NAME": ""}
    chart |= {"HELIOSTAT_CHART_POLICY": str(tmp_path / "policy")}
    assert (price(sidecar_env), price(sidecar_env | chart)) == (3, 5)
    assert max(map(len, heliostat("check", env=sidecar_env).stdout.splitlines())) <= 80


def test_other_commands_take_it_as_their_config(sidecar_env, tmp_path):
    request = {"request": {"resourcesBundle": {"CPU": 4}}, "count": 2}
    (tmp_path / "state").write_text(json.dumps({"pendingResourceRequests": [request]}))
    plan = answer("plan", "--state", tmp_path / "state", env=sidecar_env)
    assert (plan["launch"], plan["price_per_hour"]) == ({"cpu": 2}, 6)
    assert not answer("llm", "fit", ROOT / "examples/llm/serve.yaml", env=sidecar_env)["fits"]
    (tmp_path / "work").write_text(WORKLOAD)
    assert answer("simulate", tmp_path / "work", env=sidecar_env)["runs"][0]["cost"] > 0
