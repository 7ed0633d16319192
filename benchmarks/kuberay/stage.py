"""A real API server with one RayCluster, and the log of what its autoscaler asks of it."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from benchmarks.rig.gcs import NODE_CPUS, NODE_MEMORY_BYTES, SimulatedGcs, serving
from benchmarks.rig.programs import free_ports
from benchmarks.rig.waiting import pause
from heliostat.errors import UnavailableError
from tests.kubernetes import manifests
from tests.kubernetes.api_server import ApiServer, cluster_path
from tests.kubernetes.kubelets import MarkingKubelet
from tests.kubernetes.operator import Operator
from tests.kubernetes.pods import HEAD_GROUP

NAME, NAMESPACE, GROUP = "bench", "default", "workers"
JOINING_TOGETHER = 50
_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}],
}


@dataclass(frozen=True)
class Request:
    verb: str
    answered_s: float
    """On the wall clock."""


class Stage:
    def __init__(self, api: ApiServer, gcs: SimulatedGcs, folder: Path, nodes: int) -> None:
        self.api, self.gcs, self.folder = api, gcs, folder
        self._kubelet = MarkingKubelet()
        self._operator = Operator(api, NAMESPACE, self._kubelet)
        # The maximum leaves room, so that a launch too many would show.
        group = manifests.group(GROUP, maxReplicas=2 * nodes, template=_template())
        api.request(
            "POST", cluster_path(NAMESPACE), manifests.ray_cluster(NAME, group, gcs_port=gcs.port)
        )
        self._operator.reconcile()
        (self.head_pod,) = self._operator.pods().values()
        self._kubelet.sync(api, [self.head_pod])
        gcs.add_head(self.head_pod["metadata"]["name"], HEAD_GROUP)
        self.in_cluster = api.in_cluster_env(
            folder / "account", NAMESPACE, api.token(NAMESPACE, NAME)
        )

    def replicas(self) -> int:
        spec = self.api.request("GET", cluster_path(NAMESPACE, NAME))["spec"]
        return int(spec["workerGroupSpecs"][0]["replicas"])

    def fill(self) -> None:
        """Create the pods that are asked for, then let them run and join."""
        self._operator.reconcile()
        pods = list(self._operator.pods(GROUP).values())
        for first in range(0, len(pods), JOINING_TOGETHER):
            batch = pods[first : first + JOINING_TOGETHER]
            self._kubelet.sync(self.api, batch)
            self.gcs.join(GROUP, (pod["metadata"]["name"] for pod in batch))
            pause(0)

    def mean_pod_bytes(self) -> float:
        pods = self._operator.pods(GROUP).values()
        return sum(len(json.dumps(pod, separators=(",", ":"))) for pod in pods) / len(pods)

    def requests(self, since_s: float) -> list[Request]:
        """Those of the autoscaler's account, from the API server's audit log."""
        *lines, _unfinished = (self.folder / "audit.log").read_text().split("\n")
        # A watch is logged as it starts and as it ends.
        entries = {entry["auditID"]: entry for entry in map(json.loads, reversed(lines))}
        return [
            Request(entry["verb"], _seconds(entry["stageTimestamp"]))
            for entry in reversed(entries.values())
            if _seconds(entry["requestReceivedTimestamp"]) >= since_s
        ]


@contextlib.contextmanager
def staged(crd: Path, nodes: int) -> Iterator[Stage]:
    with tempfile.TemporaryDirectory(prefix="heliostat-bench-") as name:
        folder = Path(name)
        (folder / "audit.json").write_text(json.dumps(_AUDIT_POLICY))
        server = ApiServer(
            folder,
            etcd=_program("etcd"),
            kube_apiserver=_program("kube-apiserver"),
            crd=crd,
            ports=free_ports(3),
            flags=["--audit-policy-file=audit.json", "--audit-log-path=audit.log"],
        )
        with server, serving(SimulatedGcs()) as gcs:
            yield Stage(server, gcs, folder, nodes)


def _program(name: str) -> str:
    if (path := shutil.which(name)) is None:
        raise UnavailableError(f"{name} is not on PATH; conda-forge has etcd and kubernetes-server")
    return path


def _seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def _template() -> manifests.Manifest:
    """With the probes, volumes and settings that bring a pod to a usual size."""
    template = manifests.template(
        {"cpu": str(NODE_CPUS), "memory": str(NODE_MEMORY_BYTES)},
        volumes=[{"name": name, "emptyDir": {}} for name in ("shared-mem", "logs")],
    )
    check = "wget -T 2 -q -O- http://localhost:52365/api/local_raylet_healthz | grep success"
    probe = {"exec": {"command": ["bash", "-c", check]}, "initialDelaySeconds": 30}
    template["spec"]["containers"][0] |= {
        "livenessProbe": probe,
        "readinessProbe": probe,
        "ports": [{"name": "metrics", "containerPort": 8080}],
        "volumeMounts": [
            {"name": "shared-mem", "mountPath": "/dev/shm"},
            {"name": "logs", "mountPath": "/tmp/ray"},
        ],
    }
    return template
