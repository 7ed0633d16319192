"""One test's namespace, with the stand-in operator in it, as a user's tools see it."""

import contextlib
import os
import subprocess
import time

from tests.e2e.processes import HELIOSTAT
from tests.kubelet.node import until
from tests.kubernetes.api_server import ApiError, core_path
from tests.kubernetes.kubelets import PendingKubelet
from tests.kubernetes.operator import Operator
from tests.support.programs import program

_LOG_LINES = 80


class _NoStandIn(PendingKubelet):
    def sync(self, api, pods):
        """The real kubelet does the work. The pause leaves the cores to its pods."""
        time.sleep(0.4)


class Namespace:
    def __init__(self, node):
        self.node, self.api = node, node.api
        self.name = self.api.new_namespace()
        self.operator = Operator(self.api, self.name, _NoStandIn())
        self.kubeconfig = self.api.kubeconfig()
        """An admin's, with this namespace as its default."""
        self.kubectl("config", "set-context", "--current", f"--namespace={self.name}")
        until(
            lambda: self.api.request("GET", core_path(self.name, "serviceaccounts"))["items"],
            "the default service account",
        )

    def _env(self):
        env = os.environ | {"KUBECONFIG": str(self.kubeconfig), "COLUMNS": "400"}
        return env | {"HOME": str(self.node.folder), "NO_PROXY": "*", "no_proxy": "*"}

    def command(self, *words, stdin=None, check=True):
        """Runs a program on the test's side, with the kubeconfig. Returns the ended process."""
        words = [str(word) for word in words]
        done = subprocess.run(
            words, input=stdin or "", env=self._env(), capture_output=True, text=True, timeout=420
        )
        assert not (check and done.returncode), f"{words} failed:\n{done.stdout}{done.stderr}"
        return done

    def kubectl(self, *words, **options):
        return self.command(program("kubectl"), *words, **options).stdout

    def helm(self, *words, **options):
        return self.command(program("helm"), *words, **options).stdout

    def heliostat(self, *words, **options):
        """The command line of the checkout, run outside the cluster. Returns the ended process."""
        return self.command(HELIOSTAT, *words, **options)

    def exec(self, pod, container, *words, **options):
        """Returns the ended process."""
        where = ["exec", "--stdin", pod, f"--container={container}", "--"]
        return self.command(program("kubectl"), *where, *words, **options)

    @contextlib.contextmanager
    def port_forward(self, target, port):
        """Yields the local address."""
        words = [program("kubectl"), "port-forward", "--address=127.0.0.1", target, f":{port}"]
        with subprocess.Popen(words, env=self._env(), stdout=subprocess.PIPE, text=True) as process:
            try:
                yield process.stdout.readline().split()[2]
            finally:
                process.terminate()

    def logs(self, pod, container):
        return self.api.request(
            "GET", core_path(self.name, "pods", pod, f"log?container={container}")
        )

    def pods(self, group=None):
        """By name."""
        return self.operator.pods(group)

    def describe(self):
        """All that explains a failure."""
        listings = [["pods", "--output=wide"], ["events", "--sort-by=.lastTimestamp"]]
        pods, events = (self.kubectl("get", *listing, check=False) for listing in listings)
        parts = [pods, *events.splitlines()[-_LOG_LINES:]]
        for name, pod in self.pods().items():
            for container in pod["spec"].get("initContainers", []) + pod["spec"]["containers"]:
                with contextlib.suppress(ApiError):
                    lines = self.logs(name, container["name"]).splitlines()[-_LOG_LINES:]
                    parts += [f"--- {name}, container {container['name']}", *lines]
        deletions = f"The operator deleted {self.operator.deletions}"
        return "\n".join([*parts, deletions, f"The node's logs are in {self.node.folder}"])

    def delete(self):
        """Returns when its pods have ended, and have left their room on the node."""
        self.api.request("DELETE", f"/api/v1/namespaces/{self.name}")
        self.kubectl("delete", "deployments,statefulsets", "--all", "--wait=false")

        def is_empty():
            self.api.request("DELETE", core_path(self.name, "pods"), {"gracePeriodSeconds": 1})
            return not self.pods()

        until(is_empty, "the namespace's pods to end")
