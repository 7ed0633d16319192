"""The Helm chart against the real API server. There is no kubelet: pods run as local processes."""

import asyncio
import contextlib
import functools
import json
import re
import subprocess
import tomllib

import httpx2
import pytest
import yaml
from cryptography import x509

from heliostat.errors import UnavailableError
from heliostat.rpc.auth import Security
from heliostat.rpc.channel import Peer
from heliostat_cli import queries
from tests.cli.processes import heliostat
from tests.kubernetes.api_server import ApiError, cluster_path, core_path
from tests.kubernetes.chart_pods import LocalPods, run_jobs, secret_data, write_files
from tests.state.stand_in import stand_in_gcs
from tests.support.programs import ROOT, missing, program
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
        "readToken": {"existingSecret": "mine", "key": "viewer"},
        "tls": {"enabled": False},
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
        "reportTo": {"address": "hub:7464", "tokenSecret": "hub", "plaintext": True},
        "tls": {"existingSecret": "from-cert-manager"},
        "metrics": {"port": 7459},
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
    plural = re.sub("y$", "ie", re.sub("s$", "se", manifest["kind"].lower())) + "s"
    root = f"/apis/{version}" if "/" in version else f"/api/{version}"
    if namespace := manifest["metadata"].get("namespace"):
        root += f"/namespaces/{namespace}"
    api_server.request("POST", f"{root}/{plural}?dryRun=All&fieldValidation=Strict", manifest)


def reaching(api_server, namespace):
    return ["--kubeconfig", api_server.kubeconfig(), "--namespace", namespace]


def install(api_server, namespace, values, *flags, chart=CHART):
    where = reaching(api_server, namespace)
    return succeeded(
        helm("upgrade", "--install", "heliostat", chart, *where, *flags, values=values)
    )


def stored_secrets(api_server, namespace):
    """The data of each of the chart's Secrets, by the end of its name."""
    listed = api_server.request("GET", core_path(namespace, "secrets"))["items"]
    names = (each["metadata"]["name"] for each in listed)
    return {
        name.removeprefix("heliostat-"): secret_data(api_server, namespace, name)
        for name in names
        if name.startswith("heliostat-")
    }


@pytest.fixture
def first_released_chart(tmp_path):
    """It rendered its token, and knew nothing of TLS."""
    archive = subprocess.run(["git", "archive", "82c3320", CHART], cwd=ROOT, capture_output=True)
    if archive.returncode:
        missing("the commit of the first release is not in this checkout")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    return tmp_path / CHART.relative_to(ROOT)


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
    for workload in (*deployments.values(), *of_kind("Job", objects).values()):
        template = workload["spec"]["template"]
        ports = [
            each["containerPort"] for each in template["spec"]["containers"][0].get("ports", [])
        ]
        assert len(set(ports)) == len(ports)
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
        ({"tls": {"enabled": False, "existingSecret": "mine"}}, "needs tls.enabled"),
        ({"instances": {"replicas": 2}}, "replicas"),
        ({"metrics": {"podMonitor": {"enabled": True}}}, "networkPolicy.scrapers"),
        ({"metrics": {"enabled": False, "prometheusRule": {"enabled": True}}}, "need metrics"),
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


