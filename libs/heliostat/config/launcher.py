"""Ray's cluster-launcher YAML as a cluster spec, with Ray's defaults."""

from collections.abc import Iterator, Mapping

from pydantic import ConfigDict, Field

from heliostat.config.diagnostics import Config, Declared, Diagnostic, DiagnosticCode
from heliostat.config.fields import (
    MAX_NODE_TYPES,
    MAX_SECONDS,
    Amounts,
    ConfigSection,
    Count,
    Integer,
    Labels,
    Name,
    Number,
    Seconds,
)
from heliostat.config.inferred import with_hardware
from heliostat.config.labels import accelerator_label
from heliostat.config.node_config import read_machine
from heliostat.config.parsing.document import Document, Key, did_you_mean
from heliostat.config.resource_mistakes import amounts_at, resource_mistakes
from heliostat.config.unsized import is_unsized, why_unsized
from heliostat.model.hardware import Hardware
from heliostat.model.resources import to_fixed
from heliostat.model.spec import ClusterSpec, NodeType
from heliostat.providers import PLUGIN_PROVIDERS, PROCESS_PROVIDER, VERTEX_PROVIDER, traits_of

# Keys that only `ray up` and `ray attach` read. No autoscaler is expected to act on them.
_FOR_THE_LAUNCHER = frozenset(
    {"head_setup_commands", "head_start_ray_commands", "metadata", "no_restart"}
)
_FOR_NODE_SET_UP = frozenset(
    {
        *("auth", "docker", "node_config", "file_mounts", "cluster_synced_files"),
        *("rsync_exclude", "rsync_filter", "initialization_commands", "setup_commands"),
        *("worker_setup_commands", "worker_start_ray_commands", "auth_mode"),
    }
)
# Old files have it, and Ray drops it.
_LEGACY_MINIMUM = ("min_workers",)
_DEFAULT_MAX_WORKERS = 2
# The plugins whose machines are known by name.
_CLOUDS = ("aws", "gcp", "azure")
# Only the copy that `ray up` gives the head has this key. That copy has every default filled in.
MARK_OF_RAY_UP = "no_restart"


class _Open(ConfigSection):
    model_config = ConfigDict(extra="allow")


class _NodeTypeEntry(_Open):
    resources: Amounts = Field(default_factory=dict)
    labels: Labels = Field(default_factory=dict)
    min_workers: Count = 0
    max_workers: Count | None = None
    idle_timeout_s: Seconds | None = None
    priority: Integer = 0


class _ProviderEntry(_Open):
    type: Name
    heliostat: object = None


class _VertexEntry(_ProviderEntry):
    project: Name | Count
    location: Name


class _LauncherFile(_Open):
    cluster_name: Name = "default"
    provider: _ProviderEntry
    available_node_types: dict[Name, _NodeTypeEntry] = Field(max_length=MAX_NODE_TYPES)
    head_node_type: Name | None = None
    max_workers: Count = _DEFAULT_MAX_WORKERS
    upscaling_speed: Number = 1.0
    idle_timeout_minutes: Number = 5.0


def launcher_config(document: Document) -> Config:
    """The config before any policy."""
    if document.data is None:
        raise document.error("the file is empty")
    file = document.validate(_LauncherFile)
    diagnostics = list(_unused_settings(document, file))
    # A misspelt mode could start workers with no authentication.
    if (file.model_extra or {}).get("auth_mode") not in (None, "token", "disabled"):
        raise document.error("must be token or disabled", "auth_mode")
    head = _head_type(document, file)
    node_types = {}
    for name, entry in file.available_node_types.items():
        part = document.part("available_node_types", name)
        default_max = 0 if name == head else file.max_workers
        node_type = NodeType(
            name=name,
            resources=to_fixed(entry.resources, part.place("resources")),
            labels=accelerator_label(entry.resources) | entry.labels,
            min_workers=entry.min_workers,
            max_workers=default_max if entry.max_workers is None else entry.max_workers,
            idle_timeout_s=entry.idle_timeout_s,
            priority=entry.priority,
        )
        diagnostics += resource_mistakes(amounts_at(part.part("resources"), entry.resources), name)
        if node_type.min_workers > node_type.max_workers:
            cause = f"{node_type.min_workers} is above its max_workers of {node_type.max_workers}"
            raise part.error(cause, "min_workers")
        node_types[name] = sized(node_type, entry.resources, part, file.provider.type)
        diagnostics += _about_size(node_types[name], part, file.provider.type)
    least = sum(node_type.min_workers for node_type in node_types.values())
    if least > file.max_workers:
        cause = f"{file.max_workers} is below the sum of the node types' min_workers, {least}"
        raise document.error(cause, "max_workers")
    spec = ClusterSpec(
        name=file.cluster_name,
        provider_type=file.provider.type,
        traits=traits_of(file.provider.type),
        node_types=node_types,
        head_node_type=head,
        max_workers=file.max_workers,
        upscaling_speed=file.upscaling_speed,
        idle_timeout_s=min(file.idle_timeout_minutes * 60, MAX_SECONDS),
        idle_timeout_is_default="idle_timeout_minutes" not in file.model_fields_set,
    )
    declared = {
        name: Declared(entry.resources, entry.labels)
        for name, entry in file.available_node_types.items()
    }
    return Config(spec, declared=declared, launcher=document.data).noting(diagnostics)


