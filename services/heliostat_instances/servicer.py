"""The RPCs of the instances service."""

import hashlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from heliostat.api.instances.v1 import instances_pb2, instances_pb2_grpc
from heliostat.api.reason.v1 import reason_pb2
from heliostat.errors import InvalidInputError, RefusedError, StaleError, UnavailableError
from heliostat.feeds.events import MAX_MESSAGE_CHARS
from heliostat.feeds.snapshot import SnapshotFeed
from heliostat.lifecycle.admit import Order, admit, admit_what_is_allowed
from heliostat.lifecycle.admit_resizes import admit_resizes
from heliostat.model.actor_list import ActorList
from heliostat.model.cluster_view import linked
from heliostat.model.fleet import Drain, InstanceState
from heliostat.model.plan import Launch, Removal
from heliostat.model.provider import Capabilities
from heliostat.model.reason import Code, Reason
from heliostat.model.snapshot import Snapshot
from heliostat.model.write_status import NEVER_DRAINS, Mode, Pause
from heliostat.observability.tracing import current_traceparent
from heliostat.rpc.caller import describe_caller
from heliostat.rpc.paging import page_size
from heliostat.wire.fleet import write_instance
from heliostat.wire.times import seconds
from heliostat.wire.write_status import write_standing
from heliostat_instances.autoscaler_files import AutoscalerFile
from heliostat_instances.fleet_store import FleetStore

MAX_ID_CHARS = 128
MAX_PAUSE_S = 366 * 86_400
MAX_NOTE_CHARS = 500
_PAGE_PREFIX = "after:"


