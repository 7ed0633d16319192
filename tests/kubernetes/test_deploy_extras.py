"""The optional Role, the PodMonitor, the PrometheusRule and Argo CD's settings."""

import contextlib
import json
import re
import subprocess
import urllib.request

import pytest
import yaml

from heliostat.model.provider import GroupChange
from tests.kubernetes.api_server import core_path
from tests.kubernetes.test_chart import EXAMPLE, LEAST, install, of_kind, reaching, render
from tests.providers.contract import change, populate, workers
from tests.support.ports import free_address
from tests.support.programs import ROOT, program
from tests.support.waiting import wait_until

EXTRAS = ROOT / "deploy" / "kuberay"
READS = {("list", "events"), ("list", "workloads")}
EVENT_WRITES = {("create", "events")}
DELETE = {("delete", "pods")}
NEVER = {("delete", "events"), ("patch", "workloads"), ("patch", "events")}
NEVER |= {("create", "pods"), ("list", "secrets")}


def extra(name):
    return yaml.safe_load((EXTRAS / name).read_text())


def permissions(api_server, namespace, account):
    def is_allowed(verb, resource):
        api_group = "kueue.x-k8s.io" if resource == "workloads" else ""
        asked = {"namespace": namespace, "verb": verb, "group": api_group, "resource": resource}
        spec = {"user": f"system:serviceaccount:{account}", "resourceAttributes": asked}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return api_server.request("POST", path, {"spec": spec})["status"]["allowed"]

    return {each for each in READS | EVENT_WRITES | DELETE | NEVER if is_allowed(*each)}


def test_role_is_given_in_both_ways_that_its_file_describes(api_server, namespace):
    file = EXTRAS / "optional-role.yaml"
    commands = re.findall(r"^#   kubectl (.*)", file.read_text(), re.M)
    for command in commands:
        words = command.replace("NAMESPACE", namespace).replace("CLUSTER", "demo").split()
        kubectl = [program("kubectl"), *reaching(api_server, namespace), *words]
        subprocess.run(kubectl, cwd=ROOT, check=True, timeout=60)
    for account in ("heliostat", "demo"):
        wait_until(
            lambda name=f"{namespace}:{account}": (
                permissions(api_server, namespace, name) == READS | EVENT_WRITES | DELETE
            ),
            f"{account} to have the Role",
        )
    assert not permissions(api_server, namespace, f"{namespace}:default")
    assert not permissions(api_server, namespace, "default:heliostat")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, READS | EVENT_WRITES | DELETE),
        ({"mode": "shadow"}, READS),
        ({"rbac": {"deletePods": False}}, READS | EVENT_WRITES),
        ({"rbac": {"eventsAndQueues": False}}, DELETE),
    ],
    ids=["default", "shadow", "no-deletes", "no-queues"],
)
def test_chart_has_the_same_permissions(api_server, namespace, values, expected):
    install(api_server, namespace, LEAST | values)
    account = f"{namespace}:heliostat-instances"
    assert wait_until(lambda: permissions(api_server, namespace, account), "the Role") == expected
    assert not permissions(api_server, namespace, f"{namespace}:heliostat-autoscaler")


def test_both_prometheus_rules_are_the_alerts_that_are_tested():
    alerts = yaml.safe_load((ROOT / "deploy" / "monitoring" / "alerts.yaml").read_text())
    values = LEAST | {"metrics": {"prometheusRule": {"enabled": True, "labels": {"release": "p"}}}}
    (rule,) = of_kind("PrometheusRule", render(values)).values()
    assert rule["spec"] == extra("prometheus-rule.yaml")["spec"] == alerts
    assert rule["metadata"]["labels"]["release"] == "p"


def test_charts_pod_monitor_finds_the_autoscalers_port_and_sends_the_read_token():
    objects = render(EXAMPLE | {"metrics": {"podMonitor": {"enabled": True}}})
    (monitor,) = of_kind("PodMonitor", objects).values()
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    (pod,) = (
        template
        for each in of_kind("Deployment", objects).values()
        if monitor["spec"]["selector"]["matchLabels"].items()
        <= (template := each["spec"]["template"])["metadata"]["labels"].items()
    )
    ports = pod["spec"]["containers"][0]["ports"]
    assert {"name": endpoint["port"], "containerPort": 44217} in ports
    credentials = endpoint["authorization"]["credentials"]
    assert credentials == {"name": "heliostat-read-token", "key": "token"}
    assert not {"PodMonitor", "PrometheusRule"} & {each["kind"] for each in render(EXAMPLE)}


