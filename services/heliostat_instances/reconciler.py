"""The loop that keeps the records and the provider in step: take in what is true, then act."""

import asyncio
import time
from collections.abc import Callable, Mapping

import structlog

from heliostat.errors import HeliostatError, RefusedError, StaleError, UnauthenticatedError
from heliostat.feeds.snapshot import SnapshotFeed
from heliostat.lifecycle.provider_diff import change_needed, may_end_a_node, restarts_needed
from heliostat.lifecycle.reconcile import observe
from heliostat.lifecycle.rollback import resume, withdraw
from heliostat.lifecycle.transaction import MAX_BACKOFF_S
from heliostat.model.fleet import InstanceState
from heliostat.model.linking import linked
from heliostat.model.provider import Change, GroupChange, Observation
from heliostat.model.snapshot import Snapshot
from heliostat.notify import Alarm
from heliostat.observability import tracing
from heliostat.rpc.address import Address
from heliostat_instances.fleet_store import PROVIDER_READ, FleetStore
from heliostat_instances.providers.protocol import Provider

log = structlog.get_logger()

PROVIDER_TIMEOUT_S = 60.0
STALLED_AFTER_S = 3 * PROVIDER_TIMEOUT_S
# While an instance is between states its timers are checked this often, and failures are retried.
BUSY_INTERVAL_S = 1.0
QUIET_INTERVAL_S = 10.0
# A write that has failed for this long is taken as a refusal, so that other types get their turn.
GIVE_UP_AFTER_S = 30.0
# Longer than the longest rest between two tries of a launch.
IMPAIRED_S = 2 * MAX_BACKOFF_S
# A write that lost a race is tried again at once, since after a wait it could be stale again.
TRIES_WITHOUT_WAIT = 3

_SETTLED = (InstanceState.RUNNING, InstanceState.LOST)


class _WrongClusterError(Exception):
    """Another cluster's snapshot would show our busy nodes as never having joined."""


def _check_same_cluster(observation: Observation, snapshot: Snapshot | None) -> None:
    head = next((each for each in observation.instances if each.is_head), None)
    if head is None or snapshot is None:
        return
    # A VM cluster's head may not name its instance, and Ray still lists workers that have gone.
    if any(n.is_head and n.instance_id == n.id and n.ip == head.ip != "" for n in snapshot.nodes):
        return
    # A node that does not name its instance is listed under its own id.
    named = {node.instance_id for node in snapshot.nodes if node.instance_id != node.id}
    if named and named.isdisjoint(each.id for each in observation.instances):
        raise _WrongClusterError(
            f"the provider's head is {head.id}, but the GCS has none of the provider's instances "
            f"(it has {min(named)}); check that --gcs-address is this cluster's"
        )


