"""The Helm chart against the real API server. There is no kubelet: pods run as local processes."""

import asyncio
import base64
import contextlib
import dataclasses
import functools
import json
import re
import subprocess
import tomllib
from pathlib import Path

import grpc
import httpx2
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from heliostat.rpc.peer import Peer
from heliostat.rpc.security import Security
from heliostat_cli import queries
from tests.cli.processes import COMMAND, environment
from tests.kubernetes.api_server import ApiError, cluster_path, core_path
from tests.state.stand_in import stand_in_gcs
from tests.support.ports import free_address, free_port
from tests.support.programs import ROOT, program
from tests.support.waiting import eventually, wait_until

CHART = ROOT / "deploy" / "helm" / "heliostat"
EXAMPLES = ROOT / "examples" / "kuberay"
LEAST = {"rayCluster": {"name": "demo"}, "image": {"repository": "heliostat"}}
EXAMPLE = yaml.safe_load((EXAMPLES / "chart-values.yaml").read_text())
NO_IDS = dict.fromkeys(["runAsUser", "runAsGroup", "fsGroup"])
VALUE_SETS = {
    "least": LEAST,
    "example": EXAMPLE,
    "all off": LEAST
    | {
        "token": {"existingSecret": "mine", "key": "value"},
        "metrics": {"enabled": False},
        "networkPolicy": {"enabled": False},
        "autoscaler": {"replicas": 1},
        "instances": {"persistence": {"enabled": False}},
        "telemetry": {"persistence": {"existingClaim": "history"}},
        "podSecurityContext": NO_IDS,
    },
    "all on": {
        "rayCluster": {"name": "123", "namespace": "default"},
        "image": {"repository": "heliostat", "tag": "1", "pullSecrets": ["pull"]},
        "gcs": {"address": "[::1]:6380", "kubernetesAuth": True, "tlsSecret": "tls"},
        "llm": {"dashboardAddress": "http://head:8265", "writeUsageTags": True},
        "networkPolicy": {"clients": [{"podSelector": {}}], "scrapers": [{"podSelector": {}}]},
        "instances": {"persistence": {"storageClass": "fast"}, "nodeSelector": {"disk": "ssd"}},
        "telemetry": {"args": ["--history-days", "7"], "env": [{"name": "A", "value": "1"}]},
        "env": [{"name": "OTEL_TRACES_EXPORTER", "value": "console"}],
        "podLabels": {"team": "true", "app.kubernetes.io/component": "ignored"},
        "podAnnotations": {"note": "a: {{ b }}"},
        "priorityClassName": "system-cluster-critical",
        "tolerations": [{"operator": "Exists"}],
    },
}


def helm(*args, values):
    command = [program("helm"), *map(str, args), "--values", "-"]
    return subprocess.run(
        command, input=json.dumps(values), capture_output=True, text=True, timeout=120
    )


