"""A Kubernetes cluster of one real node, in network, mount and process namespaces of its own.

No address outside the cluster has a route. The node has no cgroups, so limits are not enforced.

Its GPUs are only a number in the Node's capacity, and `services.py` stands in for DNS and
kube-proxy. Each test gets a namespace, in which a stand-in for KubeRay's operator runs.
"""

import contextlib
import json
import shutil
import subprocess
import sysconfig
from pathlib import Path

from tests.kubelet import cache, host, images
from tests.kubelet.services import Services
from tests.kubernetes.api_server import CRD, SERVICE_RANGE, ApiServer
from tests.support.programs import program
from tests.support.waiting import wait_until

NODE_NAME = "node-1"
NODE_IP, DNS_IP, API_IP = "10.1.0.1", "10.1.0.53", "10.0.0.1"
_NODE_RANGE, _POD_RANGE = "10.1.0.0/24", "10.2.0.0/16"
_PATH = f"/api/v1/nodes/{NODE_NAME}"


def until(probe, what, timeout_s=180, poll_s=0.5):
    """The first true result of `probe()`. It asks seldom, to leave the cores to the pods."""
    return wait_until(probe, what, timeout_s, poll_s)


class Node:
    def __init__(self, api, folder):
        self.api = api
        self.folder = folder
        """Has kubelet.log, containerd.log, scheduler.log and controllers.log."""
        self.kubeconfig = folder / "kubeconfig"

    def set_gpus(self, count):
        """Gives the Node that many `nvidia.com/gpu`, with no device behind them."""
        gpus = {"nvidia.com/gpu": str(count)}
        self.api.request("PATCH", f"{_PATH}/status", {"status": {"capacity": gpus}})
        until(
            lambda: gpus.items() <= self.api.request("GET", _PATH)["status"]["allocatable"].items(),
            "the kubelet to report the GPUs",
        )


@contextlib.contextmanager
def running(folder):
    own_programs = {
        name: program(name)
        for name in (
            "etcd",
            "kube-apiserver",
            "kube-controller-manager",
            "kube-scheduler",
            "kubelet",
        )
    }
    before = host.traces(folder)
    debian = cache.debian_programs()
    archives = images.build(debian, folder)
    env = cache.environment(debian) | {"NODE_NAME": NODE_NAME, "NODE_IP": NODE_IP}
    env["PATH"] += "".join(f":{Path(path).parent}" for path in own_programs.values())
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder / "containerd", ignore_errors=True)
        stack.enter_context(host.private_network())
        cache.run("ip", "link", "set", "lo", "up", env=env)
        for address in (NODE_IP, DNS_IP, SERVICE_RANGE):
            cache.run("ip", "address", "add", address, "dev", "lo", env=env)
        api = ApiServer(
            folder,
            etcd=own_programs["etcd"],
            kube_apiserver=own_programs["kube-apiserver"],
            crd=CRD,
            ports=[443, 2379, 2380],
            flags=["--kubelet-preferred-address-types=InternalIP"],
            host=API_IP,
            controllers=True,
        )
        stack.enter_context(api)
        stack.enter_context(Services(api, DNS_IP))
        api.kubeconfig().rename(folder / "kubeconfig")
        _write_settings(folder, debian, env)
        stack.enter_context(_processes(api, folder, archives, env))
        # Only the node lifecycle controller would take away the taint of a new Node.
        api.request("PATCH", _PATH, {"spec": {"taints": None}})
        yield Node(api, folder)
    assert host.traces(folder) == before, "the cluster has changed the host"


@contextlib.contextmanager
def _processes(api, folder, archives, env):
    script = Path(__file__).with_name("node.sh")
    with (folder / "node.log").open("w") as log:
        process = subprocess.Popen(
            [*host.PRIVATE_MOUNTS_AND_PROCESSES, script, *archives],
            env=env,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )

    def is_ready():
        if process.poll() is not None:
            ends = (f"{log}:\n{log.read_text()[-1500:]}" for log in folder.glob("*.log"))
            raise RuntimeError("The node has ended.\n" + "\n".join(ends))
        return any(
            (condition["type"], condition["status"]) == ("Ready", "True")
            for node in api.request("GET", "/api/v1/nodes")["items"]
            for condition in node["status"]["conditions"]
        )

    try:
        until(is_ready, "the node to be ready", 300)
        namespace = host.process_namespace(process.pid)
        assert host.processes_in(namespace)
        yield
    finally:
        process.kill()
        process.wait()
    until(lambda: not host.processes_in(namespace), "every process of the node to end")


def _write_settings(folder, debian, env):
    (folder / "resolv.conf").write_text(f"nameserver {DNS_IP}\n")
    # runc then goes on although it cannot make a cgroup.
    (folder / "runc").write_text('#!/bin/sh\nexec runc --rootless=true "$@"\n')
    (folder / "runc").chmod(0o755)

    container = json.loads(cache.run("ctr", "oci", "spec", env=env))
    del container["process"]["rlimits"]
    packages = {"source": sysconfig.get_path("purelib"), "destination": "/opt/ray"}
    container["mounts"].append(packages | {"type": "bind", "options": ["rbind", "ro"]})
    (folder / "container.json").write_text(json.dumps(container))

    routes = [{"dst": each} for each in (SERVICE_RANGE, _NODE_RANGE)]
    addresses = {"type": "host-local", "subnet": _POD_RANGE, "routes": routes}
    network = {
        "cniVersion": "1.0.0",
        "name": "pods",
        "plugins": [{"type": "ptp", "ipam": addresses}],
    }
    (folder / "cni").mkdir()
    (folder / "cni/pods.conflist").write_text(json.dumps(network))

    (folder / "containerd.toml").write_text(f"""
        version = 2
        root = "{folder}/containerd"
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{images.RAY_IMAGE}"
        disable_cgroup = true
        disable_apparmor = true
        disable_hugetlb_controller = true
        restrict_oom_score_adj = true
        cni = {{ bin_dir = "{debian}/usr/lib/cni", conf_dir = "{folder}/cni" }}
        [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
        runtime_type = "io.containerd.runc.v2"
        base_runtime_spec = "{folder}/container.json"
        options = {{ BinaryName = "{folder}/runc" }}
    """)

    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupsPerQOS": False,
        "clusterDNS": [DNS_IP],
        "clusterDomain": "cluster.local",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "enforceNodeAllocatable": [],
        "evictionHard": {"memory.available": "1Mi"},
        "failSwapOn": False,
        "featureGates": {"KubeletInUserNamespace": True},
        "imageGCHighThresholdPercent": 100,
        "localStorageCapacityIsolation": False,
        "makeIPTablesUtilChains": False,
        "nodeStatusUpdateFrequency": "2s",
        "oomScoreAdj": 0,
        "resolvConf": "",
        "volumePluginDir": "/run/flex",
    }
    (folder / "kubelet.json").write_text(json.dumps(kubelet))
