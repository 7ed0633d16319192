"""The calls that the command line makes to a hub."""

import functools

from heliostat.api.hub.v1 import hub_pb2
from heliostat.api.hub.v1.hub_pb2_grpc import HubServiceStub
from heliostat.client.hub_pages import all_clusters, all_models
from heliostat.errors import NotFoundError
from heliostat.rpc.channel import Peer
from heliostat.wire.hub_words import nothing_matches
from heliostat.words.text import sendable
from heliostat_cli.query_options import Scope


async def overview(peer: Peer, scope: Scope, most: int = 1) -> hub_pb2.ListHubClustersResponse:
    """The first page. A scope that selects no cluster is an error, since it is likely a typo."""
    request = hub_pb2.ListHubClustersRequest(page_size=most, **scope._asdict())
    return _checked(await _page(peer, request), scope)


async def clusters(
    peer: Peer, scope: Scope, *, with_ended: bool = False, most_ended: int | None = None
) -> hub_pb2.ListHubClustersResponse:
    request = hub_pb2.ListHubClustersRequest(include_ended=with_ended, **scope._asdict())
    return _checked(await all_clusters(functools.partial(_page, peer), request, most_ended), scope)


async def cluster(
    peer: Peer, scope: Scope, most_others: int = 0
) -> tuple[hub_pb2.GetHubClusterResponse, list[hub_pb2.HubCluster]]:
    """The match that reported last, and some of the others."""
    matches = (await overview(peer, scope, most_others + 1)).clusters
    request = hub_pb2.GetHubClusterRequest(**scope._asdict())
    answer = await peer.call_idempotent(HubServiceStub(peer.channel).GetHubCluster, request)
    shown = answer.cluster.info.namespace, answer.cluster.info.uid
    others = [each for each in matches if (each.info.namespace, each.info.uid) != shown]
    return answer, others[:most_others]


async def explain(peer: Peer, scope: Scope, subject: str) -> hub_pb2.ExplainOnHubResponse:
    request = hub_pb2.ExplainOnHubRequest(subject=sendable(subject), **scope._asdict())
    return await peer.call_idempotent(HubServiceStub(peer.channel).ExplainOnHub, request)


async def savings(peer: Peer, scope: Scope, *, with_ended: bool) -> hub_pb2.ListHubSavingsResponse:
    request = hub_pb2.ListHubSavingsRequest(include_ended=with_ended, **scope._asdict())
    return await peer.call_idempotent(HubServiceStub(peer.channel).ListHubSavings, request)


async def models(peer: Peer, scope: Scope, *, with_ended: bool) -> list[hub_pb2.HubModel]:
    request = hub_pb2.ListHubModelsRequest(include_ended=with_ended, **scope._asdict())
    method = HubServiceStub(peer.channel).ListHubModels
    return await all_models(functools.partial(peer.call_idempotent, method), request)


async def budgets(peer: Peer) -> hub_pb2.ListBudgetsResponse:
    method = HubServiceStub(peer.channel).ListBudgets
    return await peer.call_idempotent(method, hub_pb2.ListBudgetsRequest())


async def _page(
    peer: Peer, request: hub_pb2.ListHubClustersRequest
) -> hub_pb2.ListHubClustersResponse:
    return await peer.call_idempotent(HubServiceStub(peer.channel).ListHubClusters, request)


def _checked(
    listing: hub_pb2.ListHubClustersResponse, scope: Scope
) -> hub_pb2.ListHubClustersResponse:
    if any(scope) and not any(each.clusters for each in listing.counts):
        raise NotFoundError(nothing_matches(*scope))
    return listing
