"""The pods that KubeRay's operator makes of a RayCluster.

It shares no code with Heliostat's config reader, so that each checks the other.
"""

import copy
import json
import math
import re
import shlex
from fractions import Fraction

from tests.kubernetes.manifests import Manifest

CLUSTER = "ray.io/cluster"
NODE_TYPE = "ray.io/node-type"
GROUP = "ray.io/group"
REPLICA_INDEX = "ray.io/worker-group-replica-index"
REPLICA_NAME = "ray.io/worker-group-replica-name"
HOST_INDEX = "ray.io/replica-host-index"
HEAD_GROUP = "headgroup"

SHELL = ["/bin/bash", "-c", "--"]
AUTOSCALER_COMMAND = (
    "ray kuberay-autoscaler --cluster-name $(RAY_CLUSTER_NAME)"
    " --cluster-namespace $(RAY_CLUSTER_NAMESPACE)"
)

_SUFFIXES = (
    {"": Fraction(1), "m": Fraction(1, 1000)}
    | {letter: Fraction(1000**power) for power, letter in enumerate("kMGTPE", 1)}
    | {f"{letter}i": Fraction(1024**power) for power, letter in enumerate("KMGTPE", 1)}
)
_ACCELERATORS = {"google.com/tpu": "TPU", "aws.amazon.com/neuroncore": "neuron_cores"}
_GPU = re.compile(r".*gpu|nvidia\.com/mig-\d+g\.\d+gb")
_FLAGS = {"cpu": "num-cpus", "gpu": "num-gpus", "memory": "memory"}
_DEFAULT_FLAGS = {"dashboard-agent-listen-port": "52365", "metrics-export-port": "8080"}


def head_pod(cluster: Manifest) -> Manifest:
    name, spec = cluster["metadata"]["name"], cluster["spec"]
    flags: dict[str, str] = {"head": "true"}
    if spec.get("enableInTreeAutoscaling"):
        flags["no-monitor"] = "true"
    pod = _pod(cluster, spec["headGroupSpec"], "head", f"{name[:50]}-head-", "127.0.0.1", flags)
    if spec.get("enableInTreeAutoscaling"):
        ray = pod["spec"]["containers"][0]
        options = spec.get("autoscalerOptions", {})
        if version := options.get("version"):
            ray["env"] += _env(RAY_enable_autoscaler_v2=str(version == "v2").lower())
        sidecar = _sidecar(options, ray["image"])
        sidecar["env"][:0] = _auth(cluster)
        for container in (ray, sidecar):
            _mount_empty_dir(pod, container, "ray-logs", "/tmp/ray")
        pod["spec"].setdefault("serviceAccountName", name)
        pod["spec"]["containers"].append(sidecar)
    return pod


def worker_pod(cluster: Manifest, group: Manifest, labels: dict[str, str]) -> Manifest:
    name, namespace = cluster["metadata"]["name"], cluster["metadata"]["namespace"]
    head = f"{name}-head-svc.{namespace}.svc.cluster.local"
    prefix = f"{name}-{group['groupName']}".lower()[:50] + "-worker-"
    address = f"{head}:{_port(cluster)}"
    pod = _pod(cluster, group, "worker", prefix, head, {"address": address})
    pod["metadata"]["labels"] |= labels
    pod["spec"]["containers"][0]["env"] += _env(FQ_RAY_IP=head)
    waiter = _gcs_waiter(group["template"]["spec"]["containers"][0], address)
    waiter["env"] = [*waiter.get("env", []), *_auth(cluster)]
    pod["spec"].setdefault("initContainers", []).append(waiter)
    return pod


def _pod(
    cluster: Manifest, group: Manifest, kind: str, prefix: str, head: str, flags: dict[str, str]
) -> Manifest:
    owner, spec = cluster["metadata"], cluster["spec"]
    pod: Manifest = copy.deepcopy(group["template"])
    metadata = pod.setdefault("metadata", {})
    metadata.pop("name", None)
    metadata["generateName"] = prefix
    metadata["labels"] = {
        **metadata.get("labels", {}),
        **group.get("labels", {}),
        CLUSTER: owner["name"],
        NODE_TYPE: kind,
        GROUP: group.get("groupName", HEAD_GROUP),
        "ray.io/is-ray-node": "yes",
    }
    reference = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "controller": True}
    metadata["ownerReferences"] = [reference | {"name": owner["name"], "uid": owner["uid"]}]
    version = spec.get("autoscalerOptions", {}).get("version")
    if spec.get("enableInTreeAutoscaling") and version == "v2":
        pod["spec"]["restartPolicy"] = "Never"
    ray = pod["spec"]["containers"][0]
    ray["env"] = [
        *ray.get("env", []),
        *_auth(cluster),
        *_identity(RAY_CLOUD_INSTANCE_ID="metadata.name", RAY_NODE_TYPE_NAME=_label(GROUP)),
        *_env(
            RAY_ADDRESS=f"{head}:{_port(cluster)}",
            RAY_PORT=_port(cluster),
            RAY_USAGE_STATS_KUBERAY_IN_USE="1",
        ),
    ]
    resources = ray.get("resources", {})
    flags = _DEFAULT_FLAGS | _start_flags(group, resources) | flags | {"block": "true"}
    if "plasma-directory" not in flags:
        memory = (resources.get("requests", {}) | resources.get("limits", {})).get("memory")
        size = {"sizeLimit": memory} if memory else {}
        _mount_empty_dir(pod, ray, "shared-mem", "/dev/shm", medium="Memory", **size)
    for kind_of_probe, probe in _probes(kind, int(flags["dashboard-agent-listen-port"])).items():
        ray.setdefault(kind_of_probe, probe)
    words = [f"--{k}" if v == "true" else f"--{k}={v}" for k, v in sorted(flags.items())]
    ray["command"], ray["args"] = SHELL, [" ".join(["ulimit -n 65536; ray start", *words])]
    return pod


