"""Clusters that report to a hub, each over a TLS connection of its own, and those who read it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from benchmarks.hub.hub_process import Hub
from benchmarks.hub.reports import A_JOB, A_NODE, Cluster
from benchmarks.rig.waiting import pause
from heliostat.api.hub.v1 import hub_pb2, hub_pb2_grpc, report_pb2
from heliostat.api.telemetry.v1 import cost_pb2, cost_pb2_grpc
from heliostat.errors import LimitExceededError, UnavailableError
from heliostat.rpc.channel import Peer
from heliostat.wire.times import seconds, timestamp
from heliostat_server.hub_settings import HubSettings

INTERVAL_S = HubSettings.report_interval_s
RETRY_S = 5.0


@dataclass
class Observed:
    latencies_s: list[float] = field(default_factory=list)
    failures: int = 0
    slowed: int = 0
    """Answers that asked for a longer interval."""
    reads_s: dict[str, list[float]] = field(default_factory=dict)


class Load:
    def __init__(self, hub: Hub, clusters: Sequence[Cluster]) -> None:
        self._hub = hub
        self._clusters = clusters
        self.observed = Observed()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The clusters begin one after another, over one interval."""
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._read())]
            for number, cluster in enumerate(self._clusters):
                delay_s = INTERVAL_S * number / len(self._clusters)
                tasks.append(group.create_task(self._report(cluster, delay_s)))
            yield
            for task in tasks:
                task.cancel()

    async def backup(self) -> int:
        async with self._hub.connect() as peer:
            method = hub_pb2_grpc.HubServiceStub(peer.channel).Backup
            parts = peer.stream(method, hub_pb2.BackupRequest(), timeout_s=3600)
            return sum([len(each.data) async for each in parts])

    async def catch_up(self, events: int) -> None:
        """All clusters at the same moment, each until its day has been acknowledged."""

        async def send(cluster: Cluster) -> None:
            async with self._hub.connect() as peer:
                backlog = cluster.day_of_backlog(events)
                await ready.wait()
                while not await self._send(peer, cluster, backlog):  # noqa: ASYNC110
                    await asyncio.sleep(RETRY_S)

        ready = asyncio.Barrier(len(self._clusters))
        await asyncio.gather(*map(send, self._clusters))

    async def _report(self, cluster: Cluster, delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        async with self._hub.connect() as peer:
            while True:
                began_s = time.monotonic()
                answer = await self._send(peer, cluster, cluster.usual_report())
                interval_s = seconds(answer.report_interval) if answer else RETRY_S
                await asyncio.sleep(began_s + interval_s - time.monotonic())

    async def _send(
        self, peer: Peer, cluster: Cluster, report: report_pb2.ReportRequest
    ) -> report_pb2.ReportResponse | None:
        began_s, method = time.monotonic(), hub_pb2_grpc.HubServiceStub(peer.channel).Report
        try:
            answer = await peer.call(method, report)
        except (UnavailableError, LimitExceededError):
            self.observed.failures += 1
            return None
        if answer.progress.last_event_id != report.events[-1].id:
            raise UnavailableError("the hub acknowledged a report without storing its events")
        if answer.explanations_refusal:
            raise UnavailableError(f"the hub refused explanations: {answer.explanations_refusal}")
        cluster.progress = answer.progress
        self.observed.latencies_s.append(time.monotonic() - began_s)
        self.observed.slowed += seconds(answer.report_interval) > INTERVAL_S
        return answer

    async def _read(self) -> None:
        """Prometheus and an operator, each once in an interval."""
        async with self._hub.connect() as peer:
            listing = hub_pb2_grpc.HubServiceStub(peer.channel).ListHubClusters
            costs = cost_pb2_grpc.CostServiceStub(peer.channel).GetCost
            by_team = cost_pb2.GetCostRequest(
                start_time=timestamp(time.time() - 90 * 86_400), group_by=cost_pb2.GROUP_BY_TEAM
            )
            page = hub_pb2.ListHubClustersRequest(include_ended=True)
            explain = hub_pb2_grpc.HubServiceStub(peer.channel).ExplainOnHub
            node, job = (
                hub_pb2.ExplainOnHubRequest(cluster=self._clusters[0].info.uid, subject=each)
                for each in (A_NODE, A_JOB)
            )
            reads: dict[str, Callable[[], Awaitable[object]]] = {
                "scrape": lambda: asyncio.to_thread(self._hub.scrape),
                "list of clusters": lambda: peer.call(listing, page, timeout_s=600),
                "cost by team": lambda: peer.call(costs, by_team, timeout_s=600),
                "why a node": lambda: peer.call(explain, node, timeout_s=600),
                "why a job": lambda: peer.call(explain, job, timeout_s=600),
            }
            while True:
                for name, read in reads.items():
                    await asyncio.sleep(INTERVAL_S / len(reads))
                    began_s = time.monotonic()
                    await read()
                    self.observed.reads_s.setdefault(name, []).append(time.monotonic() - began_s)


async def wait(length_s: float) -> None:
    """Ctrl-C ends it."""
    until_s = time.monotonic() + length_s
    while time.monotonic() < until_s:
        pause(0)
        await asyncio.sleep(0.2)
