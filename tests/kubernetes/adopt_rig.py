"""A running RayCluster on a real API server, on which a test runs `adopt` and `unadopt`."""

import contextlib
import sys
from typing import NamedTuple

import pytest

from heliostat_cli import main
from tests.kubernetes.api_server import cluster_path, core_path
from tests.kubernetes.manifests import IMAGE as RAY
from tests.kubernetes.manifests import group, ray_cluster
from tests.kubernetes.pods import head_pod, worker_pod
from tests.support.waiting import wait_until

HELIOSTAT, NEWER = "registry.test/heliostat:1", "registry.test/heliostat:2"
OWN_RAY = "registry.test/slim-ray:3"
# For steps that are meant to run out of time.
BRIEFLY = ("--timeout", "2s")


class Done(NamedTuple):
    status: int
    text: str


class Rig:
    def __init__(self, server, namespace, kubelet, monkeypatch, capsys):
        self.server, self.namespace, self.kubelet = server, namespace, kubelet
        self.path = cluster_path(namespace, "demo")
        self._monkeypatch, self._capsys = monkeypatch, capsys

    def create(self, edit=lambda manifest: None, edit_pod=lambda pod: None, **options):
        """`options` go in `autoscalerOptions`."""
        manifest = ray_cluster("demo", group("cpu", maxReplicas=2))
        manifest["spec"]["autoscalerOptions"] |= options
        edit(manifest)
        pod = head_pod(self.server.request("POST", cluster_path(self.namespace), manifest))
        pod["spec"] |= {"nodeName": "node-1", "terminationGracePeriodSeconds": 1}
        edit_pod(pod)
        self.head_path = self.add_pod(pod)
        if not self.kubelet.is_stalled:
            wait_until(lambda: self.head()["status"].get("containerStatuses"), "the head to run")

    def add_worker(self, name="cpu", image=RAY):
        pod = worker_pod(self.resource(), group(name), {})
        pod["spec"]["containers"][0]["image"] = image
        return self.add_pod(pod)

    def add_pod(self, pod):
        path = core_path(self.namespace, "pods")
        return f"{path}/{self.server.request('POST', path, pod)['metadata']['name']}"

    def resource(self):
        return self.server.request("GET", self.path)

    def head(self):
        return self.server.request("GET", self.head_path)

    def patch(self, **spec):
        self.server.request("PATCH", self.path, {"spec": spec})

    def images(self):
        """In the RayCluster, and in the head pod."""
        options = self.resource()["spec"].get("autoscalerOptions", {})
        return options.get("image"), self.head()["spec"]["containers"][1]["image"]

    def state(self):
        """All that a command which fails, or is reversed, must leave as it was."""
        resource = self.resource()
        pods = self.server.request("GET", core_path(self.namespace, "pods"))["items"]
        specs = {each["metadata"]["uid"]: each["spec"] for each in pods}
        return resource["spec"], resource["metadata"].get("annotations", {}), specs

    def adopt(self, image=HELIOSTAT, *flags):
        return self.command("adopt", "--image", image, *flags)

    def command(self, verb, *flags):
        self._monkeypatch.setattr(
            sys, "argv", ["heliostat", verb, f"{self.namespace}/demo", *flags]
        )
        with pytest.raises(SystemExit) as ending:
            main.main()
        return Done(ending.value.code or 0, "".join(self._capsys.readouterr()))

    def unadopt(self, *flags):
        return self.command("unadopt", *flags)

    @contextlib.contextmanager
    def unchanged(self):
        before, starts = self.state(), list(self.kubelet.starts)
        yield
        assert (self.state(), self.kubelet.starts) == (before, starts)
