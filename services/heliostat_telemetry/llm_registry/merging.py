"""How accounts of one deployment are put together, so that unknown never replaces known.

A repeated report changes what it gives and keeps the rest. Another `model_id` starts the record
again. Another GPU type, GPU count or parallelism drops the earlier bundles.
"""

import math
from collections.abc import Collection

from heliostat.api.telemetry.v1.models_pb2 import Model, ModelRecord
from heliostat.model import accelerators
from heliostat_llm.messages import read_model

_SHAPE = ("tensor_parallel", "pipeline_parallel", "gpu_type")
_PLACEMENT = ("bundles", "strategy", "gpus_per_replica")
_GO_WITH_BUNDLES = (*_PLACEMENT, "gang_size", "gpu_type")


def after_report(old: Model | None, new: Model) -> Model:
    if old is None or _differ(old, new, "model_id"):
        return _overlay(Model(), new)
    outdated: tuple[str, ...] = ()
    if new.bundles:
        outdated = _GO_WITH_BUNDLES
    elif _differ(old, new, *_SHAPE) or (
        new.HasField("gpus_per_replica")
        and new.gpus_per_replica != read_model(old).gpus_per_replica
    ):
        outdated = _PLACEMENT
    merged = _overlay(old, new, outdated)
    merged.other_deployment = old.other_deployment and new.other_deployment
    return merged


def after_poll(old: Model | None, new: Model, *, whole: bool) -> Model:
    """A model at zero replicas has no placement group to show, and a partial poll may miss it."""
    if old is None or not old.bundles or (new.bundles and whole) or _reshaped(old, new):
        return new
    seen = Model(bundles=old.bundles, strategy=old.strategy, gpu_type=old.gpu_type)
    return _overlay(new, seen)


def record_of(reported: Model | None, live: Model | None, hardware: Collection[str]) -> ModelRecord:
    """The dashboard has the last word on what it shows. Reports give the rest."""
    if reported and live and _sees_only_the_actor(live, reported):
        live = _overlay(live, Model(), _PLACEMENT)
    shown = ("gang_size", *_PLACEMENT * live.HasField("gpus_per_replica")) if live else ()
    model = _overlay(reported or Model(), live or Model(), shown)
    model.other_deployment = all(each.other_deployment for each in (reported, live) if each)
    deployment, inferred = read_model(model), {}
    tpus = sum(run.resources.get("TPU", 0) * (run.count or 1) for run in model.bundles)
    devices = math.ceil(deployment.gpus_per_replica or tpus)
    if not (model.tensor_parallel or model.other_deployment):
        inferred["tensor_parallel"] = max(devices // deployment.pipeline_parallel, 1)
    elif not model.pipeline_parallel and devices > model.tensor_parallel > 0:
        inferred["pipeline_parallel"] = devices // model.tensor_parallel
    record = ModelRecord(
        model=model,
        reported=reported is not None,
        live=live is not None,
        inferred=inferred,
        gpus_at_min=deployment.gpus_at_min,
        gpus_at_max=deployment.gpus_at_max,
    )
    for name, value in inferred.items():
        setattr(record.model, name, value)
    on_cpus = deployment.gpus_per_replica == 0 and not tpus
    if not (model.gpu_type or on_cpus) and (found := accelerators.infer(hardware, tpu=tpus > 0)):
        record.model.gpu_type = found
        record.inferred.append("gpu_type")
    return record


def _sees_only_the_actor(live: Model, reported: Model) -> bool:
    """A report may tell of workers outside the replica, or of a group that is not there yet."""
    seen, said = read_model(live), read_model(reported)
    devices = sum(seen.accelerators.values())
    if not said.is_llm:
        return bool(said.strategy) and seen.bundles is None
    from_a_builder = live.HasField("tensor_parallel") or (seen.is_llm and devices > 0)
    if from_a_builder or len(seen.bundles or ()) > 1:
        return False
    if said.gpus_per_replica is None:
        return math.ceil(devices) < said.devices
    return devices < said.gpus_per_replica


def _reshaped(old: Model, new: Model) -> bool:
    """Where a config was read, no GPU type means that it names none."""
    if new.HasField("gpus_per_replica") and len(read_model(old).bundles or ()) == 1:
        return new.gpus_per_replica != read_model(old).gpus_per_replica
    if new.HasField("tensor_parallel"):
        return any(getattr(old, name) != getattr(new, name) for name in _SHAPE)
    return _differ(old, new, *_SHAPE)


def _differ(old: Model, new: Model, *names: str) -> bool:
    pairs = ((getattr(old, name), getattr(new, name)) for name in names)
    return any(before and now and before != now for before, now in pairs)


def _overlay(under: Model, over: Model, outdated: tuple[str, ...] = ()) -> Model:
    fields = {field.name: value for field, value in under.ListFields()}
    dropped = set(outdated)
    if over.WhichOneof("replicas"):
        dropped |= {"fixed_replicas", "autoscaling"}
    fields = {name: value for name, value in fields.items() if name not in dropped}
    model = Model(**fields | {field.name: value for field, value in over.ListFields()})
    if not model.uses_lora:
        model.ClearField("lora_adapters")
    if model.bundles:
        model.ClearField("gpus_per_replica")
    return model
