"""The calls behind the pages. A page gets the same answers from one Heliostat as from a hub."""

import functools
from collections.abc import Awaitable, Sequence
from typing import Any, NamedTuple, TypeVar

from google.protobuf.timestamp_pb2 import Timestamp
from starlette.requests import Request

from heliostat.api.autoscaler.v1 import autoscaler_pb2, listings_pb2, savings_pb2
from heliostat.api.autoscaler.v1.autoscaler_pb2_grpc import AutoscalerServiceStub
from heliostat.api.hub.v1 import hub_pb2
from heliostat.api.hub.v1.hub_pb2_grpc import HubServiceStub
from heliostat.api.telemetry.v1 import cost_pb2, models_pb2, telemetry_pb2, timeline_pb2
from heliostat.api.telemetry.v1.cost_pb2_grpc import CostServiceStub
from heliostat.api.telemetry.v1.models_pb2_grpc import ModelRegistryServiceStub
from heliostat.api.telemetry.v1.telemetry_pb2_grpc import TelemetryServiceStub
from heliostat.client.hub_pages import all_clusters, all_models
from heliostat.errors import HeliostatError, InvalidInputError, NotFoundError, UnauthenticatedError
from heliostat.rpc.paging import MAX_PAGE_SIZE
from heliostat.wire.hub_words import NOT_REPORTING, nothing_matches
from heliostat_web.links import Links, scope_of
from heliostat_web.reader import Reader

AnswerT = TypeVar("AnswerT")


class Part(NamedTuple):
    """The answer for one part of a page, whose other parts are worth showing without it."""

    answer: Any
    problem: str = ""


async def part(asking: Awaitable[AnswerT]) -> Part:
    try:
        return Part(await asking)
    except UnauthenticatedError:
        raise
    except HeliostatError as error:
        return Part(None, str(error))


