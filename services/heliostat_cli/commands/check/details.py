"""What `check` tells people of one cluster: its node types, their prices and every finding."""

from collections import Counter
from collections.abc import Iterator

from rich.console import RenderableType

from heliostat.config.diagnostics import LAUNCHER_KIND, Config, Diagnostic, Severity
from heliostat.config.kuberay.schema import MAX_INT32
from heliostat.model.reason import duration
from heliostat.model.resources import describe_amount
from heliostat.model.spec import NodeType
from heliostat_cli.commands.check.hardware import hardware_view
from heliostat_cli.render.reports import line, table

HEADINGS = {
    Severity.ERROR: ("Error: ", "red"),
    Severity.WARNING: ("Warning: ", "yellow"),
    Severity.INFO: ("Note: ", "dim"),
}


def gravest_first(config: Config) -> list[Diagnostic]:
    return sorted(config.diagnostics, key=lambda each: list(Severity).index(each.severity))


def details_view(config: Config) -> Iterator[RenderableType]:
    spec = config.spec
    is_learnt = any(map(spec.learns_idle_timeout, spec.node_types))
    idle = "learnt" if is_learnt else duration(spec.idle_timeout_s)
    yield line(
        (f"{title(config.kind, config.namespace, spec.name)}: ", "bold"),
        f"maximum workers {limit(spec.max_workers)}, ",
        f"idle timeout {idle}, upscaling speed {spec.upscaling_speed:g}",
    )
    if rows := [_row(config, each) for each in spec.node_types.values()]:
        yield ""
        yield table(["Node type", ">Min", ">Max", "Resources of a host", "Settings"], rows)
        yield ""
        yield hardware_view(spec)
    yield ""
    for each in gravest_first(config):
        yield line(HEADINGS[each.severity], each.sentence)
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
    limits = [f"{node_type.min_workers:,}", limit(node_type.max_workers)]
    return [node_type.name, *limits, ", ".join(resources), ", ".join(settings)]


def limit(hosts: int) -> str:
    return "unlimited" if hosts >= MAX_INT32 else f"{hosts:,}"


def title(kind: str, namespace: str, name: str) -> str:
    full_name = f"{namespace}/{name}" if namespace else name
    return f"{'Cluster' if kind == LAUNCHER_KIND else kind} {full_name}".rstrip()
