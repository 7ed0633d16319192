"""The `Report` RPC: from the wire to the disk, with each sender held to its share on the way.

A report is not read until there is room for it, and not parsed until it is its cluster's turn on
the database thread. So memory does not grow with the number of clusters that are catching up, and
whoever sends costly nonsense pays for it with their own turns.
"""

import asyncio
import contextlib
import functools
import math
import time
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

import grpc
import structlog
from google.protobuf.message import DecodeError

from heliostat.api.hub.v1.report_pb2 import (
    Explanations,
    ReportEnvelope,
    ReportRequest,
    ReportResponse,
)
from heliostat.api.telemetry.v1.cluster_info_pb2 import ClusterInfo
from heliostat.errors import InvalidInputError, LimitExceededError, UnavailableError
from heliostat.rpc.interceptor import received
from heliostat.wire.times import checked_seconds
from heliostat_telemetry.hub.disk_shares import DiskShares
from heliostat_telemetry.hub.explanation_store import MAX_GROWTH_BYTES
from heliostat_telemetry.hub.fair_queue import FairQueue
from heliostat_telemetry.hub.grant import Grant, current_grant
from heliostat_telemetry.hub.report_checks import (
    MAX_REPORT_BYTES,
    check_cluster,
    read_explanations,
    read_report,
)
from heliostat_telemetry.hub.report_store import Arrival, ReportStore
from heliostat_telemetry.hub.shared_thread import SharedThread

log = structlog.get_logger()

MAX_REPORTS_IN_MEMORY = 32
# gRPC holds up to 64 KiB of each.
MAX_REPORTS_WAITING = 4096
UPLOAD_TIMEOUT_S = 20.0
# In a minute. A cluster that sends its whole history and ledger needs under 300.
MAX_CLUSTER_REPORTS = 600
MAX_NAMESPACE_REPORTS = 20_000
# A report that had to wait adds this many times its wait to the interval, up to as many intervals.
BACK_PRESSURE = 10
REFUSAL_SHOWN_S = 300.0
_MAX_REFUSALS_SHOWN = 10
# The share of its deadline that a report may spend waiting.
_PATIENCE = 0.8
_CALLS_OF_A_SENDER = 2
_DELAY_S = 5.0