class Queries:
    def __init__(self, request: Request) -> None:
        reader: Reader = request.state.reader
        self.is_hub, self._call, channel = reader.is_hub, reader.call, reader.peer.channel
        self.scope: dict[str, Any] = Links(request).scope if self.is_hub else {}
        self.cluster: hub_pb2.HubCluster | None = None
        """On a hub, the one cluster that the page is about."""
        self.report_time: Timestamp | None = None
        """When that cluster worked out the nodes, the jobs or the explanation that were read."""
        self.unreported_nodes = 0
        self.why_outdated = ""
        """Set if the explanation tells how things were, and not how they are."""
        self._autoscaler, self._hub = AutoscalerServiceStub(channel), HubServiceStub(channel)
        self._costs, self._history = CostServiceStub(channel), TelemetryServiceStub(channel)
        self._registry = ModelRegistryServiceStub(channel)

    @property
    def as_of(self) -> Timestamp | None:
        """Ages on a hub count up to it, like those in the cluster's own sentences."""
        if self.report_time:
            return self.report_time
        is_past = self.cluster and self.cluster.condition in NOT_REPORTING
        return self.cluster.last_report_time if self.cluster and is_past else None

    async def choose_cluster(self) -> hub_pb2.GetHubClusterResponse | None:
        """On a hub, narrows all later calls to the match that reported last."""
        if not self.is_hub:
            return None
        if not self.scope["cluster"]:
            raise InvalidInputError("this page is about one cluster; choose it under Clusters")
        found = await self._call(
            self._hub.GetHubCluster, hub_pb2.GetHubClusterRequest(**self.scope)
        )
        self.cluster, self.scope = found.cluster, scope_of(found.cluster.info)
        return found

    async def check_scope(self) -> Sequence[str]:
        """For a page that may be about many clusters. Returns a hub's own warnings."""
        if not self.is_hub:
            return ()
        request = hub_pb2.ListHubClustersRequest(page_size=1, **self.scope)
        found = await self._call(self._hub.ListHubClusters, request)
        matches = sum(each.clusters for each in found.counts)
        if any(self.scope.values()) and not matches:
            raise NotFoundError(nothing_matches(**self.scope))
        if self.scope["cluster"] and matches == 1 and found.clusters:
            self.cluster = found.clusters[0]
        return found.warnings

    async def clusters(self, text: str, most_ended: int) -> hub_pb2.ListHubClustersResponse:
        request = hub_pb2.ListHubClustersRequest(
            query=text, include_ended=bool(most_ended), **self.scope
        )
        call = functools.partial(self._call, self._hub.ListHubClusters)
        return await all_clusters(call, request, most_ended or None)

    async def status(self) -> autoscaler_pb2.Status:
        request = autoscaler_pb2.GetStatusRequest()
        return (await self._call(self._autoscaler.GetStatus, request)).status

    async def nodes(self, **fields: Any) -> listings_pb2.ListNodesResponse:
        query = listings_pb2.ListNodesRequest(**fields)
        if not self.is_hub:
            return await self._call(self._autoscaler.ListNodes, query)
        request = hub_pb2.ListHubNodesRequest(query=query, **self.scope)
        found = await self._call(self._hub.ListHubNodes, request)
        self.report_time = found.report_time if found.HasField("report_time") else None
        self.unreported_nodes = found.unreported
        return found.listing

    async def jobs(self) -> listings_pb2.ListJobsResponse:
        if not self.is_hub:
            return await self._call(self._autoscaler.ListJobs, listings_pb2.ListJobsRequest())
        request = hub_pb2.ListHubJobsRequest(**self.scope)
        found = await self._call(self._hub.ListHubJobs, request)
        self.report_time = found.report_time if found.HasField("report_time") else None
        return found.listing

    async def explain(self, subject: str) -> autoscaler_pb2.ExplainResponse:
        if not self.is_hub:
            query = autoscaler_pb2.ExplainRequest(subject=subject)
            return await self._call(self._autoscaler.Explain, query)
        request = hub_pb2.ExplainOnHubRequest(subject=subject, **self.scope)
        found = await self._call(self._hub.ExplainOnHub, request)
        self.report_time = found.report_time if found.HasField("report_time") else None
        if found.outdated:
            self.why_outdated = found.explanation.warnings.pop(0)
        return found.explanation

    async def events(self, **fields: Any) -> telemetry_pb2.ListEventsResponse:
        request = telemetry_pb2.ListEventsRequest(**fields, **self.scope)
        return await self._call(self._history.ListEvents, request)

    async def timeline(self, **fields: Any) -> timeline_pb2.GetTimelineResponse:
        request = timeline_pb2.GetTimelineRequest(**fields, **self.scope)
        return await self._call(self._history.GetTimeline, request)

    async def cost(self, **fields: Any) -> cost_pb2.GetCostResponse:
        return await self._call(
            self._costs.GetCost, cost_pb2.GetCostRequest(**fields, **self.scope)
        )

    async def cost_series(
        self, steps: int, rows: int, **fields: Any
    ) -> cost_pb2.GetCostSeriesResponse:
        query = cost_pb2.GetCostRequest(**fields, **self.scope)
        request = cost_pb2.GetCostSeriesRequest(query=query, max_steps=steps, table_groups=rows)
        return await self._call(self._costs.GetCostSeries, request)

    async def budgets(self) -> hub_pb2.ListBudgetsResponse:
        if not self.is_hub:
            return hub_pb2.ListBudgetsResponse()
        return await self._call(self._hub.ListBudgets, hub_pb2.ListBudgetsRequest())

    async def savings(self) -> savings_pb2.ListSavingsResponse:
        return await self._call(self._autoscaler.ListSavings, savings_pb2.ListSavingsRequest())

    async def hub_savings(self, *, with_ended: bool) -> hub_pb2.ListHubSavingsResponse:
        request = hub_pb2.ListHubSavingsRequest(include_ended=with_ended, **self.scope)
        return await self._call(self._hub.ListHubSavings, request)

    async def models(self, *, with_ended: bool) -> list[hub_pb2.HubModel]:
        """Those of one Heliostat have no cluster."""
        if self.is_hub:
            query = hub_pb2.ListHubModelsRequest(include_ended=with_ended, **self.scope)
            return await all_models(functools.partial(self._call, self._hub.ListHubModels), query)
        request, found = models_pb2.ListModelsRequest(page_size=MAX_PAGE_SIZE), []
        while True:
            page = await self._call(self._registry.ListModels, request)
            found += [hub_pb2.HubModel(record=each) for each in page.records]
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token

    async def model_usage(self) -> models_pb2.GetUsageTagsResponse:
        if self.is_hub:
            return models_pb2.GetUsageTagsResponse()
        return await self._call(self._registry.GetUsageTags, models_pb2.GetUsageTagsRequest())
