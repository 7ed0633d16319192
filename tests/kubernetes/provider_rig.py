"""One RayCluster with an operator stand-in, and providers that have only the default Role."""

import contextlib
import threading
from dataclasses import replace

from heliostat.kubernetes.client import connect
from heliostat.model.resources import UNIT
from heliostat.model.spec import NodeType
from heliostat.providers import traits_of
from heliostat_instances.providers.kuberay.provider import KubeRayProvider
from tests.kubernetes.api_server import cluster_path
from tests.kubernetes.kubelets import MarkingKubelet, write_status
from tests.kubernetes.manifests import group, ray_cluster
from tests.kubernetes.operator import Operator
from tests.providers.contract import LARGE, SMALL, Harness
from tests.support.waiting import wait_until

NAME = "ray"
SLICE = NodeType("slice", {"TPU": 4 * UNIT}, max_workers=6, hosts_per_replica=2)


class KubeRayHarness(Harness):
    spec = replace(
        Harness.spec,
        provider_type="kuberay",
        traits=traits_of("kuberay"),
        node_types={**Harness.spec.node_types, "slice": SLICE},
    )

    def __init__(self, api, namespace, folder, monkeypatch, kubelet=None, **operator_options):
        self.api, self.namespace = api, namespace
        self.path = cluster_path(namespace, NAME)
        self.role = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}/roles/{NAME}"
        self.create()
        token = api.default_role_account(namespace, NAME)
        for name, value in api.in_cluster_env(folder, namespace, token).items():
            monkeypatch.setenv(name, value)
        self.token_file = folder / "token"
        self.kubelet = kubelet or MarkingKubelet()
        self.operator = Operator(api, namespace, self.kubelet, **operator_options)

    def __enter__(self):
        self.operator.__enter__()
        wait_until(self.operator.pods, "the head pod")
        wait_until(self.may_read, "the Role to be in force")
        return self

    def __exit__(self, *_):
        self.operator.__exit__()

    def create(self):
        groups = [group(SMALL, maxReplicas=4), group(LARGE, 2, maxReplicas=4)]
        groups.append(group("slice", maxReplicas=3, numOfHosts=2))
        self.api.request("POST", cluster_path(self.namespace), ray_cluster(NAME, *groups))

    async def connect(self, poll_s=0):
        return KubeRayProvider(connect(), self.namespace, NAME, poll_s=poll_s)

    async def crash(self, instance_id):
        # The operator would replace the pod within moments, so it rests until the pod is named.
        self.operator.pause()
        pod = wait_until(lambda: self.running(instance_id), "the pod to run")
        write_status(self.api, pod, {"phase": "Failed", "reason": "Evicted"})

        def resume():
            wait_until(lambda: instance_id in self.doomed(SMALL), "the pod to be named")
            self.operator.resume()

        threading.Thread(target=resume, daemon=True).start()

    @contextlib.contextmanager
    def broken_listing(self):
        rules = self.api.request("GET", self.role)["rules"]
        self.api.request("PATCH", self.role, {"rules": []})
        wait_until(lambda: not self.may_read(), "the Role to be withdrawn")
        yield
        self.api.request("PATCH", self.role, {"rules": rules})
        wait_until(self.may_read, "the Role to be restored")

    def may_read(self, verb="list"):
        attributes = {"namespace": self.namespace, "verb": verb, "resource": "pods"}
        user = f"system:serviceaccount:{self.namespace}:{NAME}"
        review = {"spec": {"user": user, "resourceAttributes": attributes}}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return self.api.request("POST", path, review)["status"]["allowed"]

    def running(self, name):
        pod = self.operator.pods().get(name)
        return pod if pod and pod["status"]["phase"] == "Running" else None

    def groups(self):
        listed = self.api.request("GET", self.path)["spec"]["workerGroupSpecs"]
        return {each["groupName"]: each for each in listed}

    def doomed(self, name):
        return self.groups()[name].get("scaleStrategy", {}).get("workersToDelete", [])

    def edit(self, change, manager="someone"):
        """`change` alters the list of worker groups in place."""
        groups = list(self.groups().values())
        change(groups)
        path = f"{self.path}?fieldManager={manager}"
        self.api.request("PATCH", path, {"spec": {"workerGroupSpecs": groups}})