class Intake:
    def __init__(
        self, store: ReportStore, shares: DiskShares, disk: SharedThread, interval_s: float
    ) -> None:
        self._store = store
        self._shares = shares
        self._disk = disk
        self._interval_s = interval_s
        self._room = FairQueue(MAX_REPORTS_IN_MEMORY, MAX_REPORTS_WAITING)
        self._refusals: dict[str, tuple[float, str]] = {}
        self._calls: Counter[str] = Counter()
        self._has_many: set[str] = set()
        self._delayed: dict[str | None, float] = {}
        self._minute = 0
        self._this_minute: Counter[tuple[str, ...]] = Counter()

    async def take(self, context: "grpc.aio.ServicerContext[Any, Any]") -> ReportResponse:
        grant, began_s = current_grant.get(), time.monotonic()
        # Which namespace a report is for is not known yet, unless the token is for only one.
        connection = f"the connection from {context.peer()}"
        sender = f"the namespace {min(grant.writes)!r}" if grant.writes else connection
        start_by_s = began_s + (context.time_remaining() or math.inf) * _PATIENCE
        async with self._noting_delay(grant, connection), self._room.turn(sender, connection):
            _check_in_time(start_by_s)
            raw = await received(context, UPLOAD_TIMEOUT_S)
            cluster = _cluster_of(raw)
            grant.check_write(cluster.namespace)
            try:
                self._count(cluster)
                return await self._disk.report(
                    functools.partial(self._store_report, raw, began_s, start_by_s),
                    cluster.namespace,
                    cluster.uid,
                )
            except LimitExceededError as refusal:
                self._note(cluster.namespace, refusal)
                raise

    def kept_waiting(self, since_s: float) -> set[str | None]:
        """The namespaces whose reports the hub was too busy for. None can be any namespace."""
        self._delayed = {key: time_s for key, time_s in self._delayed.items() if time_s > since_s}
        return set(self._delayed)

    @contextlib.asynccontextmanager
    async def _noting_delay(self, grant: Grant, connection: str) -> AsyncIterator[None]:
        """A connection with many calls at once has only itself to blame."""
        self._calls[connection] += 1
        if self._calls[connection] > _CALLS_OF_A_SENDER:
            self._has_many.add(connection)
        began_s = time.monotonic()
        try:
            yield
        except (UnavailableError, asyncio.CancelledError):
            if connection not in self._has_many and time.monotonic() - began_s > _DELAY_S:
                self._delayed[min(grant.writes) if grant.writes else None] = time.monotonic()
            raise
        finally:
            self._calls[connection] -= 1
            if not self._calls[connection]:
                del self._calls[connection]
                self._has_many.discard(connection)

    def warnings(self) -> list[str]:
        """A cluster that is refused looks silent, so the operator needs to be told why."""
        since_s = time.monotonic() - REFUSAL_SHOWN_S
        return [message for time_s, message in self._refusals.values() if time_s > since_s]

    def _note(self, namespace: str, refusal: LimitExceededError) -> None:
        message = f"reports from the namespace {namespace!r} are being refused: {refusal}"
        earlier_s, _ = self._refusals.pop(namespace, (-math.inf, ""))
        if time.monotonic() - earlier_s > REFUSAL_SHOWN_S:
            log.warning("reports_refused", detail=message)
        self._refusals[namespace] = time.monotonic(), message
        if len(self._refusals) > _MAX_REFUSALS_SHOWN:
            del self._refusals[next(iter(self._refusals))]

    def _count(self, cluster: ClusterInfo) -> None:
        if (minute := int(time.monotonic() // 60)) != self._minute:
            self._minute, self._this_minute = minute, Counter()
        own = cluster.namespace, cluster.uid
        limits = {
            own: (f"the cluster {cluster.name!r}", MAX_CLUSTER_REPORTS),
            (cluster.namespace,): (f"the namespace {cluster.namespace!r}", MAX_NAMESPACE_REPORTS),
        }
        for key, (who, most) in limits.items():
            if self._this_minute[key] >= most:
                raise LimitExceededError(
                    f"{who} has sent its limit of {most:,} reports a minute; try again later"
                )
        self._this_minute.update(limits.keys())

    def _store_report(self, raw: bytes, began_s: float, start_by_s: float) -> ReportResponse:
        _check_in_time(start_by_s)
        waited_s = time.monotonic() - began_s
        report, now_s = read_report(raw), time.time()
        key, adds = self._store.key_of(report.cluster), bool(report.events or report.cost_steps)
        slower_s = min(int(waited_s), self._interval_s) * BACK_PRESSURE
        has_room = self._shares.has_room(report.cluster, key)
        explanations, refusal = self._unpack_explanations(report, key)
        arrival = Arrival(now_s, self._interval_s + slower_s, has_room)
        with self._shares.charging(report.cluster, key, adds=adds):
            answer = self._store.store(report, arrival, explanations)
        answer.explanations_refusal = refusal
        return answer

    def _unpack_explanations(
        self, report: ReportRequest, key: int | None
    ) -> tuple[Explanations | None, str]:
        """Or take them out of the report, and say why. They must leave room for the rest of it."""
        packed = report.explanations
        try:
            checked_seconds(packed.check_time, "explanations.check_time")
            if not packed.content:
                return None, ""
            if self._shares.has_room(report.cluster, key, MAX_GROWTH_BYTES):
                return read_explanations(packed), ""
            refusal = "the cluster's share of the hub's disk has no room for them"
        except InvalidInputError as error:
            refusal = str(error)
        report.ClearField("explanations")
        return None, refusal


def _check_in_time(start_by_s: float) -> None:
    """Otherwise a hub that is behind would work only on reports whose senders are about to go."""
    if time.monotonic() > start_by_s:
        raise UnavailableError("the hub is too busy to store the report in time; try again later")


def _cluster_of(raw: bytes) -> ClusterInfo:
    if len(raw) > MAX_REPORT_BYTES:
        raise LimitExceededError(f"a report can have at most {MAX_REPORT_BYTES // 2**20} MiB")
    cluster = ClusterInfo()
    try:
        cluster.CopyFrom(ReportEnvelope.FromString(raw).cluster)
    except DecodeError:
        raise InvalidInputError(
            "the request is not a ReportRequest in protobuf's binary form"
        ) from None
    check_cluster(cluster)
    return cluster
