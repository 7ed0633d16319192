"""Reading snapshots from the state service."""

import asyncio
import contextlib
import copy
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import structlog

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.state.v1 import state_pb2, state_pb2_grpc
from heliostat.errors import HeliostatError, RefusedError, UnsupportedError
from heliostat.model.actor_list import ActorList
from heliostat.model.snapshot import Node, Snapshot
from heliostat.rpc.channel import DEFAULT_TIMEOUT_S, Peer
from heliostat.wire.actor_list import read_actor_list
from heliostat.wire.ray_state import read_demand, read_node
from heliostat.wire.times import seconds

log = structlog.get_logger()

# Idle times are turned into times of day as they arrive. If the clock jumps, all are read anew.
CLOCK_JUMP_S = 2.0
_DEMAND = (
    "pending_resource_requests",
    "pending_gang_resource_requests",
    "cluster_resource_constraints",
)


@dataclass(frozen=True, slots=True)
class SnapshotReading:
    header: state_pb2.Snapshot
    """The latest answer, without its `state`."""
    state: ray_pb.ClusterResourceState
    """Without its nodes. A feed without demand leaves that out too."""
    snapshot: Snapshot | None
    """None while the state service has no data."""
    faults_by_source: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By node id, and those of the demand under the empty key."""
    clock_offset_s: float = math.inf
    """Between the wall clock and the monotonic one, when all nodes were last read."""

    @property
    def faults(self) -> list[str]:
        """Entries that could not be read, and were made harmless."""
        return [fault for each in self.faults_by_source.values() for fault in each]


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
        last, offset_s = self._last, self._clock() - time.monotonic()
        request = state_pb2.GetSnapshotRequest(
            known_version=last.header.version if last else "",
            refresh=refresh,
            accept_delta=last is not None and abs(offset_s - last.clock_offset_s) < CLOCK_JUMP_S,
        )
        response = await self._peer.call_idempotent(self._stub.GetSnapshot, request)
        header = response.snapshot
        time_s = self._clock() - seconds(header.age)
        if header.freshness == state_pb2.FRESHNESS_NO_DATA:
            reading = SnapshotReading(header, header.state, None)
        elif last and last.snapshot and last.header.version == header.version:
            reading = replace(last, header=header, snapshot=replace(last.snapshot, time_s=time_s))
        else:
            start = SnapshotReading(header, ray_pb.ClusterResourceState(), None, {}, offset_s)
            base = last if last and response.is_delta else start
            reading = await asyncio.to_thread(self._read, response, base, time_s)
        self._last = reading
        return reading

    async def actor_list(
        self, unhurried: bool = False, timeout_s: float = DEFAULT_TIMEOUT_S
    ) -> ActorList:
        """It is empty if the state service has no GCS to ask, and late if the call fails."""
        request = state_pb2.ListNodesWithActorsRequest(unhurried=unhurried, accept_incomplete=True)
        method = self._stub.ListNodesWithActors
        try:
            found = read_actor_list(await self._peer.call(method, request, timeout_s=timeout_s))
        except (RefusedError, UnsupportedError):
            return ActorList()
        except HeliostatError as error:
            found = ActorList(is_late=True, problem=str(error))
        if found.problem:
            log.warning("actor_list_failed", detail=found.problem)
        return found

    def _read(
        self, response: state_pb2.GetSnapshotResponse, base: SnapshotReading, time_s: float
    ) -> SnapshotReading:
        """Apply a delta to `base`. A whole snapshot is a delta to an empty one."""
        header, state = response.snapshot, response.snapshot.state
        earlier = base.snapshot or Snapshot("", time_s)
        changes: dict[str, Node | None] = {each.hex(): None for each in response.removed_node_ids}
        faults: dict[str, list[str]] = {key: [] for key in changes}
        for each in state.node_states:
            key = each.node_id.hex()
            node = read_node(each, time_s, f"node {key[:8]}", faults.setdefault(key, []))
            changes[node.id] = node
        for name in ("node_states", *(() if self._with_demand else _DEMAND)):
            state.ClearField(name)  # type: ignore[arg-type]
        demand = earlier.demand
        if any(getattr(state, name) != getattr(base.state, name) for name in _DEMAND):
            demand = read_demand(state, faults.setdefault("", []))
        is_stale = header.freshness != state_pb2.FRESHNESS_FRESH
        snapshot = Snapshot(
            header.cluster_id, time_s, earlier.nodes.updated(changes), demand, is_stale
        )
        # A message's memory is freed only whole, so what is left is copied out of it.
        state = copy.deepcopy(state)
        header.ClearField("state")
        known = {key: found for key, found in {**base.faults_by_source, **faults}.items() if found}
        return SnapshotReading(copy.deepcopy(header), state, snapshot, known, base.clock_offset_s)
