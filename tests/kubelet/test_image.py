"""The image by itself, in pods that have no Ray beside them."""

import json

from tests.kubelet.images import HELIOSTAT_IMAGE
from tests.kubelet.node import until
from tests.kubelet.ray_cluster import container_status
from tests.kubernetes.api_server import core_path
from tests.support.programs import ROOT

COMMAND = (
    "ray kuberay-autoscaler --cluster-name no --cluster-namespace no --gcs-address 127.0.0.1:1"
)


def start(namespace, shell_flag="-c", **security):
    """Runs the sidecar's command, which must wait for the GCS and the RayCluster."""
    container = {
        "name": "autoscaler",
        "image": HELIOSTAT_IMAGE,
        "command": ["/bin/bash", shell_flag, "--", COMMAND],
        "securityContext": security,
        "volumeMounts": [{"name": "examples", "mountPath": "/examples", "readOnly": True}],
    }
    volume = {"name": "examples", "hostPath": {"path": str(ROOT / "examples")}}
    spec = {"containers": [container], "volumes": [volume], "restartPolicy": "Never"}
    pod = {"metadata": {"name": "lone"}, "spec": spec}
    namespace.api.request("POST", core_path(namespace.name, "pods"), pod)
    until(lambda: "running" in state(namespace), "the container to run")
    until(lambda: '"listening"' in namespace.logs("lone", "autoscaler"), "Heliostat to listen")
    return lambda *words, **options: namespace.exec("lone", "autoscaler", *words, **options)


def state(namespace):
    return container_status(namespace.pods()["lone"], "autoscaler").get("state", {})


def test_image_has_no_ray_and_no_root_and_can_plan(namespace):
    inside = start(namespace)
    assert inside("id", "-u").stdout == "1000\n"
    python = ("/opt/heliostat/bin/python", "-c")
    assert "No module named 'ray'" in inside(*python, "import ray", check=False).stderr
    assert "not Ray" in inside("ray", "status", check=False).stderr
    files = ("--config=/examples/cluster.yaml", "--state=/examples/state.json")
    assert json.loads(inside("heliostat", "plan", *files, "--output=json").stdout)


def test_sidecar_runs_under_a_login_shell_as_any_user_with_a_read_only_root(namespace):
    """KubeRay 1.3 uses a login shell, and OpenShift picks the user."""
    inside = start(namespace, "-lc", runAsUser=54321, runAsGroup=0, readOnlyRootFilesystem=True)
    assert inside("find", "/dev/shm", "-name", "journal.sqlite").stdout
    inside("bash", "-c", "kill -TERM 1")
    assert until(lambda: state(namespace).get("terminated"), "it to stop")["exitCode"] == 0
    assert '"stopped"' in namespace.logs("lone", "autoscaler")
