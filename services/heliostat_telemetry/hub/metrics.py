"""The hub's Prometheus metrics: of each cluster that has not ended, of each team, and its own."""

import asyncio
import contextlib
import heapq
import os
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from heliostat.api.hub.v1 import hub_pb2
from heliostat.errors import InvalidInputError, UnavailableError
from heliostat.observability.metric_labels import CLUSTER, NAMESPACE
from heliostat.observability.metrics_server import serving
from heliostat.rpc.address import address_of
from heliostat.rpc.auth import Security
from heliostat.rpc.permissions import carries
from heliostat.wire.times import seconds
from heliostat_telemetry.hub.budgets import TeamMonth
from heliostat_telemetry.hub.service import HubService

MAX_CLUSTERS_WITH_METRICS = 5000
MAX_TEAMS_WITHOUT_BUDGET = 1000
# Half of Prometheus's default timeout. A hub that is too busy must still be able to say so.
DATABASE_WAIT_S = 5.0

# Not `team`: Prometheus set-ups often attach that to every series of a target.
_TEAM = "ray_team"
_CLUSTER_LABELS = (NAMESPACE, CLUSTER, "ray_cluster_uid", "ray_owner", _TEAM)
_CONDITIONS = {
    hub_pb2.CLUSTER_CONDITION_UNHEALTHY: "unhealthy",
    hub_pb2.CLUSTER_CONDITION_STUCK: "stuck",
    hub_pb2.CLUSTER_CONDITION_SILENT: "silent",
    hub_pb2.CLUSTER_CONDITION_HEALTHY: "healthy",
}


@contextlib.asynccontextmanager
async def serving_metrics(
    listen: str | None, security: Security, hub: HubService
) -> AsyncIterator[None]:
    if not listen:
        yield
        return
    address, metrics = address_of(listen, "--metrics-listen"), HubMetrics(hub)
    if not address.is_loopback and security.is_default:
        raise InvalidInputError(
            f"--metrics-listen {address} needs a token (HELIOSTAT_TOKEN or --token-file); "
            "the default token is for loopback only"
        )
    collectors = metrics, ProcessCollector(registry=None)
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(metrics.close)
        try:
            await stack.enter_async_context(
                serving(address, _TokenGuard(security), *collectors, refresh=metrics.refresh)
            )
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise UnavailableError(
                f"--metrics-listen: cannot listen on {address}: {cause}"
            ) from error
        yield


class _TokenGuard:
    def __init__(self, security: Security) -> None:
        self._tokens = security.token, security.read_token

    async def refusal(self, authorization: str) -> str | None:
        if any(carries(authorization, each) for each in self._tokens):
            return None
        return (
            "A hub's metrics name every namespace. Send `Authorization: Bearer TOKEN` with its "
            "read-only token or its full one."
        )


