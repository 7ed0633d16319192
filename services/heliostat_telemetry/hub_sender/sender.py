"""When a cluster reports to its hub, and as which cluster. No failure here ends the process."""

import asyncio
import contextlib
import copy
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

import grpc
import structlog
from google.protobuf.message import Message

from heliostat.api.hub.v1 import relay_pb2, relay_pb2_grpc
from heliostat.api.hub.v1.report_pb2 import ReportRequest, ReportResponse
from heliostat.api.telemetry.v1.cluster_info_pb2 import ClusterInfo
from heliostat.api.telemetry.v1.models_pb2 import ModelRecord
from heliostat.errors import HeliostatError, LimitExceededError, UnavailableError
from heliostat.notify import Alarm
from heliostat.observability.conditions import Conditions
from heliostat.rpc.hub_connection import HubConnection
from heliostat.rpc.server import Service
from heliostat.wire.times import seconds
from heliostat_telemetry.cluster_files import ClusterFiles
from heliostat_telemetry.hub_sender.delivery import NOT_STORED, Delivery
from heliostat_telemetry.hub_sender.ended_clusters import EndedClusters
from heliostat_telemetry.hub_sender.link import CATCH_UP_PAUSE_S, HubLink
from heliostat_telemetry.hub_sender.model_list import model_list
from heliostat_telemetry.hub_sender.relay import Relay
from heliostat_telemetry.hub_sender.reported_clusters import ReportedCluster, ReportedClusters

log = structlog.get_logger()

# The first report waits this long for a good round, so that no cluster starts out as unhealthy.
START_GRACE_S = 15.0
MODELS_TIMEOUT_S = 1.0
# With the other services' last calls, this fits in the sidecar's 20 s and in Kubernetes' 30 s.
GOODBYE_S = 12.0
# The goodbye is given up sooner if the hub does not answer for this long.
GOODBYE_PATIENCE_S = 5.0
GOODBYE_RETRY_S = 0.5
# Services in other processes get their signal at the same time, and have a second for last calls.
OTHER_PROCESSES_S = 2.0
# An ended cluster that the hub refuses is tried ever more seldom, up to this.
LONGEST_REFUSAL_PAUSE_S = 3600.0
# The subjects under which problems are logged.
_CURRENT, _ENDED, _FILES = "hub", "hub, ended clusters", "hub, state folder"


class StateFolder(Protocol):
    def cluster(self) -> tuple[str, str, str]:
        """The namespace, name and uid of its cluster, as far as they are known."""

    def replaced_folders(self) -> Sequence[Path]:
        """Those of the clusters whose place this one has taken."""


