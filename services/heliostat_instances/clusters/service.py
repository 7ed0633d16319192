"""Wires the parts of the cluster service together."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import grpc

from heliostat.api.clusters.v1 import clusters_pb2, clusters_pb2_grpc
from heliostat.rpc.server import Service
from heliostat_instances.clusters.backend import Backend
from heliostat_instances.clusters.manager import Manager
from heliostat_instances.clusters.operations import Operations
from heliostat_instances.clusters.servicer import ClusterServicer


def _backends(folder: Path) -> Mapping[str, Callable[[], Backend]]:
    """Each is imported only when it is used."""

    def process() -> Backend:
        from heliostat_instances.providers.process.local_cluster.backend import ProcessBackend

        return ProcessBackend(folder / "local")

    def vertex() -> Backend:
        from heliostat_instances.providers.vertex.clusters.backend import VertexBackend

        return VertexBackend()

    return {"process": process, "vertex": vertex}


class ClusterService(Service):
    def __init__(self, folder: Path, clock: Callable[[], float] = time.time) -> None:
        folder = folder.absolute()
        self._manager = Manager(_backends(folder), Operations(folder), clock)

    def register(self, server: grpc.aio.Server) -> Sequence[str]:
        servicer = ClusterServicer(self._manager)
        clusters_pb2_grpc.add_ClusterServiceServicer_to_server(servicer, server)
        return [clusters_pb2.DESCRIPTOR.services_by_name["ClusterService"].full_name]

    async def run(self) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            await self._manager.close()
