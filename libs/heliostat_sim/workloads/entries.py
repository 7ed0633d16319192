"""The entries of a workload file's `work`. `docs/simulation.md` says what each key means."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from heliostat.config.fields import ConfigSection, Count, Name, Number
from heliostat.config.labels import label_rule
from heliostat.config.parsing.document import Document, did_you_mean, shown
from heliostat.model.demand import Bundle, Strategy
from heliostat.model.resources import DEVICE_RESOURCES, to_fixed, to_shape
from heliostat_sim.ray.jobs import JobKind, Work
from heliostat_sim.workloads.values import CountRange, Quantity, Time, TimeSpan
from heliostat_sim.workloads.workload import MAX_JOBS

MAX_BUNDLES = 10_000

_KINDS = {"tasks": JobKind.TASK, "groups": JobKind.GROUP, "replicas": JobKind.REPLICA}
_Level = Annotated[Number, Field(le=100_000)]
_Weight = Annotated[Number, Field(le=10**6)]


class WorkEntry(ConfigSection):
    model_config = ConfigDict(extra="forbid")

    name: Name
    kind: str = "tasks"
    resources: dict[Name, Quantity]
    labels: dict[Name, str] = Field(default_factory=dict)
    at: Time = 0.0
    until: Time = math.inf

    def bundle(self) -> Bundle:
        selector = tuple(sorted(label_rule(key, text) for key, text in self.labels.items()))
        return Bundle(to_shape(to_fixed(self.resources, self.name)), (selector,))

    @cached_property
    def template(self) -> Work:
        """Its work, with no end."""
        return self._work()

    def _work(self) -> Work:
        return Work((self.bundle(),), kind=_KINDS.get(self.kind, JobKind.ACTOR), name=self.name)


class Batches(WorkEntry):
    """Tasks, actors or placement groups that arrive in batches and run for a time."""

    count: CountRange = (1, 1)
    runs: TimeSpan
    every: Time | None = None
    per_hour: Annotated[Number, Field(gt=0, le=MAX_JOBS)] | None = None
    daily: Annotated[list[_Weight], Field(min_length=1, max_length=288)] | None = None
    after_each: Name | None = None
    after_all: Name | None = None
    concurrency: Annotated[Count, Field(ge=1)] | None = None
    objects: Time = 0.0

    @property
    def follows(self) -> str | None:
        return self.after_each or self.after_all

    def _work(self) -> Work:
        return replace(super()._work(), objects_s=self.objects)


class GroupsEntry(Batches):
    bundles: Annotated[Count, Field(ge=1, le=MAX_BUNDLES)]
    strategy: Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"] = "PACK"

    def _work(self) -> Work:
        bundles = (self.bundle(),) * self.bundles
        return replace(super()._work(), bundles=bundles, strategy=Strategy[self.strategy])


class ReplicasEntry(WorkEntry):
    """Actors whose number follows a curve, as a Serve deployment's does."""

    levels: Annotated[list[_Level], Field(min_length=1, max_length=10_000)]
    every: Time = 3600.0
    noise: Annotated[Number, Field(le=1)] = 0.0


class RequestResourcesEntry(WorkEntry):
    """A call of `request_resources`."""

    count: Annotated[Count, Field(le=MAX_JOBS)]


_MODELS: dict[str, type[WorkEntry]] = {
    "tasks": Batches,
    "actors": Batches,
    "groups": GroupsEntry,
    "replicas": ReplicasEntry,
    "request_resources": RequestResourcesEntry,
}


def read_entry(part: Document, earlier: dict[str, WorkEntry], duration_s: float) -> WorkEntry:
    kind = part.part("kind").data or "tasks"
    if not isinstance(kind, str) or kind not in _MODELS:
        raise part.error(f"must be one of {', '.join(_MODELS)}, not {shown(kind)}", "kind")
    known = _MODELS[kind].model_fields
    for key in part.data if isinstance(part.data, dict) else ():
        others = [name for name, model in _MODELS.items() if key in model.model_fields]
        if others and kind not in others:
            raise part.error(f"is for the kind {' or '.join(others)}, not for {kind}", key)
        # Said first, since a misspelt key would otherwise be reported as a missing one.
        if not others:
            raise part.error(f"unknown key{did_you_mean(key, known)}", str(key))
    entry = part.validate(_MODELS[kind])
    if entry.name in earlier:
        raise part.error(f"{entry.name!r} is the name of an earlier entry", "name")
    if entry.at >= min(entry.until, duration_s):
        raise part.error("must be before `until` and within the workload's duration", "at")
    for name, amount in entry.resources.items():
        if mistake := amount_mistake(name, amount):
            raise part.error(mistake, "resources", name)
    if isinstance(entry, GroupsEntry) and not entry.bundle().shape:
        raise part.error("a group's bundles must reserve something", "resources")
    if isinstance(entry, Batches | ReplicasEntry) and entry.every == 0:
        raise part.error("must be above 0", "every")
    if isinstance(entry, Batches):
        _check_arrivals(part, entry, earlier)
    return entry


def amount_mistake(resource: str, amount: float) -> str:
    """Why Ray would refuse a request for this amount, or else empty."""
    if resource in DEVICE_RESOURCES and amount > 1 and amount % 1:
        return "Ray takes only whole devices above 1"
    return "Ray counts in steps of 0.0001" if 0 < amount < 0.0001 else ""


def _check_arrivals(part: Document, entry: Batches, earlier: dict[str, WorkEntry]) -> None:
    given = entry.model_fields_set
    ways = [key for key in ("every", "per_hour", "after_each", "after_all") if key in given]
    if len(ways) > 1:
        raise part.error(f"cannot go with `{ways[0]}`", ways[1])
    if entry.daily is not None and not (entry.per_hour and any(entry.daily)):
        raise part.error("needs `per_hour`, and a weight above 0", "daily")
    if "until" in given and not ways:
        raise part.error("needs `every` or `per_hour`", "until")
    if entry.follows is None:
        return
    for key in sorted(given & {"at", "until"}):
        raise part.error(f"cannot go with `{ways[0]}`", key)
    if not isinstance(earlier.get(entry.follows), Batches):
        cause = f"{entry.follows!r} is not an earlier entry of tasks, actors or groups"
        raise part.error(
            cause + did_you_mean(entry.follows, earlier.keys() - {entry.follows}), ways[0]
        )