def _start_flags(group: Manifest, resources: Manifest) -> dict[str, str]:
    """Values are as the shell gets them, quotes included."""
    flags = dict(group.get("rayStartParams") or {})
    custom: dict[str, float] = {}
    for name, amount in group.get("resources", {}).items():
        if flag := _FLAGS.get(name.lower()):
            flags[flag] = _whole(amount)
        else:
            custom[name] = float(_quantity(amount))
    limits = resources.get("limits", {})
    if cpu := limits.get("cpu") or resources.get("requests", {}).get("cpu"):
        flags.setdefault("num-cpus", _whole(cpu))
    if "memory" in limits:
        flags.setdefault("memory", _whole(limits["memory"]))
    if "resources" in flags:
        custom |= json.loads(shlex.split(flags["resources"])[0])
    for name, amount in sorted(limits.items()):
        if _GPU.fullmatch(name) and _quantity(amount):
            flags.setdefault("num-gpus", _whole(amount))
        elif name in _ACCELERATORS and _quantity(amount):
            custom.setdefault(_ACCELERATORS[name], float(_quantity(amount)))
    if custom:
        flags["resources"] = shlex.quote(json.dumps(custom))
    if labels := group.get("labels"):
        flags["labels"] = ",".join(f"{key}={value}" for key, value in sorted(labels.items()))
    return flags


def _probes(kind: str, port: int) -> dict[str, Manifest]:
    """As for Ray 2.53 and later. A pod whose Ray node is dead fails its liveness in 10 minutes."""
    common = {
        "httpGet": {"path": "/api/healthz", "port": port},
        "periodSeconds": 5,
        "timeoutSeconds": 5 if kind == "head" else 2,
    }
    return {
        "livenessProbe": common | {"initialDelaySeconds": 30, "failureThreshold": 120},
        "readinessProbe": common | {"initialDelaySeconds": 10, "failureThreshold": 10},
    }


def _mount_empty_dir(pod: Manifest, container: Manifest, name: str, path: str, **how: str) -> None:
    mounts = container.setdefault("volumeMounts", [])
    volumes = pod["spec"].setdefault("volumes", [])
    if all(mount["mountPath"] != path for mount in mounts):
        mounts.append({"name": name, "mountPath": path})
        if all(volume["name"] != name for volume in volumes):
            volumes.append({"name": name, "emptyDir": how})


def _gcs_waiter(ray: Manifest, address: str) -> Manifest:
    size = {"cpu": "200m", "memory": "256Mi"}
    inherited = ("image", "imagePullPolicy", "securityContext", "env", "volumeMounts")
    return {
        "name": "wait-gcs-ready",
        "command": SHELL,
        "args": [f"until ray health-check --address {address}; do sleep 5; done"],
        "resources": {"limits": size, "requests": size},
    } | {field: ray[field] for field in inherited if field in ray}


def _sidecar(options: Manifest, image: str) -> Manifest:
    size = {"cpu": "500m", "memory": "512Mi"}
    overridable = ("image", "imagePullPolicy", "resources", "envFrom", "securityContext")
    return {
        "name": "autoscaler",
        "image": image,
        "command": options.get("command", SHELL),
        "args": options.get("args", [AUTOSCALER_COMMAND]),
        "env": [
            *_identity(RAY_HEAD_POD_NAME="metadata.name"),
            *_env(KUBERAY_CRD_VER="v1", KUBERAY_GEN_AUTOSCALER_START_CMD=AUTOSCALER_COMMAND),
            *options.get("env", []),
        ],
        "resources": {"limits": size, "requests": size},
        "volumeMounts": list(options.get("volumeMounts", [])),
    } | {field: options[field] for field in overridable if field in options}


def token_secret(cluster: Manifest) -> str | None:
    """The name of the Secret with Ray's token, if the cluster has token authentication."""
    options = cluster["spec"].get("authOptions") or {}
    name = options.get("secretName") or cluster["metadata"]["name"]
    return str(name) if options.get("mode") == "token" else None


def _auth(cluster: Manifest) -> list[Manifest]:
    if not (secret := token_secret(cluster)):
        return []
    source = {"secretKeyRef": {"name": secret, "key": "auth_token"}}
    return [*_env(RAY_AUTH_MODE="token"), {"name": "RAY_AUTH_TOKEN", "valueFrom": source}]


def _identity(**fields: str) -> list[Manifest]:
    fields |= {"RAY_CLUSTER_NAME": _label(CLUSTER), "RAY_CLUSTER_NAMESPACE": "metadata.namespace"}
    return [{"name": n, "valueFrom": {"fieldRef": {"fieldPath": f}}} for n, f in fields.items()]


def _env(**values: str) -> list[Manifest]:
    return [{"name": name, "value": value} for name, value in values.items()]


def _label(key: str) -> str:
    return f"metadata.labels['{key}']"


def _port(cluster: Manifest) -> str:
    return str((cluster["spec"]["headGroupSpec"].get("rayStartParams") or {}).get("port", 6379))


def _quantity(amount: object) -> Fraction:
    number = str(amount).rstrip("mkKMGTPEi")
    return Fraction(number) * _SUFFIXES[str(amount)[len(number) :]]


def _whole(amount: object) -> str:
    return str(math.ceil(_quantity(amount)))
