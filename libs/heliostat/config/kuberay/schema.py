"""The parts of the RayCluster CRD that bear on scaling, with its defaults.

A number of the wrong type, such as `"3"` for 3, is read as it was meant. `admission` says that
Kubernetes would refuse it.
"""

from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field
from pydantic.alias_generators import to_camel

from heliostat.config.fields import (
    MAX_LABELS,
    MAX_NODE_TYPES,
    MAX_RESOURCES,
    ConfigSection,
    Integer,
    Name,
    without_nulls,
)

HEAD_GROUP = "headgroup"
RAY_CONTAINER = ("template", "spec", "containers", 0)
MAX_INT32 = 2**31 - 1


def _as_text(value: object) -> object:
    return str(value) if isinstance(value, int | float) else value


def _first_only(value: object) -> object:
    return value[:1] if isinstance(value, list) else value


Int32 = Annotated[Integer, Field(ge=-MAX_INT32 - 1, le=MAX_INT32)]
Text = Annotated[str, BeforeValidator(_as_text)]
Settings = Annotated[
    dict[Name, Text],
    Field(max_length=MAX_RESOURCES),
    BeforeValidator(without_nulls),
    Field(default_factory=dict),
]
Labels = Annotated[
    dict[Name, str],
    Field(max_length=MAX_LABELS),
    BeforeValidator(without_nulls),
    Field(default_factory=dict),
]


class _CrdModel(ConfigSection):
    model_config = ConfigDict(alias_generator=to_camel)


class Metadata(_CrdModel):
    name: Name | None = None
    generate_name: Name | None = None
    namespace: str = ""
    uid: Name | None = None


class Requirements(_CrdModel):
    limits: Settings
    requests: Settings


class Container(_CrdModel):
    resources: Requirements = Field(default_factory=lambda: Requirements.model_validate({}))
    command: list[Text] = Field(default_factory=list)
    args: list[Text] = Field(default_factory=list)


class PodSpec(_CrdModel):
    # Ray runs in the first container, and the others are not ours to judge.
    containers: Annotated[list[Container], BeforeValidator(_first_only)]
    node_selector: Settings
    restart_policy: str = ""


class Template(_CrdModel):
    spec: PodSpec


class GroupSpec(_CrdModel):
    template: Template
    ray_start_params: Settings
    resources: Settings
    labels: Labels

    @property
    def container(self) -> Container:
        return self.template.spec.containers[0]


class WorkerGroup(GroupSpec):
    group_name: Name
    min_replicas: Int32 = 0
    max_replicas: Int32 = MAX_INT32
    num_of_hosts: Int32 = 1
    idle_timeout_seconds: Int32 | None = None
    priority: Int32 = 0
    suspend: bool = False


class AutoscalerOptions(_CrdModel):
    idle_timeout_seconds: Int32 | None = None
    upscaling_mode: str = "Default"
    version: str | None = None


class CrdSpec(_CrdModel):
    """The groups are read one by one, so that a fault in one leaves the others."""

    worker_group_specs: Annotated[list[Any], Field(max_length=MAX_NODE_TYPES)] | None = None
    autoscaler_options: AutoscalerOptions = Field(default_factory=AutoscalerOptions)
    enable_in_tree_autoscaling: bool = False
    suspend: bool = False
    idle_suspend: bool = False
    ray_version: Text = ""

    @property
    def is_suspended(self) -> bool:
        return self.suspend or self.idle_suspend
