"""The chart's hub, and a release that reports to one. Pods run as local processes."""

import asyncio
import base64
import contextlib
import functools
import json
import subprocess

import httpx2
import pytest
import yaml
from cryptography import x509

from tests.cli.processes import heliostat
from tests.kubernetes.api_server import cluster_path, core_path
from tests.kubernetes.chart_pods import LocalPods, run_jobs
from tests.kubernetes.pods import head_pod
from tests.kubernetes.test_admission_policy import TOKEN_FOLDER, token_holders
from tests.kubernetes.test_chart import (
    CHART,
    EXAMPLE,
    EXAMPLES,
    LEAST,
    helm,
    install,
    of_kind,
    reaching,
    render,
    stored_secrets,
    succeeded,
    try_out,
)
from tests.state.stand_in import stand_in_gcs
from tests.support.programs import program
from tests.support.waiting import eventually, wait_until

HUB = yaml.safe_load((EXAMPLES / "hub-values.yaml").read_text())
REPORTING = LEAST | {"reportTo": {"address": "hub:7464", "ca": "-----BEGIN\nCA\n"}}
ADMISSION = "admissionregistration.k8s.io"


def hub(**settings):
    """Only one release of a name can have the policies, and these tests share a name."""
    return HUB | {"hub": HUB["hub"] | {"admissionPolicy": {"enabled": False}} | settings}


CONTROLLER = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "ingress"}}}]
INGRESS = {"enabled": True, "host": "ray.example.com"}
PROXY = {"secret": {"existingSecret": "sso"}}
VALUE_SETS = {
    "all off": hub(persistence={"enabled": False}, policy=None, budgets=None)
    | {
        "token": {"existingSecret": "mine"},
        "readToken": {"existingSecret": "mine", "key": "viewer"},
        "tls": {"enabled": False},
        "metrics": {"enabled": False},
        "networkPolicy": {"enabled": False},
        "ui": {"cookieKey": {"existingSecret": "mine"}, "ingress": INGRESS | {"tls": False}},
    },
    "all on": hub(
        admissionPolicy={"apiVersion": "v1beta1"},
        readers={"existingSecret": "readers"},
        extraHosts=["hub.example.com"],
        args=["--history-days", "7"],
        env=[{"name": "A", "value": "1"}],
        nodeSelector={"disk": "ssd"},
    )
    | {
        "networkPolicy": {"uiClients": CONTROLLER},
        "ui": {
            "ingress": INGRESS | {"className": "a", "annotations": {"b": "1"}, "tlsSecret": "c"},
            "proxy": PROXY | {"token": {"existingSecret": "123", "key": "456"}},
            "extraHosts": ["sso.example.com"],
            "env": [{"name": "A", "value": "1"}],
        },
    },
    "reporting": REPORTING,
    "reporting with Ray's token": REPORTING
    | {"gcs": {"kubernetesAuth": True}, "llm": {"dashboardAddress": "http://head:8265"}},
}


@pytest.mark.parametrize("name", VALUE_SETS)
def test_server_accepts_the_chart_and_its_pods_as_restricted(api_server, namespace, name):
    succeeded(helm("lint", "--strict", CHART, values=VALUE_SETS[name]))
    level = {"pod-security.kubernetes.io/enforce": "restricted"}
    api_server.request("PATCH", core_path(namespace), {"metadata": {"labels": level}})
    objects = render(VALUE_SETS[name], namespace, release="1" * 53)
    assert len({(each["kind"], each["metadata"]["name"]) for each in objects}) == len(objects)
    for each in objects:
        try_out(api_server, each)
    for deployment in of_kind("Deployment", objects).values():
        spec = deployment["spec"]["template"]["spec"]
        if account := spec.get("serviceAccountName"):
            assert account in of_kind("ServiceAccount", objects)
        metadata = {"name": "pod", "namespace": namespace}
        try_out(api_server, {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        (hub() | {"rayCluster": {"name": "demo"}}, "either a hub or one cluster's"),
        (hub() | {"reportTo": {"address": "hub:7464"}}, "either a hub or one cluster's"),
        (hub() | {"policy": {"optimize_for": "cost"}}, "goes in hub.policy"),
        (hub(replicas=2), "replicas"),
        (hub(extraHosts=["https://hub.example.com"]), "extraHosts"),
        (hub() | {"ui": {"ingress": INGRESS}}, "networkPolicy.uiClients"),
        (VALUE_SETS["all off"] | {"ui": {"ingress": {"enabled": True}}}, "ui.ingress.host"),
        (hub() | {"ui": {"ingress": {"host": "https://ray.example.com"}}}, "host"),
        (hub() | {"ui": {"proxy": {"token": {"existingSecret": "a"}}}}, "needs ui.proxy.secret"),
        (LEAST | {"ui": {"ingress": INGRESS}}, "only beside a hub"),
        (LEAST | {"reportTo": {"address": "hub"}}, "address"),
        (LEAST | {"reportTo": REPORTING["reportTo"] | {"plaintext": True}}, "not both"),
        (REPORTING | {"rayCluster": {"name": "a", "namespace": "b"}}, "only for its own namespace"),
    ],
)
def test_bad_values_are_refused_by_name(values, complaint):
    done = helm("template", CHART, values=values)
    assert done.returncode != 0
    assert complaint in done.stderr


