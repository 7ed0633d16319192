"""Chooses a server's folder, and says when its services must start again in another."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import structlog

from heliostat.api.telemetry.v1 import telemetry_pb2, telemetry_pb2_grpc
from heliostat.disk import StateFile
from heliostat.errors import HeliostatError, InvalidInputError, UnavailableError
from heliostat.rpc.address import Address
from heliostat.rpc.channel import Peer
from heliostat.rpc.server import Service
from heliostat.storage import is_in_use
from heliostat_server.settings import Settings
from heliostat_server.state_folder import identity, layout
from heliostat_server.state_folder.legacy import read_gcs, why_not_written_by

if TYPE_CHECKING:
    from heliostat_instances.config_sources import ConfigSource

log = structlog.get_logger()

ANNOUNCE_S = 2.0
ANNOUNCE_RETRY_S = 0.25


class FolderFollower:
    """It outlives the services. `on_move` must stop them, after which they are built again."""

    def __init__(self, settings: Settings, on_move: Callable[[], None] = lambda: None) -> None:
        self.name = ""
        """Of the cluster's subfolder, once it is more than a guess."""
        self.folder: Path | None = None
        self._settings = settings
        self._on_move = on_move
        self._seen_uid = ""
        self._is_moving = False
        self._previous: Path | None = None

    async def choose(self, source: "ConfigSource | None") -> Path:
        services, top = self._settings.services, self._settings.state_folder()
        self._previous, self._is_moving = self.folder, False
        if "instances" in services:
            self.folder = await self._of_instances(top, source)
        else:
            self.folder = self._of_telemetry(top)
        return self.folder

    def cluster(self) -> tuple[str, str, str]:
        """The namespace, name and uid of the cluster in `folder`, as far as they are known."""
        return identity.described_by("" if self._is_moving else self.name)

    def replaced_folders(self) -> list[Path]:
        """Those of the clusters whose place this one has taken."""
        _, _, uid = self.cluster()
        folders = layout.namesakes(self._settings.state_folder(), self.name) if uid else []
        if self._previous is not None and self._previous not in (self.folder, *folders):
            folders.insert(0, self._previous)
        return folders

    def told(self, name: str) -> None:
        """The instances service has named the cluster to a telemetry service that runs alone."""
        if not re.fullmatch(r"\w[\w.-]{0,200}", name, re.ASCII):
            raise InvalidInputError("cluster_folder is not the name of a cluster's subfolder")
        if name == self.name or "instances" in self._settings.services:
            return
        self.name, top = name, self._settings.state_folder()
        StateFile(self._last_told(top)).store(f"{name}\n".encode())
        if self._as_told(top, name) != self.folder:
            self._move()

    async def _of_instances(self, top: Path, source: "ConfigSource | None") -> Path:
        from heliostat_instances.providers.kuberay.config import RayClusterConfig

        address = self._settings.gcs_address
        gcs = Address.parse(address).canonical() if address else None
        unnamed = cluster = identity.unnamed(gcs)
        if isinstance(source, RayClusterConfig):
            cluster = await identity.of_raycluster(source.namespace, source.name, gcs)
            # Otherwise an API server that is too slow for that read would cause endless moves.
            cluster = replace(cluster, uid=cluster.uid or self._seen_uid)
        elif source is not None:
            cluster = identity.of_launcher_file(source.initial, gcs)
        name = cluster.folder_name if cluster.is_certain else layout.latest_name(top, cluster.stem)
        self.name = name if cluster.is_certain else ""
        if isinstance(source, RayClusterConfig):
            source.check_uid = lambda uid: self._check(name, replace(cluster, uid=uid))
        if not cluster.is_certain:
            return layout.folder_of(top, name)
        if layout.is_up_for_claim(top, name):
            answer = gcs and await read_gcs(gcs)
            if cause := await why_not_written_by(cluster, top, answer):
                log.warning("state_of_another_cluster", path=str(top), detail=cause)
            # With no config it may only be looking, and without its GCS it cannot be sure. Files
            # in use are about to be refused to it.
            elif source is None or (gcs and not answer) or is_in_use(top / "journal.sqlite"):
                return top
            else:
                return layout.claim(top, name)
        for provisional in {cluster.stem, unnamed.stem} - {name}:
            layout.take_over(top / provisional, layout.folder_of(top, name))
        return layout.folder_of(top, name)

    def _check(self, in_use: str, current: identity.ClusterIdentity) -> None:
        self._seen_uid = current.uid
        if current.folder_name != in_use:
            self._move()
            raise UnavailableError("this is a new RayCluster, and its state is being opened")
        self.name = in_use

    def _of_telemetry(self, top: Path) -> Path:
        last_told = self._last_told(top)
        provisional = last_told.with_suffix("")
        if self.folder and self.folder.parent == top and self.folder.name.startswith("telemetry_"):
            provisional = self.folder
        if name := self.name or layout.read_name(last_told):
            folder = self._as_told(top, name)
            layout.take_over(provisional, folder)
            return folder
        if provisional.exists():
            return provisional
        # It may never be told, as when it is started to read the costs of a cluster that has gone.
        others = {layout.read_name(each) for each in top.glob("telemetry_*.cluster")}
        names = {top: layout.owner_of(top)} | {
            each.parent: each.parent.name for each in top.glob("*/history.sqlite")
        }
        free = [
            folder
            for folder, name in names.items()
            if name not in others
            if (history := folder / "history.sqlite").exists() and not is_in_use(history)
        ]
        return free[0] if len(free) == 1 or top in free else provisional

    def _last_told(self, top: Path) -> Path:
        """Two telemetry services of different clusters call different state services."""
        return top / f"{identity.folder_name('telemetry', self._settings.peers['state'])}.cluster"

    def _as_told(self, top: Path, name: str) -> Path:
        # An instances service that shares the folder has judged its files, and acted, by now.
        if layout.is_up_for_claim(top, name):
            return layout.claim(top, name)
        return layout.folder_of(top, name)

    def _move(self) -> None:
        log.info("state_folder_changes", detail="the services start again, for another cluster")
        self._is_moving = True
        self._on_move()


class FolderAnnouncer(Service):
    """Names the cluster to a telemetry service that runs elsewhere."""

    def __init__(self, follower: FolderFollower, telemetry: Peer) -> None:
        self._follower = follower
        self._peer = telemetry

    async def run(self) -> None:
        method = telemetry_pb2_grpc.TelemetryServiceStub(self._peer.channel).RecordEvents
        while True:
            request = telemetry_pb2.RecordEventsRequest(cluster_folder=self._follower.name)
            try:
                await self._peer.call(method, request)
            except HeliostatError:
                await asyncio.sleep(ANNOUNCE_RETRY_S)
            else:
                await asyncio.sleep(ANNOUNCE_S)
