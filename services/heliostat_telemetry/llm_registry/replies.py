"""The dashboard's replies as models. Only names, counts and amounts are taken from them.

What Serve runs wins over the config that it was given, which lacks overrides and may be missing.

A replica's need is the first of these that is known: the newest replica's placement group, the
bundles in the config, the actor of a replica that runs with no group, what was last seen (see
`merging.py`), and the actor's accelerators. Otherwise it is unknown until a replica starts.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import msgspec

from heliostat.api.telemetry.v1.models_pb2 import Model
from heliostat.config.parsing.document import Document
from heliostat.errors import InvalidInputError, UnavailableError
from heliostat.model.resources import Shape
from heliostat_llm.applications import read_application
from heliostat_llm.bundles import lone_actor_shape, named_accelerator, shape_of
from heliostat_llm.deployment import Application, Deployment, Replicas
from heliostat_llm.messages import (
    MAX_COUNT,
    MAX_DEVICES,
    ONLY_IN_AN_LLM_CONFIG,
    checked_model,
    read_model,
    write_model,
)
from heliostat_llm.scaling import at_capacity
from heliostat_llm.schema import ActorOptions, checked
from heliostat_telemetry.llm_registry.store import Survey

# How Ray's builders begin the name of a model's deployment. The last is that of Ray 2.47.
_LLM_PREFIXES = ("LLMServer:", "DPServer:", "Prefill:", "Decode:", "LLMDeployment")
_INGRESSES = ("OpenAiIngress", "LLMRouter")
_GANG = re.compile(r"(SERVE_GANG::.*)_[0-9]+_[0-9a-f]+", re.DOTALL)
_MAX_PROBLEMS = 5

_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]


class _Bounds(msgspec.Struct):
    min_replicas: _Count
    max_replicas: _Count
    initial_replicas: _Count | None = None


class _Gang(msgspec.Struct):
    gang_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_DEVICES)]


class _Options(msgspec.Struct):
    num_replicas: _Count | None = None
    autoscaling_config: _Bounds | None = None
    gang_scheduling_config: _Gang | None = None
    ray_actor_options: dict[str, Any] | None = None


class _Replica(msgspec.Struct):
    actor_name: str | None = None
    start_time_s: float | None = None
    state: str = ""


class _Running(msgspec.Struct):
    deployment_config: _Options
    replicas: list[_Replica] = []


class _Application(msgspec.Struct):
    deployments: dict[str, _Running]
    deployed_app_config: dict[str, Any] | None = None
    source: str = ""


class _Serve(msgspec.Struct):
    applications: dict[str, Any]
    target_capacity: Annotated[float, msgspec.Meta(ge=0, le=100)] | None = None


class _Bundle(msgspec.Struct):
    unit_resources: dict[str, float] = {}


class _Group(msgspec.Struct):
    name: str = ""
    bundles: list[_Bundle] | None = None


class _Listing(msgspec.Struct):
    total: int
    num_after_truncation: int
    num_filtered: int
    result: list[_Group]
    partial_failure_warning: str | None = None


class GroupBundles(NamedTuple):
    bundles: Mapping[str, list[_Bundle]]
    """By the group's name. The gangs of a deployment share one, without their numbers."""
    problem: str = ""


def read_groups(reply: object) -> GroupBundles:
    try:
        listing = msgspec.convert(Document("", reply, None).part("data", "result").data, _Listing)
    except msgspec.ValidationError:
        raise UnavailableError("its list of placement groups is not in Ray's form") from None
    cut = listing.num_after_truncation < listing.total or len(listing.result) < listing.num_filtered
    bundles = {
        gang[1] if (gang := _GANG.fullmatch(group.name)) else group.name: group.bundles
        for group in listing.result
        if group.bundles
    }
    partial = cut or listing.partial_failure_warning
    return GroupBundles(bundles, "it listed only some of the placement groups" if partial else "")


