"""Stand-ins for the scheduler and the kubelet. These only write statuses."""

import hashlib
import ipaddress
import itertools
import re
from collections import defaultdict
from datetime import UTC, datetime

from tests.kubernetes.api_server import ApiError, ApiServer, core_path
from tests.kubernetes.manifests import Manifest
from tests.kubernetes.pods import GROUP

_IMAGE_NAME = re.compile(r"(?P<repository>[\w./:-]+?)(:\w[\w.-]{0,127})?(@sha256:[0-9a-f]{64})?")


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


def starting_status(pod: Manifest, reason: str) -> Manifest:
    """Of a pod that has a host and no init container left to run, and whose containers wait."""
    return {
        "conditions": [
            {"type": kind, "status": "True", "lastTransitionTime": now()}
            for kind in ("PodScheduled", "Initialized")
        ],
        "containerStatuses": container_statuses(pod, {"waiting": {"reason": reason}}),
    }


def failed_status(pod: Manifest) -> Manifest:
    ended = {"terminated": {"exitCode": 1, "reason": "Error"}}
    return {"phase": "Failed", "containerStatuses": container_statuses(pod, ended)}


def ray_image(pod: Manifest) -> str:
    return str(pod["spec"]["containers"][0]["image"])


def container_statuses(pod: Manifest, state: Manifest) -> list[Manifest]:
    """In the order of their names, as a kubelet lists them, so Ray's need not be the first."""
    common = {"ready": "running" in state, "restartCount": 0, "state": state}
    containers = sorted(pod["spec"]["containers"], key=lambda container: container["name"])
    return [
        {"name": each["name"], "image": each["image"], **common}
        | {"imageID": _image_id(each["image"]) if "running" in state else ""}
        for each in containers
    ]


def _image_id(image: str) -> str:
    """Each repository holds one image."""
    repository = match["repository"] if (match := _IMAGE_NAME.fullmatch(image)) else image
    return f"{repository}@sha256:{hashlib.sha256(repository.encode()).hexdigest()}"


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
    """Marks each pod as Running, with no process behind it.

    It follows the Ray container's image as a real kubelet does. An invalid name is never started. A
    pull that has begun starts its container, whatever the spec says by then. A running container
    whose image has changed is stopped and started again.

    A container that crashes, fails its liveness probe or cannot start again fails its pod only
    under `restartPolicy: Never`, which KubeRay sets for `autoscalerOptions.version: v2`. Otherwise
    it is started again as soon as it can be. tests/kubelet shows the same of a real kubelet.
    """

    def __init__(self) -> None:
        super().__init__()
        self.pulling: set[str] = set()
        """The groups whose pods have a host, and whose image has not arrived yet."""
        self.starts: defaultdict[str, list[str]] = defaultdict(list)
        """By pod, the image of each start of its Ray container."""
        self.failing_liveness: set[str] = set()
        """The pods whose Ray container is to be killed, once, for its liveness probe.

        A real kubelet does that ten minutes after the pod's Ray node has died.
        """
        self._pulls: dict[str, str] = {}
        self._ips = map(ipaddress.IPv4Address, itertools.count(0x7F010001))

    def _start(self, api: ApiServer, pod: Manifest) -> None:
        bind(api, pod)
        self._tend(api, pod)

    def _tend(self, api: ApiServer, pod: Manifest) -> None:
        name, image, phase = pod["metadata"]["name"], ray_image(pod), pod["status"]["phase"]
        starts = self.starts[name]
        if phase == "Pending" and not starts:
            self._pull_and_run(api, pod)
        if phase != "Running" or not starts:
            return
        has_ended = name in self.failing_liveness or self._has_crashed(name)
        is_waiting = "InvalidImageName" in str(pod["status"])
        if not ((has_ended or is_waiting or image != starts[-1]) and self._stop(pod)):
            return
        is_valid = _IMAGE_NAME.fullmatch(image)
        if pod["spec"]["restartPolicy"] == "Never" and (has_ended or not is_valid):
            write_status(api, pod, failed_status(pod))
        elif is_valid:
            self._run(api, pod, image)
        elif not is_waiting:
            write_status(api, pod, starting_status(pod, "InvalidImageName"))
        self.failing_liveness.discard(name)

    def _has_crashed(self, name: str) -> bool:
        return False

    def _pull_and_run(self, api: ApiServer, pod: Manifest) -> None:
        name = pod["metadata"]["name"]
        if _IMAGE_NAME.fullmatch(ray_image(pod)):
            self._pulls.setdefault(name, ray_image(pod))
        if name in self._pulls and pod["metadata"].get("labels", {}).get(GROUP) not in self.pulling:
            self._run(api, pod, self._pulls.pop(name))
            return
        reason = "ContainerCreating" if name in self._pulls else "InvalidImageName"
        status = starting_status(pod, reason)
        if status["containerStatuses"] != pod["status"].get("containerStatuses"):
            write_status(api, pod, status)

    def _run(self, api: ApiServer, pod: Manifest, image: str) -> None:
        starts = self.starts[pod["metadata"]["name"]]
        status = running_status(pod, self._start_containers(api, pod))
        for container in status["containerStatuses"]:
            if container["name"] == pod["spec"]["containers"][0]["name"]:
                container["restartCount"] = len(starts)
        starts.append(image)
        write_status(api, pod, status)

    def _start_containers(self, api: ApiServer, pod: Manifest) -> str:
        """Returns the pod's IP."""
        return str(pod["status"].get("podIP") or next(self._ips))


def bind(api: ApiServer, pod: Manifest) -> None:
    binding = {"metadata": {"name": pod["metadata"]["name"]}, "target": {"name": "node-1"}}
    api.request("POST", pod_path(pod, "binding"), binding)


def write_status(api: ApiServer, pod: Manifest, status: Manifest) -> None:
    api.request("PATCH", pod_path(pod, "status"), {"status": status})
