"""Reading snapshots from the state service."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.state.v1 import state_pb2, state_pb2_grpc
from heliostat.errors import HeliostatError
from heliostat.model.snapshot import Snapshot
from heliostat.rpc.channel import Peer
from heliostat.wire.ray_state import NodeReader, read_snapshot
from heliostat.wire.times import seconds


@dataclass(frozen=True, slots=True)
class SnapshotReading:
    header: state_pb2.Snapshot
    """The latest answer. Its `state` may be left out."""
    state: ray_pb.ClusterResourceState
    """Empty from a feed without demand."""
    snapshot: Snapshot | None
    """None while the state service has no data."""
    faults: tuple[str, ...]
    """Entries that could not be read, and were made harmless."""


class SnapshotFeed:
    """The watch only wakes its reader. Each `fetch` then confirms that the content still holds.

    A watch alone cannot tell a quiet cluster from a state service that has hung.
    """

    def __init__(self, peer: Peer, clock: Callable[[], float], *, with_demand: bool = True) -> None:
        self._peer = peer
        self._stub = state_pb2_grpc.StateServiceStub(peer.channel)
        self._clock = clock
        self._with_demand = with_demand
        self._last: SnapshotReading | None = None
        self._nodes = NodeReader()

    async def watch(self, wake: Callable[[], None]) -> None:
        request = state_pb2.WatchSnapshotRequest(omit_state=True)
        async for _ in self._peer.watch(self._stub.WatchSnapshot, request):
            wake()

    async def wait_for_change(self) -> None:
        """Return once the snapshot is no longer the one that was last fetched."""
        request = state_pb2.WatchSnapshotRequest(omit_state=True)
        async with contextlib.aclosing(self._peer.watch(self._stub.WatchSnapshot, request)) as news:
            async for item in news:
                known = self._last.header.version if self._last else None
                if not isinstance(item, HeliostatError) and item.snapshot.version != known:
                    return

    async def fetch(self, *, refresh: bool = False) -> SnapshotReading:
        """With `refresh`, the state service reads the GCS before it answers."""
        last = self._last
        known = last.header.version if last else ""
        request = state_pb2.GetSnapshotRequest(known_version=known, refresh=refresh)
        header = (await self._peer.call_idempotent(self._stub.GetSnapshot, request)).snapshot
        time_s = self._clock() - seconds(header.age)
        if header.freshness == state_pb2.FRESHNESS_NO_DATA:
            reading = SnapshotReading(header, header.state, None, ())
        elif last and last.snapshot and last.header.version == header.version:
            reading = replace(last, header=header, snapshot=replace(last.snapshot, time_s=time_s))
        else:
            reading = await asyncio.to_thread(self._read, header, time_s)
        self._last = reading
        return reading

    def _read(self, header: state_pb2.Snapshot, time_s: float) -> SnapshotReading:
        if not self._with_demand:
            header.state.ClearField("pending_resource_requests")
            header.state.ClearField("pending_gang_resource_requests")
            header.state.ClearField("cluster_resource_constraints")
        faults: list[str] = []
        snapshot = read_snapshot(header.state, header.cluster_id, time_s, faults, self._nodes)
        stale = header.freshness != state_pb2.FRESHNESS_FRESH
        if not self._with_demand:
            # A message's memory is freed only whole, and a large cluster's is tens of megabytes.
            header.ClearField("state")
            header = state_pb2.Snapshot.FromString(header.SerializeToString())
        return SnapshotReading(header, header.state, replace(snapshot, stale=stale), tuple(faults))
