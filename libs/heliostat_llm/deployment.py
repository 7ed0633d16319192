"""Deployments and their application, as far as capacity and usage tags go.

None is unknown, which is not zero.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from heliostat.model.accelerators import is_tpu
from heliostat.model.demand import Strategy
from heliostat.model.resources import UNIT, Shape


@dataclass(frozen=True, slots=True)
class Replicas:
    """A fixed count has equal bounds and does not autoscale. Equal bounds may still autoscale."""

    minimum: int = 1
    maximum: int = 1
    initial: int | None = None
    autoscaling: bool = False

    @classmethod
    def fixed(cls, count: int) -> Self:
        return cls(count, count)

    @classmethod
    def between(cls, minimum: int, maximum: int, initial: int | None = None) -> Self:
        return cls(minimum, maximum, initial, autoscaling=True)

    @property
    def at_start(self) -> int:
        return self.minimum if self.initial is None else self.initial


@dataclass(frozen=True, slots=True)
class Deployment:
    application: str
    deployment: str
    model_id: str
    architecture: str | None = None
    replicas: Replicas = Replicas()
    """As an LLM config counts them: in gangs, if there is a `gang_size`."""
    json_mode: bool = True
    """Every engine that Ray can start has it, so only a reporter's own word turns it off."""
    uses_lora: bool = False
    lora_adapters: int | None = None
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    gang_size: int | None = None
    """The data-parallel size, if Serve starts that many replicas together."""
    gpu_type: str | None = None
    """Named or inferred. Only `bundles` say whether a replica insists on it."""
    bundles: tuple[Shape, ...] | None = None
    """One replica's placement group, with the replica's own actor in the first bundle."""
    strategy: Strategy | None = None
    """None for a gang, which Serve packs as a whole, and where `bundles` is None."""
    stated_gpus: float | None = None
    """One replica's GPUs, from a reporter that does not know the bundles."""

    @property
    def key(self) -> tuple[str, str]:
        return self.application, self.deployment

    @property
    def devices(self) -> int:
        """What the engine is told to use, whatever the bundles reserve."""
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def min_replicas(self) -> int:
        """Serve's replicas: each member of a gang is one."""
        return self.replicas.minimum * (self.gang_size or 1)

    @property
    def max_replicas(self) -> int:
        return self.replicas.maximum * (self.gang_size or 1)

    @property
    def gpus_per_replica(self) -> float | None:
        return self._gpus(1)

    @property
    def gpus_at_min(self) -> float | None:
        return self._gpus(self.min_replicas)

    @property
    def gpus_at_max(self) -> float | None:
        return self._gpus(self.max_replicas)

    def _gpus(self, replicas: int) -> float | None:
        if self.bundles is not None:
            units = sum(dict(bundle).get("GPU", 0) for bundle in self.bundles)
        elif self.stated_gpus is not None:
            units = round(self.stated_gpus * UNIT)
        elif replicas == 0 or is_tpu(self.gpu_type):
            units = 0
        else:
            return None
        return units * replicas / UNIT


@dataclass(frozen=True, slots=True)
class Companion:
    """A deployment that serves no model, such as the ingress, but takes room."""

    application: str
    deployment: str
    replicas: Replicas
    bundles: tuple[Shape, ...]
    strategy: Strategy | None = None
    """None if a replica is one actor, with no placement group."""


@dataclass(frozen=True, slots=True)
class Application:
    name: str
    deployments: tuple[Deployment, ...] = ()
    companions: tuple[Companion, ...] = ()
    warnings: tuple[str, ...] = ()
    complete: bool = True
    """False if it may have models besides `deployments`: in its own code, or in unread files."""
    conditions: tuple[str, ...] = ()
    """What was not weighed, and so must be true for a fit to hold. Each reads on from "if"."""
    full_replicas: Mapping[str, Replicas] = field(default_factory=dict)
    """By deployment, before `target_capacity`."""

    def at_full_capacity(self) -> Self:
        full = self.full_replicas
        return replace(
            self,
            deployments=tuple(replace(d, replicas=full[d.deployment]) for d in self.deployments),
            companions=tuple(replace(c, replicas=full[c.deployment]) for c in self.companions),
        )
