"""A client of the hub. Import it from `heliostat.client`.

    with HubClient("hub.example.com:7464") as hub:
        for cluster in hub.clusters(namespace="vision").clusters:
            print(cluster.info.name, cluster.problem)

Calls return the API's messages, and raise the classes of `heliostat.errors`. In each, `cluster` is
a cluster's name, its RayJob's or RayService's, or the start of its uid. It selects every cluster
that matches, ended ones included.
"""

import functools
import os
from datetime import datetime
from pathlib import Path
from typing import Self

from heliostat.api.hub.v1 import hub_pb2
from heliostat.api.hub.v1.hub_pb2_grpc import HubServiceStub
from heliostat.api.telemetry.v1 import cost_pb2, telemetry_pb2
from heliostat.client import telemetry
from heliostat.client.arguments import DEFAULT_TIMEOUT_S, check_timeout, sendable_arguments
from heliostat.client.blocking import Blocking, blocking
from heliostat.client.connection import ServiceConnection
from heliostat.client.environment import target_of
from heliostat.client.hub_pages import all_clusters, all_models
from heliostat.errors import InvalidInputError
from heliostat.rpc.auth import Security, clean_token
from heliostat.rpc.hub_connection import (
    DEFAULT_HUB_ADDRESS,
    HubConnection,
    is_plaintext_by_variable,
)


class AsyncHubClient:
    """By default the address is in HELIOSTAT_HUB, else that of `heliostat hub` on this machine.

    `token`, `ca` (a PEM file) and `plaintext` default to the HELIOSTAT_HUB_ variables that the
    command line reads. `timeout_s` is the deadline of each attempt at a call.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        ca: str | os.PathLike[str] | None = None,
        plaintext: bool | None = None,
        timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> None:
        check_timeout(timeout_s)
        if address is None:
            address = os.environ.get("HELIOSTAT_HUB") or DEFAULT_HUB_ADDRESS
        target = target_of(address)
        security = _security_of(target, token, ca, plaintext)
        self._hub = ServiceConnection("the hub", target, security, timeout_s)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._hub.close()

    async def clusters(
        self, *, namespace: str = "", cluster: str = "", include_ended: bool = False
    ) -> hub_pb2.ListHubClustersResponse:
        """All pages in one: the unhealthy, the stuck and the silent first, then by cost."""
        with sendable_arguments():
            request = hub_pb2.ListHubClustersRequest(
                namespace=namespace, cluster=cluster, include_ended=include_ended
            )
        method = HubServiceStub(self._hub.channel).ListHubClusters
        return await all_clusters(functools.partial(self._hub.call, method), request)

    async def cluster(self, cluster: str, *, namespace: str = "") -> hub_pb2.GetHubClusterResponse:
        """The last report of the match that reported last. With none, it raises `NotFoundError`."""
        with sendable_arguments():
            request = hub_pb2.GetHubClusterRequest(namespace=namespace, cluster=cluster)
        return await self._hub.call(HubServiceStub(self._hub.channel).GetHubCluster, request)

    async def cost(
        self,
        *,
        namespace: str = "",
        cluster: str = "",
        start: datetime | None = None,
        end: datetime | None = None,
        node_type: str = "",
        by: str = "",
        share_idle: bool = False,
    ) -> cost_pb2.GetCostResponse:
        """As `Client.cost`, over the clusters. `by` may also be `namespace`."""
        return await telemetry.cost(
            self._hub,
            start,
            end,
            by,
            node_type=node_type,
            share_idle=share_idle,
            namespace=namespace,
            cluster=cluster,
        )

    async def budgets(self) -> hub_pb2.ListBudgetsResponse:
        """Each team's budget for this UTC month, what it has spent, and the forecast."""
        method = HubServiceStub(self._hub.channel).ListBudgets
        return await self._hub.call(method, hub_pb2.ListBudgetsRequest())

    async def events(
        self,
        *,
        namespace: str = "",
        cluster: str = "",
        kind: telemetry_pb2.EventKind.ValueType = telemetry_pb2.EVENT_KIND_UNSPECIFIED,
        decision_id: str = "",
        node_type: str = "",
        instance_id: str = "",
        start: datetime | None = None,
        end: datetime | None = None,
        limit: int | None = None,
    ) -> list[telemetry_pb2.Event]:
        """As `Client.events`. Each event names its cluster."""
        return await telemetry.events(
            self._hub,
            start,
            end,
            limit,
            kind=kind,
            decision_id=decision_id,
            node_type=node_type,
            instance_id=instance_id,
            namespace=namespace,
            cluster=cluster,
        )

    async def savings(
        self, *, namespace: str = "", cluster: str = "", include_ended: bool = False
    ) -> hub_pb2.ListHubSavingsResponse:
        """What the clusters could change to lower the bill, largest first."""
        with sendable_arguments():
            request = hub_pb2.ListHubSavingsRequest(
                namespace=namespace, cluster=cluster, include_ended=include_ended
            )
        return await self._hub.call(HubServiceStub(self._hub.channel).ListHubSavings, request)

    async def models(
        self, *, namespace: str = "", cluster: str = "", include_ended: bool = False
    ) -> list[hub_pb2.HubModel]:
        """The clusters' LLM deployments, from all pages."""
        with sendable_arguments():
            request = hub_pb2.ListHubModelsRequest(
                namespace=namespace, cluster=cluster, include_ended=include_ended
            )
        method = HubServiceStub(self._hub.channel).ListHubModels
        return await all_models(functools.partial(self._hub.call, method), request)


class HubClient(Blocking[AsyncHubClient]):
    """`AsyncHubClient` with methods that block. Threads may share one."""

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        ca: str | os.PathLike[str] | None = None,
        plaintext: bool | None = None,
        timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> None:
        client = AsyncHubClient(
            address, token=token, ca=ca, plaintext=plaintext, timeout_s=timeout_s
        )
        super().__init__(client, client.close)

    clusters = blocking(AsyncHubClient.clusters)
    cluster = blocking(AsyncHubClient.cluster)
    cost = blocking(AsyncHubClient.cost)
    budgets = blocking(AsyncHubClient.budgets)
    events = blocking(AsyncHubClient.events)
    savings = blocking(AsyncHubClient.savings)
    models = blocking(AsyncHubClient.models)


def _security_of(
    target: str, token: str | None, ca: str | os.PathLike[str] | None, plaintext: bool | None
) -> Security:
    """What is None comes from the hub's variables.

    HELIOSTAT_TOKEN is not among them: in a cluster it controls that cluster.
    """
    if plaintext and ca is not None:
        raise InvalidInputError("ca is for TLS, which plaintext=True turns off; give one of them")
    if plaintext is None:
        plaintext = ca is None and is_plaintext_by_variable()
    files = (
        os.environ.get("HELIOSTAT_HUB_TOKEN_FILE"),
        ca or os.environ.get("HELIOSTAT_HUB_CA_FILE"),
    )
    token_file, ca_file = (Path(each) if each else None for each in files)
    hub = HubConnection(target, token_file, ca_file, plaintext)
    token = hub.token() if token is None else clean_token(token, "the argument")
    return Security(token, hub.tls(), is_default=token is None)