class HubMetrics(Collector):
    """Every series is made anew for each scrape, so that none outlasts its cluster."""

    def __init__(self, hub: HubService) -> None:
        self._hub = hub
        self._started_s = time.time()
        self._clusters: Sequence[hub_pb2.HubCluster] = ()
        self._problems = 0
        self._reading: asyncio.Task[None] | None = None

    async def refresh(self) -> None:
        """If the database is slow or fails, the scrape gets the clusters as they last were."""
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())
        for done in (await asyncio.wait([self._reading], timeout=DATABASE_WAIT_S))[0]:
            done.result()

    def close(self) -> None:
        if self._reading is not None:
            self._reading.cancel()

    async def _read(self) -> None:
        hub = self._hub
        with contextlib.suppress(UnavailableError):
            self._clusters = await hub.disk.upkeep_in_steps(hub.clusters.current(time.time()))
        # A team may have a budget before it has spent anything, and that is worth no alert.
        self._problems = len(set(await hub.warnings()) - set(hub.budgets.unknown_teams))

    def collect(self) -> Iterator[Metric]:
        now_s, clusters = time.time(), self._clusters
        yield from _of_clusters(_fair_share(clusters), now_s)
        yield from self._of_teams()
        yield from self._of_hub(clusters, now_s)

    def _of_teams(self) -> Iterator[Metric]:
        budgets, spending = self._hub.budgets.monthly, self._hub.budgets.spending
        budget = _gauge("team_budget", "For the UTC month.", _TEAM)
        spent = _gauge("team_spent", "In this UTC month, with a share of the idle cost.", _TEAM)
        forecast = _gauge("team_forecast", "For the whole UTC month.", _TEAM)
        for team, amount in budgets.items():
            budget.add_metric([team], amount)
        if spending is not None:
            teams = spending.teams
            others = heapq.nlargest(
                MAX_TEAMS_WITHOUT_BUDGET, teams.keys() - budgets, key=lambda x: teams[x].forecast
            )
            for team in (*budgets, *others):
                month = teams.get(team, TeamMonth())
                spent.add_metric([team], month.spent)
                forecast.add_metric([team], month.forecast)
        yield from (budget, spent, forecast)

    def _of_hub(self, clusters: Sequence[hub_pb2.HubCluster], now_s: float) -> Iterator[Metric]:
        hub, counts = self._hub, Counter(each.condition for each in clusters)
        by_condition = _gauge("clusters", "Those that have not ended.", "condition")
        for condition, name in _CONDITIONS.items():
            by_condition.add_metric([name], counts[condition])
        yield by_condition
        reports = CounterMetricFamily("heliostat_hub_reports", "Reports.", labels=["result"])
        for result, count in hub.report_counts.by_result.items():
            reports.add_metric([result], count)
        yield reports
        yield CounterMetricFamily(
            "heliostat_hub_database_busy_seconds", "Of its one thread.", value=hub.disk.busy_s
        )
        left_out = max(len(clusters) - MAX_CLUSTERS_WITH_METRICS, 0)
        figures = [
            ("uptime_seconds", "Since the hub started.", now_s - self._started_s),
            ("problems", "What `heliostat status --all-clusters` warns of.", self._problems),
            ("clusters_without_metrics", "Those past the limit on series.", left_out),
        ]
        with contextlib.suppress(OSError):
            path = hub.disk.path
            figures += [
                ("database_bytes", "The size of the hub's file.", path.stat().st_size),
                ("disk_free_bytes", "On the disk that holds it.", shutil.disk_usage(path).free),
            ]
        for name, meaning, value in figures:
            yield GaugeMetricFamily(f"heliostat_hub_{name}", meaning, value=value)


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"heliostat_hub_{name}", meaning, labels=labels)


def _fair_share(clusters: Sequence[hub_pb2.HubCluster]) -> Sequence[hub_pb2.HubCluster]:
    """Namespaces take turns, so one that has thousands of clusters crowds out only its own."""
    if len(clusters) <= MAX_CLUSTERS_WITH_METRICS:
        return clusters
    taken: Counter[str] = Counter()

    def turn(cluster: hub_pb2.HubCluster) -> int:
        taken[cluster.info.namespace] += 1
        return taken[cluster.info.namespace]

    worst_first = sorted(clusters, key=lambda each: (each.condition, each.info.uid))
    return sorted(worst_first, key=turn)[:MAX_CLUSTERS_WITH_METRICS]


def _of_clusters(clusters: Sequence[hub_pb2.HubCluster], now_s: float) -> Iterator[Metric]:
    condition = _gauge("cluster_condition", "1 for its condition.", *_CLUSTER_LABELS, "condition")
    since, nodes, unmet, cost, idle = (
        _gauge(f"cluster_{name}", meaning, *_CLUSTER_LABELS)
        for name, meaning in (
            ("seconds_since_report", "Time since its last report."),
            ("nodes", "Live nodes, the head included."),
            ("unmet_demand", "Pending work for which no node is on its way."),
            ("cost_per_hour", "What it costs now."),
            ("idle_cost_per_hour", "The part of that for which no work runs."),
        )
    )
    for cluster in clusters:
        info = cluster.info
        owner = f"{info.owner_kind}/{info.owner_name}" if info.owner_name else ""
        labels = [info.namespace, info.name, info.uid, owner, info.team]
        condition.add_metric([*labels, _CONDITIONS[cluster.condition]], 1)
        since.add_metric(labels, max(now_s - seconds(cluster.last_report_time), 0))
        # A silent cluster's figures are old, and would stay in every sum for a week.
        if cluster.condition == hub_pb2.CLUSTER_CONDITION_SILENT:
            continue
        nodes.add_metric(labels, cluster.nodes)
        unmet.add_metric(labels, cluster.unmet)
        if cluster.HasField("cost"):
            cost.add_metric(labels, cluster.cost.per_hour)
            idle.add_metric(labels, cluster.cost.idle_per_hour)
    yield from (condition, since, nodes, unmet, cost, idle)
