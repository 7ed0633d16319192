"""Runs `heliostat check`, and writes its JSON form."""

from pathlib import Path
from typing import Any

from rich.console import Group

from heliostat.config.diagnostics import LAUNCHER_KIND, Config, Diagnostic
from heliostat.config.kuberay.object_stream import MAX_LIST_BYTES
from heliostat.config.loading import load_policy
from heliostat.errors import InvalidInputError
from heliostat.model import optimize_for
from heliostat.model.prices import prices_of
from heliostat.model.resources import to_floats
from heliostat.model.spec import NodeType
from heliostat_cli.commands.check.clusters import Clusters, Unreadable, read_cluster, read_clusters
from heliostat_cli.commands.check.details import details_view, gravest_first
from heliostat_cli.commands.check.hardware import hardware_data
from heliostat_cli.commands.check.summary import summary_view
from heliostat_cli.live_raycluster import read_live_raycluster
from heliostat_cli.options import Output, read_argument
from heliostat_cli.render import reports

_WHAT_TO_GIVE = "give a FILE, or pipe in `kubectl get rayclusters -A -o yaml`"


def print_check(
    path: Path | None, policy_path: Path | None, name: str | None, output: Output
) -> bool:
    """Returns whether every cluster is sound."""
    clusters = _read(path, policy_path, name)
    only = clusters.found[0] if len(clusters.found) == 1 else None
    if isinstance(only, Unreadable):
        raise only.error
    is_sound = all(isinstance(each, Config) and each.sound for each in clusters.found)
    if output is Output.JSON:
        data = check_data(only) if only else {"sound": is_sound}
        reports.print_json(data if only and not clusters.is_list else data | _list_data(clusters))
    else:
        reports.console().print(Group(*(details_view(only) if only else summary_view(clusters))))
    return is_sound


def _read(path: Path | None, policy_path: Path | None, name: str | None) -> Clusters:
    if path is None:
        live = read_live_raycluster(policy_path, name, _WHAT_TO_GIVE)
        return Clusters(live.document.source, [read_cluster(*live)])
    text, source = read_argument(path, MAX_LIST_BYTES)
    if not text.strip():
        # As when the kubectl before it in a pipe has failed.
        raise InvalidInputError(f"{source} is empty; {_WHAT_TO_GIVE}")
    return read_clusters(text, source, load_policy(policy_path), name)


def _list_data(clusters: Clusters) -> dict[str, Any]:
    return {
        "clusters": [check_data(each) for each in clusters.found if isinstance(each, Config)],
        "unreadable": [
            each._asdict() | {"error": str(each.error)}
            for each in clusters.found
            if isinstance(each, Unreadable)
        ],
    }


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
        "diagnostics": [_diagnostic(each) for each in gravest_first(config)],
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