def read_survey(reply: object, groups: GroupBundles) -> tuple[Survey, list[str]]:
    """Returns the survey, and what is wrong with parts of it."""
    try:
        serve = msgspec.convert(reply, _Serve)
    except msgspec.ValidationError:
        raise UnavailableError("its list of applications is not in Ray's form") from None
    listed: dict[str, frozenset[str] | None] = dict.fromkeys(serve.applications)
    models: list[Model] = []
    ingresses: list[Model] = []
    problems = [f"{groups.problem}, so nothing is removed"] if groups.problem else []
    for name, entry in serve.applications.items():
        try:
            application = msgspec.convert(entry, _Application)
            read = _configured(name, application, problems)
            configured = {each.deployment: each for each in read.deployments + read.others}
            # Serve does not scale an application that was started from Python.
            capacity = None if application.source == "imperative" else serve.target_capacity
            found = {
                key: _model(name, key, running, configured.get(key), groups, capacity)
                for key, running in application.deployments.items()
            }
        except (msgspec.ValidationError, InvalidInputError, UnicodeError):
            problems.append(f"application {name[:80]!a} cannot be read, so its records stand")
            continue
        added = {*_INGRESSES, *(each.deployment for each in read.companions)}
        for key, model in found.items():
            is_ingress = key in added and not read_model(model).accelerators
            (ingresses if is_ingress else models).append(model)
        # Serve lists no deployment while it builds, rebuilds or deletes an application.
        listed[name] = (
            frozenset({*found, *(x.deployment for x in read.deployments)}) if found else None
        )
    return Survey(listed, models, ingresses, not groups.problem), problems[:_MAX_PROBLEMS]


def _configured(name: str, application: _Application, problems: list[str]) -> Application:
    if application.deployed_app_config is None or application.source == "imperative":
        return Application(name)
    try:
        return read_application(Document("", application.deployed_app_config, None))
    except InvalidInputError:
        problems.append(
            f"the config of application {name[:80]!a} cannot be read, so only what Serve runs is "
            "recorded (`heliostat llm report` on its file says why)"
        )
        return Application(name)


def _model(
    application: str,
    name: str,
    running: _Running,
    configured: Deployment | None,
    groups: GroupBundles,
    capacity: float | None,
) -> Model:
    gang = running.deployment_config.gang_scheduling_config
    gang_size = gang.gang_size if gang else None
    model_config = configured if configured and configured.is_llm else None
    replicas = _replicas(running.deployment_config, gang_size or 1, model_config)
    deployment = replace(
        configured or Deployment(application, name, ""),
        application=application,
        replicas=at_capacity(replicas, capacity, gang_size),
        gang_size=gang_size,
        is_llm=model_config is not None or name.startswith(_LLM_PREFIXES),
    )
    if bundles := _bundles(application, name, running, groups):
        gpu_type = named_accelerator(bundles) or deployment.gpu_type
        deployment = replace(deployment, bundles=bundles, gpu_type=gpu_type, may_need_more=False)
    elif model_config is None and deployment.strategy is None:
        deployment = _with_actor(deployment, running, groups)
    model = write_model(deployment)
    for field in ONLY_IN_AN_LLM_CONFIG if model_config is None else ():
        model.ClearField(field)
    return checked_model(model, "a deployment")


def _with_actor(deployment: Deployment, running: _Running, groups: GroupBundles) -> Deployment:
    """Serve shows a replica's actor, but not whether the code asks for a placement group.

    A replica that runs without one settles that. Until then, only an actor with GPUs says much.
    """
    options = Document("", running.deployment_config.ray_actor_options, None)
    shape = lone_actor_shape(checked(options, ActorOptions))
    actor = replace(
        deployment, bundles=(shape,), gpu_type=named_accelerator([shape]), may_need_more=False
    )
    if not groups.problem and any(each.state == "RUNNING" for each in running.replicas):
        return actor
    if deployment.may_need_more and deployment.accelerators:
        return deployment
    if actor.gpus_per_replica:
        return replace(actor, bundles=None, stated_gpus=actor.gpus_per_replica)
    return deployment


def _replicas(options: _Options, gang_size: int, configured: Deployment | None) -> Replicas:
    bounds = options.autoscaling_config
    if bounds is None:
        count = 1 if options.num_replicas is None else options.num_replicas
        return Replicas.fixed(count // gang_size)
    least, most = bounds.min_replicas // gang_size, bounds.max_replicas // gang_size
    # Given no count, Ray's builder sets equal bounds, and its tags do not call that autoscaling.
    if least == most and configured and not configured.replicas.autoscaling:
        return Replicas.fixed(least)
    initial = bounds.initial_replicas
    return Replicas.between(least, most, initial and initial // gang_size)


def _bundles(
    application: str, name: str, running: _Running, groups: GroupBundles
) -> tuple[Shape, ...]:
    """Those of the newest replica, since an update runs old and new ones side by side."""
    if gang := running.deployment_config.gang_scheduling_config:
        whole = groups.bundles.get(f"SERVE_GANG::{application}_{name}", [])
        bundles = whole[: len(whole) // gang.gang_size]
    else:
        newest_first = sorted(running.replicas, key=lambda each: -(each.start_time_s or 0))
        names = (each.actor_name for each in newest_first if each.actor_name)
        bundles = next((groups.bundles[each] for each in names if each in groups.bundles), [])
    return tuple(shape_of(bundle.unit_resources) for bundle in bundles)
