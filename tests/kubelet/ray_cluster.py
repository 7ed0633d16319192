"""RayClusters whose pods run real Ray, and drivers in their head pods."""

import itertools
import json
import textwrap
from base64 import b64decode
from secrets import token_hex

from tests.kubelet.images import HELIOSTAT_IMAGE, RAY_IMAGE, RAY_VERSION
from tests.kubelet.node import until
from tests.kubernetes import manifests
from tests.kubernetes.api_server import cluster_path, core_path
from tests.kubernetes.live_cluster import live_nodes
from tests.kubernetes.pods import CLUSTER, HEAD_GROUP, token_secret
from tests.support.programs import ROOT

_SMALL_RAY = {"object-store-memory": "80000000"}
_MARK = "result of the driver: "
_PRELUDE = f"""
import json, os, pathlib, time
import ray

def report(value):
    print("\\n" + {_MARK!r} + json.dumps(value), flush=True)

def wait_for(signal):
    while not pathlib.Path("/tmp/signal-" + signal).exists():
        time.sleep(0.2)

def own_pod():
    return os.environ["RAY_CLOUD_INSTANCE_ID"]

@ray.remote(max_restarts=0)
class Resident:
    def pod(self):
        return own_pod()

ray.init(log_to_driver=False)
"""


def group(name, cpu=1, gpu=0, **fields):
    """A worker group. Further keyword arguments are fields, spelled as in the CRD."""
    limits = {"cpu": str(cpu), "memory": "1Gi"} | ({"nvidia.com/gpu": str(gpu)} if gpu else {})
    small = {"template": _template(limits), "rayStartParams": dict(_SMALL_RAY)}
    return manifests.group(name, **small | fields)


def manifest(*groups, name="shop", stock=False, idle_timeout_s=10, **fields):
    """With Heliostat as its sidecar, or with `stock` Ray's own autoscaler."""
    cluster = manifests.ray_cluster(name, *groups, idle_timeout_s=idle_timeout_s, **fields)
    spec = cluster["spec"]
    spec["rayVersion"] = RAY_VERSION
    # From Ray 2.61, a head with no token does not start unless RAY_AUTH_MODE is `disabled`.
    spec.setdefault("authOptions", {"mode": "token"})
    spec["headGroupSpec"]["template"] = _template({"cpu": "1", "memory": "2Gi"})
    spec["headGroupSpec"]["rayStartParams"] |= _SMALL_RAY | {"include-dashboard": "false"}
    if not stock:
        spec["autoscalerOptions"]["image"] = HELIOSTAT_IMAGE
    return cluster


def _template(limits):
    """Ray counts the limits. The scheduler counts the requests, and the node may have two cores."""
    resources = {"limits": limits, "requests": {"cpu": "10m", "memory": "64Mi"}}
    return {"spec": {"containers": [{"name": "ray", "image": RAY_IMAGE, "resources": resources}]}}


def is_ready(pod):
    conditions = pod["status"].get("conditions", [])
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


def container_status(pod, name="ray"):
    """Empty until the kubelet has written one."""
    return next((s for s in pod["status"].get("containerStatuses", []) if s["name"] == name), {})


