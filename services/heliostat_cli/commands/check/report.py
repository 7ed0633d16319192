"""Reads a config offline, and writes what it found for programs or for people."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType

from heliostat.config.diagnostics import LAUNCHER_KIND, Config, Diagnostic, Severity
from heliostat.config.kuberay.schema import MAX_INT32
from heliostat.config.loading import load_policy, parse_config, policy_variable
from heliostat.model import optimize_for
from heliostat.model.prices import prices_of
from heliostat.model.reason import duration
from heliostat.model.resources import describe_amount, to_floats
from heliostat.model.spec import NodeType
from heliostat_cli.commands.check.hardware import hardware_data, hardware_view, price_notes
from heliostat_cli.options import Output, read_argument
from heliostat_cli.render import reports
from heliostat_cli.render.reports import line, table
from heliostat_instances.providers.ray_plugin.launcher import read_launcher

_HEADINGS = {
    Severity.ERROR: ("Error: ", "red"),
    Severity.WARNING: ("Warning: ", "yellow"),
    Severity.INFO: ("Note: ", "dim"),
}


def print_check(path: Path, policy_path: Path | None, name: str | None, output: Output) -> bool:
    """Returns whether the config is sound."""
    text, source = read_argument(path)
    policy = load_policy(policy_path)
    config = parse_config(text, source, policy, name, read_launcher, policy_variable())
    config = config.noting(price_notes(config.spec))
    if output is Output.JSON:
        reports.print_json(check_data(config))
    else:
        reports.console().print(Group(*_view(config)))
    return config.sound


def check_data(config: Config) -> dict[str, Any]:
    """`node_types` has only the keys of Ray's own config, so that the two can be compared."""
    spec, prices = config.spec, prices_of(config.spec)
    return {
        "sound": config.sound,
        "kind": config.kind,
        "namespace": config.namespace,
        "name": spec.name,
        "max_workers": spec.max_workers,
        "idle_timeout_s": spec.idle_timeout_s,
        "learns_idle_timeout": list(filter(spec.learns_idle_timeout, spec.node_types)),
        "optimize_for": spec.policy.optimize_for or optimize_for.DEFAULT,
        "upscaling_speed": spec.upscaling_speed,
        "node_types": {name: _rays_form(config, each) for name, each in spec.node_types.items()},
        "planning": {
            name: {
                "hosts_per_replica": each.hosts_per_replica,
                "priority": each.priority,
                **hardware_data(each, prices),
            }
            for name, each in spec.node_types.items()
        },
        "set_aside": list(spec.set_aside),
        "diagnostics": [_diagnostic(each) for each in _gravest_first(config)],
    }


def _rays_form(config: Config, node_type: NodeType) -> dict[str, Any]:
    resources, labels = config.declared[node_type.name]
    if config.kind == LAUNCHER_KIND:
        resources = to_floats(node_type.resources) | dict(resources)
    idle_s = node_type.idle_timeout_s
    return {
        "min_workers": node_type.min_workers,
        "max_workers": node_type.max_workers,
        "resources": {name: x if x % 1 else int(x) for name, x in resources.items()},
        "labels": dict(labels),
        **({} if idle_s is None else {"idle_timeout_s": idle_s}),
    }


def _diagnostic(diagnostic: Diagnostic) -> dict[str, Any]:
    return {
        "severity": str(diagnostic.severity),
        "code": str(diagnostic.code),
        "group": diagnostic.group,
        "line": diagnostic.line,
        "field": diagnostic.field,
        "place": diagnostic.place,
        "message": diagnostic.message,
        "difference": diagnostic.difference and diagnostic.difference._asdict(),
    }


def _gravest_first(config: Config) -> list[Diagnostic]:
    return sorted(config.diagnostics, key=lambda each: list(Severity).index(each.severity))


def _view(config: Config) -> Iterator[RenderableType]:
    spec = config.spec
    kind = "Cluster" if config.kind == LAUNCHER_KIND else config.kind
    is_learnt = any(map(spec.learns_idle_timeout, spec.node_types))
    idle = "learnt" if is_learnt else duration(spec.idle_timeout_s)
    name = f"{config.namespace}/{spec.name}" if config.namespace else spec.name
    yield line(
        (f"{kind} {name}: ", "bold"),
        f"maximum workers {_limit(spec.max_workers)}, ",
        f"idle timeout {idle}, upscaling speed {spec.upscaling_speed:g}",
    )
    if rows := [_row(config, each) for each in spec.node_types.values()]:
        yield ""
        yield table(["Node type", ">Min", ">Max", "Resources of a host", "Settings"], rows)
        yield ""
        yield hardware_view(spec)
    yield ""
    for each in _gravest_first(config):
        yield line(_HEADINGS[each.severity], each.sentence)
    counts = Counter(each.severity for each in config.diagnostics)
    verdict = ("Sound", "green") if config.sound else ("Not sound", "red")
    yield line(verdict, f". Errors: {counts[Severity.ERROR]}, warnings: {counts[Severity.WARNING]}")


def _row(config: Config, node_type: NodeType) -> list[str]:
    resources = [describe_amount(*each) for each in node_type.resources.items()]
    resources += [
        f"{describe_amount(*each)} on the first" for each in node_type.first_host_resources.items()
    ]
    settings = ["the head"] if node_type.name == config.spec.head_node_type else []
    if node_type.hosts_per_replica > 1:
        settings.append(f"{node_type.hosts_per_replica} hosts a replica")
    if node_type.idle_timeout_s is not None and not config.spec.learns_idle_timeout(node_type.name):
        settings.append(f"idle timeout {duration(node_type.idle_timeout_s)}")
    if node_type.priority:
        settings.append(f"priority {node_type.priority}")
    settings += [f"{key}={value}" for key, value in node_type.labels.items()]
    limits = [f"{node_type.min_workers:,}", _limit(node_type.max_workers)]
    return [node_type.name, *limits, ", ".join(resources), ", ".join(settings)]


def _limit(hosts: int) -> str:
    return "unlimited" if hosts >= MAX_INT32 else f"{hosts:,}"
