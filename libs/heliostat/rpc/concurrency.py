"""How much of a server its callers may hold at once. Each kind of call has a share of its own."""

import asyncio
import contextlib
from collections.abc import Iterator

from heliostat.errors import LimitExceededError

MAX_WATCHERS = 64
MAX_SERVICE_WATCHERS = 64
MAX_HEALTH_WATCHERS = 64
MAX_HEALTH_REQUESTS = 256
MAX_UNREAD_BYTES = 64 * 2**20
# A smaller update is always sent. The services' own are, since they carry only a version.
SMALL_UPDATE_BYTES = 64 * 2**10
MAX_WHAT_IFS = 4
MAX_CLUSTER_CHANGES = 16
MAX_QUERIES = 32

# It shares out room, and grants no access.
SERVICE_HEADER = "heliostat-service"


class Quota:
    def __init__(self, most: int, what: str) -> None:
        self._most = most
        self._what = what
        self._held = 0

    @contextlib.contextmanager
    def holding(self, amount: int = 1) -> Iterator[None]:
        """A sole holder may take any amount, so that nothing is too large ever to be served."""
        if amount and self._held and self._held + amount > self._most:
            raise LimitExceededError(
                f"the server is at its limit of {self._most:,} {self._what}; try again later"
            )
        self._held += amount
        try:
            yield
        finally:
            self._held -= amount


class Quotas:
    def __init__(self) -> None:
        self.watchers = Quota(MAX_WATCHERS, "watchers")
        self.service_watchers = Quota(MAX_SERVICE_WATCHERS, "watches by Heliostat's services")
        self.health_watchers = Quota(MAX_HEALTH_WATCHERS, "watchers of its health")
        self.health_requests = Quota(MAX_HEALTH_REQUESTS, "health checks at once")
        self.health_reads = asyncio.Semaphore(2)
        """The others wait with their requests unread, so that large ones cannot add up."""
        self.unread = Quota(MAX_UNREAD_BYTES, "bytes that watchers have yet to read")
        changes = Quota(MAX_CLUSTER_CHANGES, "calls at once that create or update a cluster")
        queries = Quota(MAX_QUERIES, "queries at once")
        self.by_method = {
            "WhatIf": Quota(MAX_WHAT_IFS, "WhatIf calls at once"),
            **dict.fromkeys(("CreateCluster", "UpdateCluster"), changes),
            **dict.fromkeys(("GetCost", "ListEvents", "ListModels", "ListClusters"), queries),
            **dict.fromkeys(("ListNodes", "ListJobs", "GetTimeline", "GetCostSeries"), queries),
        }
