"""The cluster spec as a message."""

from heliostat.api.instances.v1 import spec_pb2
from heliostat.model.optimize_for import TRADE_OFFS
from heliostat.model.resize import ResizeLimits
from heliostat.model.resources import to_fixed, to_floats
from heliostat.model.spec import (
    ClusterSpec,
    HubDefaults,
    IdleTermination,
    NodeType,
    PolicySetting,
    Source,
)
from heliostat.providers import traits_of
from heliostat.wire.hardware import read_hardware, write_hardware
from heliostat.wire.policy import read_policy, read_rates, write_policy, write_rates
from heliostat.wire.times import duration, seconds

_SOURCES = {
    Source.FILE: spec_pb2.RESOURCE_SOURCE_FILE,
    Source.HARDWARE: spec_pb2.RESOURCE_SOURCE_HARDWARE,
    Source.NODES: spec_pb2.RESOURCE_SOURCE_NODES,
    Source.FEW_NODES: spec_pb2.RESOURCE_SOURCE_FEW_NODES,
    Source.UNKNOWN: spec_pb2.RESOURCE_SOURCE_UNKNOWN,
}
_SOURCES_READ = {value: source for source, value in _SOURCES.items()}


def write_spec(spec: ClusterSpec) -> spec_pb2.ClusterSpec:
    return spec_pb2.ClusterSpec(
        name=spec.name,
        namespace=spec.namespace,
        provider_type=spec.provider_type,
        node_types=[_write_node_type(node_type) for node_type in spec.node_types.values()],
        head_node_type=spec.head_node_type,
        max_workers=spec.max_workers,
        upscaling_speed=spec.upscaling_speed,
        idle_timeout=duration(spec.idle_timeout_s),
        idle_timeout_is_default=spec.idle_timeout_is_default,
        policy=write_policy(spec.policy),
        set_aside=spec.set_aside,
        idle_termination=_write_idle_termination(spec.idle_termination),
        team_label=spec.team_label,
        uid=spec.uid,
        owner_kind=spec.owner_kind,
        owner_name=spec.owner_name,
        settings=write_settings(spec),
        hub_defaults=_write_hub_defaults(spec.hub_defaults),
    )


def write_settings(spec: ClusterSpec) -> list[spec_pb2.PolicySetting]:
    return [
        spec_pb2.PolicySetting(key=x.key, value=x.value, source=x.source, from_hub=x.from_hub)
        for x in spec.settings
    ]


def read_spec(message: spec_pb2.ClusterSpec) -> ClusterSpec:
    return ClusterSpec(
        name=message.name,
        namespace=message.namespace,
        provider_type=message.provider_type,
        traits=traits_of(message.provider_type),
        node_types={each.name: _read_node_type(each) for each in message.node_types},
        head_node_type=message.head_node_type,
        max_workers=message.max_workers,
        upscaling_speed=message.upscaling_speed,
        idle_timeout_s=seconds(message.idle_timeout),
        idle_timeout_is_default=message.idle_timeout_is_default,
        policy=read_policy(message.policy),
        set_aside=tuple(message.set_aside),
        idle_termination=_read_idle_termination(message),
        team_label=message.team_label,
        uid=message.uid,
        owner_kind=message.owner_kind,
        owner_name=message.owner_name,
        settings=tuple(
            PolicySetting(x.key, x.value, x.source, x.from_hub) for x in message.settings
        ),
        hub_defaults=_read_hub_defaults(message),
    )


def _write_hub_defaults(defaults: HubDefaults | None) -> spec_pb2.HubDefaults | None:
    if defaults is None:
        return None
    return spec_pb2.HubDefaults(
        hub_address=defaults.hub_address,
        optimize_for=defaults.optimize_for,
        rates=write_rates(defaults.rates),
    )


def _read_hub_defaults(message: spec_pb2.ClusterSpec) -> HubDefaults | None:
    if not message.HasField("hub_defaults"):
        return None
    given = message.hub_defaults
    optimize_for = next((each for each in TRADE_OFFS if each == given.optimize_for), None)
    return HubDefaults(given.hub_address, optimize_for, read_rates(given.rates))


def _write_idle_termination(options: IdleTermination | None) -> spec_pb2.IdleTermination | None:
    if options is None:
        return None
    return spec_pb2.IdleTermination(timeout=duration(options.timeout_s), deletes=options.deletes)


def _read_idle_termination(spec: spec_pb2.ClusterSpec) -> IdleTermination | None:
    if not spec.HasField("idle_termination"):
        return None
    return IdleTermination(seconds(spec.idle_termination.timeout), spec.idle_termination.deletes)


def _write_node_type(node_type: NodeType) -> spec_pb2.NodeType:
    return spec_pb2.NodeType(
        name=node_type.name,
        resources=to_floats(node_type.resources),
        labels=node_type.labels,
        min_workers=node_type.min_workers,
        max_workers=node_type.max_workers,
        idle_timeout=duration(node_type.idle_timeout_s),
        priority=node_type.priority,
        price_per_hour=node_type.price_per_hour,
        hosts_per_replica=node_type.hosts_per_replica,
        first_host_resources=to_floats(node_type.first_host_resources),
        hardware=write_hardware(node_type.hardware),
        resource_sources={name: _SOURCES[each] for name, each in node_type.sources.items()},
        learnt_labels=sorted(node_type.learnt_labels),
        resize=_write_resize(node_type.resize) if node_type.resize else None,
    )


def _write_resize(limits: ResizeLimits) -> spec_pb2.ResizeLimits:
    return spec_pb2.ResizeLimits(
        largest=to_floats(limits.largest), timeout=duration(limits.timeout_s)
    )


def _read_resize(message: spec_pb2.ResizeLimits) -> ResizeLimits:
    return ResizeLimits(to_fixed(message.largest, "resize"), seconds(message.timeout))


def _read_node_type(message: spec_pb2.NodeType) -> NodeType:
    return NodeType(
        name=message.name,
        resources=to_fixed(message.resources, message.name),
        labels=dict(message.labels),
        min_workers=message.min_workers,
        max_workers=message.max_workers,
        idle_timeout_s=seconds(message.idle_timeout) if message.HasField("idle_timeout") else None,
        priority=message.priority,
        price_per_hour=message.price_per_hour if message.HasField("price_per_hour") else None,
        hosts_per_replica=message.hosts_per_replica or 1,
        first_host_resources=to_fixed(message.first_host_resources, message.name),
        hardware=read_hardware(message.hardware),
        sources={
            name: _SOURCES_READ.get(value, Source.FILE)
            for name, value in message.resource_sources.items()
        },
        learnt_labels=frozenset(message.learnt_labels),
        resize=_read_resize(message.resize) if message.HasField("resize") else None,
    )