class HubSender(Service):
    """Put it first among the services, so that it is stopped last."""

    def __init__(
        self,
        connection: HubConnection,
        files: ClusterFiles,
        folder: StateFolder,
        models: Callable[[], Awaitable[Sequence[ModelRecord]]],
        *,
        is_signalled: Callable[[], bool],
        namespace: str = "",
        runs_alone: bool = False,
    ) -> None:
        """Without `is_signalled` the services stop only to start again, and say no goodbye."""
        self._link = HubLink(connection)
        self._clusters = ReportedClusters(files)
        self._ended = EndedClusters(self._clusters, folder.replaced_folders, self._call_for_ended)
        self._news, self._ended_news = Alarm(), Alarm()
        self._relay = Relay(connection.address, self._news.ring)
        self._folder = folder
        self._models = models
        self._is_signalled = is_signalled
        self._namespace = namespace
        self._runs_alone = runs_alone
        self._conditions = Conditions()
        self._delivery: Delivery | None = None
        self._stored: ReportedCluster | None = None
        self._has_seen_cluster = False
        self._ledger_id = ""
        self._patience: asyncio.Timeout | None = None
        self._latest: dict[str, Message] = {}

    def register(self, server: grpc.aio.Server) -> Sequence[str]:
        relay_pb2_grpc.add_HubRelayServiceServicer_to_server(self._relay, server)
        return [relay_pb2.DESCRIPTOR.services_by_name["HubRelayService"].full_name]

    async def run(self) -> None:
        async with contextlib.aclosing(self._link):
            try:
                async with asyncio.TaskGroup() as group:
                    await self._try(_FILES, self._open)
                    await self._wait_for_a_good_round()
                    await self._try(_FILES, self._identify)
                    group.create_task(self._keep_finishing_ended())
                    await self._keep_reporting()
            except asyncio.CancelledError:
                if self._is_signalled():
                    await self._say_goodbye()
                raise

    async def _open(self) -> bool:
        self._stored = await self._clusters.disk.run(self._clusters.latest)
        await self._clusters.disk.run(self._clusters.note_read)
        self._ledger_id = await self._clusters.disk.run(self._clusters.costs.ledger_id)
        return False

    async def _wait_for_a_good_round(self) -> None:
        until_s = time.monotonic() + START_GRACE_S
        while not self._relay.pushed.status.healthy and time.monotonic() < until_s:
            await self._news.wait(until_s - time.monotonic())

    async def _keep_reporting(self) -> None:
        failures, has_more = 0, False
        while True:
            outcome = await self._try(_CURRENT, partial(self._report, is_fresh=not has_more))
            failures = failures + 1 if isinstance(outcome, Exception) else 0
            has_more = outcome is True
            pause_s = self._link.pause_s(has_more=has_more, failures=failures)
            # News brings a report forward, but not in an outage, and not several to a second.
            least_s = pause_s if failures else min(pause_s, CATCH_UP_PAUSE_S)
            await asyncio.sleep(least_s)
            await self._news.wait(pause_s - least_s)

    async def _keep_finishing_ended(self) -> None:
        refusals = 0
        while True:
            outcome = await self._try(_ENDED, self._finish_ended)
            refusals = refusals + 1 if _is_refusal(outcome) else 0
            pause_s = self._link.pause_s() * 2 ** min(refusals, 20)
            await self._ended_news.wait(min(pause_s, LONGEST_REFUSAL_PAUSE_S))

    async def _finish_ended(self) -> bool:
        await self._ended.finish(lambda: self._link.pause_s(has_more=True))
        return False

    async def _try(self, subject: str, work: Callable[[], Awaitable[bool]]) -> bool | Exception:
        """What goes wrong is shown in the status and logged, once."""
        outcome: bool | Exception
        try:
            outcome, problem = await work(), None
            if subject == _CURRENT and self._delivery is not None:
                problem = "; ".join(self._delivery.problems()) or None
        except HeliostatError as error:
            outcome, problem = error, str(error)
        except Exception as error:
            outcome, problem = error, f"the report failed: {error!r}"
            if problem != self._conditions.about(subject):
                log.exception("hub_report_failed")
        self._conditions.report(subject, problem)
        of_ended = self._conditions.about(_ENDED)
        of_ended = of_ended and f"an earlier cluster is not fully reported: {of_ended}"
        self._relay.show_problem(self._conditions.about(_CURRENT) or of_ended or "")
        return outcome

    async def _call(self, request: ReportRequest) -> ReportResponse:
        answer = await self._link.report(request)
        if self._patience is not None and not self._patience.expired():
            self._patience.reschedule(asyncio.get_running_loop().time() + GOODBYE_PATIENCE_S)
        return answer

    async def _call_for_ended(self, request: ReportRequest) -> ReportResponse:
        """Earlier files, or an earlier part of these, can be of the cluster that runs now."""
        current = self._delivery.cluster if self._delivery else None
        if current and current.is_same(request.cluster):
            request.cluster.CopyFrom(current.info)
            is_stopped = current.has_stopped or self._relay.is_stopped(current.info.uid)
            request.goodbye = is_stopped or self._is_signalled()
        return await self._call(request)

    async def _report(self, *, is_fresh: bool, is_last: bool = False) -> bool:
        """While it catches up it is not `is_fresh`, and the status is not sent each time."""
        if is_fresh:
            await self._read_models()
        delivery = await self._identify() and self._delivery
        if not delivery:
            raise HeliostatError("the cluster's id is not known yet, so nothing is reported")
        is_stopped = self._relay.is_stopped(delivery.cluster.info.uid)
        if delivery.cluster.has_stopped or is_stopped:
            self._latest = {}
        elif is_fresh or "status" not in self._latest:
            for field in ("savings", "explanations"):
                self._latest.pop(field, None)
                if self._relay.pushed.HasField(field):
                    self._latest[field] = getattr(self._relay.pushed, field)
            self._latest["status"] = self._relay.status()
        has_more = await delivery.send(self._latest, is_last=is_last, is_stopped=is_stopped)
        if delivery.answer is not None:
            self._relay.default_policy = delivery.answer.default_policy
            self._relay.reporting.last_report_time.FromMicroseconds(round(time.time() * 1e6))
        if delivery.cluster.has_stopped and not has_more:
            self._stored = delivery.cluster._replace(hub_has_all=True)
            self._delivery = None
        if delivery.cluster.number == NOT_STORED:
            raise HeliostatError("the ledger cannot be written, so only the status is reported")
        return has_more

    async def _read_models(self) -> None:
        with contextlib.suppress(HeliostatError, TimeoutError):
            records = await asyncio.wait_for(self._models(), MODELS_TIMEOUT_S)
            self._latest["models"] = model_list(records)

    async def _identify(self) -> bool:
        """Returns whether there is a cluster to report. If none is named, it is the stored one."""
        clusters, delivery, info = self._clusters, self._delivery, self._named_cluster()
        current = delivery.cluster if delivery else None
        if info is None:
            if delivery is None and self._stored is not None and not self._stored.hub_has_all:
                self._delivery = Delivery(clusters, self._stored, self._call)
            return self._delivery is not None
        if current and current.info == info and current.number and not current.has_stopped:
            return True
        since_s, saw = seconds(self._relay.pushed.since_time), self._has_seen_cluster
        try:
            cluster = self._stored = await clusters.disk.run(
                lambda: clusters.running(info, since_s, saw_previous=saw)
            )
        except UnavailableError:
            stored = self._stored
            is_stored = stored is not None and stored.is_same(info)
            cluster = stored if stored and is_stored else ReportedCluster(NOT_STORED, info)
            cluster = cluster._replace(info=info, has_stopped=False)
        self._has_seen_cluster = True
        if delivery and current and current.is_same(info) and current.number == cluster.number:
            delivery.cluster = cluster
        else:
            self._delivery = Delivery(clusters, cluster, self._call)
            self._latest.pop("status", None)
            self._ended_news.ring()
        return True

    def _named_cluster(self) -> ClusterInfo | None:
        """The autoscaler names it. The folder knows a RayCluster whose config is unusable too."""
        namespace, name, uid = self._folder.cluster()
        pushed, stored = self._relay.pushed.cluster, self._stored
        if self._relay.pushed.without_gcs and not (pushed.namespace or uid):
            pushed = copy.deepcopy(pushed)
            pushed.uid = self._ledger_id
        info = ClusterInfo(uid=uid or pushed.uid, namespace=namespace, name=name)
        if pushed.uid == info.uid and pushed.name:
            info.MergeFrom(pushed)
        elif stored is not None and stored.info.uid == info.uid:
            return stored.info
        info.namespace = info.namespace or self._namespace
        info.team = info.team or info.namespace
        return info if info.uid and info.name else None

    async def _say_goodbye(self) -> None:
        if self._runs_alone:
            await asyncio.sleep(OTHER_PROCESSES_S)
        if await self._try(_FILES, self._identify) is True:
            with contextlib.suppress(UnavailableError):
                await self._clusters.disk.run(self._clusters.stop)
        try:
            async with (
                asyncio.timeout(GOODBYE_S),
                asyncio.timeout(GOODBYE_PATIENCE_S) as self._patience,
            ):
                is_sent = self._delivery is None or await self._keep_trying(_CURRENT, self._flush)
                if await self._keep_trying(_ENDED, self._flush_ended) and is_sent:
                    return
        except TimeoutError:
            pass
        cause = self._relay.reporting.problem or "the hub did not answer in time"
        log.warning("hub_goodbye_failed", detail=cause)

    async def _keep_trying(self, subject: str, work: Callable[[], Awaitable[bool]]) -> bool:
        while isinstance(outcome := await self._try(subject, work), Exception):
            if _is_refusal(outcome):
                return False
            await asyncio.sleep(GOODBYE_RETRY_S * random.uniform(0.5, 1.5))
        return True

    async def _flush(self) -> bool:
        is_fresh = True
        while await self._report(is_fresh=is_fresh, is_last=True):
            is_fresh = False
        return False

    async def _flush_ended(self) -> bool:
        await self._ended.finish(lambda: 0.0)
        return False


def _is_refusal(outcome: bool | Exception) -> bool:
    """Whether it is a failure that an attempt soon after would meet too."""
    is_passing = isinstance(outcome, UnavailableError | LimitExceededError)
    return isinstance(outcome, Exception) and not is_passing