class InstancesServicer(instances_pb2_grpc.InstancesServiceServicer):
    def __init__(
        self,
        store: FleetStore,
        capabilities: Capabilities,
        snapshots: SnapshotFeed,
        scaling_history: AutoscalerFile,
        shadow_comparison: AutoscalerFile,
        on_plan: Callable[[], None],
        clock: Callable[[], float],
    ) -> None:
        self._store = store
        self._capabilities = capabilities
        self._snapshots = snapshots
        self._scaling_history = scaling_history
        self._shadow_comparison = shadow_comparison
        self._on_plan = on_plan
        self._clock = clock

    async def GetFleet(
        self, request: instances_pb2.GetFleetRequest, context: object
    ) -> instances_pb2.GetFleetResponse:
        self._require_synced()
        # A pause or a claim that has run out changes the version.
        self._store.write_guard.standing()
        store, known = self._store, request.known_version
        if known == str(store.version):
            return instances_pb2.GetFleetResponse(fleet=self._fleet(version_only=True))
        changed = store.version.changed_since(known) if request.accept_delta else None
        return instances_pb2.GetFleetResponse(
            fleet=store.message(changed),
            is_delta=changed is not None,
            removed_instance_ids=[x for x in changed or () if x not in store.fleet.instances],
        )

    async def WatchFleet(
        self, request: instances_pb2.WatchFleetRequest, context: object
    ) -> AsyncIterator[instances_pb2.WatchFleetResponse]:
        async for _ in self._store.version.follow():
            if self._store.synced:
                yield instances_pb2.WatchFleetResponse(fleet=self._fleet(request.version_only))

    async def ListInstances(
        self, request: instances_pb2.ListInstancesRequest, context: object
    ) -> instances_pb2.ListInstancesResponse:
        size = page_size(request.page_size)
        if request.page_token and not request.page_token.startswith(_PAGE_PREFIX):
            raise InvalidInputError("page_token is not one that ListInstances returned")
        self._require_synced()
        after, instances = (
            request.page_token.removeprefix(_PAGE_PREFIX),
            self._store.fleet.instances,
        )
        ids = sorted(
            each.id
            for each in instances.values()
            if each.id > after and request.node_type in ("", each.node_type)
        )
        return instances_pb2.ListInstancesResponse(
            instances=[write_instance(instances[each]) for each in ids[:size]],
            next_page_token=_PAGE_PREFIX + ids[size - 1] if len(ids) > size else "",
        )

    async def ApplyPlan(
        self, request: instances_pb2.ApplyPlanRequest, context: object
    ) -> instances_pb2.ApplyPlanResponse:
        order = _read_order(request)
        digest = hashlib.sha256(request.SerializeToString(deterministic=True)).digest()
        store = self._store
        snapshot = None
        if order.removals and order.decision_id not in store.applied_plans:
            snapshot = await self._snapshot_for(order)
        # Nothing is awaited from here on, which makes the checks and the commit one atomic step.
        earlier, applied = store.applied_plans.get(order.decision_id), order
        skipped_resizes: list[str] = []
        if earlier is None:
            self._require_current(request)
            self._require_allowed(order)
            snapshot = snapshot and linked(snapshot, store.spec, store.fleet)
            facts = store.fleet, store.spec, self._capabilities, snapshot
            if request.allow_partial:
                update, applied = admit_what_is_allowed(*facts, order, self._clock())
            else:
                update = admit(*facts, order, self._clock())
            asked = [each.instance_id for each in request.resizes]
            resizes = admit_resizes(
                update.fleet, store.spec, store.resizes, asked, allow_partial=request.allow_partial
            )
            skipped_resizes = [each for each in asked if each not in resizes]
            store.commit(update, {order.decision_id: digest})
            store.set_resizes(resizes)
            self._on_plan()
        elif earlier != digest:
            raise InvalidInputError(
                f"request_id {order.decision_id!r} has been used for a different plan"
            )
        done = set(applied.removals)
        return instances_pb2.ApplyPlanResponse(
            instances_version=str(store.instances_version),
            repeated=earlier is not None,
            skipped_instance_ids=[x.instance_id for x in order.removals if x not in done]
            + skipped_resizes,
            launches_skipped=applied.launches != order.launches,
        )

    async def Pause(
        self, request: instances_pb2.PauseRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> instances_pb2.PauseResponse:
        write_guard = self._store.write_guard
        who = request.requested_by or describe_caller("", context)
        write_guard.set_pause(_read_pause(request, who, self._clock()))
        return instances_pb2.PauseResponse(standing=write_standing(write_guard.standing()))

    async def Resume(
        self, request: instances_pb2.ResumeRequest, context: object
    ) -> instances_pb2.ResumeResponse:
        write_guard = self._store.write_guard
        was_paused = write_guard.standing().pause is not None
        write_guard.set_pause(None)
        return instances_pb2.ResumeResponse(
            standing=write_standing(write_guard.standing()), was_paused=was_paused
        )

    async def GetScalingHistory(
        self, request: instances_pb2.GetScalingHistoryRequest, context: object
    ) -> instances_pb2.GetScalingHistoryResponse:
        return instances_pb2.GetScalingHistoryResponse(history=self._scaling_history.text)

    async def SetScalingHistory(
        self, request: instances_pb2.SetScalingHistoryRequest, context: object
    ) -> instances_pb2.SetScalingHistoryResponse:
        self._scaling_history.store(request.history)
        return instances_pb2.SetScalingHistoryResponse()

    async def GetShadowComparison(
        self, request: instances_pb2.GetShadowComparisonRequest, context: object
    ) -> instances_pb2.GetShadowComparisonResponse:
        return instances_pb2.GetShadowComparisonResponse(comparison=self._shadow_comparison.text)

    async def SetShadowComparison(
        self, request: instances_pb2.SetShadowComparisonRequest, context: object
    ) -> instances_pb2.SetShadowComparisonResponse:
        self._shadow_comparison.store(request.comparison)
        return instances_pb2.SetShadowComparisonResponse()

    async def _snapshot_for(self, order: Order) -> Snapshot | None:
        """Closing a node cannot be undone, so for that the GCS is read at the last moment."""
        closes = any(each.drain is Drain.CLOSE for each in order.removals)
        actors = await self._snapshots.actor_list() if closes else ActorList()
        snapshot = (await self._snapshots.fetch(refresh=closes)).snapshot
        return snapshot and actors.added_to(snapshot)

    def _fleet(self, version_only: bool) -> instances_pb2.Fleet:
        if version_only:
            return instances_pb2.Fleet(version=str(self._store.version))
        return self._store.message()

    def _require_synced(self) -> None:
        if not self._store.synced:
            raise UnavailableError(
                self._store.read_problem or "Heliostat has not read the provider yet"
            )

    def _require_current(self, request: instances_pb2.ApplyPlanRequest) -> None:
        self._require_synced()
        if self._store.read_problem:
            raise UnavailableError(self._store.read_problem)
        self._store.write_guard.standing()
        for field in ("spec_version", "instances_version"):
            if getattr(request, field) != str(getattr(self._store, field)):
                raise StaleError(f"{field} is out of date; call GetFleet and plan again")

    def _require_allowed(self, order: Order) -> None:
        write_guard, instances = self._store.write_guard, self._store.fleet.instances
        if hold := write_guard.standing().hold:
            kind = UnavailableError if hold.code == Code.UNCONFIRMED else RefusedError
            raise kind(f"nothing changes: {hold.message}")
        if write_guard.interrupted:
            raise UnavailableError("the provider has not been read since Heliostat resumed")
        for instance_id, *_ in order.removals if write_guard.mode is Mode.SCALE_UP_ONLY else ():
            if instance_id in instances and instances[instance_id].state is InstanceState.RUNNING:
                raise RefusedError(f"{instance_id} stays: {NEVER_DRAINS.message}")


def _read_pause(request: instances_pb2.PauseRequest, who: str, now_s: float) -> Pause:
    if len(request.reason) > MAX_NOTE_CHARS:
        raise InvalidInputError(f"the reason can have at most {MAX_NOTE_CHARS} characters")
    if len(who) > MAX_NOTE_CHARS:
        raise InvalidInputError(f"requested_by can have at most {MAX_NOTE_CHARS} characters")
    if not request.HasField("duration"):
        return Pause(request.reason, now_s, None, who)
    if not 0 < seconds(request.duration) <= MAX_PAUSE_S:
        raise InvalidInputError("the duration must be above zero and at most a year")
    return Pause(request.reason, now_s, now_s + seconds(request.duration), who)


def _read_order(request: instances_pb2.ApplyPlanRequest) -> Order:
    if not 0 < len(request.request_id) <= MAX_ID_CHARS or not request.request_id.isprintable():
        raise InvalidInputError(
            f"request_id must have from 1 to {MAX_ID_CHARS} printable characters"
        )
    if not request.spec_version or not request.instances_version:
        raise InvalidInputError(
            "spec_version and instances_version are required; GetFleet has them"
        )
    return Order(
        decision_id=request.request_id,
        cluster_id=request.cluster_id,
        launches=tuple(Launch(x.node_type, x.hosts, _reason(x.reason)) for x in request.launches),
        removals=tuple(map(_read_removal, request.removals)),
        group_sizes={x.node_type: tuple(x.hosts) for x in request.group_sizes},
        traceparent=current_traceparent(),
    )


def _read_removal(removal: instances_pb2.Removal) -> Removal:
    if removal.drain not in instances_pb2.Drain.values():
        raise InvalidInputError(f"{removal.drain} is no kind of drain")
    return Removal(removal.instance_id, "", _reason(removal.reason), Drain(removal.drain))


def _reason(given: reason_pb2.Reason) -> Reason:
    return Reason(
        given.code[:MAX_ID_CHARS] or Code.REQUESTED_BY_CALLER,
        given.message[:MAX_MESSAGE_CHARS] or "a caller of ApplyPlan asked for this change",
    )
