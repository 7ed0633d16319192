"""Reading the fleet from the instances service, and sending it plans."""

import asyncio
import copy
from collections.abc import Callable
from dataclasses import dataclass

from heliostat.api.instances.v1 import instances_pb2, instances_pb2_grpc
from heliostat.model.fleet import Fleet, InstanceTable
from heliostat.model.spec import ClusterSpec
from heliostat.model.write_status import WriteStatus
from heliostat.rpc.channel import Peer
from heliostat.wire.fleet import read_backoff, read_instance, read_resize_state, read_shortfall
from heliostat.wire.reason import read_reason
from heliostat.wire.spec import read_spec
from heliostat.wire.times import seconds
from heliostat.wire.write_status import read_standing


@dataclass(frozen=True, slots=True)
class FleetReading:
    message: instances_pb2.Fleet
    """Without its instances."""
    spec: ClusterSpec
    fleet: Fleet
    standing: WriteStatus


class FleetFeed:
    """As with snapshots, the watch only wakes its reader, and `fetch` gives the content."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._stub = instances_pb2_grpc.InstancesServiceStub(peer.channel)
        self._last: FleetReading | None = None

    async def watch(self, wake: Callable[[], None]) -> None:
        request = instances_pb2.WatchFleetRequest(version_only=True)
        async for _ in self._peer.watch(self._stub.WatchFleet, request):
            wake()

    async def fetch(self) -> FleetReading:
        last = self._last
        known = last.message.version if last else ""
        request = instances_pb2.GetFleetRequest(known_version=known, accept_delta=True)
        response = await self._peer.call_idempotent(self._stub.GetFleet, request)
        if last is None or known != response.fleet.version:
            last = self._last = await asyncio.to_thread(_read, response, last)
        return last

    async def apply(
        self, request: instances_pb2.ApplyPlanRequest
    ) -> instances_pb2.ApplyPlanResponse:
        """The request's id is what makes it safe to repeat."""
        return await self._peer.call_idempotent(self._stub.ApplyPlan, request)

    async def scaling_history(self) -> str:
        request = instances_pb2.GetScalingHistoryRequest()
        return (await self._peer.call_idempotent(self._stub.GetScalingHistory, request)).history

    async def set_scaling_history(self, text: str) -> None:
        request = instances_pb2.SetScalingHistoryRequest(history=text)
        await self._peer.call_idempotent(self._stub.SetScalingHistory, request)

    async def shadow_comparison(self) -> str:
        request = instances_pb2.GetShadowComparisonRequest()
        answer = await self._peer.call_idempotent(self._stub.GetShadowComparison, request)
        return answer.comparison

    async def set_shadow_comparison(self, text: str) -> None:
        request = instances_pb2.SetShadowComparisonRequest(comparison=text)
        await self._peer.call_idempotent(self._stub.SetShadowComparison, request)

    async def pause(self, request: instances_pb2.PauseRequest) -> instances_pb2.PauseResponse:
        return await self._peer.call_idempotent(self._stub.Pause, request)

    async def resume(self) -> instances_pb2.ResumeResponse:
        return await self._peer.call_idempotent(self._stub.Resume, instances_pb2.ResumeRequest())


def _read(response: instances_pb2.GetFleetResponse, last: FleetReading | None) -> FleetReading:
    message = response.fleet
    instances = last.fleet.instances.copy() if last and response.is_delta else InstanceTable()
    for instance_id in response.removed_instance_ids:
        instances.put(instance_id, None)
    for each in message.instances:
        instances.put(each.id, read_instance(each))
    fleet = Fleet(
        instances,
        {each.node_type: read_backoff(each) for each in message.backoffs},
        {each.node_type: read_shortfall(each) for each in message.shortfalls},
        tuple(map(seconds, message.removal_times)),
        idle_termination=read_reason(message.idle_termination)
        if message.HasField("idle_termination")
        else None,
        resizes={each.instance_id: read_resize_state(each) for each in message.resizes},
    )
    has_same_spec = last is not None and last.message.spec_version == message.spec_version
    spec = last.spec if last and has_same_spec else read_spec(message.spec)
    # A message's memory is freed only whole, so the rest is copied out of it.
    message.ClearField("instances")
    return FleetReading(copy.deepcopy(message), spec, fleet, read_standing(message.standing))
