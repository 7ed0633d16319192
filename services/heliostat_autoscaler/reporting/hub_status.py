"""Gives the status, savings and explanations to the telemetry service, which reports to a hub."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

import structlog

from heliostat.api.autoscaler.v1.autoscaler_pb2 import HubReporting, Status
from heliostat.api.autoscaler.v1.savings_pb2 import ListSavingsResponse
from heliostat.api.hub.v1 import relay_pb2, relay_pb2_grpc
from heliostat.api.hub.v1.report_pb2 import PackedExplanations
from heliostat.api.state.v1 import state_pb2, state_pb2_grpc
from heliostat.api.telemetry.v1.cluster_info_pb2 import ClusterInfo
from heliostat.errors import HeliostatError, UnsupportedError
from heliostat.providers import KUBERAY_PROVIDER
from heliostat.rpc.channel import Peer
from heliostat.wire.cost import MAX_NAME_CHARS
from heliostat.wire.times import timestamp
from heliostat_autoscaler.latest_round import LatestRound
from heliostat_autoscaler.reporting.truncation import truncated_savings, truncated_status

log = structlog.get_logger()

PUSH_EVERY_S = 5.0
# A status goes through every node, so a large cluster's is made less often.
SLOWEST_PUSH_S = 20.0
PAUSE_PER_WORK = 100
# A new cluster is pushed at once, before the meter has anything of it to store.
LOOK_EVERY_S = 0.5
# A telemetry service in another process may be started again, with a hub.
WITHOUT_HUB_S = 300.0
FIRST_SAVINGS_S = 30.0
SAVINGS_EVERY_S = 900.0
# The pause after working out the explanations. It is longer where that took long.
EXPLANATIONS_EVERY_S, SLOWEST_EXPLANATIONS_S = 15.0, 120.0
LAST_CALL_S = 1.0


class HubStatusReporter:
    def __init__(
        self,
        rounds: LatestRound,
        state: Peer,
        telemetry: Peer,
        *,
        status: Callable[[], Status],
        savings: Callable[[], Awaitable[ListSavingsResponse]],
        explanations: Callable[[], Awaitable[PackedExplanations]],
        leads: Callable[[], bool],
        clock: Callable[[], float],
    ) -> None:
        self.reporting: HubReporting | None = None
        """None unless the telemetry service has a hub."""
        self._rounds = rounds
        self._state, self._telemetry = state, telemetry
        self._status, self._find_savings = status, savings
        self._find_explanations = explanations
        self._leads = leads
        self._clock = clock
        self._cluster = ClusterInfo()
        self._since_s = self._looked_s = rounds.start_time_s
        self._savings: ListSavingsResponse | None = None
        self._explanations: PackedExplanations | None = None
        self._due_s = 0.0
        self._was_good = False

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._keep_finding_savings())
                group.create_task(self._keep_explaining())
                while True:
                    self._look()
                    if not self._leads():
                        self.reporting = None
                    elif time.monotonic() >= self._due_s:
                        self._due_s = time.monotonic() + await self._push()
                    await asyncio.sleep(LOOK_EVERY_S)
        except asyncio.CancelledError:
            if self.reporting is not None:
                self._look()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._push(), LAST_CALL_S)
            raise

    def _look(self) -> None:
        cluster, known = _identify(self._rounds), self._cluster
        has_news = self._rounds.last_good_s is not None and not self._was_good
        self._was_good |= has_news
        if cluster.uid and cluster != known:
            if known.uid and cluster.uid != known.uid:
                self._since_s, self._savings, self._explanations = self._looked_s, None, None
            self._cluster, has_news = cluster, True
        if has_news and self.reporting is not None:
            self._due_s = 0.0
        self._looked_s = self._clock()

    async def _push(self) -> float:
        """Returns how long to wait before the next."""
        method = relay_pb2_grpc.HubRelayServiceStub(self._telemetry.channel).RecordStatus
        pause_s = PUSH_EVERY_S
        try:
            began_s = time.thread_time()
            request = relay_pb2.RecordStatusRequest(
                cluster=self._cluster,
                status=truncated_status(self._status()),
                savings=self._savings,
                explanations=self._explanations,
                since_time=timestamp(self._since_s),
                cluster_stopped=self._rounds.is_cluster_stopped(self._clock()),
            )
            pause_s = max(pause_s, (time.thread_time() - began_s) * PAUSE_PER_WORK)
            if header := await self._snapshot_header():
                request.without_gcs = header.source == state_pb2.SOURCE_HEARTBEATS
                if self._rounds.view is None:
                    request.cluster.uid = header.cluster_id
            self.reporting = (await self._telemetry.call(method, request)).hub
        except UnsupportedError:
            self.reporting = None
            return WITHOUT_HUB_S
        except HeliostatError as error:
            if self.reporting is not None:
                self.reporting.problem = f"the telemetry service does not take the status: {error}"
        except Exception:
            log.exception("hub_status_failed")
            return WITHOUT_HUB_S
        return min(pause_s, SLOWEST_PUSH_S)

    async def _snapshot_header(self) -> state_pb2.Snapshot | None:
        """A round reads the fleet first, and so has no snapshot while the provider is down."""
        if self._rounds.reading is not None:
            return self._rounds.reading.header
        if not self._rounds.failed or self.reporting is None:
            return None
        method = state_pb2_grpc.StateServiceStub(self._state.channel).WatchSnapshot
        watch = self._state.watch(method, state_pb2.WatchSnapshotRequest(omit_state=True))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PUSH_EVERY_S), contextlib.aclosing(watch):
                first = await anext(watch)
                return None if isinstance(first, HeliostatError) else first.snapshot
        return None

    async def _keep_finding_savings(self) -> None:
        """They read the GCS. The pause doubles, so that a short job has some too."""
        pause_s, since_s = FIRST_SAVINGS_S, self._since_s
        due_s = time.monotonic() + pause_s
        while True:
            await asyncio.sleep(PUSH_EVERY_S)
            if since_s != self._since_s:
                pause_s, since_s = FIRST_SAVINGS_S, self._since_s
                due_s = time.monotonic() + pause_s
            if self.reporting is None or self._rounds.problem or time.monotonic() < due_s:
                continue
            began_s = time.monotonic()
            try:
                savings = truncated_savings(await self._find_savings())
                self._savings = savings if since_s == self._since_s else None
            except HeliostatError:
                continue
            except Exception:
                log.exception("hub_savings_failed")
            pause_s = min(2 * pause_s, SAVINGS_EVERY_S)
            due_s = time.monotonic() + max(pause_s, (time.monotonic() - began_s) * PAUSE_PER_WORK)

    async def _keep_explaining(self) -> None:
        due_s = 0.0
        while True:
            await asyncio.sleep(PUSH_EVERY_S)
            began_s, since_s = time.monotonic(), self._since_s
            if self.reporting is None or self._rounds.decision is None or began_s < due_s:
                continue
            try:
                found = await self._find_explanations()
                self._explanations = found if since_s == self._since_s else None
                self._due_s = 0.0
                pause_s = (time.monotonic() - began_s) * PAUSE_PER_WORK
            except HeliostatError:
                pause_s = 0.0
            except Exception:
                log.exception("hub_explanations_failed")
                pause_s = SLOWEST_EXPLANATIONS_S
            due_s = began_s + min(max(pause_s, EXPLANATIONS_EVERY_S), SLOWEST_EXPLANATIONS_S)


def _identify(rounds: LatestRound) -> ClusterInfo:
    if rounds.view is None:
        return ClusterInfo()
    spec = rounds.view.spec
    uid = spec.uid
    if not uid and spec.provider_type != KUBERAY_PROVIDER and rounds.reading is not None:
        uid = rounds.reading.header.cluster_id
    return ClusterInfo(
        uid=uid[:MAX_NAME_CHARS],
        namespace=spec.namespace,
        name=spec.name[:MAX_NAME_CHARS],
        owner_kind=spec.owner_kind,
        owner_name=spec.owner_name,
        team=spec.team[:MAX_NAME_CHARS],
    )
