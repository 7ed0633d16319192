"""Reads the files of `heliostat simulate`, runs each config, and writes the reports."""

import gc
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from heliostat.config.diagnostics import Config
from heliostat.config.loading import load_config
from heliostat.config.parsing.document import did_you_mean
from heliostat.config.unsized import refuse_unsized
from heliostat.errors import InvalidInputError
from heliostat.model.price_doubts import unpriced_differences
from heliostat.model.spec import ClusterSpec
from heliostat.words.text import plain
from heliostat.words.times import read_length
from heliostat_cli.commands.simulate.lineup import Autoscaler, Run, heliostat_runs, with_ray_runs
from heliostat_cli.commands.simulate.page import html_report
from heliostat_cli.commands.simulate.result import SimulationResults, comparison_data
from heliostat_cli.commands.simulate.view import comparison_view
from heliostat_cli.live_raycluster import read_live_raycluster
from heliostat_cli.options import Output
from heliostat_cli.render import reports
from heliostat_instances.providers.ray_plugin.launcher import read_launcher
from heliostat_sim.random_streams import Span
from heliostat_sim.ray_autoscaler.installed import check_installed_ray
from heliostat_sim.recording.file import is_recording
from heliostat_sim.recording.replay import load_recording
from heliostat_sim.runner import Trial, fitting_interval_s, run_ray_trial, run_trial
from heliostat_sim.workloads.file import load_workload
from heliostat_sim.workloads.workload import JobListFile, Workload

MAX_RUNS = 8
MIN_INTERVAL_S = 1.0


class Inputs(NamedTuple):
    workload: Workload
    runs: list[Run]
    warnings: list[str]
    paths: list[Path]


def read_inputs(
    path: Path,
    configs: list[Path],
    policies: list[Path],
    name: str | None,
    boot: str | None,
    *,
    against_ray: bool = False,
) -> Inputs:
    choices: list[Path | None] = [*policies] or [None]
    files: list[Path | None] = [*configs] or [None]
    pairs = list(product(files, choices))
    if len(pairs) > MAX_RUNS:
        raise InvalidInputError(f"that makes {len(pairs)} runs; one report holds up to {MAX_RUNS}")
    span = None if boot is None else Span(read_length(boot, "--boot"))
    loaded = [_load(config, policy, name) for config, policy in pairs]
    recorded = is_recording(path)
    workload = load_recording(path) if recorded else load_workload(path)
    if span is not None:
        workload = replace(
            workload,
            default_supply=replace(workload.default_supply, boot=span),
            supplies={key: replace(each, boot=span) for key, each in workload.supplies.items()},
        )
    elif recorded:
        workload = replace(workload, caveats=(*workload.caveats, _recorded_boots(workload)))
    for each in loaded:
        refuse_unsized(each.spec)
    said = [warning for each in loaded for warning in each.warnings]
    said += [text for each in loaded for _, text in unpriced_differences(each.spec)]
    warnings = list(dict.fromkeys(said))
    known = {node_type for each in loaded for node_type in each.spec.node_types}
    warnings += [
        f"{path}: provider.node_types.{key} is in no config{did_you_mean(key, known)}"
        for key in workload.supplies
        if key not in known and not recorded
    ]
    specs = [each.spec for each in loaded]
    paths = [path, *configs, *policies]
    if (job_list := workload.job_list) is not None:
        _check_custom_resources(job_list, specs)
        warnings += job_list.warnings
        paths.append(job_list.path)
    configs = configs or [Path(specs[0].name)]
    runs = heliostat_runs(configs, policies, specs)
    if against_ray:
        warnings += filter(None, [check_installed_ray()])
        runs = with_ray_runs(runs, configs)
    return Inputs(workload, runs, warnings, paths)


def _load(config: Path | None, policy: Path | None, name: str | None) -> Config:
    if config is None:
        return read_live_raycluster(policy, name, "give the cluster's file with --config").config()
    return load_config(config, policy, name, read_launcher)


def compare(
    inputs: Inputs, seed: int, interval: str | None, html: Path | None, output: Output
) -> None:
    workload, runs, warnings = inputs.workload, inputs.runs, list(inputs.warnings)
    interval_s = fitting_interval_s(workload, [run.spec for run in runs])
    if interval_s and any(run.autoscaler is Autoscaler.RAY for run in runs):
        # Ray's autoscaler keeps its own pace, so a slower Heliostat would make the result unfair.
        interval_s = 0.0
        warnings.append("this workload is large, and Ray's autoscaler may take very long over it")
    if interval is not None:
        interval_s = read_length(interval, "--round-interval")
    if 0 < interval_s < MIN_INTERVAL_S:
        raise InvalidInputError("--round-interval must be 0, or at least 1s")
    if html is not None:
        _check_writable(html, inputs.paths)
    for warning in warnings:
        print(f"heliostat: warning: {plain(warning)}", file=sys.stderr)
    trials = dict(_trials(workload, runs, seed, interval_s))
    comparison = SimulationResults(workload, seed, interval_s, runs, trials)
    if output is Output.JSON:
        reports.print_json(comparison_data(comparison) | {"warnings": warnings})
    else:
        reports.console().print(comparison_view(comparison))
    if html is not None:
        try:
            html.write_text(html_report(comparison), encoding="utf-8")
        except OSError as error:
            raise InvalidInputError(f"cannot write {html}: {error.strerror}") from error


def _trials(
    workload: Workload, runs: Sequence[Run], seed: int, interval_s: float
) -> Iterator[tuple[str, Trial]]:
    name = TextColumn("{task.description}", markup=False)
    with Progress(
        *(name, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        transient=True,
        refresh_per_second=4,
    ) as progress:
        bars = {run.label: progress.add_task(plain(run.label), total=1) for run in runs}
        for run in runs:

            def show(part: float, label: str = run.label) -> None:
                progress.update(bars[label], completed=part)

            if run.autoscaler is Autoscaler.RAY:
                yield run.label, run_ray_trial(workload, run.spec, seed, show)
            else:
                yield run.label, run_trial(workload, run.spec, seed, interval_s, show)
            gc.collect()


def _recorded_boots(workload: Workload) -> str:
    usual = f"{workload.default_supply.boot.median_s:.0f} s"
    if not workload.supplies:
        return f"The recording has no boot times, so machines take {usual} to start; see --boot."
    medians = (f"{name} {each.boot.median_s:.0f} s" for name, each in workload.supplies.items())
    return (
        "Machines take as long to start as in the recording. The medians are: "
        f"{', '.join(medians)}, any other type {usual}."
    )


def _check_custom_resources(job_list: JobListFile, specs: Iterable[ClusterSpec]) -> None:
    """A column of numbers such as `priority` would otherwise keep every job from running."""
    known = {name for spec in specs for each in spec.node_types.values() for name in each.resources}
    for name, place in job_list.custom_resources.items():
        if name not in known:
            raise InvalidInputError(
                f"{place}: a column of numbers is a resource, and no node type in the configs has "
                f"this one{did_you_mean(name, known)}; rename the column or delete it"
            )


def _check_writable(html: Path, inputs: Sequence[Path]) -> None:
    """Before the runs, which may be long."""
    if os.path.realpath(html) in map(os.path.realpath, inputs):
        raise InvalidInputError(f"--html would overwrite {html}, which is one of the inputs")
    if os.path.isdir(html) or not os.path.isdir(html.parent):  # noqa: PTH112
        raise InvalidInputError(f"cannot write {html}: it must be a file in a folder that exists")
