"""Reads a GCS over and over, since it has no watch call, and knows how fresh the result is."""

import asyncio
import math
import time
from collections import deque

import structlog

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat.errors import HeliostatError, InvalidInputError, TimedOutError, UnsupportedError
from heliostat.notify import Version
from heliostat.ray_versions import untested_warning
from heliostat_state import keys
from heliostat_state.gcs.client import ClusterReplacedError, GcsClient
from heliostat_state.gcs.mirror import Mirror
from heliostat_state.gcs.ray_reports import v2_mark
from heliostat_state.gcs.resource_requests import ResourceRequests
from heliostat_state.source import STALL_S, SnapshotHeader

log = structlog.get_logger()

MIN_PAUSE_S = 0.1
MAX_PAUSE_S = 2.0
# Polling then takes at most a tenth of the GCS's time, and a third of ours.
PAUSE_PER_WAIT = 9
PAUSE_PER_WORK = 2
RETRY_PAUSE_S = 0.25
KEY_INTERVAL_S = 1.0
STALE_AFTER_S = 3.0
UNHEALTHY_AFTER_S = 10.0
POLL_TIMEOUT_S = 10.0


class Poller:
    def __init__(self, client: GcsClient) -> None:
        self.version = Version()
        self.mirror = Mirror()
        self.floor = ResourceRequests()
        self.autoscaling_state = ray_pb.AutoscalingState()
        self.v2_mark = ""
        """Of the last report by Ray's own autoscaler, even if we have since published over it."""
        self.others_reads = 0
        self.epoch = 0
        """Rises whenever the GCS may have lost what was written to it."""
        self._version_epoch = -1
        self._ray_version = ""
        self._client = client
        self._lock = asyncio.Lock()
        self._freshness = state_pb.FRESHNESS_NO_DATA
        self._cluster_id = b""
        self._failure: HeliostatError | None = None
        self._stale_timer: asyncio.TimerHandle | None = None
        self._pauses_s: deque[float] = deque(maxlen=5)
        self._observe_time_s = 0.0
        # These are on the monotonic clock.
        self._asked_s = self._answered_s = self._key_read_s = self._published_s = -math.inf
        self._turned_s = self._started_s = time.monotonic()

    async def run(self) -> None:
        try:
            while True:
                self._turned_s = time.monotonic()
                try:
                    await self.poll()
                except HeliostatError:
                    await asyncio.sleep(RETRY_PAUSE_S)
                else:
                    await asyncio.sleep(self._pause_s())
        finally:
            self._stop_stale_timer()

    def is_alive(self) -> bool:
        return time.monotonic() - self._turned_s < STALL_S

    def is_healthy(self) -> bool:
        return time.monotonic() - max(self._answered_s, self._started_s) < UNHEALTHY_AFTER_S

    @property
    def is_in_touch(self) -> bool:
        return self._freshness == state_pb.FRESHNESS_FRESH and self._failure is None

    def reading(self) -> SnapshotHeader:
        problem = ""
        if self._freshness != state_pb.FRESHNESS_FRESH:
            problem = str(self._failure or f"the GCS at {self._client.address} has not answered")
        age_s = time.monotonic() - self._answered_s
        return SnapshotHeader(
            self._freshness,
            self._cluster_id,
            self._observe_time_s,
            age_s,
            problem,
            self._ray_version,
        )

    def note_published(self, state: ray_pb.AutoscalingState) -> None:
        """Show a write at once, without the cost of a poll."""
        self.autoscaling_state, self._published_s = state, time.monotonic()

    async def poll(self, *, with_key: bool = False) -> None:
        """Return once the mirror holds a state that was asked for after this call began."""
        wanted_s = time.monotonic()
        if self._stale_timer is None:
            loop = asyncio.get_running_loop()
            self._stale_timer = loop.call_later(STALE_AFTER_S, self._turn_stale)
        try:
            async with asyncio.timeout(POLL_TIMEOUT_S), self._lock:
                # Callers that queue up behind one read share the next.
                if with_key or self._asked_s <= wanted_s:
                    await self._read_any_cluster(with_key)
                    await self._learn_ray_version()
        except TimeoutError:
            error = TimedOutError(f"the GCS at {self._client.address} did not answer in time")
            self._note_failure(error)
            await self._client.reconnect()
            raise error from None
        except HeliostatError as error:
            self._note_failure(error)
            raise

    async def _read_any_cluster(self, with_key: bool) -> None:
        try:
            await self._read(with_key)
        except ClusterReplacedError:
            await self._client.identify()
            await self._read(with_key)

    async def _learn_ray_version(self) -> None:
        """A GCS that has restarted may be of another version. Scaling does not depend on it."""
        if (epoch := self.epoch) != self._version_epoch:
            try:
                known, self._ray_version = self._ray_version, await self._client.ray_version()
            except HeliostatError as error:
                if isinstance(error, UnsupportedError):
                    self._version_epoch = epoch
                return
            self._version_epoch = epoch
            if known != self._ray_version and (warning := untested_warning(self._ray_version)):
                log.warning("ray_not_tested", detail=warning)

    async def _read(self, with_key: bool) -> None:
        client = self._client
        key_due = time.monotonic() - self._key_read_s >= KEY_INTERVAL_S
        with_key = with_key or key_due or client.cluster_id != self._cluster_id
        value = await client.get(keys.RESOURCE_REQUEST) if with_key else None
        asked_s = time.monotonic()
        # Unlike GetClusterResourceState, this call has no field that can crash the GCS.
        reply = await client.send(
            client.autoscaler.GetClusterStatus, ray_pb.GetClusterStatusRequest()
        )
        self._asked_s, self._answered_s = asked_s, time.monotonic()
        self._observe_time_s = time.time()
        state = reply.cluster_resource_state
        replaced = self._note_identity(state)
        if with_key:
            self._see_key(value)
        self.floor.apply(state)
        self.v2_mark = v2_mark(reply.autoscaling_state) or self.v2_mark
        # The version rises by one at every read, whoever makes it.
        known = self.mirror.header.cluster_resource_state_version
        self.others_reads += max(state.cluster_resource_state_version - known - 1, 0)
        if asked_s > self._published_s:
            self.autoscaling_state = reply.autoscaling_state
        changed = self.mirror.update(state, asked_s, self._answered_s)
        if changed is not None or replaced or self._freshness != state_pb.FRESHNESS_FRESH:
            self.version.advance(changed or ())
        self._note_success()
        wait_s, work_s = self._answered_s - asked_s, time.monotonic() - self._answered_s
        self._pauses_s.append(max(wait_s * PAUSE_PER_WAIT, work_s * PAUSE_PER_WORK))

    def _note_identity(self, state: ray_pb.ClusterResourceState) -> bool:
        """Return whether `state` is of another cluster than the last."""
        previous, self._cluster_id = self._cluster_id, self._client.cluster_id
        if previous != self._cluster_id:
            event = "cluster_replaced" if previous else "gcs_connected"
            log.info(event, address=self._client.address, cluster_id=self._cluster_id.hex())
            self.floor = ResourceRequests()
            self.epoch += 1
            return True
        if state.cluster_resource_state_version < self.mirror.header.cluster_resource_state_version:
            log.info("gcs_restarted", address=self._client.address)
            self.epoch += 1
        return False

    def _see_key(self, value: bytes | None) -> None:
        self._key_read_s = self._asked_s
        try:
            self.floor.see_key(value)
        except InvalidInputError as error:
            log.warning("resource_request_ignored", problem=str(error))

    def _note_success(self) -> None:
        if self._failure is not None:
            log.info("gcs_problem_ended", address=self._client.address)
            # Other readers can push a restarted GCS's counter past the one that we last saw.
            self.epoch += 1
        self._freshness, self._failure = state_pb.FRESHNESS_FRESH, None
        self._stop_stale_timer()

    def _note_failure(self, error: HeliostatError) -> None:
        # The wording varies within one outage, so only a new kind of problem is news.
        if type(error) is not type(self._failure):
            log.warning("gcs_problem_started", address=self._client.address, problem=str(error))
        self._failure = error

    def _turn_stale(self) -> None:
        if self._failure is None:
            self._note_failure(TimedOutError(f"the GCS at {self._client.address} is not answering"))
        if self._freshness == state_pb.FRESHNESS_FRESH:
            self._freshness = state_pb.FRESHNESS_STALE
            self.version.advance()

    def _stop_stale_timer(self) -> None:
        if self._stale_timer is not None:
            self._stale_timer.cancel()
            self._stale_timer = None

    def _pause_s(self) -> float:
        # A large cluster makes every poll slow. A busy moment makes only some of them so.
        return min(max(min(self._pauses_s), MIN_PAUSE_S), MAX_PAUSE_S)
