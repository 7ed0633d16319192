"""Reads the files of `heliostat llm report` and `fit`, and runs the first."""

from collections.abc import Sequence
from pathlib import Path

from heliostat.config.loading import load_policy
from heliostat.errors import InvalidInputError
from heliostat_cli.commands.llm.views import report_view
from heliostat_cli.options import Output, read_argument
from heliostat_cli.render import reports
from heliostat_instances.providers.ray_plugin.launcher import read_launcher
from heliostat_llm.cluster import Site, parse_site, site_of_manifest
from heliostat_llm.lookups import LocalFiles
from heliostat_llm.serve_file import ServeFile, parse_serve_file
from heliostat_llm.summary import model_data, other_data, totals_data
from heliostat_llm.tags import usage_tags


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


def _folders(pairs: Sequence[str], flag: str) -> dict[str, Path]:
    found = {}
    for pair in pairs:
        model_id, _, folder = pair.partition("=")
        if not (model_id and folder):
            raise InvalidInputError(f"{flag} takes a model's id, = and a folder, not {pair!r}")
        found[model_id] = Path(folder).expanduser()
    return found
