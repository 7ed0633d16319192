"""Wires the parts of the instances service together."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import grpc
import structlog

from heliostat.api.instances.v1 import instances_pb2, instances_pb2_grpc
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.client.events import EventSink
from heliostat.client.snapshots import SnapshotFeed
from heliostat.config.launcher import Config
from heliostat.errors import InvalidInputError
from heliostat.model.reason import Code, Reason
from heliostat.model.spec import READ_ONLY_PROVIDER, ClusterSpec
from heliostat.rpc.peer import Peer
from heliostat.storage import open_database
from heliostat_instances.config_files import ConfigFiles
from heliostat_instances.drainer import Drainer
from heliostat_instances.journal import FILE_NAME, MIGRATIONS, Journal
from heliostat_instances.providers.catalog import make_provider
from heliostat_instances.providers.protocol import Provider
from heliostat_instances.reconciler import Reconciler
from heliostat_instances.registry import Registry
from heliostat_instances.servicer import InstancesServicer

log = structlog.get_logger()


@contextlib.contextmanager
def open_service(
    files: ConfigFiles | None,
    state_dir: Path,
    state: Peer,
    telemetry: Peer,
    *,
    gcs_address: str | None = None,
    provider: Provider | None = None,
    clock: Callable[[], float] = time.time,
) -> Iterator["InstancesService"]:
    """With no `files` it only observes. A `provider` takes the place of the one that they name."""
    config = files.initial if files else Config(ClusterSpec("", READ_ONLY_PROVIDER))
    snapshots = SnapshotFeed(state, clock, with_demand=False)
    with open_database(state_dir / FILE_NAME, MIGRATIONS) as database:
        provider = provider or make_provider(config.spec, gcs_address, state_dir, snapshots)
        events = EventSink(telemetry)
        registry = Registry(config, Journal(database), events)
        reconciler = Reconciler(registry, provider, snapshots, gcs_address, clock)
        servicer = InstancesServicer(
            registry, provider.capabilities, snapshots, reconciler.wake, clock
        )
        drainer = Drainer(registry, state, clock)
        yield InstancesService(
            files, registry, provider, reconciler, drainer, servicer, events, clock
        )


class InstancesService:
    def __init__(
        self,
        files: ConfigFiles | None,
        registry: Registry,
        provider: Provider,
        reconciler: Reconciler,
        drainer: Drainer,
        servicer: InstancesServicer,
        events: EventSink,
        clock: Callable[[], float],
    ) -> None:
        self._files = files
        self._registry = registry
        self._provider = provider
        self._events = events
        self._clock = clock
        self._reconciler = reconciler
        self._drainer = drainer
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
                group.create_task(self._events.run())
                group.create_task(self._reconciler.run())
                group.create_task(self._drainer.run())
                if self._files is not None:
                    group.create_task(self._follow_config(self._files))
        finally:
            await self._provider.close()

    async def _follow_config(self, files: ConfigFiles) -> None:
        async for outcome in files.changes():
            if isinstance(outcome, Config) and _same_cluster(outcome.spec, self._registry.spec):
                self._registry.set_config(outcome)
                self._registry.report("config", None)
                self._reconciler.wake()
                log.info("config_reloaded")
                reason = Reason(Code.CONFIG_LOADED, "the config has changed and is in use")
            else:
                cause = "cluster_name and provider.type identify the nodes, and cannot change"
                if isinstance(outcome, InvalidInputError):
                    cause = str(outcome)
                reason = Reason(Code.CONFIG_INVALID, f"the last good config stays in use: {cause}")
                self._registry.report("config", reason.message, counter="config_errors")
            self._events.emit(telemetry_pb2.EVENT_KIND_CONFIG, reason, self._clock())


def _same_cluster(one: ClusterSpec, other: ClusterSpec) -> bool:
    return (one.name, one.provider_type) == (other.name, other.provider_type)
