"""Reading the fleet from the instances service, and sending it plans."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from heliostat.api.instances.v1 import instances_pb2, instances_pb2_grpc
from heliostat.model.fleet import Fleet
from heliostat.model.spec import ClusterSpec
from heliostat.model.write_status import WriteStatus
from heliostat.rpc.channel import Peer
from heliostat.wire.fleet import FleetReader
from heliostat.wire.spec import read_spec
from heliostat.wire.write_status import read_standing


@dataclass(frozen=True, slots=True)
class FleetReading:
    message: instances_pb2.Fleet
    spec: ClusterSpec
    fleet: Fleet
    standing: WriteStatus


class FleetFeed:
    """As with snapshots, the watch only wakes its reader, and `fetch` gives the content."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._stub = instances_pb2_grpc.InstancesServiceStub(peer.channel)
        self._reader = FleetReader()
        self._last: FleetReading | None = None

    async def watch(self, wake: Callable[[], None]) -> None:
        request = instances_pb2.WatchFleetRequest(version_only=True)
        async for _ in self._peer.watch(self._stub.WatchFleet, request):
            wake()

    async def fetch(self) -> FleetReading:
        last = self._last
        request = instances_pb2.GetFleetRequest(known_version=last.message.version if last else "")
        message = (await self._peer.call_idempotent(self._stub.GetFleet, request)).fleet
        if last is None or last.message.version != message.version:
            last = self._last = await asyncio.to_thread(_read, message, self._reader)
        return last

    async def apply(self, request: instances_pb2.ApplyPlanRequest) -> None:
        """The request's id is what makes it safe to repeat."""
        await self._peer.call_idempotent(self._stub.ApplyPlan, request)

    async def pause(self, request: instances_pb2.PauseRequest) -> instances_pb2.PauseResponse:
        return await self._peer.call_idempotent(self._stub.Pause, request)

    async def resume(self) -> instances_pb2.ResumeResponse:
        return await self._peer.call_idempotent(self._stub.Resume, instances_pb2.ResumeRequest())


def _read(message: instances_pb2.Fleet, reader: FleetReader) -> FleetReading:
    return FleetReading(
        message, read_spec(message.spec), reader.read(message), read_standing(message.standing)
    )
