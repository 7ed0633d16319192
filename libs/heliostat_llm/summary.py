"""Deployments as plain data: the JSON of `heliostat llm`, from which its tables are made too.

Each member of a gang counts as a replica, and a gang has no `strategy`. An actor outside a
placement group shows as one bundle with no `strategy`. A TPU `topology` has no `bundles`, because
the replica reserves its slice once it runs.
"""

from collections.abc import Sequence
from typing import Any

from heliostat.api.telemetry.v1 import models_pb2
from heliostat.model.resources import UNIT, Shape
from heliostat_llm.deployment import Deployment
from heliostat_llm.totals import total_of


def record_data(deployment: Deployment, record: models_pb2.ModelRecord) -> dict[str, Any]:
    origin = {"reported": record.reported, "live": record.live, "inferred": list(record.inferred)}
    return (model_data if deployment.is_llm else other_data)(deployment) | origin


def model_data(model: Deployment) -> dict[str, Any]:
    bundles = None
    if model.bundles:
        first, *rest = map(_amounts, model.bundles)
        # As in Ray, the bundle with the replica's actor always has these two.
        bundles = [{"CPU": 0, "GPU": 0} | first, *rest]
    return _deployment_data(model) | {
        "model_id": model.model_id,
        "architecture": model.architecture,
        "gang_size": model.gang_size,
        "tensor_parallel_size": model.tensor_parallel,
        "pipeline_parallel_size": model.pipeline_parallel,
        "num_devices": model.devices,
        "json_mode": model.json_mode,
        "uses_lora": model.uses_lora,
        "lora_adapters": model.lora_adapters,
        "bundles": bundles,
    }


def other_data(other: Deployment) -> dict[str, Any]:
    bundles = other.bundles
    cpus = sum(dict(shape).get("CPU", 0) for shape in bundles) / UNIT if bundles else None
    return _deployment_data(other) | {
        "cpus_per_replica": number(cpus),
        "bundles": list(map(_amounts, bundles)) if bundles else None,
    }


def totals_data(deployments: Sequence[Deployment], unknown_apps: Sequence[str]) -> dict[str, Any]:
    least = total_of(((each, each.min_replicas) for each in deployments), unknown_apps)
    most = total_of(((each, each.max_replicas) for each in deployments), unknown_apps)
    return {
        "gpus_at_min": number(least.gpus),
        "gpus_at_max": number(most.gpus),
        "known_gpus_at_min": number(least.known_gpus),
        "known_gpus_at_max": number(most.known_gpus),
        "other_accelerators": {
            name: {"at_min": number(least.accelerators[name]), "at_max": number(amount)}
            for name, amount in most.accelerators.items()
            if name != "GPU"
        },
        "unknown": most.unknown,
    }


def number(value: float | None) -> float | None:
    """A whole number is written as one."""
    return int(value) if value is not None and value == int(value) else value


def _deployment_data(deployment: Deployment) -> dict[str, Any]:
    initial = deployment.replicas.initial
    return {
        "application": deployment.application,
        "deployment": deployment.deployment,
        "autoscaling": deployment.replicas.autoscaling,
        "min_replicas": deployment.min_replicas,
        "max_replicas": deployment.max_replicas,
        "initial_replicas": initial and initial * (deployment.gang_size or 1),
        "strategy": deployment.strategy.name if deployment.strategy else None,
        "gpu_type": deployment.gpu_type,
        "gpu_memory_utilization": deployment.gpu_memory,
        "gpus_per_replica": number(deployment.gpus_per_replica),
        "gpus_at_min": number(deployment.gpus_at_min),
        "gpus_at_max": number(deployment.gpus_at_max),
    }


def _amounts(shape: Shape) -> dict[str, float | None]:
    return {name: number(units / UNIT) for name, units in shape}
