"""A RayCluster with real Ray and Heliostat in it, as its user and as Ray see it."""

import contextlib
import json
import secrets
import subprocess

import grpc
from ray.core.generated import autoscaler_pb2 as ray_pb
from ray.core.generated.autoscaler_pb2_grpc import AutoscalerStateServiceStub

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.api.autoscaler.v1.autoscaler_pb2_grpc import AutoscalerServiceStub
from tests.e2e.cluster import _call
from tests.e2e.processes import HELIOSTAT
from tests.kubernetes.api_server import ApiError, cluster_path
from tests.kubernetes.manifests import ray_cluster
from tests.kubernetes.operator import Operator
from tests.kubernetes.pods import AUTOSCALER_COMMAND
from tests.kubernetes.ray_kubelet import RayKubelet
from tests.support.ports import free_address, free_port
from tests.support.waiting import wait_until

NAME = "shop"
IDLE_TIMEOUT_S = 1


def live_nodes(gcs_address, token):
    request = ray_pb.GetClusterStatusRequest()
    reply = _call(gcs_address, token, AutoscalerStateServiceStub, "GetClusterStatus", request)
    nodes = reply.cluster_resource_state.node_states
    return {node.instance_id: node for node in nodes if node.status != ray_pb.DEAD}


class LiveCluster:
    def __init__(self, api, namespace, folder, groups, gcs_port=None, proxy=None, kubelet=None):
        """With `proxy`, Heliostat calls that address in place of the GCS."""
        self.kubelet = (kubelet or RayKubelet)(folder)
        self.operator = Operator(api, namespace, self.kubelet, before_delete=self._note_if_alive)
        self.deleted_alive = []
        """Pods that were deleted while Ray had a live node on them."""
        self._api, self._path = api, cluster_path(namespace, NAME)
        self._address, self._token = free_address(), secrets.token_hex(16)
        gcs_port, metrics_port = str(gcs_port or free_port()), str(free_port())
        manifest = ray_cluster(NAME, *groups, gcs_port=gcs_port, idle_timeout_s=IDLE_TIMEOUT_S)
        manifest["spec"]["autoscalerOptions"]["env"] = [
            {"name": "HELIOSTAT_LISTEN", "value": self._address},
            {"name": "HELIOSTAT_TOKEN", "value": self._token},
            {"name": "AUTOSCALER_METRIC_PORT", "value": metrics_port},
        ]
        if proxy:
            command = f"{AUTOSCALER_COMMAND} --gcs-address {proxy}"
            manifest["spec"]["autoscalerOptions"]["args"] = [command]
        api.request("POST", cluster_path(namespace), manifest)

    @contextlib.contextmanager
    def running(self):
        """Runs the operator, and waits for the head pod and a healthy Heliostat."""
        with self.operator:
            try:
                wait_until(lambda: self.kubelet.head, "the head pod to run")
                self.wait_for_status(lambda _: True, "Heliostat to be healthy")
            finally:
                print(self.kubelet.sidecar_log.read_text())
            yield self

    @contextlib.contextmanager
    def checked(self):
        """Fails the test if the sidecar restarts or a pod with a live node is deleted."""
        self.operator.deletions.clear()
        self.deleted_alive.clear()
        with self.kubelet.sidecar_log.open() as log:
            log.read()
            yield self
            # pytest shows this if the test has failed.
            print(written := log.read(), self.operator.deletions, self.groups())
        self.set_policy()
        self.set_version("v2")
        self.operator.resume()
        assert "sidecar_restarting" not in written
        assert "HTTP Request" not in written
        assert not self.deleted_alive

    def groups(self):
        """By name, in the spec's order."""
        listed = self._api.request("GET", self._path)["spec"]["workerGroupSpecs"]
        return {group["groupName"]: group for group in listed}

    def edit(self, change):
        """Read, let `change` alter the list of groups, and write, as `kubectl edit` does."""
        while True:
            manifest = self._api.request("GET", self._path)
            change(manifest["spec"]["workerGroupSpecs"])
            try:
                return self._api.request("PUT", self._path, manifest)
            except ApiError as error:
                if error.code != 409:
                    raise

    def set_fields(self, name, **fields):
        self.edit(lambda groups: next(g for g in groups if g["groupName"] == name).update(fields))

    def set_policy(self, **policy):
        annotations = {"heliostat/policy": json.dumps(policy) if policy else None}
        self._api.request("PATCH", self._path, {"metadata": {"annotations": annotations}})

    def set_version(self, version):
        """`autoscalerOptions.version`, which decides the restart policy of new pods."""
        self._api.request(
            "PATCH", self._path, {"spec": {"autoscalerOptions": {"version": version}}}
        )

    def wait_for_pods(self, name, *pods):
        """Until the group has only these, asks for no more, and lists none for deletion."""

        def settled():
            group = self.groups()[name]
            return (
                self.operator.pods(name).keys() == set(pods)
                and group["replicas"] * group["numOfHosts"] <= len(pods)
                and not group.get("scaleStrategy", {}).get("workersToDelete")
            )

        wait_until(settled, f"{name} to settle with the pods {pods}")

    def wait_for_status(self, test, what):
        def passes():
            request = autoscaler_pb2.GetStatusRequest()
            with contextlib.suppress(grpc.RpcError):
                call = AutoscalerServiceStub, "GetStatus", request
                now = _call(self._address, self._token, *call).status
                return now.healthy and test(now) and now
            return False

        return wait_until(passes, what)

    def status_command(self):
        """What `heliostat status` prints, with its lines joined."""
        command = [HELIOSTAT, "status", "--address", self._address]
        env = {"COLUMNS": "400", "HELIOSTAT_TOKEN": self._token}
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
        return " ".join((done.stdout + done.stderr).split())

    def live_nodes(self):
        """By pod name."""
        return live_nodes(self.kubelet.head.address, self.kubelet.head.token)

    def _note_if_alive(self, deletion):
        if deletion.name in self.live_nodes():
            self.deleted_alive.append(deletion)