@pytest.mark.parametrize(
    ("release", "served", "chosen"),
    [
        ("1.36.0", None, "v1"),
        ("1.35.2-gke.100", None, "v1beta1"),
        ("1.33.0", None, "v1alpha1"),
        ("1.31.0", None, None),
        ("1.36.0", ["v1beta1", "v1"], "v1"),
        ("1.34.0", ["v1alpha1"], "v1alpha1"),
        ("1.34.0", [], None),
    ],
)
def test_policy_has_the_newest_version_that_the_server_has(release, served, chosen):
    """Argo CD passes the server's kinds in the same way."""
    flags = [f"--kube-version={release}"]
    if served is not None:
        kinds = [f"{ADMISSION}/{each}/MutatingAdmissionPolicy" for each in served]
        flags += [f"--api-versions={each}" for each in ("apps/v1/Deployment", *kinds)]
    done = helm("template", CHART, *flags, values=HUB)
    if chosen:
        objects = filter(None, yaml.safe_load_all(succeeded(done)))
        versions = [each["apiVersion"] for each in objects if "Admission" in each["kind"]]
        assert versions == [f"{ADMISSION}/{chosen}"] * 4
    else:
        assert "has no MutatingAdmissionPolicy" in done.stderr
        succeeded(helm("template", CHART, *flags, values=hub()))


