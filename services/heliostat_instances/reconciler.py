"""Runs reconcile passes: reads the provider and Ray, stores the result, and sends the change."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

import structlog

from heliostat.errors import HeliostatError, StaleError, TimedOutError
from heliostat.feeds.snapshot import SnapshotFeed
from heliostat.lifecycle.provider_diff import may_end_a_node
from heliostat.lifecycle.reconcile import (
    BUSY_INTERVAL_S,
    PassMemory,
    after_write,
    change_for,
    describe_failure,
    reconcile,
)
from heliostat.model.cluster_view import linked
from heliostat.model.fleet import InstanceState
from heliostat.model.provider import Capabilities, Change, Observation
from heliostat.model.snapshot import Snapshot
from heliostat.notify import Alarm
from heliostat.observability import tracing
from heliostat.rpc.address import Address
from heliostat_instances.fleet_store import PROVIDER_READ, FleetStore
from heliostat_instances.providers.protocol import Provider, SeesClusterStop

log = structlog.get_logger()

T = TypeVar("T")

PROVIDER_TIMEOUT_S = 60.0
STALLED_AFTER_S = 3 * PROVIDER_TIMEOUT_S


class _WrongClusterError(Exception):
    """Another cluster's snapshot would show our busy nodes as never having joined."""


def _check_same_cluster(observation: Observation, snapshot: Snapshot | None) -> None:
    if snapshot is None:
        return
    # A node that does not name its instance is listed under its own id.
    nodes = snapshot.nodes.by_instance
    if any(each.id in nodes and nodes[each.id].id != each.id for each in observation.instances):
        return
    head = next((each for each in observation.instances if each.is_head), None)
    named = {node.instance_id for node in snapshot.nodes if node.instance_id != node.id}
    # A VM cluster's head may not name its instance, and Ray still lists workers that have gone.
    addresses = {n.ip for n in snapshot.nodes if n.is_head and n.instance_id == n.id} - {""}
    if head is not None and named and head.ip not in addresses:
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
        self._memory = PassMemory()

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
                    wait_s = await self._pass()
                except Exception as error:
                    if isinstance(error, _WrongClusterError):
                        self._store.report(PROVIDER_READ, str(error))
                    else:
                        self._failed(PROVIDER_READ, f"cannot read the provider: {error}", error)
                    # Not cut short by the alarm: a failing provider is not asked at full speed.
                    await asyncio.sleep(BUSY_INTERVAL_S)
                else:
                    self._pass_ended.set()
                    await self._alarm.wait(wait_s)
                self._turned_at = time.monotonic()

    async def _pass(self) -> float:
        """Returns the longest wait before the next."""
        store, guard = self._store, self._store.write_guard
        try:
            observation = await _in_time(self._provider.observe())
        finally:
            if isinstance(self._provider, SeesClusterStop):
                store.set_cluster_stopped(self._provider.is_cluster_stopped)
        snapshot = await self._snapshot()
        _check_same_cluster(observation, snapshot)
        now_s = self._clock()
        result = reconcile(
            self._memory,
            store.fleet,
            store.spec,
            self._allowed(),
            observation,
            snapshot,
            now_s,
            was_interrupted=guard.interrupted,
            being_drained=store.being_asked,
        )
        self._memory, guard.interrupted = result.memory, False
        store.commit(result.update)
        store.report(PROVIDER_READ, None)
        store.set_provider_warnings(observation.warnings)
        store.set_impairment(observation.impairment or self._memory.degraded_reason(now_s))
        if not store.synced:
            store.mark_synced()
        if result.is_in_sync:
            store.report("provider_write", None)
        if (change := result.change) is not None:
            if may_end_a_node(change, observation):
                # A node may have joined since the last poll, which can be seconds old.
                snapshot = await self._snapshot(refresh=True)
                facts = store.fleet, store.spec, self._allowed(), observation, snapshot
                change = (
                    None if guard.interrupted else change_for(self._memory, *facts, self._clock())
                )
            if change is not None:
                await self._apply(change)
            # Whatever the outcome, only an observation can say what took effect.
            self.wake()
        return result.wait_s

    def _allowed(self) -> Capabilities:
        return self._store.write_guard.allowed(self._provider.capabilities)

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
        outcome: Mapping[str, str] | Exception
        try:
            with tracing.continued("provider.apply", first, also=others):
                log.info("provider_apply", targets=targets, remove=removed)
                outcome = await _in_time(self._provider.apply(change, self._store.stated_spec))
        except StaleError as error:
            log.info("provider_changed_meanwhile")
            outcome = error
        except Exception as error:
            self._failed("provider_write", describe_failure(error), error)
            outcome = error
        else:
            self._store.report("provider_write", None)
            for name, cause in outcome.items():
                log.warning("provider_refused", node_type=name, detail=cause)
        self._memory = after_write(self._memory, change, outcome, self._clock())

    def _traces_of(self, change: Change) -> list[str]:
        """The decisions that this change carries out, latest first."""
        awaiting = (InstanceState.QUEUED, InstanceState.DELETING)
        instances = [
            each
            for each in self._store.fleet.instances.unsettled.values()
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

    def _failed(self, subject: str, message: str, error: Exception) -> None:
        if not isinstance(error, HeliostatError):
            log.error("reconcile_failed", exc_info=error)
        self._store.report(subject, message, counter="provider_errors")


async def _in_time(call: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(PROVIDER_TIMEOUT_S):
            return await call
    except TimeoutError:
        raise TimedOutError(f"no answer within {PROVIDER_TIMEOUT_S:.0f} s") from None