def sized(
    node_type: NodeType, stated: Mapping[str, float], entry: Document, provider: str
) -> NodeType:
    """With what the machine in its `entry` implies."""
    if provider == PROCESS_PROVIDER:
        return with_hardware(node_type, stated, Hardware(), {}, ["memory"])
    hardware, implied, _ = read_machine(entry.part("node_config"))
    detected = ["memory"] if "CPU" in {**implied, **stated} else ["CPU", "GPU", "memory"]
    return with_hardware(node_type, stated, hardware, implied, detected)


def _about_size(node_type: NodeType, entry: Document, provider: str) -> Iterator[Diagnostic]:
    if is_unsized(node_type) and provider in _CLOUDS:
        at = read_machine(entry.part("node_config")).name_at or entry
        yield Diagnostic.at(at, DiagnosticCode.UNSIZED, why_unsized(node_type), node_type.name)
    elif node_type.max_workers and not node_type.resources:
        cause = "declares no resources, so it can take no work"
        cause += " offline; `run` finds them out" if is_unsized(node_type) else ""
        yield Diagnostic.at(entry, DiagnosticCode.NO_RESOURCES, cause, node_type.name)


def hidden_maximum(document: Document, spec: ClusterSpec) -> Iterator[Diagnostic]:
    """Warn if a default `max_workers` caps the node types. `document` is the file as written."""
    stated = {
        name: node_type.max_workers
        for name, node_type in spec.node_types.items()
        if document.part("available_node_types", name, "max_workers").data is not None
    }
    if document.part("max_workers").data is None:
        wanted = sum(stated.values())
    elif MARK_OF_RAY_UP in document.data and spec.max_workers == _DEFAULT_MAX_WORKERS:
        wanted = max(stated.values(), default=0)
    else:
        return
    if wanted > spec.max_workers:
        largest = sorted(stated, key=lambda name: -stated[name])[:3]
        maxima = ", ".join(f"{name}: {stated[name]}" for name in largest if stated[name])
        cause = (
            f"the whole cluster is capped at the default of {spec.max_workers} workers, although "
            f"its node types' max_workers allow more ({maxima}); set max_workers at the top of "
            "the file"
        )
        yield Diagnostic.at(document.part("max_workers"), DiagnosticCode.DEFAULT_MAXIMUM, cause)


def _head_type(document: Document, file: _LauncherFile) -> str:
    names = list(file.available_node_types)
    if file.head_node_type in names:
        return str(file.head_node_type)
    if file.head_node_type is not None:
        hint = did_you_mean(file.head_node_type, names)
        cause = f"{file.head_node_type!r} is not in available_node_types{hint}"
        raise document.error(cause, "head_node_type")
    # The name in Ray's default files, which a user's file may lean on.
    for default in ("ray.head.default", "ray_head_default"):
        if default in names:
            return default
    raise document.error("this key is required", "head_node_type")


def _unused_settings(document: Document, file: _LauncherFile) -> Iterator[Diagnostic]:
    """Name every setting that has a value and that nothing here acts on."""
    provider: _Open = file.provider
    if file.provider.type == VERTEX_PROVIDER:
        provider = document.part("provider").validate(_VertexEntry)
    sections: list[tuple[tuple[Key, ...], _Open]] = [((), file), (("provider",), provider)]
    sections += [(("available_node_types", n), e) for n, e in file.available_node_types.items()]
    unused, used = [], _FOR_THE_LAUNCHER
    if file.provider.type in PLUGIN_PROVIDERS:
        # The plugin gets its section whole.
        del sections[1]
        used |= _FOR_NODE_SET_UP
    for keys, section in sections:
        for key, value in (section.model_extra or {}).items():
            # A misspelt limit would otherwise fall back to its default, which may be no limit.
            hint = did_you_mean(key, type(section).model_fields, cutoff=0.8)
            if hint and (*keys, key) != _LEGACY_MINIMUM:
                raise document.error(f"unknown key{hint}", *keys, key)
            if value and key not in used:
                unused.append(".".join(map(str, (*keys, key))))
    if unused:
        cause = f"these settings are not honoured: {', '.join(unused)}"
        yield Diagnostic.at(document, DiagnosticCode.NOT_HONOURED, cause)