def scrape_config(monitor, namespace, kubeconfig):
    """The job that the Prometheus operator writes for a PodMonitor that names no port."""
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    labels = ",".join(map("=".join, monitor["spec"]["selector"]["matchLabels"].items()))
    discovery = {"role": "pod", "kubeconfig_file": str(kubeconfig)}
    discovery |= {"namespaces": {"names": [namespace]}}
    return {
        "job_name": "heliostat",
        "kubernetes_sd_configs": [discovery | {"selectors": [{"role": "pod", "label": labels}]}],
        "relabel_configs": [
            {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in each.items()}
            for each in endpoint["relabelings"]
        ],
    }


def test_prometheus_finds_one_target_for_each_sidecar(api_server, namespace, tmp_path):
    ray = {"name": "ray", "image": "ray", "ports": [{"name": "metrics", "containerPort": 8080}]}
    sidecar = {"name": "autoscaler", "image": "heliostat"}
    for name, role, ip, containers in (
        ("four", "head", "127.0.0.1", [ray, sidecar]),
        ("six", "head", "::1", [ray, sidecar]),
        ("fixed-size", "head", "127.0.0.2", [ray]),
        ("worker", "worker", "127.0.0.3", [ray, sidecar]),
    ):
        metadata = {"name": name, "labels": {"ray.io/node-type": role, "ray.io/cluster": name}}
        pod = {"metadata": metadata, "spec": {"containers": containers}}
        api_server.request("POST", core_path(namespace, "pods"), pod)
        status = {"status": {"phase": "Running", "podIP": ip}}
        api_server.request("PATCH", core_path(namespace, "pods", name, "status"), status)
    job = scrape_config(extra("pod-monitor.yaml"), namespace, api_server.kubeconfig())
    (config := tmp_path / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
    address = free_address()
    command = [program("prometheus"), f"--config.file={config}", f"--web.listen-address={address}"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def targets():
        with contextlib.suppress(OSError), opener.open(f"http://{address}/api/v1/targets") as reply:
            found = json.load(reply)["data"]
            # Once the last of the pods' containers has been seen.
            is_complete = len(found["activeTargets"]) + len(found["droppedTargets"]) >= 5
            return is_complete and found["activeTargets"]

    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        try:
            found = wait_until(targets, "Prometheus to find the pods")
        finally:
            process.kill()
    assert sorted((each["labels"]["ray_io_cluster"], each["scrapeUrl"]) for each in found) == [
        ("four", "http://127.0.0.1:44217/metrics"),
        ("six", "http://[::1]:44217/metrics"),
    ]


def as_argo_cd_compares(cluster):
    rules = extra("argocd-application.yaml")["spec"]["ignoreDifferences"]
    (rule,) = (x for x in rules if (x.get("group"), x["kind"]) == ("ray.io", "RayCluster"))
    query = " | ".join(f"del({each})" for each in rule["jqPathExpressions"])
    text = subprocess.check_output([program("jq"), query], input=json.dumps(cluster), text=True)
    return json.loads(text)["spec"]


async def test_argo_cd_ignores_what_heliostat_writes_and_nothing_else(start):
    rig, provider = await start()
    in_git = rig.api.request("GET", rig.path)
    doomed, _ = sorted(workers(await populate(rig, provider, small=2)))
    wait_until(lambda: rig.running(doomed), "the pod to run")
    await change(provider, rig.spec, small=GroupChange(1, (doomed,)))
    live = rig.api.request("PATCH", rig.path, {"spec": {"idleSuspend": True}})
    assert (rig.groups()["small"]["replicas"], rig.doomed("small")) == (1, [doomed])
    assert as_argo_cd_compares(live) == as_argo_cd_compares(in_git)

    rig.edit(lambda groups: groups[0].update(maxReplicas=9))
    assert as_argo_cd_compares(rig.api.request("GET", rig.path)) != as_argo_cd_compares(in_git)
    assert as_argo_cd_compares({"spec": {"headGroupSpec": {}}}) == {"headGroupSpec": {}}


def test_argo_cd_ignores_the_data_of_each_secret_that_the_job_fills():
    rules = extra("argocd-application.yaml")["spec"]["ignoreDifferences"]
    ignored = {each["name"] for each in rules if each.get("jsonPointers") == ["/data"]}
    assert ignored == of_kind("Secret", render(LEAST)).keys()
