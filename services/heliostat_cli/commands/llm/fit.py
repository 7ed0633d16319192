"""Runs `heliostat llm fit`, and writes its JSON form."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from heliostat.errors import InvalidInputError
from heliostat.model.spec import ClusterSpec
from heliostat_cli.commands.llm.report import (
    load_models,
    load_site,
    refuse_if_empty,
)
from heliostat_cli.commands.llm.views import fit_view
from heliostat_cli.live_raycluster import read_live_raycluster
from heliostat_cli.options import Output
from heliostat_cli.render import reports
from heliostat_llm.cluster import site_of_manifest
from heliostat_llm.fit import Case, check_fit
from heliostat_llm.lookups import LocalFiles
from heliostat_llm.summary import model_data, number, other_data
from heliostat_llm.upgrade import upgrade_of


class FitVerdict(NamedTuple):
    """Of all the cases that gate."""

    fits: bool
    proven: bool


def print_fit(
    file: Path,
    config: Path | None,
    policy: Path | None,
    name: str | None,
    gates: Sequence[str],
    accelerators: Sequence[str],
    output: Output,
) -> FitVerdict:
    models = load_models(file, LocalFiles(file.parent), name)
    refuse_if_empty(file, models)
    site = load_site(models, config, policy, name)
    if site is None:
        otherwise = f"{file} describes no cluster; give one with --config"
        site = site_of_manifest(*read_live_raycluster(policy, None, otherwise))
    for pair in accelerators:
        group, _, accelerator = pair.partition("=")
        if not (group and accelerator):
            raise InvalidInputError(f"--accelerator takes a group, = and a name, not {pair!r}")
        site = site.with_stated(group, accelerator)
    fit = check_fit(models.applications, site, upgrade_of(models.service))
    cases = {"minimum": fit.minimum, "maximum": fit.maximum, "upgrade": fit.upgrade}
    fits = all(cases[each].fits for each in gates)
    proven = all(cases[each].proven for each in gates)
    conditions = [each for gate in gates for each in cases[gate].conditions] if fits else []
    data = {
        "fits": fits,
        "proven": proven,
        "unproven": list(dict.fromkeys(conditions)),
        "unknown": list(dict.fromkeys(x for gate in gates for x in cases[gate].total.unknown)),
        "gates": [each for each in cases if each in gates],
        "cases": {each: _case_data(case, fit.site.spec) for each, case in cases.items()},
        "models": [model_data(site.with_inferred_type(each)) for each in models.deployments],
        "other_deployments": [other_data(site.with_inferred_type(each)) for each in models.others],
        "assumptions": fit.assumptions,
        "warnings": [*models.warnings, *fit.warnings, *site.warnings],
    }
    if output is Output.JSON:
        reports.print_json(data)
    else:
        reports.console().print(fit_view(data))
    return FitVerdict(fits, proven)


def _case_data(case: Case, spec: ClusterSpec) -> dict[str, Any]:
    layout = case.finding.layout
    return {
        "fits": case.fits,
        "proven": case.proven,
        "unproven": case.conditions,
        "gpus": number(case.total.gpus),
        "known_gpus": number(case.total.known_gpus),
        "other_accelerators": {
            name: number(amount)
            for name, amount in case.total.accelerators.items()
            if name != "GPU"
        },
        "unknown": case.total.unknown,
        "nodes": layout.workers,
        "price_per_hour": layout.price_per_hour(spec) if case.finding.whole else None,
        "prices_estimated": any(
            spec.node_types[each.node_type].price_per_hour is None for each in layout.hosts
        ),
        "placements": [
            {
                "node_type": each.node_type,
                "count": each.copies,
                "head": each.is_head,
                "bundles": dict(each.holds),
            }
            for each in layout.hosts
        ],
        "blockers": list(map(asdict, case.finding.blockers)),
    }
