"""Reads the files of `heliostat simulate`, runs each config, and writes the reports."""

import gc
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from heliostat.config.loading import load_config
from heliostat.config.parsing.document import did_you_mean
from heliostat.config.unsized import refuse_unsized
from heliostat.errors import InvalidInputError
from heliostat.model.price_doubts import unpriced_differences
from heliostat.model.spec import ClusterSpec
from heliostat_cli.commands.simulate.page import html_report
from heliostat_cli.commands.simulate.result import SimulationResults, comparison_data
from heliostat_cli.commands.simulate.view import comparison_view
from heliostat_cli.options import Output
from heliostat_cli.render import reports
from heliostat_cli.render.text import plain
from heliostat_cli.times import read_length
from heliostat_instances.providers.ray_plugin.launcher import read_launcher
from heliostat_sim.random_streams import Span
from heliostat_sim.recording.file import is_recording
from heliostat_sim.recording.replay import load_recording
from heliostat_sim.runner import Trial, fitting_interval_s, run_trial
from heliostat_sim.workloads.file import load_workload
from heliostat_sim.workloads.workload import JobListFile, Workload

MAX_RUNS = 8
MIN_INTERVAL_S = 1.0


class Inputs(NamedTuple):
    workload: Workload
    specs: dict[str, ClusterSpec]
    """By the name that the reports give them."""
    warnings: list[str]
    paths: list[Path]


def read_inputs(
    path: Path, configs: list[Path], policies: list[Path], name: str | None, boot: str | None
) -> Inputs:
    choices: list[Path | None] = [*policies] or [None]
    pairs = list(product(configs, choices))
    if len(pairs) > MAX_RUNS:
        raise InvalidInputError(f"that makes {len(pairs)} runs; one report holds up to {MAX_RUNS}")
    span = None if boot is None else Span(read_length(boot, "--boot"))
    loaded = [load_config(config, policy, name, read_launcher) for config, policy in pairs]
    recorded = is_recording(path)
    workload = load_recording(path) if recorded else load_workload(path)
    if span is not None:
        workload = replace(
            workload,
            default_supply=replace(workload.default_supply, boot=span),
            supplies={key: replace(each, boot=span) for key, each in workload.supplies.items()},
        )
    elif recorded:
        assumed = (
            f"Machines take {workload.default_supply.boot.median_s:.0f} s to start; see --boot."
        )
        workload = replace(workload, caveats=(*workload.caveats, assumed))
    for each in loaded:
        refuse_unsized(each.spec)
    said = [warning for each in loaded for warning in each.warnings]
    said += [text for each in loaded for _, text in unpriced_differences(each.spec)]
    warnings = list(dict.fromkeys(said))
    known = {node_type for each in loaded for node_type in each.spec.node_types}
    warnings += [
        f"{path}: provider.node_types.{key} is in no config{did_you_mean(key, known)}"
        for key in workload.supplies
        if key not in known
    ]
    specs = dict(zip(_labels(configs, policies), (each.spec for each in loaded), strict=True))
    paths = [path, *configs, *policies]
    if (job_list := workload.job_list) is not None:
        _check_custom_resources(job_list, specs.values())
        warnings += job_list.warnings
        paths.append(job_list.path)
    return Inputs(workload, specs, warnings, paths)


def compare(
    inputs: Inputs, seed: int, interval: str | None, html: Path | None, output: Output
) -> None:
    workload, specs = inputs.workload, inputs.specs
    if interval is None:
        interval_s = fitting_interval_s(workload, list(specs.values()))
    elif 0 < (interval_s := read_length(interval, "--round-interval")) < MIN_INTERVAL_S:
        raise InvalidInputError("--round-interval must be 0, or at least 1s")
    if html is not None:
        _check_writable(html, inputs.paths)
    for warning in inputs.warnings:
        print(f"heliostat: warning: {plain(warning)}", file=sys.stderr)
    trials = dict(_trials(workload, specs, seed, interval_s))
    comparison = SimulationResults(workload, seed, interval_s, trials)
    if output is Output.JSON:
        reports.print_json(comparison_data(comparison) | {"warnings": inputs.warnings})
    else:
        reports.console().print(comparison_view(comparison))
    if html is not None:
        try:
            html.write_text(html_report(comparison), encoding="utf-8")
        except OSError as error:
            raise InvalidInputError(f"cannot write {html}: {error.strerror}") from error


def _trials(
    workload: Workload, specs: dict[str, ClusterSpec], seed: int, interval_s: float
) -> Iterator[tuple[str, Trial]]:
    name = TextColumn("{task.description}", markup=False)
    with Progress(
        *(name, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        transient=True,
        refresh_per_second=4,
    ) as progress:
        bars = {label: progress.add_task(plain(label), total=1) for label in specs}
        for label, spec in specs.items():

            def show(part: float, label: str = label) -> None:
                progress.update(bars[label], completed=part)

            yield label, run_trial(workload, spec, seed, interval_s, show)
            gc.collect()


def _labels(configs: Sequence[Path], policies: Sequence[Path]) -> Iterator[str]:
    """The shortest names that tell the runs apart."""

    def names(paths: Sequence[Path]) -> list[str]:
        stems = [path.stem for path in paths]
        return stems if len(set(stems)) == len(set(paths)) else list(map(str, paths))

    labels = names(configs)
    if len(policies) > 1:
        pairs = product(labels, names(policies))
        labels = [" + ".join(pair) if len(configs) > 1 else pair[1] for pair in pairs]
    seen: Counter[str] = Counter()
    for label in labels:
        seen[label] += 1
        yield label if seen[label] == 1 else f"{label} ({seen[label]})"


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