def succeeded(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def render(values, namespace="default", release="heliostat"):
    text = succeeded(helm("template", release, CHART, "--namespace", namespace, values=values))
    return [each for each in yaml.safe_load_all(text) if each]


def of_kind(kind, objects):
    return {each["metadata"]["name"]: each for each in objects if each["kind"] == kind}


def try_out(api_server, manifest):
    """Have the server admit an object, with unknown fields an error, and not store it."""
    version = manifest["apiVersion"]
    plural = re.sub("y$", "ie", manifest["kind"].lower()) + "s"
    root = f"/apis/{version}" if "/" in version else f"/api/{version}"
    path = f"{root}/namespaces/{manifest['metadata']['namespace']}/{plural}"
    api_server.request("POST", f"{path}?dryRun=All&fieldValidation=Strict", manifest)


def install(api_server, namespace, values):
    where = ["--kubeconfig", api_server.kubeconfig(), "--namespace", namespace]
    return succeeded(helm("upgrade", "--install", "heliostat", CHART, *where, values=values))


def stored_token(api_server, namespace):
    secret = api_server.request("GET", core_path(namespace, "secrets", "heliostat-token"))
    return base64.b64decode(secret["data"]["token"]).decode()


def test_chart_passes_lint_and_has_the_projects_version():
    succeeded(helm("lint", "--strict", CHART, values=EXAMPLE))
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


@pytest.mark.parametrize("name", VALUE_SETS)
def test_server_accepts_the_chart_and_its_pods_as_restricted(api_server, namespace, name):
    level = {"pod-security.kubernetes.io/enforce": "restricted"}
    api_server.request("PATCH", core_path(namespace), {"metadata": {"labels": level}})
    objects = render(VALUE_SETS[name], namespace, release="1" * 53 if name == "all on" else "a")
    for each in objects:
        try_out(api_server, each)
    deployments = of_kind("Deployment", objects)
    assert len(deployments) == 4
    for deployment in deployments.values():
        template = deployment["spec"]["template"]
        assert "ray.io/cluster" not in template["metadata"]["labels"]
        assert template["spec"]["containers"][0]["resources"]["limits"].keys() == {"cpu", "memory"}
        metadata = template["metadata"] | {"name": "pod", "namespace": namespace}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
        try_out(api_server, pod)
    del pod["spec"]["securityContext"]
    with pytest.raises(ApiError, match="violates PodSecurity"):
        try_out(api_server, pod)


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"rayCluster": {"name": ""}}, "set rayCluster.name"),
        ({"image": {"repository": ""}}, "set image.repository"),
        ({"podLabels": {"ray.io/cluster": "demo"}}, "deletes pods by that label"),
        ({"gcs": {"tokenSecret": "demo", "kubernetesAuth": True}}, "not both"),
        ({"gcs": {"address": "head"}}, "address"),
        ({"instances": {"replicas": 2}}, "replicas"),
    ],
)
def test_bad_values_are_refused_by_name(values, complaint):
    done = helm("template", CHART, values=LEAST | values)
    assert done.returncode != 0
    assert complaint in done.stderr


def test_network_policies_admit_only_the_services_that_call():
    admitted = {
        name.removeprefix("heliostat-"): sorted(
            peer["podSelector"]["matchLabels"]["app.kubernetes.io/component"]
            for rule in policy["spec"].get("ingress", [])
            for peer in rule["from"] or pytest.fail("an empty `from` admits everyone")
        )
        for name, policy in of_kind("NetworkPolicy", render(LEAST)).items()
    }
    assert admitted == {
        "autoscaler": [],
        "instances": ["autoscaler"],
        "state": ["autoscaler", "instances", "telemetry"],
        "telemetry": ["autoscaler", "instances"],
    }


@pytest.mark.parametrize("address", ["", "http://head:8265"])
def test_telemetry_has_rays_token_only_to_follow_the_dashboard(address):
    values = LEAST | {"gcs": {"tokenSecret": "rays"}, "llm": {"dashboardAddress": address}}
    pod = json.dumps(of_kind("Deployment", render(values))["heliostat-telemetry"])
    signs = ('"rays"', "RAY_AUTH_TOKEN_PATH", f"--dashboard-address={address}")
    assert [each in pod for each in signs] == [bool(address)] * 3


@pytest.mark.parametrize("name", ["sidecar-raycluster.yaml", "chart-raycluster.yaml"])
def test_server_accepts_the_example_cluster(api_server, namespace, name):
    cluster = yaml.safe_load((EXAMPLES / name).read_text())
    cluster["metadata"]["namespace"] = namespace
    try_out(api_server, cluster)


def test_token_is_kept_across_upgrades(api_server, namespace):
    assert "heliostat status" in install(api_server, namespace, LEAST)
    token = stored_token(api_server, namespace)
    install(api_server, namespace, EXAMPLE)
    assert stored_token(api_server, namespace) == token
    assert len(token) >= 32


