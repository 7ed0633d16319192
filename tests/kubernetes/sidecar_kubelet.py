"""A stand-in for what a kubelet does with a head pod's sidecar, and with an image test's pod.

It follows what `tests/kubelet/test_adopt.py` shows of a real one. The API server here has no
kubelet to pass `exec` and `logs` to, so this answers those two in the client's place.
"""

import itertools
import json
import threading
from collections import defaultdict

from lightkube.types import ExecResponse

from heliostat_cli.commands.adopt.sidecar import WHICH_SCRIPT
from tests.kubernetes.api_server import ApiError, core_path
from tests.kubernetes.kubelets import now, write_status

TURNS = "INFO cloud_provider.py:622 -- Fetched pod data at resource version 7.\n" * 3
TRACEBACK = "Traceback (most recent call last):\n  File 'monitor.py'\nKeyError: 'CPU'\n"


def is_heliostat(image):
    return "heliostat" in image or "in-house" in image


def is_ray(image):
    return not is_heliostat(image) and "ray" in image


class SidecarKubelet:
    """An image is what its name says: `missing` cannot be pulled, and `sick` does not scale."""

    def __init__(self, api, namespace):
        self.starts = []
        """The image of each start of the sidecar."""
        self.tested = []
        """The pods that tested an image."""
        self.commands = []
        self.deleted_images = set()
        self.leaving = 0
        self.rays_log = TURNS
        self.is_stalled = False
        self.on_test = lambda: None
        self.on_start = defaultdict(lambda: lambda: None)
        """By image."""
        self._api, self._namespace = api, namespace
        self._ids, self._done = itertools.count(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._has_ended = False

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    async def exec(self, name, *, command, **_):
        script, image = command[-1], self.starts[-1]
        self.commands.append(script)
        if script == WHICH_SCRIPT:
            return ExecResponse(stdout="", stderr="", exit_code=int(not is_heliostat(image)))
        if not is_heliostat(image) or "mute" in image:
            return ExecResponse(stdout="", stderr="heliostat: connection refused", exit_code=1)
        status = {"healthy": True, "node_types": [{"name": "cpu", "leaving": self.leaving}]}
        if "sick" in image:
            status = {"healthy": False, "problem": "the GCS refuses the token"}
        if "second" in image:
            status["standing"] = {"exclusion": {"message": "another Heliostat holds this cluster"}}
        return ExecResponse(stdout=json.dumps(status), stderr="", exit_code=0)

    async def log(self, name, **_):
        yield TURNS + TRACEBACK if "sick" in self.starts[-1] else self.rays_log

    def _run(self):
        while not self._done.wait(0.05):
            for pod in self._api.request("GET", core_path(self._namespace, "pods"))["items"]:
                try:
                    self._sync(pod)
                except ApiError as error:
                    if error.code != 404:
                        raise

    def _sync(self, pod):
        labels = pod["metadata"]["labels"]
        if labels.get("ray.io/node-type") == "head" and not self.is_stalled:
            self._sync_head(pod)
        elif "ray.io/node-type" not in labels and "containerStatuses" not in pod["status"]:
            self.tested.append(pod)
            self.on_test()
            self._sync_test(pod)

    def _sync_head(self, pod):
        ray, sidecar = pod["spec"]["containers"]
        image = sidecar["image"]
        if self.starts[-1:] == [image] or self._has_ended:
            return
        running = state = {"running": {"startedAt": now()}}
        if "missing" in image or "crashing" in image:
            state = {"waiting": {"reason": "ErrImagePull"}}
            if "crashing" in image or (self.starts and pod["spec"]["restartPolicy"] == "Never"):
                state = {"terminated": {"exitCode": 137, "reason": "Error"}}
                self._has_ended = pod["spec"]["restartPolicy"] == "Never"
        self.starts.append(image)
        own = {"containerID": f"containerd://{next(self._ids)}"} if "waiting" not in state else {}
        statuses = [
            _status(sidecar, state) | own | {"restartCount": len(self.starts) - 1},
            _status(ray, running),
        ]
        write_status(self._api, pod, {"phase": "Running", "containerStatuses": statuses})
        self.on_start[image]()

    def _sync_test(self, pod):
        (container,) = pod["spec"]["containers"]
        image = container["image"]
        end = {"exitCode": 127, "reason": "Error", "message": "bash: ray: command not found"}
        if is_heliostat(image) or is_ray(image):
            text = "Scale a RayCluster with Heliostat" if is_heliostat(image) else "Usage: ray"
            end = {"exitCode": 0, "reason": "Completed", "message": text}
        state = {"terminated": end}
        if "missing" in image or image in self.deleted_images:
            state = {"waiting": {"reason": "ErrImagePull", "message": "manifest unknown"}}
        if "huge" in image:
            state = {"waiting": {"reason": "ContainerCreating"}}
        write_status(self._api, pod, {"containerStatuses": [_status(container, state)]})


def _status(container, state):
    named = {"name": container["name"], "image": container["image"], "imageID": ""}
    return named | {"state": state, "ready": "running" in state, "restartCount": 0}
