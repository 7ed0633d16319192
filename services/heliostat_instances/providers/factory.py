"""Chooses the source of the config, and the provider that goes with it.

Each provider is imported only when it is used, since it needs an extra or a large client.
"""

from collections.abc import Callable
from pathlib import Path

import structlog

from heliostat.config.parsing.document import did_you_mean
from heliostat.errors import InvalidInputError
from heliostat.feeds.snapshot import SnapshotFeed
from heliostat.providers import (
    KUBERAY_PROVIDER,
    PLUGIN_PROVIDERS,
    PROCESS_PROVIDER,
    VERTEX_PROVIDER,
)
from heliostat.rpc.channel import Peer
from heliostat_instances.config_sources import ConfigFiles, ConfigSource
from heliostat_instances.providers.kuberay.config import RayClusterConfig
from heliostat_instances.providers.protocol import Provider
from heliostat_instances.providers.ray_plugin.config import PluginConfig
from heliostat_instances.providers.read_only import ReadOnlyProvider
from heliostat_instances.providers.shadow import ShadowProvider
from heliostat_instances.providers.vertex.config import VertexConfig

log = structlog.get_logger()


def make_source(
    config: Path | None, policy: Path | None, raycluster: tuple[str, str] | None
) -> ConfigSource | None:
    if config is not None:
        files = ConfigFiles(config, policy)
        found = files.initial
        if found.spec.provider_type == VERTEX_PROVIDER:
            return VertexConfig(files)
        if found.spec.provider_type in PLUGIN_PROVIDERS:
            return PluginConfig(files)
        if found.spec.provider_type != KUBERAY_PROVIDER:
            return files
        if found.kind != "RayCluster":
            raise InvalidInputError(
                f"{config} holds a {found.kind}, whose RayCluster gets a generated name; "
                "give --raycluster NAMESPACE/NAME, or run as the cluster's sidecar"
            )
        raycluster = found.namespace, found.spec.name
        log.info("manifest_names_cluster", detail="the live RayCluster is used, not the file")
    return None if raycluster is None else RayClusterConfig(*raycluster, policy)


def make_shadow_provider(
    source: ConfigSource | None, state: Peer, snapshots: SnapshotFeed, clock: Callable[[], float]
) -> Provider | None:
    """None where the usual one will do. Even to list its nodes, `process` would write a ledger."""
    if source is None or isinstance(source, RayClusterConfig | VertexConfig):
        return None
    return ShadowProvider(state, snapshots, clock)


def make_provider(
    source: ConfigSource | None, gcs_address: str | None, state_dir: Path, snapshots: SnapshotFeed
) -> Provider:
    if source is None:
        return ReadOnlyProvider(snapshots)
    if isinstance(source, RayClusterConfig):
        from heliostat.kubernetes.client import connect
        from heliostat_instances.providers.kuberay.provider import KubeRayProvider

        client = connect()
        source.namespace = source.namespace or client.namespace
        source.keep_policy_in(state_dir)
        return KubeRayProvider(client, source.namespace, source.name, source.see)
    if isinstance(source, VertexConfig):
        from heliostat_instances.providers.vertex.provider import VertexProvider

        return VertexProvider(source, snapshots, state_dir)
    if isinstance(source, PluginConfig):
        from heliostat_instances.providers.ray_plugin.provider import PluginProvider

        return PluginProvider(source, snapshots, state_dir)
    spec = source.initial.spec
    if spec.provider_type != PROCESS_PROVIDER:
        known = (PROCESS_PROVIDER, VERTEX_PROVIDER, *PLUGIN_PROVIDERS)
        raise InvalidInputError(
            f"provider.type is {spec.provider_type!r}{did_you_mean(spec.provider_type, known)}; "
            f"it must be one of: {', '.join(known)}"
        )
    if gcs_address is None:
        raise InvalidInputError("the process provider needs --gcs-address, for its nodes to join")
    from heliostat_instances.providers.process.provider import ProcessProvider

    return ProcessProvider(spec.name, gcs_address, state_dir / "nodes")
