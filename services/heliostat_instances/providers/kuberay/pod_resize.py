"""Grows a pod's Ray container through `pods/resize`, one step for each call.

A resize begins by asking for the largest size. If the kubelet answers that its node has less room,
Heliostat asks for what there is. If the kubelet reports an error, or the time runs out, it asks for
the size that the container has. Ray is told last, once the container's status shows the new size.
"""

import math
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import lightkube
from lightkube.models.core_v1 import PodCondition, ResourceRequirements
from lightkube.resources.core_v1 import Pod
from lightkube.types import PatchType

from heliostat.config.kuberay.in_place_resize import RESIZABLE
from heliostat.config.kuberay.quantity import parse_quantity
from heliostat.errors import InvalidInputError, NotFoundError, RefusedError
from heliostat.kubernetes.client import translated
from heliostat.model.provider import ResizeProgress
from heliostat.model.reason import duration
from heliostat.model.resize import ResizeLimits, growth
from heliostat.model.resources import UNIT, Resources, total
from heliostat_instances.providers.kuberay.pods import KUEUE_MANAGED, RESIZE_STATUS, ray_status
from heliostat_instances.providers.kuberay.resize_status import ResizeStatus

# In thousandths of a CPU, or in bytes. Only Deferred has `used`, which is by the other pods.
_NO_ROOM = re.compile(
    r"didn't have enough (?:resource|capacity): (?P<key>cpu|memory), requested: [0-9]+, "
    r"(?:used: (?P<used>[0-9]{1,20}), )?capacity: (?P<capacity>[0-9]{1,20})"
)
_STEPS = {"CPU": UNIT // 1000, "memory": UNIT}


class _Sizes(NamedTuple):
    """A container's CPU and memory."""

    requests: Resources
    limits: Resources

    @property
    def size(self) -> Resources:
        """What its Ray node is to have."""
        return {**self.requests, **self.limits}

    def resized(self, size: Resources) -> dict[str, dict[str, str]]:
        """Each request stays as far below its limit as it is, which keeps the pod's QoS class."""
        requests = {k: n - self.size[k] + self.requests.get(k, 0) for k, n in size.items()}
        limits = {name: size[name] for name in self.limits}
        return {"requests": _quantities(requests), "limits": _quantities(limits)}


class PodResizer:
    def __init__(self, client: lightkube.AsyncClient, namespace: str) -> None:
        self._client = client
        self._namespace = namespace

    async def step(
        self,
        name: str,
        node_id: str,
        limits: ResizeLimits,
        resize_node: Callable[[Resources], Awaitable[None]],
        now_s: float,
    ) -> ResizeProgress:
        with translated(f"read pod {name}"):
            pod = await self._client.get(Pod, name, namespace=self._namespace)
        assert pod.metadata is not None
        assert pod.spec is not None
        before = ResizeStatus.read((pod.metadata.annotations or {}).get(RESIZE_STATUS, ""))
        ray = ray_status(pod)
        asked, has = (
            _sizes(pod.spec.containers[0].resources),
            _sizes(ray.resources if ray else None),
        )
        is_asked = bool(limits.largest) and not before.progress().obstacle
        if before.resizing_at is None and not is_asked:
            return before.progress()
        if has.size.keys() != RESIZABLE.keys():
            raise RefusedError("the kubelet does not report the pod's CPU and memory")
        status, condition = before.model_copy(update={"raylet_id": node_id}), _condition(pod)
        has_failed = status.last_failed_at is not None
        is_settled = asked.size == has.size and (condition is None or has_failed)
        more = growth(has.size, limits.largest) if is_asked else {}
        if before.resizing_at is None or (is_settled and more):
            _check_can_grow(pod, is_settled=is_settled)
            wanted: Resources = total([has.size, more])
        elif is_settled:
            await resize_node(has.size)
            status = status.model_copy(update={"resizing_at": None})
            await self._write_status(pod, status)
            return status.progress(has.size)
        else:
            status = _after_answer(status, pod, has, condition, limits.timeout_s, now_s)
            wanted = {k: min(n, status.room.get(k, n)) for k, n in asked.size.items()}
            wanted = has.size if status.last_failed_at is not None else wanted
        if wanted != asked.size or before.resizing_at is None:
            status = status.model_copy(update={"resizing_at": int(now_s)})
        if status != before:
            # The record goes first. A resize with no record would be left half done after a crash.
            pod = await self._write_status(pod, status)
        if wanted != asked.size:
            await self._ask_for(pod, has.resized(wanted), before)
        return status.progress({} if status.last_failed_at is not None else wanted)

    async def _ask_for(self, pod: Pod, resources: Mapping[str, Any], before: ResizeStatus) -> None:
        assert pod.spec is not None
        container = {"name": pod.spec.containers[0].name, "resources": resources}
        try:
            await self._patch(Pod.Resize, pod, "resize", {}, {"containers": [container]})
        except (RefusedError, InvalidInputError, NotFoundError) as error:
            # A quota or a Role can change, so the pod is not marked as one that failed.
            await self._write_status(pod, before)
            if isinstance(error, NotFoundError):
                raise RefusedError("resizing a pod needs Kubernetes 1.33 or later") from error
            raise

    async def _write_status(self, pod: Pod, status: ResizeStatus) -> Pod:
        return await self._patch(
            Pod, pod, "patch", {"annotations": {RESIZE_STATUS: status.text}}, {}
        )

    async def _patch(
        self, kind: Any, pod: Pod, verb: str, metadata: dict[str, Any], spec: dict[str, Any]
    ) -> Pod:
        """The API server refuses it if the pod has changed since it was read."""
        assert pod.metadata is not None
        name, version = pod.metadata.name or "", pod.metadata.resourceVersion
        patch = {"metadata": {**metadata, "resourceVersion": version}, "spec": spec}
        with translated(f"{verb} pod {name}"):
            patched: Pod = await self._client.patch(
                kind, name, patch, namespace=self._namespace, patch_type=PatchType.STRATEGIC
            )
        return patched


def _check_can_grow(pod: Pod, *, is_settled: bool) -> None:
    """The pod may be older than its group's template."""
    policies = pod.spec.containers[0].resizePolicy if pod.spec else None
    if any(each.restartPolicy != "NotRequired" for each in policies or ()):
        raise RefusedError("the pod's resizePolicy would restart Ray")
    if KUEUE_MANAGED in ((pod.metadata and pod.metadata.labels) or ()):
        raise RefusedError("Kueue admitted the pod at its present size, and would delete it")
    if not is_settled:
        raise RefusedError("something else is resizing the pod")


def _after_answer(
    status: ResizeStatus,
    pod: Pod,
    has: _Sizes,
    condition: PodCondition | None,
    timeout_s: float,
    now_s: float,
) -> ResizeStatus:
    """The record, with what the kubelet has said of a resize that is not complete."""
    if status.last_failed_at is not None:
        return status
    reason, message = (condition.reason, condition.message or "") if condition else ("", "")
    failure = ""
    if reason in ("Deferred", "Infeasible") and (found := _NO_ROOM.search(message)):
        name = "CPU" if found["key"] == "cpu" else "memory"
        free = (int(found["capacity"]) - int(found["used"] or 0)) * _STEPS[name]
        more = free - _other_requests(pod).get(name, 0) - has.requests.get(name, 0)
        # Most tasks ask for whole CPUs, so a fraction more would be paid for and not used.
        most = (has.size[name] + more) // UNIT * UNIT
        if (most := max(most, has.size[name])) < status.room.get(name, math.inf):
            return status.with_room(name, most)
    elif reason in ("Error", "Infeasible"):
        failure = message or f"the kubelet says {reason}"
    if not failure and now_s > (status.resizing_at or 0) + timeout_s:
        failure = ": ".join(filter(None, [f"the resize took over {duration(timeout_s)}", message]))
    if not failure:
        return status
    return status.model_copy(update={"last_failed_at": int(now_s), "last_failed_reason": failure})


def _condition(pod: Pod) -> PodCondition | None:
    """What the kubelet says of a resize. A pending one is newer than one that is in progress."""
    conditions = pod.status.conditions if pod.status else None
    true = {each.type: each for each in conditions or () if each.status == "True"}
    return true.get("PodResizePending") or true.get("PodResizeInProgress")


def _other_requests(pod: Pod) -> Resources:
    assert pod.spec is not None
    sidecars = (each for each in pod.spec.initContainers or () if each.restartPolicy == "Always")
    others = (_sizes(each.resources).requests for each in (*pod.spec.containers[1:], *sidecars))
    return total([*others, _amounts(pod.spec.overhead)])


def _sizes(resources: ResourceRequirements | None) -> _Sizes:
    if resources is None:
        return _Sizes({}, {})
    return _Sizes(_amounts(resources.requests), _amounts(resources.limits))


def _amounts(quantities: Mapping[str, str] | None) -> Resources:
    given = (
        (name, parse_quantity((quantities or {}).get(key, ""))) for name, key in RESIZABLE.items()
    )
    return {name: math.ceil(n * UNIT / _STEPS[name]) * _STEPS[name] for name, n in given if n}


def _quantities(amounts: Resources) -> dict[str, str]:
    return {RESIZABLE[name]: _quantity(name, n // _STEPS[name]) for name, n in amounts.items()}


def _quantity(name: str, steps: int) -> str:
    """The API server shortens `4000m` to `4` and `1048576Ki` to `1Gi`, but not a count of bytes."""
    if name == "CPU":
        return f"{steps}m"
    return str(steps) if steps % 1024 else f"{steps // 1024}Ki"
