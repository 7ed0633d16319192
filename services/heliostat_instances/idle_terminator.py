"""Suspends or deletes the cluster once nobody has used it for the time that its config gives."""

import asyncio
import contextlib
from collections.abc import Callable

import structlog

from heliostat.api.state.v1 import state_pb2, state_pb2_grpc
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.errors import HeliostatError, StaleError
from heliostat.feeds.events import EventSink
from heliostat.lifecycle import idle_termination as rules
from heliostat.model.reason import Code, Reason
from heliostat.model.spec import IdleTermination
from heliostat.notify import Alarm
from heliostat.rpc.channel import Peer
from heliostat_instances.fleet_store import FleetStore
from heliostat_instances.providers.protocol import EndsIdleCluster, Notice, RecordsEvents

log = structlog.get_logger()

# What goes in the history, with the reason of its Kubernetes Event.
_RECORDED: dict[str, str] = {
    Code.CLUSTER_SUSPENDED: "SuspendedWhenIdle",
    Code.CLUSTER_DELETED: "DeletedWhenIdle",
    Code.IDLE_TERMINATION_FAILED: "IdleTerminationFailed",
}


class IdleTerminator:
    def __init__(
        self,
        store: FleetStore,
        provider: EndsIdleCluster,
        state: Peer,
        events: EventSink,
        clock: Callable[[], float],
    ) -> None:
        self._store = store
        self._provider = provider
        self._peer = state
        self._stub = state_pb2_grpc.StateServiceStub(state.channel)
        self._events = events
        self._clock = clock
        self._alarm = Alarm()
        self._spell: rules.IdleSpell | None = None
        self._may_end = False
        """A dry run has succeeded in this spell."""

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._alarm.ring_on(self._store.spec_version))
            group.create_task(self._alarm.ring_on(self._store.standing_version))
            while True:
                if (options := self._store.spec.idle_termination) is None:
                    self._spell = None
                    self._store.set_idle_termination(None)
                    await self._alarm.wait(rules.LONGEST_LOOK_S)
                else:
                    await self._show(await self._look(options))
                    await self._alarm.wait(rules.next_look_s(options, self._spell))

    async def _look(self, options: IdleTermination) -> Reason:
        before, self._spell = self._spell, None
        if obstacle := self._obstacle():
            return rules.held(options, obstacle)
        try:
            activity = await self._peer.call(self._stub.GetActivity, state_pb2.GetActivityRequest())
        except HeliostatError as error:
            return rules.held(
                options, f"Heliostat cannot tell whether the cluster is in use: {error}"
            )
        if activity.in_use:
            return rules.in_use(options, activity.in_use)
        # A pause may have begun during the call.
        if obstacle := self._obstacle():
            return rules.held(options, obstacle)
        self._spell = spell = rules.seen_idle(before, options, activity.jobs_version, self._clock())
        self._may_end &= before is not None and before.since_s == spell.since_s
        try:
            if spell.is_over:
                await self._provider.end_cluster(options, dry_run=False)
                self._spell = None
                return spell.decision
            # A missing permission is reported now, and not only when the time is up.
            if not self._may_end:
                await self._provider.end_cluster(options, dry_run=True)
                self._may_end = True
        except StaleError as error:
            return rules.held(options, str(error))
        except HeliostatError as error:
            return rules.failed(options, str(error))
        return spell.outlook

    def _obstacle(self) -> str:
        """The reconciler is what finds out that the GCS is another cluster's."""
        store = self._store
        unread = store.read_problem or (
            "" if store.synced else "Heliostat has not read the provider yet"
        )
        return rules.forbidden_by(store.write_guard.standing()) or unread

    async def _show(self, reason: Reason) -> None:
        if not self._store.set_idle_termination(reason):
            return
        log.info("idle_termination", code=str(reason.code), detail=reason.message)
        if reason.code not in _RECORDED:
            return
        self._events.emit(telemetry_pb2.EVENT_KIND_IDLE_TERMINATION, reason, self._clock())
        # At once, since a sidecar and its history are about to go with the head pod.
        if isinstance(self._provider, RecordsEvents):
            has_failed = reason.code == Code.IDLE_TERMINATION_FAILED
            notice = Notice(_RECORDED[reason.code], reason.message, has_failed)
            with contextlib.suppress(HeliostatError):
                await self._provider.record_event(notice)
