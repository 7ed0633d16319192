"""Reads the files of `heliostat llm report` and `fit`, and writes the report's JSON form."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from heliostat.config.loading import load_policy
from heliostat.errors import InvalidInputError
from heliostat.model.resources import UNIT, Shape
from heliostat_cli.commands.llm.views import report_view
from heliostat_cli.options import Output, read_argument
from heliostat_cli.render import reports
from heliostat_instances.providers.ray_plugin.launcher import read_launcher
from heliostat_llm.cluster import Site, parse_site, site_of_manifest
from heliostat_llm.deployment import Deployment
from heliostat_llm.lookups import LocalFiles
from heliostat_llm.serve_file import ServeFile, parse_serve_file
from heliostat_llm.tags import usage_tags
from heliostat_llm.totals import total_of


def local_files(
    file: Path, model_dirs: Sequence[str], lora_dirs: Sequence[str], list_buckets: bool
) -> LocalFiles:
    models, adapters = _folders(model_dirs, "--model-dir"), _folders(lora_dirs, "--lora-dir")
    return LocalFiles(file.parent, models, adapters, list_buckets)


def load_models(file: Path, files: LocalFiles, name: str | None) -> ServeFile:
    return parse_serve_file(*read_argument(file), files, name)


def refuse_if_empty(file: Path, models: ServeFile) -> None:
    """With nothing to check or record, success would tell a pipeline that all is well."""
    if not (models.deployments or models.others):
        raise InvalidInputError("; ".join([f"{file} lists no deployment", *models.warnings]))


def load_site(
    models: ServeFile, config: Path | None, policy: Path | None, name: str | None
) -> Site | None:
    """`name` has been spent on the RayService, if there is one."""
    if config is not None:
        return parse_site(
            *read_argument(config),
            load_policy(policy),
            None if models.service else name,
            read_launcher,
        )
    return site_of_manifest(models.service, load_policy(policy)) if models.service else None


def print_report(
    file: Path, files: LocalFiles, config: Path | None, name: str | None, output: Output
) -> None:
    models = load_models(file, files, name)
    deployments, others = models.deployments, models.others
    warnings = models.warnings + files.warnings
    with_lora = (each.model_id for each in deployments if each.uses_lora)
    if stray := min(files.strays((each.model_id for each in deployments), with_lora), default=""):
        raise InvalidInputError(stray)
    try:
        if site := load_site(models, config, None, name):
            deployments = list(map(site.with_inferred_type, deployments))
            others = list(map(site.with_inferred_type, others))
    except InvalidInputError as error:
        if config is not None:
            raise
        warnings.append(f"no accelerator is inferred from the cluster: {error}")
    data = {
        "tags": usage_tags(deployments, len(models.applications)),
        "models": list(map(model_data, deployments)),
        "other_deployments": list(map(other_data, others)),
        **totals_data(deployments + others, models.unknown_applications),
        "warnings": list(dict.fromkeys(warnings)),
    }
    if output is Output.JSON:
        reports.print_json(data)
    else:
        reports.console(is_wide=True).print(report_view(data))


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


def _folders(pairs: Sequence[str], flag: str) -> dict[str, Path]:
    found = {}
    for pair in pairs:
        model_id, _, folder = pair.partition("=")
        if not (model_id and folder):
            raise InvalidInputError(f"{flag} takes a model's id, = and a folder, not {pair!r}")
        found[model_id] = Path(folder).expanduser()
    return found
