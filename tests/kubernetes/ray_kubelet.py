"""A kubelet that turns the pods of one RayCluster into real Ray nodes, and runs its sidecar.

`ray start` itself would look for cloud metadata, so its flags go to the process provider's
launchers. A pod's IP is always 127.0.0.1.
"""

import contextlib
import json
import secrets
import shlex
import subprocess
import time

from heliostat_instances.providers.process import children, node_files
from heliostat_instances.providers.process.head import HOST, LocalHead
from heliostat_instances.providers.process.process_tag import MARKER_VARIABLE, ProcessTag
from tests.kubernetes import containers
from tests.kubernetes.kubelets import MarkingKubelet
from tests.kubernetes.pods import GROUP, NODE_TYPE

_AMOUNTS = {"num-cpus": "CPU", "num-gpus": "GPU", "memory": "memory"}


class RayKubelet(MarkingKubelet):
    def __init__(self, folder):
        super().__init__()
        self.head = None
        self.sidecar = None
        self.sidecar_log = folder / "sidecar.log"
        self.hanging = set()
        """The groups whose containers run, but do not get as far as starting Ray."""
        self._folder = folder
        self._hung = set()
        self._keepers = {}
        self._exit_notes = {}
        self._head_pod = contextlib.ExitStack()

    def close(self):
        with self._head_pod:
            for keeper in self._keepers.values():
                containers.end(keeper)

    def _start(self, api, pod):
        if self.head or pod["metadata"]["labels"][NODE_TYPE] == "head":
            super()._start(api, pod)

    def _start_containers(self, api, pod):
        name, ray = pod["metadata"]["name"], pod["spec"]["containers"][0]
        words = shlex.split(ray["args"][0].partition("ray start")[2])
        flags = dict(word.removeprefix("--").partition("=")[::2] for word in words)
        env = containers.environment(pod, ray)
        if "head" in flags:
            self._start_head(api, pod, flags, env)
        elif pod["metadata"]["labels"][GROUP] in self.hanging:
            self._hung.add(name)
        else:
            self._hung.discard(name)
            self._keepers[name] = self._start_worker(name, flags, env)
        return HOST

    def _tend(self, api, pod):
        super()._tend(api, pod)
        name = pod["metadata"]["name"]
        if name in self._hung:
            self._start_containers(api, pod)

    def _has_crashed(self, name):
        """`ray start --block` goes on after a raylet has exited cleanly, as a drained one does."""
        note = name in self._exit_notes and node_files.read_exit(self._exit_notes[name])
        return note and not note[1].endswith("exited with code 0")

    def _stop(self, pod):
        self._hung.discard(pod["metadata"]["name"])
        keeper = self._keepers.get(pod["metadata"]["name"])
        if keeper:
            keeper.terminate()
        if has_stopped := keeper is None or keeper.poll() is not None:
            self._exit_notes.pop(pod["metadata"]["name"], None)
        return has_stopped

    def _start_head(self, api, pod, flags, env):
        assert "no-monitor" in flags
        head = LocalHead(port=int(flags["port"]), num_cpus=int(flags["num-cpus"]), env=env)
        namespace = pod["metadata"]["namespace"]
        token = api.token(namespace, pod["spec"]["serviceAccountName"])
        surroundings = api.in_cluster_env(self._folder / "account", namespace, token)
        # The shared /tmp/ray, and what the operator passes on where there are `authOptions`.
        for name in ("RAY_TMPDIR", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN"):
            surroundings[name] = head.env[name]
        # As in a pod, the sidecar does not wait for the GCS.
        self._head_pod.callback(head.stop)
        self.sidecar = self._head_pod.enter_context(
            containers.sidecar(pod, surroundings, self.sidecar_log)
        )
        head.start()
        self.head = head

    def _start_worker(self, name, flags, env):
        marker = ProcessTag(
            cluster_key="kubelet",
            instance_id=f"node-{secrets.token_hex(5)}",
            node_type=env["RAY_NODE_TYPE_NAME"],
            create_time_s=time.time(),
            ip=HOST,
            log_dir=str(self._folder),
        )
        self._exit_notes[name] = node_files.exit_path(marker)
        amounts = {kind: float(flags[flag]) for flag, kind in _AMOUNTS.items() if flag in flags}
        settings = {
            "gcs_address": self.head.address,
            "gcs_host": HOST,
            "gcs_port": self.head.port,
            "resources": amounts | json.loads(flags.get("resources", "{}")),
            "labels": dict(pair.split("=") for pair in flags.get("labels", "").split(",") if pair),
        }
        # No DNS knows the head's service.
        found = {"RAY_ADDRESS": self.head.address, "FQ_RAY_IP": HOST}
        with node_files.log_path(marker).open("a+b") as log:
            # The keeper expects a lock's descriptor, which it only closes.
            return subprocess.Popen(
                children.command("keeper", json.dumps(settings), str(log.fileno())),
                env=self.head.env | env | found | {MARKER_VARIABLE: marker.encode()},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[log.fileno()],
                start_new_session=True,
            )
