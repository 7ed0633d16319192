"""The pod annotation `ray.io/ippr-status`, in which an autoscaler keeps a resize's progress.

The format is that of Ray's autoscaler, so that either can carry on what the other has begun.
"""

from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from heliostat.model.provider import ResizeProgress
from heliostat.model.resources import MAX_AMOUNT, UNIT, Resources, describe_amount
from heliostat_instances.providers.kuberay.pods import MAX_DETAIL_CHARS, PodSummary

_Amount = Annotated[float, Field(le=MAX_AMOUNT, allow_inf_nan=False)]


class ResizeStatus(BaseModel):
    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"), populate_by_name=True, frozen=True
    )

    raylet_id: str | None = None
    resizing_at: int | None = None
    """When the pod was last patched. It is cleared once the raylet has the pod's size."""
    suggested_max_cpu: _Amount | None = None
    """The most that the kubelet has said there is room for, and likewise for memory."""
    suggested_max_memory: int | None = Field(default=None, le=MAX_AMOUNT)
    last_failed_at: int | None = None
    """Once it is set, the pod is not asked to grow again."""
    last_failed_reason: str | None = None

    @classmethod
    def read(cls, text: str) -> Self:
        """One that cannot be read counts as none, and the next resize replaces it."""
        try:
            return cls.model_validate_json(text)
        except ValidationError:
            return cls()

    @property
    def text(self) -> str:
        return self.model_dump_json(by_alias=True)

    @property
    def room(self) -> Resources:
        given = {"CPU": self.suggested_max_cpu, "memory": self.suggested_max_memory}
        return {name: round(most * UNIT) for name, most in given.items() if most is not None}

    def with_room(self, name: str, units: int) -> Self:
        if name == "CPU":
            return self.model_copy(update={"suggested_max_cpu": units / UNIT})
        return self.model_copy(update={"suggested_max_memory": units // UNIT})

    def progress(self, target: Resources | None = None) -> ResizeProgress:
        obstacle = ""
        if self.last_failed_at is not None:
            obstacle = " ".join((self.last_failed_reason or "").split())[:MAX_DETAIL_CHARS]
            obstacle = obstacle or "the pod's last resize failed"
        elif self.room:
            amounts = " and ".join(describe_amount(name, n) for name, n in self.room.items())
            obstacle = f"the pod's Kubernetes node had room for only {amounts}"
        return ResizeProgress(self.resizing_at is not None, target or {}, obstacle)


def recorded_resizes(pods: Mapping[str, PodSummary]) -> dict[str, ResizeProgress]:
    return {
        name: ResizeStatus.read(pod.resize_status).progress()
        for name, pod in pods.items()
        if pod.resize_status
    }
