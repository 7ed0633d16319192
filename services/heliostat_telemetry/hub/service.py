"""The hub's RPCs and its upkeep."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import structlog

from heliostat.api.hub.v1 import hub_pb2, hub_pb2_grpc, report_pb2
from heliostat.api.telemetry.v1 import (
    cost_pb2,
    cost_pb2_grpc,
    telemetry_pb2,
    telemetry_pb2_grpc,
    timeline_pb2,
)
from heliostat.errors import InvalidInputError, RefusedError, UnavailableError
from heliostat.observability.conditions import Conditions
from heliostat.rpc.interceptor import received, reporting
from heliostat.rpc.paging import page_size
from heliostat.rpc.request_size import parse_request
from heliostat.rpc.server import Service
from heliostat.storage import Database, open_database
from heliostat.wire.cost import MAX_NAME_CHARS
from heliostat.wire.times import seconds
from heliostat_telemetry.event_store import Retention, checked_page_size
from heliostat_telemetry.hub import restore
from heliostat_telemetry.hub.backup import Backups
from heliostat_telemetry.hub.budgets import Budgets, BudgetsFile
from heliostat_telemetry.hub.cluster_queries import ClusterQueries
from heliostat_telemetry.hub.default_policy import DefaultPolicy
from heliostat_telemetry.hub.disk_shares import DiskShares
from heliostat_telemetry.hub.event_queries import list_events
from heliostat_telemetry.hub.explain import Explainer
from heliostat_telemetry.hub.fair_queue import FairQueue
from heliostat_telemetry.hub.grant import current_grant
from heliostat_telemetry.hub.intake import UPLOAD_TIMEOUT_S, Intake
from heliostat_telemetry.hub.ledger.cost_query import CostQuery
from heliostat_telemetry.hub.ledger.series_query import CostSeriesQuery
from heliostat_telemetry.hub.ledger.store import HubLedger
from heliostat_telemetry.hub.metrics_counts import ReportCounts
from heliostat_telemetry.hub.report_store import SILENT_AFTER_INTERVALS, ReportStore
from heliostat_telemetry.hub.schema import FILE_NAME, MIGRATIONS
from heliostat_telemetry.hub.selection import Selection
from heliostat_telemetry.hub.shared_thread import MAX_WAITING_JOBS, SharedThread, freeing_on_error
from heliostat_telemetry.hub.slices import ResultT, Steps
from heliostat_telemetry.timeline_store import read_timeline_query

log = structlog.get_logger()

PRUNE_INTERVAL_S = 600.0
_HUB = hub_pb2.DESCRIPTOR.services_by_name["HubService"].full_name


@contextlib.contextmanager
def open_hub(
    state_dir: Path,
    retention: Retention,
    report_interval_s: float,
    policy: DefaultPolicy,
    budgets: BudgetsFile,
) -> Iterator["HubService"]:
    restore.swap_in(state_dir)
    path = state_dir / FILE_NAME
    with (
        open_database(path, MIGRATIONS, central=True) as database,
        ThreadPoolExecutor(max_workers=1, thread_name_prefix="hub") as thread,
    ):
        disk = SharedThread(thread, path)
        with contextlib.closing(Backups(database, path, disk)) as backups:
            yield HubService(
                database, disk, backups, state_dir, retention, report_interval_s, policy, budgets
            )


class HubService(
    hub_pb2_grpc.HubServiceServicer,
    cost_pb2_grpc.CostServiceServicer,
    telemetry_pb2_grpc.TelemetryServiceServicer,
    Service,
):
    """Always healthy: with a full disk it still answers queries, and a restart would not help.

    `ledger` and `clusters` are for use only in work that is given to `disk`.
    """

    def __init__(
        self,
        database: Database,
        disk: SharedThread,
        backups: Backups,
        state_dir: Path,
        retention: Retention,
        report_interval_s: float,
        policy: DefaultPolicy,
        budgets: BudgetsFile,
    ) -> None:
        self.disk = disk
        self.ledger = HubLedger(database)
        self.clusters = ClusterQueries(database, self.ledger)
        self.budgets = Budgets(budgets, database, self.ledger, disk)
        self.report_counts = ReportCounts()
        self._upkeep_problems = Conditions()
        self.warning_sources: list[Callable[[], Sequence[str]]] = [
            disk.warnings,
            self._upkeep_problems.messages,
            self.budgets.warnings,
        ]
        """Each says what is wrong with a part of the hub."""
        # A cost query holds its rows in memory. The quick ones do not wait for the long ones.
        self._cost_turns = [FairQueue(2, MAX_WAITING_JOBS) for _ in ("quick", "long")]
        self._state_dir = state_dir
        self._interval_s = report_interval_s
        self._policy = policy
        self._backups = backups
        self._database = database
        self._reports = ReportStore(database, self.ledger, retention)
        self._explainer = Explainer(database, disk, self.clusters, self._sum_costs)
        self._shares = DiskShares(database, state_dir)
        self._intake = Intake(self._reports, self._shares, disk, report_interval_s)

    def register(self, server: grpc.aio.Server) -> Sequence[str]:
        # The same on the wire as the generated handlers, but these read and write by themselves.
        handlers: dict[str, Any] = {
            "Report": grpc.stream_unary_rpc_method_handler(
                self.Report, None, report_pb2.ReportResponse.SerializeToString
            ),
            "Backup": grpc.stream_stream_rpc_method_handler(self.Backup),
        }
        # gRPC takes the first generic handler of a method, but the last registered one.
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_HUB, handlers)])
        hub_pb2_grpc.add_HubServiceServicer_to_server(self, server)
        server.add_registered_method_handlers(_HUB, handlers)
        cost_pb2_grpc.add_CostServiceServicer_to_server(self, server)
        telemetry_pb2_grpc.add_TelemetryServiceServicer_to_server(self, server)
        return [
            _HUB,
            cost_pb2.DESCRIPTOR.services_by_name["CostService"].full_name,
            telemetry_pb2.DESCRIPTOR.services_by_name["TelemetryService"].full_name,
        ]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._policy.run())
            group.create_task(self.budgets.run())
            group.create_task(self._notice_silence())
            group.create_task(self._prune())

    async def warnings(self) -> list[str]:
        """What is wrong with the hub itself."""
        found = [each for source in self.warning_sources for each in source()]
        found += filter(None, [self._policy.problem, *self._intake.warnings()])
        with contextlib.suppress(UnavailableError):
            found += await self.disk.upkeep(self._storage_warnings)
        return found

    def _storage_warnings(self) -> list[str]:
        found = self._shares.warnings()
        for damaged in sorted(self._state_dir.glob(f"{FILE_NAME}.damaged-*[0-9]")):
            found.append(
                "the hub's file was damaged, so it began a new one; restore a backup with "
                f"`heliostat hub restore`, and delete {damaged}"
            )
        if (self._state_dir / restore.STAGED_NAME).exists():
            found.append("a backup is staged, and replaces the hub's file at its next start")
        return found

    async def _notice_silence(self) -> None:
        """Only time in which the hub could have taken a report counts against a cluster."""
        listening_since_s = time.monotonic()
        while True:
            slept_from_s = time.time()
            await asyncio.sleep(self._interval_s / 2)
            # The process was suspended, or the clock was set.
            if abs(time.time() - slept_from_s) > max(2 * self._interval_s, 5):
                listening_since_s = time.monotonic()
            listened_s = time.monotonic() - max(listening_since_s, self.disk.failed_s)
            patience_s = SILENT_AFTER_INTERVALS * self._interval_s
            excused = self._intake.kept_waiting(time.monotonic() - patience_s)
            if listened_s > patience_s and None not in excused:
                mark = functools.partial(self._reports.mark_silent, time.time(), excused)
                with contextlib.suppress(UnavailableError):
                    await self.disk.upkeep(mark)

    async def _prune(self) -> None:
        """Each job does one batch and says if there is more, so reports pass in between."""
        jobs: dict[str, Callable[[float], bool | None]] = {
            "drop old events": self._reports.prune_events,
            "drop old statuses": self._reports.prune_details,
            "merge old costs": self.ledger.compact,
            "drop old clusters": self._reports.prune_clusters,
            "share out its disk": lambda _: self._shares.settle(),
        }
        while True:
            for name, job in jobs.items():
                problem = None
                try:
                    while await self.disk.upkeep(functools.partial(job, time.time())):
                        pass
                except UnavailableError:
                    continue
                # One bad row would otherwise end the hub again at each start.
                except Exception as error:
                    problem = f"the hub could not {name}: {error!r}"
                    log.exception("upkeep_failed")
                self._upkeep_problems.report(name, problem)
            await asyncio.sleep(PRUNE_INTERVAL_S)

    async def Report(self, request: object, context: Any) -> report_pb2.ReportResponse:
        async with reporting(f"/{_HUB}/Report", context):
            with self.report_counts.counting(), freeing_on_error():
                answer = await self._intake.take(context)
            answer.default_policy = self._policy.text
            return answer

    async def Backup(self, request: object, context: Any) -> None:  # type: ignore[override]
        async def write(data: bytes) -> None:
            await context.write(hub_pb2.BackupResponse(data=data).SerializeToString())

        async with reporting(f"/{_HUB}/Backup", context):
            raw = await received(context, UPLOAD_TIMEOUT_S)
            await parse_request(raw, hub_pb2.BackupRequest.FromString)
            await self._backups.send(write)

    async def ListHubClusters(
        self, request: hub_pb2.ListHubClustersRequest, context: object
    ) -> hub_pb2.ListHubClustersResponse:
        selection, size = _selection(request), page_size(request.page_size)
        _check_text(request, "query")
        answer = await self.disk.query_in_steps(
            self.clusters.page(request, size, selection, time.time())
        )
        # They can name other namespaces, and the hub's files.
        if current_grant.get().reads is None:
            answer.warnings.extend(await self.warnings())
        return answer

    async def GetHubCluster(
        self, request: hub_pb2.GetHubClusterRequest, context: object
    ) -> hub_pb2.GetHubClusterResponse:
        return await self.disk.query_in_steps(self.clusters.one(_selection(request)))

    async def ListHubNodes(
        self, request: hub_pb2.ListHubNodesRequest, context: object
    ) -> hub_pb2.ListHubNodesResponse:
        return await self._explainer.nodes(_selection(request), request.query)

    async def ListHubJobs(
        self, request: hub_pb2.ListHubJobsRequest, context: object
    ) -> hub_pb2.ListHubJobsResponse:
        return await self._explainer.jobs(_selection(request), request.query)

    async def ExplainOnHub(
        self, request: hub_pb2.ExplainOnHubRequest, context: object
    ) -> hub_pb2.ExplainOnHubResponse:
        return await self._explainer.explain(_selection(request), request.subject)

    async def ListHubSavings(
        self, request: hub_pb2.ListHubSavingsRequest, context: object
    ) -> hub_pb2.ListHubSavingsResponse:
        selection, ended = _selection(request), request.include_ended
        return await self.disk.query_in_steps(
            self.clusters.savings(selection, time.time(), include_ended=ended)
        )

    async def ListHubModels(
        self, request: hub_pb2.ListHubModelsRequest, context: object
    ) -> hub_pb2.ListHubModelsResponse:
        selection, size = _selection(request), page_size(request.page_size)
        return await self.disk.query_in_steps(
            self.clusters.models(request, size, selection, time.time())
        )

    async def ListBudgets(
        self, request: hub_pb2.ListBudgetsRequest, context: object
    ) -> hub_pb2.ListBudgetsResponse:
        return await self.budgets.answer(current_grant.get().reads)

    async def ListEvents(
        self, request: telemetry_pb2.ListEventsRequest, context: object
    ) -> telemetry_pb2.ListEventsResponse:
        selection, size = _selection(request), checked_page_size(request)
        return await self.disk.query_in_steps(list_events(self._database, request, size, selection))

    async def GetTimeline(
        self, request: timeline_pb2.GetTimelineRequest, context: object
    ) -> timeline_pb2.GetTimelineResponse:
        selection, query = _selection(request), read_timeline_query(request, time.time())
        return await self.disk.query_in_steps(self.clusters.timeline(selection, query))

    async def GetCost(
        self, request: cost_pb2.GetCostRequest, context: object
    ) -> cost_pb2.GetCostResponse:
        selection = _selection(request)
        sums = await self._sum_costs(request, selection)
        sums.warnings.extend(await self._silence_warnings(request, selection))
        return sums

    async def GetCostSeries(
        self, request: cost_pb2.GetCostSeriesRequest, context: object
    ) -> cost_pb2.GetCostSeriesResponse:
        selection = _selection(request.query)
        query = self.ledger.series(request, selection)
        answer = await self._read_costs(query, query.answer, selection)
        if request.table_groups:
            answer.table.warnings.extend(await self._silence_warnings(request.query, selection))
        return answer

    async def _sum_costs(
        self, request: cost_pb2.GetCostRequest, selection: Selection
    ) -> cost_pb2.GetCostResponse:
        query = self.ledger.query(request, selection)
        return await self._read_costs(query, query.answer, selection)

    async def _read_costs(
        self,
        query: CostQuery | CostSeriesQuery,
        answer: Callable[[], ResultT],
        selection: Selection,
    ) -> ResultT:
        def steps() -> Steps[ResultT]:
            while query.read_more():
                yield
            return answer()

        is_long = query.may_read_each_cluster and not selection.cluster
        async with self._cost_turns[is_long].turn(current_grant.get().caller):
            return await self.disk.query_in_steps(steps())

    async def _silence_warnings(
        self, request: cost_pb2.GetCostRequest, selection: Selection
    ) -> list[str]:
        start_s = seconds(request.start_time) if request.HasField("start_time") else None
        end_s = seconds(request.end_time) if request.HasField("end_time") else None
        silent = self.clusters.silence_warnings(selection, start_s, end_s, time.time())
        return await self.disk.query_in_steps(silent)

    async def RecordCost(
        self, request: cost_pb2.RecordCostRequest, context: object
    ) -> cost_pb2.RecordCostResponse:
        raise _not_a_clusters_own()

    async def RecordEvents(
        self, request: telemetry_pb2.RecordEventsRequest, context: object
    ) -> telemetry_pb2.RecordEventsResponse:
        raise _not_a_clusters_own()

    async def RecordTimeline(
        self, request: timeline_pb2.RecordTimelineRequest, context: object
    ) -> timeline_pb2.RecordTimelineResponse:
        raise _not_a_clusters_own()


def _not_a_clusters_own() -> RefusedError:
    return RefusedError(
        "this is a hub, and not a cluster's own telemetry service; give its address with --hub"
    )


def _selection(request: Any) -> Selection:
    _check_text(request, "namespace", "cluster")
    return current_grant.get().select(request.namespace, request.cluster)


def _check_text(request: Any, *fields: str) -> None:
    for name in fields:
        text = getattr(request, name)
        if len(text) > MAX_NAME_CHARS or "\0" in text:
            raise InvalidInputError(
                f"{name} can have at most {MAX_NAME_CHARS} characters, and no NUL among them"
            )