def test_only_the_telemetry_pod_knows_of_the_hub_and_the_hub_admits_it_and_head_pods():
    pods = {
        name: each["spec"]["template"]
        for name, each in of_kind("Deployment", render(REPORTING)).items()
    }
    knowing = [name for name, pod in pods.items() if "hub" in json.dumps(pod).lower()]
    assert knowing == ["heliostat-telemetry"]

    (policy,) = of_kind("NetworkPolicy", render(hub() | {"ui": {"enabled": False}})).values()
    callers, scrapers = policy["spec"]["ingress"]
    assert (callers["ports"], scrapers["ports"]) == ([{"port": 7464}], [{"port": 7465}])
    pods |= {
        role: {"metadata": {"labels": {"ray.io/node-type": role}}} for role in ("head", "worker")
    }
    assert [
        name
        for name, pod in pods.items()
        for peer in callers["from"]
        if peer["namespaceSelector"] == {}
        and peer["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    ] == ["heliostat-telemetry", "head"]


def test_web_page_gets_only_the_secrets_and_the_callers_that_it_needs():
    def mounted(objects):
        spec = of_kind("Deployment", objects)["heliostat-ui"]["spec"]["template"]["spec"]
        assert not spec["automountServiceAccountToken"]
        sources = [each["secret"] for each in spec["volumes"]]
        return {f"{x['secretName']}/{item['key']}" for x in sources for item in x["items"]}

    usual, behind_a_proxy = render(hub()), render(VALUE_SETS["all on"])
    always = {"heliostat-cookie-key/key", "heliostat-tls/ca.crt"}
    assert mounted(usual) == always
    assert mounted(behind_a_proxy) == always | {"sso/secret", "123/456"}
    policies = {name: each["spec"] for name, each in of_kind("NetworkPolicy", usual).items()}
    assert "ingress" not in policies["heliostat-ui"]
    page = {"podSelector": policies["heliostat-ui"]["podSelector"]}
    assert page in policies["heliostat-hub"]["ingress"][0]["from"]
    opened = of_kind("NetworkPolicy", behind_a_proxy)["heliostat-ui"]["spec"]["ingress"]
    assert opened == [{"from": CONTROLLER, "ports": [{"port": 7470}]}]
    (ingress,) = of_kind("Ingress", behind_a_proxy).values()
    assert ingress["spec"]["tls"] == [{"hosts": ["ray.example.com"], "secretName": "c"}]
    assert "heliostat-ui" not in json.dumps(render(LEAST))


async def test_web_page_reads_the_hub_and_a_new_pod_keeps_readers_signed_in(
    api_server, namespace, tmp_path
):
    secret = {"metadata": {"name": "sso"}, "stringData": {"secret": "s" * 32}}
    api_server.request("POST", core_path(namespace, "secrets"), secret)
    values = {"ui": {"ingress": INGRESS, "proxy": PROXY}, "networkPolicy": {"enabled": False}}
    assert "https://ray.example.com/" in install(api_server, namespace, hub() | values)
    await asyncio.to_thread(run_jobs, api_server, namespace, tmp_path)
    token = stored_secrets(api_server, namespace)["read-token"]["token"].decode()

    async with contextlib.AsyncExitStack() as stack:
        pods = LocalPods(api_server, namespace, tmp_path, stack)
        started = [await pods.start("ui"), await pods.start("ui", 1), await pods.start("hub")]
        for pod in started:
            await eventually(pod.passes_probes, "the probes", 60)
        first, second = (f"http://{pod.listening[7470]}" for pod in started[:2])
        http = httpx2.AsyncClient(trust_env=False, headers={"Host": "ray.example.com"})
        await stack.enter_async_context(http)
        assert (await http.get(first)).status_code == 303
        assert (await http.get(first, auth=("ada", "s" * 32))).status_code == 200
        assert (await http.post(f"{first}/sign-in", data={"token": token})).status_code == 303
        assert (await http.get(second)).status_code == 200


def test_example_cluster_has_the_hubs_address_and_a_token_for_it():
    cluster = yaml.safe_load((EXAMPLES / "hub-raycluster.yaml").read_text())
    cluster["metadata"] |= {"namespace": "team", "uid": "1"}
    assert token_holders(head_pod(cluster)) == [("autoscaler", TOKEN_FOLDER)]
    address = cluster["spec"]["autoscalerOptions"]["env"][0]["value"]
    assert address in json.dumps(of_kind("MutatingAdmissionPolicy", render(HUB, "heliostat")))


def test_prometheus_gets_the_hubs_alerts_and_the_read_token():
    monitoring = {"podMonitor": {"enabled": True}, "prometheusRule": {"enabled": True}}
    objects = render(hub() | {"metrics": monitoring})
    (rule,), (monitor,) = (of_kind(x, objects).values() for x in ("PrometheusRule", "PodMonitor"))
    deployment = of_kind("Deployment", objects)["heliostat-hub"]
    assert rule["spec"] == yaml.safe_load((CHART / "files/hub-alerts.yaml").read_text())
    assert monitor["spec"]["selector"] == deployment["spec"]["selector"]
    credentials = {"name": "heliostat-read-token", "key": "token"}
    assert monitor["spec"]["podMetricsEndpoints"] == [
        {"port": "metrics", "authorization": {"credentials": credentials}}
    ]


def test_claim_and_ca_outlast_the_release(api_server, namespace, tmp_path):
    def claims():
        listed = api_server.request("GET", core_path(namespace, "persistentvolumeclaims"))["items"]
        return [
            (each["metadata"]["uid"], "deletionTimestamp" in each["metadata"]) for each in listed
        ]

    def certificates():
        run_jobs(api_server, namespace, tmp_path)
        files = stored_secrets(api_server, namespace)["tls"]
        return [x509.load_pem_x509_certificate(files[name]) for name in ("ca.crt", "tls.crt")]

    assert "status --all-clusters" in install(api_server, namespace, hub())
    (claim,), (first_ca, _) = claims(), certificates()
    command = [program("helm"), "uninstall", "heliostat", *reaching(api_server, namespace)]
    subprocess.run(command, check=True)
    assert list(stored_secrets(api_server, namespace)) == ["ca"]

    install(api_server, namespace, hub(extraHosts=["hub.example.com"]))
    _, certificate = certificates()
    certificate.verify_directly_issued_by(first_ca)
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    wanted = {"hub.example.com", f"heliostat-hub.{namespace}.svc"}
    assert wanted <= set(names.get_values_for_type(x509.DNSName))
    assert claims() == [claim]


def test_hubs_account_may_only_review_tokens(api_server, namespace):
    def rules(account):
        path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
        asked, token = {"spec": {"namespace": namespace}}, api_server.token(namespace, account)
        return api_server.request("POST", path, asked, token=token)["status"]["resourceRules"]

    install(api_server, namespace, hub())
    api_server.ensure(core_path(namespace, "serviceaccounts"), {"metadata": {"name": "anyone"}})
    extra = wait_until(
        lambda: [each for each in rules("heliostat-hub") if each not in rules("anyone")], "its Role"
    )
    assert [(each["verbs"], each["resources"]) for each in extra] == [
        (["create"], ["tokenreviews"])
    ]


async def test_release_reports_to_a_hub_whose_settings_change_without_a_restart(
    api_server, namespace, tmp_path
):
    team = api_server.new_namespace()
    cluster = yaml.safe_load((EXAMPLES / "chart-raycluster.yaml").read_text())
    api_server.request("POST", cluster_path(team), cluster)
    readers = {"readers": [{"name": "others", "token": "o" * 32, "namespaces": ["other"]}]}
    secret = {"metadata": {"name": "readers"}, "stringData": {"readers.yaml": json.dumps(readers)}}
    api_server.request("POST", core_path(namespace, "secrets"), secret)
    own = {"readers": {"existingSecret": "readers"}, "args": ["--report-interval=1"]}

    async with contextlib.AsyncExitStack() as stack:
        install(api_server, namespace, hub(**own, policy=None, budgets=None))
        await asyncio.to_thread(run_jobs, api_server, namespace, tmp_path)
        secrets = stored_secrets(api_server, namespace)
        pod = await LocalPods(api_server, namespace, tmp_path, stack).start("hub")
        await eventually(pod.passes_probes, "the hub's probes", 60)

        gcs = await stack.enter_async_context(stand_in_gcs())
        del gcs.state.node_states[1:]
        ca = base64.b64encode(secrets["tls"]["ca.crt"]).decode()
        values = {
            "gcs": {"address": gcs.address},
            "reportTo": {"address": pod.peer.address, "ca": ca},
        }
        install(api_server, team, EXAMPLE | values)
        await asyncio.to_thread(run_jobs, api_server, team, tmp_path)
        pods = LocalPods(api_server, team, tmp_path, stack)
        for service in ("state", "instances", "telemetry"):
            await pods.start(service)
        autoscaler = await pods.start("autoscaler")

        async def listing(**env):
            run = functools.partial(heliostat, "status", "--all-clusters", env=pod.env | env)
            done = await asyncio.to_thread(run)
            assert not done.stderr, done.stderr
            return done.stdout

        async def is_listed():
            return team in await listing()

        await eventually(autoscaler.passes_probes, "the autoscaler's probes", 60)
        await eventually(is_listed, "the cluster at the hub", 60)
        (tmp_path / "reader").write_text("o" * 32)
        assert team not in await listing(HELIOSTAT_HUB_TOKEN_FILE=str(tmp_path / "reader"))

        install(api_server, namespace, hub(**own))
        pod.refresh_mounts()
        http = await stack.enter_async_context(httpx2.AsyncClient(trust_env=False))
        url = f"http://{pod.listening[7465]}/metrics"
        bearer = {"Authorization": f"Bearer {secrets['read-token']['token'].decode()}"}

        async def has_budget():
            return 'team="speech"' in (await http.get(url, headers=bearer)).text

        async def has_defaults():
            return "H100" in str((await autoscaler.status()).settings)

        assert (await http.get(url)).status_code == 401
        await eventually(has_budget, "the new budgets", 60)
        await eventually(has_defaults, "the new defaults at the cluster", 60)
