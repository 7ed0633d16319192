"""Stand-ins for the scheduler and the kubelet. These two only write statuses."""

import ipaddress
import itertools
from datetime import UTC, datetime

from tests.kubernetes.api_server import ApiError, ApiServer, core_path
from tests.kubernetes.manifests import Manifest
from tests.kubernetes.pods import GROUP


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def pod_path(pod: Manifest, *parts: str) -> str:
    return core_path(pod["metadata"]["namespace"], "pods", pod["metadata"]["name"], *parts)


def running_status(pod: Manifest, ip: str) -> Manifest:
    conditions = ("PodScheduled", "Initialized", "ContainersReady", "Ready")
    return {
        "phase": "Running",
        "podIP": ip,
        "podIPs": [{"ip": ip}],
        "startTime": now(),
        "conditions": [
            {"type": kind, "status": "True", "lastTransitionTime": now()} for kind in conditions
        ],
        "containerStatuses": container_statuses(pod, {"running": {"startedAt": now()}}),
    }


def container_statuses(pod: Manifest, state: Manifest) -> list[Manifest]:
    """In the order of their names, as a kubelet lists them, so Ray's need not be the first."""
    common = {"imageID": "", "ready": "running" in state, "restartCount": 0, "state": state}
    containers = sorted(pod["spec"]["containers"], key=lambda container: container["name"])
    return [{"name": each["name"], "image": each["image"], **common} for each in containers]


class PendingKubelet:
    """Starts nothing, so a test can write the statuses that it wants."""

    def __init__(self) -> None:
        self.unschedulable: dict[str, str] = {}
        """By group, the scheduler's message for pods that it cannot place."""
        self.stuck: set[str] = set()
        """The names of pods that stay Terminating once they are deleted."""

    def sync(self, api: ApiServer, pods: list[Manifest]) -> None:
        for pod in pods:
            try:
                self._sync_pod(api, pod)
            except ApiError as error:
                if error.code not in (404, 409):
                    raise

    def close(self) -> None:
        pass

    def _sync_pod(self, api: ApiServer, pod: Manifest) -> None:
        metadata = pod["metadata"]
        if "deletionTimestamp" in metadata:
            if metadata["name"] not in self.stuck and self._stop(pod):
                api.request("DELETE", pod_path(pod), {"gracePeriodSeconds": 0})
        elif "nodeName" in pod["spec"]:
            self._tend(api, pod)
        elif message := self.unschedulable.get(metadata.get("labels", {}).get(GROUP)):
            waiting = {"status": "False", "reason": "Unschedulable", "message": message}
            if all(c.get("message") != message for c in pod["status"].get("conditions", [])):
                conditions = [{"type": "PodScheduled", "lastTransitionTime": now(), **waiting}]
                write_status(api, pod, {"conditions": conditions})
        elif not pod["spec"].get("schedulingGates"):
            self._start(api, pod)

    def _start(self, api: ApiServer, pod: Manifest) -> None:
        pass

    def _tend(self, api: ApiServer, pod: Manifest) -> None:
        pass

    def _stop(self, pod: Manifest) -> bool:
        """True once nothing of the pod runs."""
        return True


class MarkingKubelet(PendingKubelet):
    """Marks each pod as Running, with no process behind it."""

    def __init__(self) -> None:
        super().__init__()
        self._ips = map(ipaddress.IPv4Address, itertools.count(0x7F010001))

    def _start(self, api: ApiServer, pod: Manifest) -> None:
        bind(api, pod)
        write_status(api, pod, running_status(pod, str(next(self._ips))))


def bind(api: ApiServer, pod: Manifest) -> None:
    binding = {"metadata": {"name": pod["metadata"]["name"]}, "target": {"name": "node-1"}}
    api.request("POST", pod_path(pod, "binding"), binding)


def write_status(api: ApiServer, pod: Manifest, status: Manifest) -> None:
    api.request("PATCH", pod_path(pod, "status"), {"status": status})
