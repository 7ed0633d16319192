"""Grows instances in place: first the machine, through the provider, and then its Ray node.

The provider holds the record of each resize. So one that Ray's autoscaler or an earlier run has
begun is found there, and carried on.
"""

import asyncio
import functools
from collections.abc import Callable
from dataclasses import replace

import structlog

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1.autoscaler_service_pb2_grpc import AutoscalerStateServiceStub
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.errors import (
    HeliostatError,
    NotFoundError,
    RefusedError,
    StaleError,
    UnavailableError,
    UnsupportedError,
)
from heliostat.feeds.events import EventSink
from heliostat.feeds.snapshot import SnapshotFeed
from heliostat.model.fleet import Instance, InstanceState
from heliostat.model.provider import ResizeProgress
from heliostat.model.reason import Code, Reason
from heliostat.model.resize import OBSTACLE_KEPT_S, ResizeLimits, ResizeState, growth
from heliostat.model.resources import Resources, describe, to_fixed, to_floats, to_shape
from heliostat.notify import Alarm
from heliostat.rpc.channel import Peer
from heliostat_instances.fleet_store import FleetStore
from heliostat_instances.providers.protocol import ResizesInPlace

log = structlog.get_logger()

STEP_S = 0.5
LOOK_S = 2.0
MAX_CALLS_AT_ONCE = 16
# For a resize that was under way when its limits were taken out of the config.
_ONLY_FINISH = ResizeLimits({}, timeout_s=300.0)


class Resizer:
    def __init__(
        self,
        store: FleetStore,
        provider: ResizesInPlace,
        state: Peer,
        snapshots: SnapshotFeed,
        events: EventSink,
        clock: Callable[[], float],
    ) -> None:
        self._store = store
        self._provider = provider
        self._peer = state
        self._stub = AutoscalerStateServiceStub(state.channel)
        self._snapshots = snapshots
        self._events = events
        self._clock = clock
        self._alarm = Alarm()
        self._slots = asyncio.Semaphore(MAX_CALLS_AT_ONCE)
        self._under_way: set[str] = set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._alarm.ring_on(self._store.resizes_version))
            while True:
                for instance, is_new in self._take_stock():
                    self._under_way.add(instance.id)
                    group.create_task(self._resize(instance, is_new))
                await self._alarm.wait(LOOK_S)

    def _take_stock(self) -> list[tuple[Instance, bool]]:
        """Bring the store up to date. Returns the resizes to take up, and whether each is new."""
        store, records, now_s = self._store, self._provider.resizes(), self._clock()
        changes: dict[str, ResizeState | None] = {}
        due = []
        for key in sorted((records.keys() | store.resizes.keys()) - self._under_way):
            known, record = store.resizes.get(key), records.get(key, ResizeProgress())
            instance = store.fleet.instances.get(key)
            if known and known.obstacle and now_s < known.obstacle_time_s + OBSTACLE_KEPT_S:
                continue
            is_asked = known is not None and bool(known.target)
            if instance and (is_asked or record.is_under_way) and self._may_resize(instance):
                due.append((instance, is_asked))
            elif record.is_under_way or not (instance and record.obstacle):
                changes[key] = None
            elif not (known and known.obstacle):
                changes[key] = ResizeState(instance.node_type, {}, record.obstacle, now_s)
        store.set_resizes(changes)
        return due

    def _may_resize(self, instance: Instance) -> bool:
        now = self._store.fleet.instances.get(instance.id)
        is_running = now is not None and now.state is InstanceState.RUNNING
        return is_running and self._store.write_guard.may_act and not self._store.read_problem

    async def _resize(self, instance: Instance, is_new: bool) -> None:
        outcome = ResizeProgress()
        try:
            outcome = await self._see_through(instance, is_new)
        except NotFoundError as error:
            log.info("resize_dropped", instance_id=instance.id, detail=str(error))
        except HeliostatError as error:
            outcome = ResizeProgress(obstacle=str(error))
        self._under_way.discard(instance.id)
        state, now_s = None, self._clock()
        if outcome.obstacle:
            state = ResizeState(instance.node_type, {}, outcome.obstacle, now_s)
            self._record(
                instance, Code.CANNOT_RESIZE, f"the pod cannot grow further: {state.obstacle}"
            )
        elif outcome.target:
            self._record(
                instance, Code.RESIZED, f"the pod now has {describe(to_shape(outcome.target))}"
            )
        self._store.set_resizes({instance.id: state})

    async def _see_through(self, instance: Instance, is_new: bool) -> ResizeProgress:
        node_type = self._store.spec.node_types.get(instance.node_type)
        limits = (node_type and node_type.resize) or _ONLY_FINISH
        if is_new:
            # A resize that changes nothing shows that Ray can do one, before the pod costs more.
            await self._resize_node(instance, {})
        else:
            limits = replace(limits, largest={})
        give_up_s = self._clock() + limits.timeout_s
        resize_node = functools.partial(self._resize_node, instance)
        while self._may_resize(instance):
            try:
                async with self._slots:
                    now = await self._provider.resize(
                        instance.id, instance.node_id, limits, resize_node
                    )
            except (StaleError, UnavailableError):
                if self._clock() >= give_up_s:
                    raise
            else:
                if not now.is_under_way:
                    return now
                # The planner launches at once for the work that a smaller target leaves out.
                known = self._store.resizes.get(instance.id)
                if known is None or known.target != now.target:
                    state = ResizeState(instance.node_type, now.target, now.obstacle, self._clock())
                    self._store.set_resizes({instance.id: state})
                limits = replace(limits, largest={})
            await asyncio.sleep(STEP_S)
        return ResizeProgress()

    async def _resize_node(self, instance: Instance, size: Resources) -> None:
        snapshot = (await self._snapshots.fetch()).snapshot
        if snapshot is None or (node := snapshot.nodes.by_id.get(instance.node_id)) is None:
            raise UnavailableError(f"Ray does not list the node of {instance.id}")
        # KubeRay rounds a pod's CPUs up for Ray, and a resize must not take that back.
        cpus = max(size.get("CPU", 0), node.total.get("CPU", 0))
        size = {**size, "CPU": cpus}
        request = ray_pb.ResizeRayletResourceInstancesRequest(
            node_id=bytes.fromhex(instance.node_id), resources=to_floats(size)
        )
        try:
            reply = await self._peer.call(self._stub.ResizeRayletResourceInstances, request)
        except UnsupportedError as error:
            raise UnsupportedError("this version of Ray cannot resize a node") from error
        # Otherwise the planner would ask for the same resize again and again.
        if growth(to_fixed(reply.total_resources, instance.id), size):
            raise RefusedError(f"Ray did not resize the node to {describe(to_shape(size))}")

    def _record(self, instance: Instance, code: Code, message: str) -> None:
        log.info("resize_ended", instance_id=instance.id, code=str(code), detail=message)
        self._events.emit(
            telemetry_pb2.EVENT_KIND_RESIZE,
            Reason(code, message),
            self._clock(),
            node_type=instance.node_type,
            instance_id=instance.id,
        )
