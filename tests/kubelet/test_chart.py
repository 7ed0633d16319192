"""The Helm chart, with its default mutual TLS, probes, claims and read-only root."""

import json

from tests.kubelet.every_command import run_every_command
from tests.kubelet.images import HELIOSTAT_IMAGE
from tests.kubelet.node import NODE_NAME, until
from tests.kubelet.ray_cluster import RayCluster, group, is_ready, manifest
from tests.support.programs import ROOT

CHART = ROOT / "deploy/helm/heliostat"
SERVICES = ["autoscaler", "autoscaler", "instances", "state", "telemetry"]
WAIT = ("--wait", "--timeout=6m")


def make_volumes(namespace, folder):
    """Two that root owns, as new disks are, for the chart's claims."""
    here = {"key": "metadata.name", "operator": "In", "values": [NODE_NAME]}
    for number in range(2):
        (path := folder / f"disk-{number}").mkdir()
        volume = {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Gi"},
            "local": {"path": str(path)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchFields": [here]}]}},
        }
        named = {"metadata": {"name": f"{namespace.name}-{number}"}, "spec": volume}
        namespace.api.request("POST", "/api/v1/persistentvolumes", named)


def service_pods(namespace):
    """The service of each pod, once the old pods have gone and the new ones are ready."""

    def settled():
        component = "app.kubernetes.io/component"
        pods = namespace.pods().items()
        pods = {n: p for n, p in pods if p["metadata"]["labels"].get(component) in SERVICES}
        services = {name: pod["metadata"]["labels"][component] for name, pod in pods.items()}
        is_whole = sorted(services.values()) == SERVICES and all(map(is_ready, pods.values()))
        return is_whole and services

    return until(settled, "the chart's five pods")


def ask(namespace, *words, pod="deploy/heliostat-autoscaler", service="autoscaler"):
    done = namespace.exec(pod, service, "heliostat", *words, check=False)
    return " ".join((done.stdout + done.stderr).split())


def wait_for_status(namespace, *parts):
    def has_all():
        status = ask(namespace, "status")
        return all(part in status for part in ("is healthy", *parts))

    until(has_all, f"a healthy status with {parts}", poll_s=3)


def secrets(namespace):
    listed = namespace.kubectl("get", "secrets", "-l", "app.kubernetes.io/name=heliostat", "-ojson")
    return {each["metadata"]["name"]: each["data"] for each in json.loads(listed)["items"]}


def test_chart_scales_and_keeps_work_and_history_through_an_upgrade_and_a_rollback(
    namespace, tmp_path
):
    make_volumes(namespace, tmp_path)
    spec = manifest(group("small"), name="demo")
    spec["spec"]["autoscalerOptions"] |= {
        "env": [{"name": "HELIOSTAT_SIDECAR", "value": "idle"}],
        "resources": {"limits": {"cpu": "50m", "memory": "64Mi"}},
    }
    cluster = RayCluster.start(namespace, spec)
    repository, tag = HELIOSTAT_IMAGE.split(":")
    release = ["heliostat", CHART, f"--values={ROOT}/examples/kuberay/chart-values.yaml", *WAIT]
    release += [f"--set=image.repository={repository},image.tag={tag}"]
    namespace.helm("install", *release)
    driver = cluster.driver("""
        actors = []
        for signal in ("upgraded", "rolled-back"):
            actors.append(Resident.options(num_cpus=1).remote())
            report(ray.get([actor.pod.remote() for actor in actors]))
            wait_for(signal)
        report(ray.get([actor.pod.remote() for actor in actors]))
    """)
    (first,) = driver.next_report()
    wait_for_status(namespace, "0.10")
    installed, credentials = service_pods(namespace), secrets(namespace)
    assert len(credentials) == 5
    for pod, service in installed.items():
        refusal = namespace.exec(pod, service, "touch", "/var/tmp/file", check=False).stderr
        assert "Read-only file system" in refusal
        assert first in ask(namespace, "snapshot", pod=pod, service=service)
    for service, pod in {service: pod for pod, service in installed.items()}.items():
        run_every_command(namespace, pod, service)
    idle = namespace.exec(cluster.head, "autoscaler", "heliostat", "status", check=False)
    assert "this sidecar is idle" in idle.stderr
    assert "small" in ask(namespace, "cost")
    assert "small" in ask(namespace, "check")
    in_the_clear = ("env", "-u", "HELIOSTAT_TLS_CERT", "-u", "HELIOSTAT_TLS_KEY", "-u")
    in_the_clear += ("HELIOSTAT_TLS_CA", "heliostat", "status")
    done = namespace.exec("deploy/heliostat-autoscaler", "autoscaler", *in_the_clear, check=False)
    assert done.returncode
    assert "TLS" in done.stderr

    namespace.helm("upgrade", *release, "--set=podLabels.revision=second,policy.prices.small=7")
    upgraded = service_pods(namespace)
    assert not upgraded.keys() & installed.keys()
    driver.signal("upgraded")
    pods = driver.next_report()
    assert (pods[0], sorted(pods)) == (first, sorted(cluster.pods("small")))
    wait_for_status(namespace, "7.00")

    namespace.helm("rollback", "heliostat", "1", *WAIT)
    assert not service_pods(namespace).keys() & upgraded.keys()
    wait_for_status(namespace, "0.10")
    assert (secrets(namespace), namespace.operator.deletions) == (credentials, [])
    assert ask(namespace, "why", "--since=1h").count("launch 1 x small") == 2
    driver.signal("rolled-back")
    assert driver.next_report() == pods
    cluster.wait_for_no_pods("small")
    statuses = (pod["status"]["containerStatuses"] for pod in namespace.pods().values())
    assert not any(each["restartCount"] for listed in statuses for each in listed)