class LocalPods:
    """Does a kubelet's part for stored Deployments, with folders for mounts and loopback ports."""

    def __init__(self, api_server, namespace, folder, stack):
        self._api, self._namespace, self._folder, self._stack = api_server, namespace, folder, stack
        services = api_server.request("GET", core_path(namespace, "services"))["items"]
        self._addresses = {
            f"{each['metadata']['name']}:{each['spec']['ports'][0]['port']}": free_address()
            for each in services
        }

    async def start(self, service, replica=0):
        name = f"heliostat-{service}"
        path = f"/apis/apps/v1/namespaces/{self._namespace}/deployments/{name}"
        spec = self._api.request("GET", path)["spec"]["template"]["spec"]
        (container,) = spec["containers"]
        root = self._folder / f"{service}-{replica}"
        port = container["readinessProbe"]["grpc"]["port"]
        address = free_address() if replica else self._addresses[f"{name}:{port}"]
        moves = self._addresses | {f"0.0.0.0:{port}": address}
        volumes = {each["name"]: each for each in spec["volumes"]}
        for mount in container["volumeMounts"]:
            moves[mount["mountPath"]] = str(folder := root / mount["name"])
            folder.mkdir(parents=True)
            for file, content in self._files(volumes[mount["name"]]).items():
                (folder / file).write_bytes(content)

        def moved(text):
            return re.sub("|".join(map(re.escape, moves)), lambda found: moves[found[0]], text)

        known = {"status.podIP": "127.0.0.1"}
        env = {
            each["name"]: moved(
                each.get("value") or known[each["valueFrom"]["fieldRef"]["fieldPath"]]
            )
            for each in container["env"]
        }
        if "AUTOSCALER_METRIC_PORT" in env:
            env["AUTOSCALER_METRIC_PORT"] = str(free_port())
        env["KUBECONFIG"] = str(root / "absent")
        if spec["automountServiceAccountToken"]:
            token = self._api.token(self._namespace, spec["serviceAccountName"])
            env |= self._api.in_cluster_env(root / "account", self._namespace, token)
        args = [re.sub(r"\$\((\w+)\)", lambda m: env[m[1]], moved(a)) for a in container["args"]]
        assert container["command"] == ["heliostat"]
        with (root / "output").open("wb") as output:
            process = await asyncio.create_subprocess_exec(
                *COMMAND, *args, env=environment(env), stdout=output, stderr=output
            )
        security = Security((root / "token" / "token").read_text())
        peer = await self._stack.enter_async_context(Peer(name, address, security))
        pod = LocalPod(process, peer, container, env, root)
        self._stack.push_async_callback(pod.kill)
        return pod

    def _files(self, volume):
        if source := volume.get("secret"):
            path = core_path(self._namespace, "secrets", source["secretName"])
            data = self._api.request("GET", path)["data"]
            return {item["path"]: base64.b64decode(data[item["key"]]) for item in source["items"]}
        if source := volume.get("configMap"):
            path = core_path(self._namespace, "configmaps", source["name"])
            return {k: v.encode() for k, v in self._api.request("GET", path)["data"].items()}
        return {}


@dataclasses.dataclass
class LocalPod:
    process: asyncio.subprocess.Process
    peer: Peer
    container: dict
    env: dict
    root: Path

    def output(self):
        return (self.root / "output").read_text()

    async def passes_probes(self):
        assert self.process.returncode is None, self.output()
        check = health_pb2_grpc.HealthStub(self.peer.channel).Check
        for kind in ("startup", "readiness", "liveness"):
            service = self.container[f"{kind}Probe"]["grpc"]["service"]
            try:
                reply = await check(health_pb2.HealthCheckRequest(service=service), timeout=5)
            except grpc.aio.AioRpcError:
                return False
            if reply.status != health_pb2.HealthCheckResponse.SERVING:
                return False
        return True

    async def status(self):
        return await queries.status(self.peer)

    async def kill(self):
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()


