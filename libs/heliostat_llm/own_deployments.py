"""The deployments of an application that the user's own code builds.

An entry of `deployments` overrides options of code that is not read here, so what the entry leaves
out is unknown. Its `ray_actor_options` replace the code's whole, but a placement group in the code
stays. That is how most vLLM applications get their GPUs, so an actor without one proves nothing.

Routers and the like are the exception, and are told by their names. An engine's parallelism is
never counted as GPUs, because only the code knows what it does with the number. It can only show
that the stated GPUs are a lower bound.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from heliostat.config.parsing.document import Document
from heliostat.model.reason import counted
from heliostat_llm.bundles import with_placement
from heliostat_llm.deployment import Application, Deployment, Replicas
from heliostat_llm.engine_settings import EngineSettings, engine_settings
from heliostat_llm.scaling import Scaling, at_capacity, overridden, unread_options
from heliostat_llm.schema import Options, checked

_FRONT_NAME = re.compile("router|ingress|gateway|proxy|front|api$", re.IGNORECASE)
_ENGINE_NAME = re.compile("(llm|engine)(?!.*(router|ingress|gateway|proxy))", re.IGNORECASE)


def read_own_application(
    name: str, entry: Document, listed: Mapping[str, Document], capacity: float | None
) -> Application:
    """`listed` has the entries of its `deployments`, by name."""
    if not listed:
        warning = (
            f"{entry.place()}: the need of application {name} is unknown, since only its code "
            "says what it runs; list its `deployments` with their replicas and resources"
        )
        return Application(name, warnings=(warning,), complete=False, need_known=False)
    stated = {key: _as_stated(name, key, each) for key, each in listed.items()}
    with_devices = {key for key, each in stated.items() if each.accelerators}
    # The settings of the whole application are meant for those that may run a model.
    engines = set(filter(_ENGINE_NAME.search, stated)) or with_devices or set(stated)
    own, full, warnings, conditions = [], {}, [], []
    for key, document in listed.items():
        places = [document.part("user_config"), _variables(document.part("ray_actor_options"))]
        if key in engines:
            places += [entry.part("args"), _variables(entry)]
        settings = engine_settings(places)
        scaling = overridden(Scaling(Replicas()), document)
        is_helper = bool(with_devices) and key not in engines and bool(_FRONT_NAME.search(key))
        doubt = _doubt(stated[key], document, settings, is_helper=is_helper)
        full[key] = scaling.replicas
        own.append(
            replace(
                stated[key],
                replicas=at_capacity(scaling.replicas, capacity, None),
                gpu_memory=settings.gpu_memory,
                may_need_more=bool(doubt),
            )
        )
        warnings.append(scaling.warning)
        if doubt:
            hint = ""
            if settings.devices:
                hint = f" Its parallelism suggests {counted(settings.devices, 'device')} each."
            warnings.append(
                f"{document.place()}: the need of {key} is unknown, since {doubt}.{hint} To have "
                "it counted, state placement_group_bundles, or ray_actor_options with num_gpus "
                "(0 for none)"
            )
        elif not _states_replicas(document):
            warnings.append(
                f"{document.place()}: {key} states no count of replicas, so Serve's default of 1 "
                "is counted; its code may set another"
            )
            conditions.append(f"the code of {key} leaves it at 1 replica")
        for setting, cause in unread_options(document, in_group=bool(stated[key].strategy)):
            warnings.append(f"{setting.place()}: {cause}")
            conditions.append(f"{setting.field()} adds nothing to the need")
    return Application(
        name,
        own=tuple(own),
        warnings=tuple(filter(None, warnings)),
        complete=False,
        conditions=tuple(conditions),
        full_replicas=full,
    )


def _as_stated(application: str, name: str, document: Document) -> Deployment:
    bare = Deployment(application, name, "", is_llm=False)
    return with_placement(bare, checked(document, Options), document)


def _doubt(
    stated: Deployment, document: Document, settings: EngineSettings, *, is_helper: bool
) -> str:
    """Why a replica may reserve more than the entry states. Empty if nothing suggests that.

    A helper is named as a router or the like, and is in an application that does state its GPUs.
    """
    if stated.bundles is None:
        return "the file states no resources for it"
    shared_actors = document.part("deployment_actors").entries()
    if any(each.part("actor_options", "num_gpus").data for each in shared_actors):
        return "the GPUs of its deployment_actors are not counted"
    if stated.strategy is not None:
        return ""
    if document.part("placement_group_strategy").data:
        return "it has a placement_group_strategy for bundles that only its code states"
    devices = sum(map(math.ceil, stated.accelerators.values()))
    says_none = document.part("ray_actor_options", "num_gpus").data is not None
    if not (devices or says_none) and (stated.gpu_type or not is_helper):
        return "its actor has no GPU, but its code may reserve some in a placement group"
    if (settings.devices or 0) > max(devices, 1):
        return f"its actor has {counted(devices, 'device')}, too few for its engine"
    return ""


def _states_replicas(document: Document) -> bool:
    return any(document.part(key).data for key in ("num_replicas", "autoscaling_config"))


def _variables(holder: Document) -> Document:
    return holder.part("runtime_env", "env_vars")
