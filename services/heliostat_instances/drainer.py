"""Asks Ray to drain the nodes of instances whose removal is recorded.

It runs beside the provider's loop, so that a drain that hangs never delays a launch.
"""

import asyncio
from collections.abc import Callable

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1.autoscaler_service_pb2_grpc import AutoscalerStateServiceStub
from heliostat.errors import HeliostatError
from heliostat.lifecycle.drains import drain_answered, drain_begins, drains_due
from heliostat.model.fleet import OWN_DRAIN_PREFIX, Drain, Instance, InstanceState
from heliostat.observability import tracing
from heliostat.rpc.channel import Peer
from heliostat_instances.fleet_store import FleetStore

MAX_CALLS_AT_ONCE = 16


class Drainer:
    def __init__(self, store: FleetStore, state: Peer, clock: Callable[[], float]) -> None:
        self._store = store
        self._peer = state
        self._stub = AutoscalerStateServiceStub(state.channel)
        self._clock = clock
        self._slots = asyncio.Semaphore(MAX_CALLS_AT_ONCE)
        self._under_way: set[tuple[str, str]] = set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            async for _ in self._store.version.follow():
                # After a restart or a hold, the records may no longer be wanted.
                if not self._store.write_guard.may_act or self._store.spec.traits.removes_by_count:
                    continue
                for hosts in drains_due(self._store.fleet):
                    if hosts[0].replica not in self._under_way:
                        self._under_way.add(hosts[0].replica)
                        group.create_task(self._drain_replica(hosts))

    async def _drain_replica(self, hosts: list[Instance]) -> None:
        """One host first, so that its refusal spares the others. Then all of those at once.

        A host that accepts exits at once, and has to be restarted if another then refuses. So from
        the first acceptance on, the others must not stay open to new work, not even in a pause.
        """
        store, replica = self._store, hosts[0].replica
        async with self._slots:
            first = store.fleet.instances.get(hosts[0].id)
            if store.write_guard.may_act and first == hosts[0]:
                store.being_asked.add(replica)
                await self._drain(hosts[0].id)
                async with asyncio.TaskGroup() as group:
                    for host in hosts[1:]:
                        group.create_task(self._drain(host.id))
                store.being_asked.discard(replica)
        self._under_way.discard(replica)
        # It may have been decided anew while it waited for a slot.
        store.version.advance()

    async def _drain(self, instance_id: str) -> None:
        store = self._store
        current = store.fleet.instances.get(instance_id)
        if current is not None and current.state is InstanceState.DRAIN_REQUESTED:
            policy = store.spec.policy
            store.commit(drain_begins(store.fleet, instance_id, policy, self._clock()))
            refusal = await self._ask(store.fleet.instances[instance_id])
            store.commit(drain_answered(store.fleet, instance_id, refusal, self._clock()))

    async def _ask(self, instance: Instance) -> str | None:
        """Return why the node stays, or None if it has agreed to leave."""
        request = ray_pb.DrainNodeRequest(
            node_id=bytes.fromhex(instance.node_id),
            # With the first reason, and no other, the node itself refuses if it holds work.
            reason=ray_pb.DRAIN_NODE_REASON_IDLE_TERMINATION
            if instance.drain is Drain.IDLE
            else ray_pb.DRAIN_NODE_REASON_PREEMPTION,
            reason_message=OWN_DRAIN_PREFIX + instance.reason.message,
        )
        # No deadline is right for the other drains: we never end a node that is still working.
        if instance.drain is Drain.EVICT and instance.evict_time_s is not None:
            request.deadline_timestamp_ms = round(instance.evict_time_s * 1000)
        try:
            with tracing.continued("drain", instance.traceparent, {"instance.id": instance.id}):
                reply = await self._peer.call(self._stub.DrainNode, request)
        except HeliostatError as error:
            self._store.count("drain_errors")
            return f"the drain was not confirmed: {error}"
        if reply.is_accepted:
            return None
        return f"Ray refused the drain: {reply.rejection_reason_message}"
