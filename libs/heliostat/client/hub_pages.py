"""Reads the pages of a hub's lists, for the Python client and for the command line."""

from collections.abc import Awaitable, Callable

from heliostat.api.hub.v1 import hub_pb2
from heliostat.rpc.paging import MAX_PAGE_SIZE


async def all_clusters(
    call: Callable[[hub_pb2.ListHubClustersRequest], Awaitable[hub_pb2.ListHubClustersResponse]],
    request: hub_pb2.ListHubClustersRequest,
    enough_ended: int | None = None,
) -> hub_pb2.ListHubClustersResponse:
    """The ended ones come last, and may be tens of thousands, so a caller can stop among them."""
    request.page_size = MAX_PAGE_SIZE
    found = hub_pb2.ListHubClustersResponse()
    seen: set[tuple[str, str]] = set()
    ended = 0
    while True:
        page = await call(request)
        if not request.page_token:
            found.CopyFrom(page)
            del found.clusters[:]
        for each in page.clusters:
            # A cluster whose cost or condition changes between two pages can be on both.
            if (key := (each.info.namespace, each.info.uid)) not in seen:
                seen.add(key)
                found.clusters.append(each)
                ended += each.condition == hub_pb2.CLUSTER_CONDITION_ENDED
        found.next_page_token = request.page_token = page.next_page_token
        if not page.next_page_token or (enough_ended is not None and ended >= enough_ended):
            return found


async def all_models(
    call: Callable[[hub_pb2.ListHubModelsRequest], Awaitable[hub_pb2.ListHubModelsResponse]],
    request: hub_pb2.ListHubModelsRequest,
) -> list[hub_pb2.HubModel]:
    request.page_size = MAX_PAGE_SIZE
    found: list[hub_pb2.HubModel] = []
    while True:
        page = await call(request)
        found += page.models
        if not page.next_page_token:
            return found
        request.page_token = page.next_page_token