class Reconciler:
    def __init__(
        self,
        store: FleetStore,
        provider: Provider,
        snapshots: SnapshotFeed,
        gcs_address: str | None,
        clock: Callable[[], float],
    ) -> None:
        """`gcs_address` is the GCS that the provider's nodes join, if we are the ones to say."""
        self._gcs = Address.parse(gcs_address).canonical() if gcs_address else None
        self._store = store
        self._provider = provider
        self._snapshots = snapshots
        self._clock = clock
        self._alarm = Alarm()
        self._pass_ended = asyncio.Event()
        self._turned_at = time.monotonic()
        self._refusals: Mapping[str, str] = {}
        self._last_sent: tuple[Mapping[str, GroupChange], float] = ({}, 0.0)
        self._failing_since_s: float | None = None
        self._races_lost = 0
        self._write_failure = "", 0.0
        """The last that was no passing one, and its time. It outlasts the launch that met it."""

    def wake(self) -> None:
        self._alarm.ring()

    def _wake_soon(self) -> None:
        self._alarm.ring_unhurried(len(self._store.fleet.instances))

    def is_healthy(self) -> bool:
        return time.monotonic() - self._turned_at < STALLED_AFTER_S

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._snapshots.watch(self._wake_soon))
            group.create_task(self._watch_provider())
            group.create_task(self._watch_standing())
            while True:
                try:
                    settled = await self.reconcile()
                except Exception as error:
                    if isinstance(error, _WrongClusterError):
                        self._store.report(PROVIDER_READ, str(error))
                    else:
                        self._failed(PROVIDER_READ, "cannot read the provider", error)
                    # Not cut short by the alarm: a failing provider is not asked at full speed.
                    await asyncio.sleep(BUSY_INTERVAL_S)
                else:
                    self._pass_ended.set()
                    await self._alarm.wait(QUIET_INTERVAL_S if settled else BUSY_INTERVAL_S)
                self._turned_at = time.monotonic()

    async def reconcile(self) -> bool:
        """Make one pass, and return whether nothing is left to do or to wait for."""
        store, write_guard = self._store, self._store.write_guard
        async with asyncio.timeout(PROVIDER_TIMEOUT_S):
            observation = await self._provider.observe()
        snapshot = await self._snapshot()
        _check_same_cluster(observation, snapshot)
        spec, now_s = store.spec, self._clock()
        refusals, self._refusals = self._refusals, {}
        capabilities = write_guard.allowed(self._provider.capabilities)
        store.commit(
            observe(store.fleet, spec, capabilities, observation, snapshot, refusals, now_s)
        )
        store.report(PROVIDER_READ, None)
        store.set_provider_warnings(observation.warnings)
        failure, failed_s = self._write_failure
        store.set_impairment(observation.impairment or failure * (now_s < failed_s + IMPAIRED_S))
        if not store.synced:
            store.commit(resume(store.fleet, now_s))
        if write_guard.interrupted:
            store.commit(withdraw(store.fleet, observation, store.being_asked, now_s))
            write_guard.interrupted = False
            capabilities = write_guard.allowed(self._provider.capabilities)
            store.commit(observe(store.fleet, spec, capabilities, observation, snapshot, {}, now_s))
        if not store.synced:
            store.mark_synced()
        change = self._change_needed(observation, snapshot)
        if change is None:
            self._last_sent, self._failing_since_s = ({}, now_s), None
            store.report("provider_write", None)
            return all(each.state in _SETTLED for each in store.fleet.instances.values())
        groups, sent_s = self._last_sent
        if change.groups != groups or not 0 <= now_s - sent_s < BUSY_INTERVAL_S:
            self._last_sent = change.groups, now_s
            if may_end_a_node(change, observation):
                # A node may have joined since the last poll, which can be seconds old.
                change = self._change_needed(observation, await self._snapshot(refresh=True))
            if change is not None:
                await self._apply(change)
            # Whatever the outcome, only an observation can say what took effect.
            self.wake()
        return False

    def _change_needed(self, observation: Observation, snapshot: Snapshot | None) -> Change | None:
        store = self._store
        allowed = store.write_guard.allowed(self._provider.capabilities)
        fleet, spec, now_s = store.fleet, store.spec, self._clock()
        if allowed.launch or allowed.remove:
            return change_needed(fleet, spec, observation, snapshot, now_s, allowed.remove_unseen)
        return restarts_needed(fleet, observation, snapshot) if allowed.restart else None

    async def _snapshot(self, *, refresh: bool = False) -> Snapshot | None:
        try:
            reading = await self._snapshots.fetch(refresh=refresh)
        except HeliostatError as error:
            log.debug("snapshot_unavailable", error=str(error))
            return None
        mirrored = reading.header.gcs_address
        if self._gcs and not (mirrored and Address.parse(mirrored).canonical() == self._gcs):
            raise _WrongClusterError(
                f"nodes would join the GCS at {self._gcs}, but the state service watches "
                f"{mirrored or 'no GCS'}; give both services the same --gcs-address"
            )
        store, snapshot = self._store, reading.snapshot
        if mirrored and snapshot is not None:
            store.set_ray_cluster(snapshot.cluster_id)
        return snapshot and linked(snapshot, store.spec, store.fleet)

    async def _apply(self, change: Change) -> None:
        first, *others = self._traces_of(change) or [""]
        targets = {name: group.target for name, group in change.groups.items()}
        removed = [each for group in change.groups.values() for each in group.remove]
        try:
            with tracing.continued("provider.apply", first, also=others):
                log.info("provider_apply", targets=targets, remove=removed)
                async with asyncio.timeout(PROVIDER_TIMEOUT_S):
                    self._refusals = await self._provider.apply(change, self._store.spec)
        except StaleError:
            log.info("provider_changed_meanwhile")
            self._races_lost += 1
            if self._races_lost % TRIES_WITHOUT_WAIT:
                self._last_sent = {}, 0.0
        except Exception as error:
            message = self._failed("provider_write", "cannot write to the provider", error)
            if isinstance(error, RefusedError | UnauthenticatedError):
                self._write_failure = message, self._clock()
            if self._failing_since_s is None:
                self._failing_since_s = self._clock()
            elif self._clock() - self._failing_since_s > GIVE_UP_AFTER_S:
                self._refusals = dict.fromkeys(change.groups, message)
                self._write_failure = message, self._clock()
        else:
            self._failing_since_s, self._races_lost, self._write_failure = None, 0, ("", 0.0)
            self._store.report("provider_write", None)
            for name, cause in self._refusals.items():
                log.warning("provider_refused", node_type=name, detail=cause)

    def _traces_of(self, change: Change) -> list[str]:
        """The decisions that this change carries out, latest first."""
        awaiting = (InstanceState.QUEUED, InstanceState.DELETING)
        instances = [
            each
            for each in self._store.fleet.instances.values()
            if each.traceparent and each.state in awaiting and each.node_type in change.groups
        ]
        instances.sort(key=lambda each: -each.state_time_s)
        return list(dict.fromkeys(each.traceparent for each in instances))

    async def _watch_standing(self) -> None:
        async for _ in self._store.standing_version.follow():
            self.wake()

    async def _watch_provider(self) -> None:
        while True:
            try:
                await self._provider.wait_for_change()
            except Exception as error:
                log.debug("provider_watch_failed", error=str(error))
                await asyncio.sleep(BUSY_INTERVAL_S)
            # The provider will say the same until it has been observed again.
            self._pass_ended.clear()
            self.wake()
            await self._pass_ended.wait()

    def _failed(self, subject: str, what: str, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            message = f"{what}: no answer within {PROVIDER_TIMEOUT_S:.0f} s"
        else:
            message = f"{what}: {error}"
            if not isinstance(error, HeliostatError):
                log.error("reconcile_failed", exc_info=error)
        self._store.report(subject, message, counter="provider_errors")
        return message