def may(api_server, namespace, service, verb, resource, name=""):
    group = {"rayclusters": "ray.io", "leases": "coordination.k8s.io"}.get(resource, "")
    asked = {"namespace": namespace, "verb": verb, "group": group, "resource": resource}
    spec = {
        "user": f"system:serviceaccount:{namespace}:heliostat-{service}",
        "resourceAttributes": asked | {"name": name},
    }
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    return api_server.request("POST", path, {"spec": spec})["status"]["allowed"]


def test_accounts_may_do_no_more_than_their_jobs(api_server, namespace):
    install(api_server, namespace, LEAST)
    allowed = functools.partial(may, api_server, namespace)
    wait_until(lambda: allowed("instances", "patch", "rayclusters", "demo"), "the Roles to hold")
    assert not allowed("instances", "patch", "rayclusters", "other")
    assert not allowed("instances", "delete", "pods", "any")
    assert not allowed("instances", "get", "secrets", "heliostat-token")
    assert not allowed("autoscaler", "patch", "rayclusters", "demo")
    assert not allowed("autoscaler", "update", "leases", "other")
    accounts = api_server.request("GET", core_path(namespace, "serviceaccounts"))["items"]
    names = [each["metadata"]["name"] for each in accounts]
    assert names == ["heliostat-autoscaler", "heliostat-instances"]


async def test_workloads_scale_the_cluster_and_the_standby_takes_over(
    api_server, namespace, tmp_path
):
    cluster = yaml.safe_load((EXAMPLES / "chart-raycluster.yaml").read_text())
    api_server.request("POST", cluster_path(namespace), cluster)
    secret = {"metadata": {"name": "demo"}, "stringData": {"auth_token": "for-ray"}}
    api_server.request("POST", core_path(namespace, "secrets"), secret)

    def replicas():
        stored = api_server.request("GET", cluster_path(namespace, "demo"))
        return stored["spec"]["workerGroupSpecs"][0]["replicas"]

    async with contextlib.AsyncExitStack() as stack:
        gcs = await stack.enter_async_context(stand_in_gcs())
        gcs.token = "for-ray"
        del gcs.state.node_states[1:]
        install(api_server, namespace, EXAMPLE | {"gcs": EXAMPLE["gcs"] | {"address": gcs.address}})
        pods = LocalPods(api_server, namespace, tmp_path, stack)

        leader = await pods.start("autoscaler")
        await eventually(leader.passes_probes, "readiness with every peer down", 60)
        assert not (await leader.status()).healthy

        async def acts(pod):
            status = await pod.status()
            return status.healthy and not status.standby

        others = [await pods.start(name) for name in ("state", "instances", "telemetry")]
        await eventually(functools.partial(acts, leader), "the first to lead", 60)
        standby = await pods.start("autoscaler", replica=1)
        for pod in (*others, standby):
            await eventually(pod.passes_probes, f"the probes of {pod.peer.name}", 60)
        assert (await standby.status()).standby

        demand = gcs.state.pending_resource_requests.add(count=1)
        demand.request.resources_bundle["CPU"] = 2
        await eventually(lambda: replicas() == 1, "the leader to scale")
        status = await leader.status()
        assert {each.name: each.price_per_hour for each in status.node_types}["small"] == 0.10
        async with httpx2.AsyncClient(trust_env=False) as http:
            page = await http.get(
                f"http://127.0.0.1:{leader.env['AUTOSCALER_METRIC_PORT']}/metrics"
            )
        assert "heliostat_round_seconds" in page.text
        assert "plan_applied" not in standby.output()

        await leader.kill()
        # The standby waits as long as the Lease says. Spare the test most of those 15 s.
        lease = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/heliostat-autoscaler"
        api_server.request("PATCH", lease, {"spec": {"leaseDurationSeconds": 1}})
        demand.count = 3
        await eventually(lambda: replicas() == 3, "the standby to scale")
        assert await acts(standby)
        for pod in (*others, standby):
            assert "forbidden" not in pod.output()
        assert (others[1].root / "data" / "journal.sqlite").exists()
        assert (others[2].root / "data" / "history.sqlite").exists()
