"""Builds the services that the settings name, on one server."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from heliostat.feeds.gcs_access import GcsAccess
from heliostat.model.write_status import Mode
from heliostat.rpc.address import Address
from heliostat.rpc.auth import Security
from heliostat.rpc.channel import Peer
from heliostat.rpc.listener import MAX_CONNECTIONS
from heliostat.rpc.server import Server, Service
from heliostat_server.numpy_threads import load_numpy
from heliostat_server.settings import Settings, clusters_folder
from heliostat_server.state_folder.follower import FolderAnnouncer, FolderFollower

if TYPE_CHECKING:
    from heliostat_instances.config_sources import ConfigSource
    from heliostat_telemetry.llm_registry.service import ModelRegistry


class _State(NamedTuple):
    """Where the services store things, and the config that decided it."""

    folder: Path
    source: "ConfigSource | None"
    follower: FolderFollower


@contextlib.asynccontextmanager
async def assemble(
    settings: Settings,
    security: Security,
    health_listen: Address | None = None,
    follower: FolderFollower | None = None,
    signalled: asyncio.Event | None = None,
) -> AsyncIterator[tuple[Server, list[Service]]]:
    """If `signalled` is set when the services stop, a hub is told that the cluster has ended."""
    async with contextlib.AsyncExitStack() as stack:
        # Entered before the host, so that files stay open until the last call has been answered.
        files = stack.enter_context(contextlib.ExitStack())
        host = Server(
            Address.parse(settings.listen),
            security,
            health_listen=health_listen,
            max_connections=_max_connections(settings),
        )
        await stack.enter_async_context(host)
        peers = {
            name: await stack.enter_async_context(
                Peer(f"the {name} service", address, security, of_service=True)
            )
            for name, address in settings.peers.items()
        }
        if "state" in settings.services:
            peers |= dict.fromkeys(settings.services, host.own_peer())
        host.access.is_gcs_open = GcsAccess(peers["state"]).is_open
        state = await _state(settings, follower or FolderFollower(settings))
        services: list[Service] = []
        for name in settings.services:
            if name == "telemetry":
                services += _telemetry(settings, state, peers, files, signalled or asyncio.Event())
            else:
                services.append(_build(name, settings, security, state, peers, files))
        if "instances" in settings.services and "telemetry" not in settings.services:
            services.insert(0, FolderAnnouncer(state.follower, peers["telemetry"]))
        if settings.serves_clusters():
            from heliostat_instances.clusters.service import ClusterService

            services.append(ClusterService(clusters_folder(settings.state_dir)))
        if settings.record is not None:
            from heliostat_server.recorder import open_recorder

            max_bytes = settings.record_mib * 2**20
            recorder = open_recorder(settings.record, max_bytes, peers["state"], peers["instances"])
            services.append(files.enter_context(recorder))
        yield host, services


async def _state(settings: Settings, follower: FolderFollower) -> _State:
    source = None
    if "instances" in settings.services:
        from heliostat_instances.providers.factory import make_source

        source = make_source(settings.config, settings.policy, settings.raycluster)
    elif "telemetry" not in settings.services:
        return _State(Path(), None, follower)
    return _State(await follower.choose(source), source, follower)


def _max_connections(settings: Settings) -> int:
    if "state" not in settings.services or settings.gcs_address is not None:
        return MAX_CONNECTIONS
    from heliostat_state.heartbeats.node_table import MAX_LIVE_NODES

    # Each node sends its heartbeats over a connection of its own.
    return MAX_CONNECTIONS + MAX_LIVE_NODES


def _build(
    name: str,
    settings: Settings,
    security: Security,
    state: _State,
    peers: dict[str, Peer],
    files: contextlib.ExitStack,
) -> Service:
    if name == "state":
        from heliostat_state.service import StateService

        read_only = settings.mode is Mode.SHADOW
        return StateService(settings.gcs_address, settings.heartbeat_timeout_s, read_only=read_only)
    if name == "instances":
        from heliostat_instances import service as instances

        return files.enter_context(
            instances.open_service(
                state.source,
                state.folder,
                peers["state"],
                peers["telemetry"],
                gcs_address=settings.gcs_address,
                mode=settings.mode,
            )
        )
    load_numpy()
    from heliostat_autoscaler.service import AutoscalerService
    from heliostat_state.gcs.credentials import find_token

    return AutoscalerService(
        peers["state"],
        peers["instances"],
        peers["telemetry"],
        metrics_address=settings.metrics_address(),
        metrics_tokens=lambda: (security.token, security.read_token, find_token().token),
        lease=settings.lease,
        may_have_hub=settings.hub is not None or "telemetry" not in settings.services,
    )


def _telemetry(
    settings: Settings,
    state: _State,
    peers: dict[str, Peer],
    files: contextlib.ExitStack,
    signalled: asyncio.Event,
) -> list[Service]:
    from heliostat_telemetry.event_store import Retention
    from heliostat_telemetry.service import open_service

    retention = Retention(settings.history_events, settings.history_days * 86_400)
    telemetry = files.enter_context(open_service(state.folder, retention, state.follower.told))
    registry = _model_registry(settings, state.folder, peers["state"], files)
    if settings.hub is None:
        return [telemetry, registry]
    from heliostat_telemetry.hub_sender.sender import HubSender

    sender = HubSender(
        settings.hub,
        telemetry.files,
        state.follower,
        registry.records,
        is_signalled=signalled.is_set,
        namespace=settings.hub_namespace,
        runs_alone="autoscaler" not in settings.services,
    )
    return [sender, telemetry, registry]


def _model_registry(
    settings: Settings, folder: Path, state: Peer, files: contextlib.ExitStack
) -> "ModelRegistry":
    from heliostat_telemetry.llm_registry.service import open_registry

    live = None
    if settings.dashboard_address is not None:
        from heliostat_state.gcs.credentials import find_token
        from heliostat_telemetry.llm_registry.live import LiveSource

        live = LiveSource(settings.dashboard_url(), lambda: find_token().token)
    write_tags = settings.write_usage_tags
    return files.enter_context(open_registry(folder, state, live, write_tags=write_tags))