class RayCluster:
    def __init__(self, namespace, name="shop"):
        self.namespace, self.name = namespace, name
        self._path = cluster_path(namespace.name, name)
        self._drivers = itertools.count()

    @classmethod
    def start(cls, namespace, cluster, optional_role=False):
        """Creates the RayCluster, and returns when its head pod is ready."""
        if optional_role:
            role = (ROOT / "deploy/kuberay/optional-role.yaml").read_text()
            namespace.kubectl("apply", "--filename=-", stdin=role)
            pod = cluster["spec"]["headGroupSpec"]["template"]["spec"]
            pod["serviceAccountName"] = "heliostat"
        if secret := token_secret(cluster):
            token = {"metadata": {"name": secret}, "stringData": {"auth_token": token_hex(32)}}
            namespace.api.ensure(core_path(namespace.name, "secrets"), token)
        namespace.api.request("POST", cluster_path(namespace.name), cluster)
        started = cls(namespace, cluster["metadata"]["name"])

        def has_head():
            heads = started.pods(HEAD_GROUP).values()
            assert not any("terminated" in container_status(pod).get("state", {}) for pod in heads)
            return any(map(is_ready, heads))

        until(has_head, "the head pod to be ready")
        return started

    @property
    def head(self):
        """The head pod's name."""
        (name,) = self.pods(HEAD_GROUP)
        return name

    def pods(self, group):
        """By name."""
        found = self.namespace.pods(group).items()
        return {name: pod for name, pod in found if pod["metadata"]["labels"][CLUSTER] == self.name}

    def read(self):
        return self.namespace.api.request("GET", self._path)

    def patch(self, change):
        """A list is a JSON patch, and a dict a merge patch."""
        return self.namespace.api.request("PATCH", self._path, change)

    def groups(self):
        return {each["groupName"]: each for each in self.read()["spec"]["workerGroupSpecs"]}

    def wait_for_no_pods(self, group):
        """Until the group has none, asks for none and lists none for deletion."""

        def is_empty():
            replicas = self.groups()[group]["replicas"]
            return not (self.pods(group) or replicas or self.named_for_deletion(group))

        until(is_empty, f"{group} to have no pods")

    def set_fields(self, group, **fields):
        path = f"/spec/workerGroupSpecs/{list(self.groups()).index(group)}"
        self.patch([{"op": "add", "path": f"{path}/{k}", "value": v} for k, v in fields.items()])

    def set_policy(self, **policy):
        self.patch({"metadata": {"annotations": {"heliostat/policy": json.dumps(policy)}}})

    def named_for_deletion(self, group):
        return self.groups()[group].get("scaleStrategy", {}).get("workersToDelete", [])

    def live_nodes(self):
        """What the GCS says of each, by pod name."""
        (head,) = self.pods(HEAD_GROUP).values()
        path = core_path(self.namespace.name, "secrets", token_secret(self.read()))
        token = b64decode(self.namespace.api.request("GET", path)["data"]["auth_token"]).decode()
        return live_nodes(f"{head['status']['podIP']}:6379", token)

    def heliostat(self, *words, **options):
        """What `kubectl exec HEAD -c autoscaler -- heliostat WORDS` prints, on one line."""
        done = self.namespace.exec(self.head, "autoscaler", "heliostat", *words, **options)
        return " ".join((done.stdout + done.stderr).split())

    def sidecar_log(self):
        return self.namespace.logs(self.head, "autoscaler")

    def in_head(self, *words, **options):
        """What a command prints in the head pod's Ray container."""
        return self.namespace.exec(self.head, "ray", *words, **options).stdout

    def driver(self, script):
        """Starts a script in the head pod, after `ray.init()`.

        The script can call `report(VALUE)`, and `wait_for(SIGNAL)` to wait for `Driver.signal`.
        `own_pod()` is the caller's pod, and `Resident` is an actor whose method `pod` returns that.
        """
        return Driver(self, f"/tmp/driver-{next(self._drivers)}", script)


class Driver:
    def __init__(self, cluster, path, script):
        self._cluster, self._path, self._taken = cluster, path, 0
        run = f'python {path}.py; echo -e "\\nexit code $?"'
        line = f"cat >{path}.py; : >{path}.log; ({run}) </dev/null &>>{path}.log &"
        cluster.in_head("bash", "-c", line, stdin=_PRELUDE + textwrap.dedent(script))

    def output(self):
        return self._cluster.in_head("cat", f"{self._path}.log")

    def next_report(self, timeout_s=180):
        """The next value that the script passes to `report`."""

        def untaken():
            output = self.output()
            lines = [line for line in output.splitlines() if line.startswith(_MARK)]
            assert lines[self._taken :] or "\nexit code " not in output, output
            return lines[self._taken :]

        line = until(untaken, "the driver to report", timeout_s, poll_s=2)[0]
        self._taken += 1
        return json.loads(line.removeprefix(_MARK))

    def signal(self, name):
        self._cluster.in_head("touch", f"/tmp/signal-{name}")

    def finish(self):
        """Waits for the script to end, and fails if it did."""
        until(lambda: "\nexit code " in self.output(), "the driver to end", poll_s=2)
        assert "\nexit code 0\n" in (output := self.output()), output
