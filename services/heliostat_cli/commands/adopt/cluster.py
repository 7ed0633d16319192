"""A RayCluster and its pods at one moment, and the part of them that a swap changes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import msgspec

from heliostat.errors import InvalidInputError

Manifest = Mapping[str, Any]

SIDECAR = "autoscaler"
# Heliostat reports any other annotation under `heliostat/` as a misspelt policy.
RECORD_ANNOTATION = "adopt.heliostat/record"
# On the head pod: the id of the container that the kubelet has been told to replace. A pod's status
# cannot tell that, since a runtime may list an image under any of its names.
REPLACES_ANNOTATION = "adopt.heliostat/replaces-container"


class Record(msgspec.Struct, frozen=True, rename="camel"):
    """What `adopt` leaves on the RayCluster for `unadopt`."""

    adopted_image: str
    previous_image: str | None = None
    had_autoscaler_options: bool = False


class Setting(NamedTuple):
    """All that a swap changes in the RayCluster."""

    image: str | None
    has_options: bool
    """Whether `autoscalerOptions` is there even when it is empty."""
    record: Record | None

    @classmethod
    def of(cls, resource: Manifest) -> Self:
        options, record = resource["spec"].get("autoscalerOptions"), None
        if text := resource["metadata"].get("annotations", {}).get(RECORD_ANNOTATION):
            try:
                record = msgspec.json.decode(text, type=Record)
            except msgspec.DecodeError as error:
                raise InvalidInputError(
                    f"the RayCluster's annotation {RECORD_ANNOTATION} is damaged ({error}). Remove "
                    "it, and give `unadopt` the earlier image with --image if it was your own"
                ) from None
        return cls((options or {}).get("image"), options is not None, record)

    def merge_patch(self, resource: Manifest) -> dict[str, Any]:
        """The API server refuses it if `resource` is out of date."""
        others = resource["spec"].get("autoscalerOptions", {}).keys() - {"image"}
        text = self.record and msgspec.json.encode(self.record).decode()
        return {
            "metadata": {
                "resourceVersion": resource["metadata"]["resourceVersion"],
                "annotations": {RECORD_ANNOTATION: text},
            },
            "spec": {
                "autoscalerOptions": {"image": self.image} if self.has_options or others else None
            },
        }


@dataclass(frozen=True, slots=True)
class HeadPod:
    manifest: Manifest

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])

    @property
    def uid(self) -> str:
        return str(self.manifest["metadata"]["uid"])

    @property
    def spec(self) -> Manifest:
        spec: Manifest = self.manifest["spec"]
        return spec

    @property
    def ray(self) -> Manifest:
        container: Manifest = self.spec["containers"][0]
        return container

    @property
    def sidecar(self) -> Manifest:
        """Empty if the pod has no autoscaler container."""
        return _named(self.spec["containers"], SIDECAR)

    @property
    def image(self) -> str:
        return str(self.sidecar["image"])

    def status_of(self, container: str = SIDECAR) -> Manifest:
        return container_status(self.manifest, container)

    def runs(self, container: str = SIDECAR) -> bool:
        return "running" in self.status_of(container).get("state", {})

    @property
    def container_id(self) -> str | None:
        return self.status_of().get("containerID")

    @property
    def is_being_swapped(self) -> bool:
        """The spec has a new image, and the earlier container has not stopped yet."""
        replaced = self.manifest["metadata"].get("annotations", {}).get(REPLACES_ANNOTATION)
        return self.runs() and replaced is not None and replaced == self.container_id

    @property
    def final_exit(self) -> str:
        """How the sidecar ended, if the kubelet will never start it again."""
        status, policy = self.status_of(), self.spec.get("restartPolicy")
        state = status.get("state", {})
        if "waiting" in state:
            state = status.get("lastState", {})
        if (end := state.get("terminated")) is None:
            return ""
        if policy == "Never" or (policy == "OnFailure" and not end.get("exitCode")):
            return f"exit status {end.get('exitCode', 0)}, {end.get('reason', 'no reason given')}"
        return ""


@dataclass(frozen=True, slots=True)
class Cluster:
    resource: Manifest
    pods: Sequence[Manifest]
    """Without those that are being deleted."""

    @property
    def heads(self) -> list[HeadPod]:
        return [HeadPod(each) for each in self._pods_of("head")]

    @property
    def workers(self) -> list[Manifest]:
        return self._pods_of("worker")

    @property
    def setting(self) -> Setting:
        return Setting.of(self.resource)

    @property
    def groups(self) -> Sequence[Manifest]:
        return self.resource["spec"].get("workerGroupSpecs") or []

    @property
    def workers_to_delete(self) -> set[str]:
        strategies = (each.get("scaleStrategy", {}) for each in self.groups)
        return {name for each in strategies for name in each.get("workersToDelete", ())}

    def _pods_of(self, node_type: str) -> list[Manifest]:
        return [
            p for p in self.pods if p["metadata"]["labels"].get("ray.io/node-type") == node_type
        ]


def container_status(pod: Manifest, name: str) -> Manifest:
    return _named(pod.get("status", {}).get("containerStatuses", ()), name)


def in_words(state: Manifest) -> str:
    """A container's `waiting` or `terminated` state, or a pod's status."""
    return ": ".join(
        " ".join(state[key].split()) for key in ("reason", "message") if state.get(key)
    )


def _named(entries: Sequence[Manifest], name: str) -> Manifest:
    return next((each for each in entries if each["name"] == name), {})
