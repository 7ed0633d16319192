"""Wires the parts of the instances service together."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from pathlib import Path

import grpc
import structlog

from heliostat.api.instances.v1 import instances_pb2, instances_pb2_grpc
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.config.diagnostics import Config
from heliostat.errors import InvalidInputError
from heliostat.feeds.events import EventSink
from heliostat.feeds.snapshot import SnapshotFeed
from heliostat.model.reason import Code, Reason
from heliostat.model.spec import ClusterSpec
from heliostat.model.write_status import Mode
from heliostat.providers import READ_ONLY_PROVIDER, empty_spec
from heliostat.rpc.channel import Peer
from heliostat.storage import open_database
from heliostat_instances.autoscaler_files import SCALING_HISTORY, SHADOW_COMPARISON, AutoscalerFile
from heliostat_instances.config_sources import ConfigSource
from heliostat_instances.drainer import Drainer
from heliostat_instances.fleet_store import FleetStore
from heliostat_instances.hub_defaults import HubDefaultsFollower
from heliostat_instances.idle_terminator import IdleTerminator
from heliostat_instances.journal import FILE_NAME, MIGRATIONS, Journal
from heliostat_instances.kubernetes_events import KubernetesEvents
from heliostat_instances.lease_renewer import LeaseRenewer
from heliostat_instances.providers.factory import make_provider, make_shadow_provider
from heliostat_instances.providers.protocol import (
    EndsIdleCluster,
    Provider,
    RecordsEvents,
    ResizesInPlace,
)
from heliostat_instances.reconciler import Reconciler
from heliostat_instances.resizer import Resizer
from heliostat_instances.servicer import InstancesServicer

log = structlog.get_logger()


@contextlib.contextmanager
def open_service(
    source: ConfigSource | None,
    state_dir: Path,
    state: Peer,
    telemetry: Peer,
    *,
    gcs_address: str | None = None,
    mode: Mode = Mode.ACTIVE,
    provider: Provider | None = None,
    clock: Callable[[], float] = time.time,
) -> Iterator["InstancesService"]:
    """With no `source` it only observes. A `provider` takes the place of the one that it names."""
    config = source.initial if source else Config(empty_spec("", READ_ONLY_PROVIDER))
    snapshots = SnapshotFeed(state, clock, with_demand=False)
    with open_database(state_dir / FILE_NAME, MIGRATIONS) as database:
        if provider is None and mode is Mode.SHADOW:
            provider = make_shadow_provider(source, state, snapshots, clock)
        provider = provider or make_provider(source, gcs_address, state_dir, snapshots)
        events = EventSink(telemetry)
        journal = Journal(database)
        store = FleetStore(config, journal, events, clock, mode)
        lease_renewer = LeaseRenewer(store, journal, state, clock)
        reconciler = Reconciler(store, provider, snapshots, gcs_address, clock)
        servicer = InstancesServicer(
            store,
            provider.capabilities,
            snapshots,
            AutoscalerFile(state_dir / SCALING_HISTORY),
            AutoscalerFile(state_dir / SHADOW_COMPARISON),
            reconciler.wake,
            clock,
        )
        defaults = HubDefaultsFollower(store, telemetry, state_dir, events, clock)
        loops = [Drainer(store, state, clock).run, defaults.run]
        if isinstance(provider, EndsIdleCluster):
            loops.append(IdleTerminator(store, provider, state, events, clock).run)
        if isinstance(provider, RecordsEvents) and mode is not Mode.SHADOW:
            loops.append(KubernetesEvents(provider, store, telemetry, clock).run)
        if isinstance(provider, ResizesInPlace):
            loops.append(Resizer(store, provider, state, snapshots, events, clock).run)
        yield InstancesService(
            source, store, provider, reconciler, loops, lease_renewer, servicer, events, clock
        )


class InstancesService:
    def __init__(
        self,
        source: ConfigSource | None,
        store: FleetStore,
        provider: Provider,
        reconciler: Reconciler,
        loops: Sequence[Callable[[], Coroutine[object, object, None]]],
        lease_renewer: LeaseRenewer,
        servicer: InstancesServicer,
        events: EventSink,
        clock: Callable[[], float],
    ) -> None:
        self._source = source
        self._store = store
        self._provider = provider
        self._events = events
        self._clock = clock
        self._reconciler = reconciler
        self._loops = loops
        """They run beside the reconciler, so that a slow call in one never delays a launch."""
        self._lease_renewer = lease_renewer
        self._servicer = servicer

    def register(self, server: grpc.aio.Server) -> Sequence[str]:
        instances_pb2_grpc.add_InstancesServiceServicer_to_server(self._servicer, server)
        return [instances_pb2.DESCRIPTOR.services_by_name["InstancesService"].full_name]

    def is_healthy(self) -> bool:
        return self._reconciler.is_healthy()

    is_alive = is_healthy

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                # First, so that it is listening when the provider reads a config.
                if self._source is not None:
                    group.create_task(self._source.follow(self._take_config))
                group.create_task(self._events.run())
                # Before the fleet is shown, so that a cluster that is free is never seen as held.
                group.create_task(self._lease_renewer.run(await self._lease_renewer.renew()))
                group.create_task(self._reconciler.run())
                for loop in self._loops:
                    group.create_task(loop())
        finally:
            await self._lease_renewer.release()
            await self._provider.close()

    def _take_config(self, outcome: Config | InvalidInputError) -> None:
        store = self._store
        if isinstance(outcome, Config) and _same_cluster(outcome.spec, store.spec):
            # Each write of our own to a RayCluster comes back here, with the same spec.
            is_news = store.set_config(outcome)
            store.report("config", None)
            if not is_news:
                return
            self._reconciler.wake()
            log.info("config_reloaded")
            reason = Reason(Code.CONFIG_LOADED, "the config has changed and is in use")
        else:
            cause = "cluster_name and provider.type identify the nodes, and cannot change"
            if isinstance(outcome, InvalidInputError):
                cause = str(outcome)
            reason = Reason(Code.CONFIG_INVALID, f"the last good config stays in use: {cause}")
            store.report("config", reason.message, counter="config_errors")
        self._events.emit(telemetry_pb2.EVENT_KIND_CONFIG, reason, self._clock())


def _same_cluster(one: ClusterSpec, other: ClusterSpec) -> bool:
    # A source may find that another autoscaler owns the cluster, and give up its node types.
    same_provider = one.provider_type == other.provider_type or one.read_only or other.read_only
    return one.name == other.name and same_provider