@pytest.mark.parametrize("is_guarded", [True, False])
def test_commands_in_a_pod_know_just_the_services_that_its_policy_admits(is_guarded):
    objects = render(LEAST | {"networkPolicy": {"enabled": is_guarded}})
    policies = of_kind("NetworkPolicy", objects)
    for name, deployment in of_kind("Deployment", objects).items():
        template = deployment["spec"]["template"]
        env = {each["name"] for each in template["spec"]["containers"][0]["env"]}
        for service in ("autoscaler", "state", "telemetry"):
            policy = policies.get(f"heliostat-{service}")
            is_admitted = policy is None or any(
                peer["podSelector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
                for rule in policy["spec"].get("ingress", [])
                for peer in rule["from"]
            )
            is_known = f"HELIOSTAT_{service.upper()}_ADDRESS" in env
            assert is_known == (is_admitted or name == f"heliostat-{service}"), (name, service)


@pytest.mark.parametrize("address", ["", "http://head:8265"])
def test_telemetry_has_rays_token_only_to_follow_the_dashboard(address):
    values = LEAST | {"gcs": {"tokenSecret": "rays"}, "llm": {"dashboardAddress": address}}
    pod = json.dumps(of_kind("Deployment", render(values))["heliostat-telemetry"])
    signs = ('"rays"', "RAY_AUTH_TOKEN_PATH", f"--dashboard-address={address}")
    assert [each in pod for each in signs] == [bool(address)] * 3


@pytest.mark.parametrize("name", ["sidecar", "chart", "hub"])
def test_server_accepts_the_example_cluster(api_server, namespace, name):
    cluster = yaml.safe_load((EXAMPLES / f"{name}-raycluster.yaml").read_text())
    cluster["metadata"]["namespace"] = namespace
    try_out(api_server, cluster)


def test_renders_are_identical_and_hold_no_secret():
    objects = render(EXAMPLE)
    assert render(EXAMPLE) == objects
    secrets = of_kind("Secret", objects).values()
    assert [each.keys() & {"data", "stringData"} for each in secrets] == [set()] * 5


def test_own_secrets_are_not_made_or_touched():
    objects = render(VALUE_SETS["all off"] | {"tls": {"existingSecret": "from-cert-manager"}})
    assert not {"Secret", "Job", "CronJob"} & {each["kind"] for each in objects}
    for deployment in of_kind("Deployment", objects).values():
        volumes = deployment["spec"]["template"]["spec"]["volumes"]
        mounted = {each["secret"]["secretName"] for each in volumes if "secret" in each}
        assert mounted == {"mine", "from-cert-manager"}


def test_secrets_are_made_once_and_last_until_the_release_is_uninstalled(
    api_server, namespace, tmp_path
):
    assert "heliostat status" in install(api_server, namespace, LEAST)
    run_jobs(api_server, namespace, tmp_path)
    made = stored_secrets(api_server, namespace)
    tokens = {made[each]["token"] for each in ("token", "read-token")}
    assert [len(each) for each in tokens] == [64, 64]
    called = set(re.findall(r"-address=(heliostat-\w+)", json.dumps(render(LEAST))))
    names = x509.load_pem_x509_certificate(
        made["tls"]["tls.crt"]
    ).extensions.get_extension_for_class(x509.SubjectAlternativeName)
    assert len(called & set(names.value.get_values_for_type(x509.DNSName))) == 3

    # A Job's image cannot be changed, so this upgrade needs a new Job.
    install(api_server, namespace, EXAMPLE)
    run_jobs(api_server, namespace, tmp_path)
    where = reaching(api_server, namespace)
    subprocess.run([program("helm"), "rollback", "heliostat", "1", *where], check=True)
    assert stored_secrets(api_server, namespace) == made
    subprocess.run([program("helm"), "uninstall", "heliostat", *where], check=True)
    assert stored_secrets(api_server, namespace) == {}


def test_forced_upgrade_empties_the_secrets_and_a_new_job_fills_them(
    api_server, namespace, tmp_path
):
    def jobs():
        listed = api_server.request("GET", f"/apis/batch/v1/namespaces/{namespace}/jobs")["items"]
        return {each["metadata"]["uid"] for each in listed}

    install(api_server, namespace, LEAST, "--server-side=false")
    run_jobs(api_server, namespace, tmp_path)
    finished = jobs()
    install(api_server, namespace, LEAST, "--server-side=false", "--force-replace")
    assert jobs() - finished
    run_jobs(api_server, namespace, tmp_path)
    assert [bool(each) for each in stored_secrets(api_server, namespace).values()] == [True] * 5


@pytest.mark.parametrize("side", ["--server-side=false", "--server-side=true"])
def test_applying_a_render_again_keeps_the_secrets(api_server, namespace, tmp_path, side):
    """As Argo CD does it."""

    def apply():
        command = [program("kubectl"), "apply", side, *reaching(api_server, namespace), "-f", "-"]
        text = yaml.safe_dump_all(render(LEAST, namespace))
        succeeded(subprocess.run(command, input=text, capture_output=True, text=True, timeout=120))

    apply()
    run_jobs(api_server, namespace, tmp_path)
    made = stored_secrets(api_server, namespace)
    apply()
    assert all(made.values())
    assert stored_secrets(api_server, namespace) == made


def test_upgrade_from_the_first_release_keeps_the_token_and_turns_tls_on(
    api_server, namespace, tmp_path, first_released_chart
):
    install(api_server, namespace, EXAMPLE | {"token": {"key": "own"}}, chart=first_released_chart)
    token = stored_secrets(api_server, namespace)["token"]
    for _ in range(2):
        install(api_server, namespace, {}, "--reuse-values")
        run_jobs(api_server, namespace, tmp_path)
        stored = stored_secrets(api_server, namespace)
        assert (stored["token"], "tls.key" in stored["tls"]) == (token, True)
    assert len(token["own"]) == 48


@pytest.mark.parametrize("mode", ["active", "shadow"])
def test_notes_say_what_the_sidecar_must_be_in_each_mode(api_server, namespace, mode):
    notes = install(api_server, namespace, LEAST | {"mode": mode}, "--dry-run=server")
    notes = notes.partition("NOTES:")[2]
    said = "value: idle" in notes, "Leave Ray's own autoscaler running" in notes
    assert said == (mode == "active", mode == "shadow")


async def check_who_may_call(pod, secrets, folder):
    """`pod` is the autoscaler's, and listens on loopback as it would through a port-forward."""

    async def run(*words, env):
        address = {"HELIOSTAT_ADDRESS": pod.peer.address}
        return await asyncio.to_thread(heliostat, *words, env=env | address)

    assert (await run("status", env=pod.env)).returncode == 0
    write_files(folder, secrets["client-tls"] | secrets["read-token"])
    files = {"TOKEN_FILE": "token", "TLS_CERT": "tls.crt", "TLS_KEY": "tls.key", "TLS_CA": "ca.crt"}
    viewer = {f"HELIOSTAT_{name}": str(folder / file) for name, file in files.items()}
    assert (await run("status", env=viewer)).returncode == 0
    refused = await run("pause", env=viewer)
    assert (refused.returncode, "read-only" in refused.stderr) == (1, True), refused.stderr

    token = pod.peer.security.token
    async with Peer("no certificate", pod.peer.address, Security(token)) as peer:
        with pytest.raises(UnavailableError):
            await queries.status(peer)

    url = f"http://127.0.0.1:{pod.env['AUTOSCALER_METRIC_PORT']}/metrics"
    bearer = {"Authorization": f"Bearer {secrets['read-token']['token'].decode()}"}
    async with httpx2.AsyncClient(trust_env=False) as http:
        assert (await http.get(url)).status_code == 401
        assert "heliostat_round_seconds" in (await http.get(url, headers=bearer)).text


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
    assert allowed("instances", "delete", "rayclusters", "demo")
    assert allowed("instances", "patch", "pods/resize", "any")
    assert not allowed("instances", "delete", "rayclusters", "other")
    assert not allowed("instances", "create", "pods")
    assert not allowed("instances", "get", "secrets", "heliostat-token")
    assert not allowed("autoscaler", "patch", "rayclusters", "demo")
    wait_until(lambda: allowed("autoscaler", "get", "rayclusters", "demo"), "its Role to hold")
    assert not allowed("autoscaler", "get", "rayclusters", "other")
    assert not allowed("autoscaler", "update", "leases", "other")
    accounts = api_server.request("GET", core_path(namespace, "serviceaccounts"))["items"]
    names = [each["metadata"]["name"] for each in accounts]
    assert names == ["heliostat-autoscaler", "heliostat-instances", "heliostat-secrets"]
    wait_until(lambda: allowed("secrets", "patch", "secrets", "heliostat-ca"), "its Role to hold")
    for verb, name in (("get", "other"), ("list", ""), ("create", ""), ("delete", "heliostat-ca")):
        assert not allowed("secrets", verb, "secrets", name)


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
        await asyncio.to_thread(run_jobs, api_server, namespace, tmp_path)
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
        await check_who_may_call(leader, stored_secrets(api_server, namespace), tmp_path / "viewer")
        assert "plan_applied" not in standby.output()

        # Under a new CA, every old certificate is as useless as one that has expired.
        api_server.request("PATCH", core_path(namespace, "secrets", "heliostat-ca"), {"data": None})
        await asyncio.to_thread(run_jobs, api_server, namespace, tmp_path, "cronjobs")
        for pod in (leader, standby, *others):
            pod.refresh_mounts()
        await others[0].kill()
        others[0] = await pods.start("state")
        demand.count = 2
        await eventually(lambda: replicas() == 2, "scaling under the new certificate", 60)

        await leader.kill()
        # The standby waits as long as the Lease says. Spare the test most of those 15 s.
        lease = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/heliostat-autoscaler"
        api_server.request("PATCH", lease, {"spec": {"leaseDurationSeconds": 1}})
        demand.count = 3
        await eventually(lambda: replicas() == 3, "the standby to scale")
        await eventually(functools.partial(acts, standby), "the standby to say so")
        for pod in (*others, standby):
            assert "forbidden" not in pod.output()
        assert any(others[1].root.glob("data/kuberay_*/journal.sqlite"))
        assert any(others[2].root.glob("data/kuberay_*/history.sqlite"))
