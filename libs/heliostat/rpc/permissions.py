"""Which callers may make which calls."""

import hmac
from collections.abc import Awaitable, Callable

from heliostat.errors import PermissionDeniedError, UnauthenticatedError
from heliostat.rpc.auth import Security

# These show nothing that an open GCS would not let its callers find out.
READS = frozenset(
    {
        "Explain",
        "GetActivity",
        "GetClusterId",
        "GetClusterResourceState",
        "GetClusterStatus",
        "GetCost",
        "GetCostSeries",
        "GetFleet",
        "GetLoadSummary",
        "GetPlan",
        "GetRayLaunches",
        "GetScalingHistory",
        "GetShadowComparison",
        "GetShadowReport",
        "GetSnapshot",
        "GetStatus",
        "GetTimeline",
        "GetUsageTags",
        "InternalKVGet",
        "ListDrains",
        "ListEvents",
        "ListHolders",
        "ListInstances",
        "ListJobs",
        "ListNodes",
        "ListNodesWithActors",
        "ListModels",
        "ListSavings",
        "ServerReflectionInfo",
        "WatchFleet",
        "WatchSnapshot",
        "WhatIf",
    }
)
# These always need a token: they are about other clusters, and use the server's cloud credentials.
CLUSTER_READS = frozenset({"GetCluster", "GetOperation", "ListClusters"})
# Any other method counts as a change, so one that is added later starts out guarded.


async def _never() -> bool:
    return False


class Access:
    def __init__(self, security: Security) -> None:
        self._security = security
        self.is_gcs_open: Callable[[], Awaitable[bool]] = _never

    async def check(self, method: str, authorization: str) -> None:
        """Raise unless a caller with this `authorization` header may call the method."""
        security, name = self._security, method.rpartition("/")[2]
        if security.token is None or carries(authorization, security.token):
            return
        if carries(authorization, security.read_token):
            if name in READS or name in CLUSTER_READS:
                return
            raise PermissionDeniedError("this token is read-only, and the call needs the full one")
        if name in READS and security.is_default and await self.is_gcs_open():
            return
        hint = "; the server's user gets it with `heliostat token`" if security.is_default else ""
        raise UnauthenticatedError(
            "the token is missing or wrong: send the header `authorization: Bearer TOKEN`, "
            f"or set HELIOSTAT_TOKEN{hint}"
        )


def carries(authorization: str, token: str | None) -> bool:
    offered = authorization.encode(errors="replace")
    return token is not None and hmac.compare_digest(offered, f"Bearer {token}".encode())
