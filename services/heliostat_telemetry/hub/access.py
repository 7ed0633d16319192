"""Which callers may make which calls to a hub."""

from collections.abc import Callable

from heliostat.errors import HeliostatError, PermissionDeniedError, UnauthenticatedError
from heliostat.kubernetes.service_account import ServiceAccountToken
from heliostat.rpc.auth import Security
from heliostat.rpc.permissions import Access, carries
from heliostat_telemetry.hub.grant import Grant, current_grant
from heliostat_telemetry.hub.readers import Readers
from heliostat_telemetry.hub.service_accounts import ServiceAccounts

_HUB = "/heliostat.api.hub.v1.HubService"
REPORT = f"{_HUB}/Report"
# Each of these narrows its answer to `current_grant`, or shows nothing of any cluster.
READS = frozenset(
    {
        f"{_HUB}/ExplainOnHub",
        f"{_HUB}/GetHubCluster",
        f"{_HUB}/ListBudgets",
        f"{_HUB}/ListHubClusters",
        f"{_HUB}/ListHubJobs",
        f"{_HUB}/ListHubModels",
        f"{_HUB}/ListHubNodes",
        f"{_HUB}/ListHubSavings",
        "/heliostat.api.telemetry.v1.CostService/GetCost",
        "/heliostat.api.telemetry.v1.CostService/GetCostSeries",
        "/heliostat.api.telemetry.v1.TelemetryService/GetTimeline",
        "/heliostat.api.telemetry.v1.TelemetryService/ListEvents",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    }
)
# Any other method needs the full token, so one that is added later starts out guarded.

_FULL = Grant("the full token", reads=None, writes=None)
_READ_ONLY = Grant("the read-only token", reads=None)


class HubAccess(Access):
    """Sets `current_grant` for the call, which runs in the task that checked it."""

    def __init__(
        self,
        security: Security,
        readers: Readers | None = None,
        service_accounts: ServiceAccounts | None = None,
    ) -> None:
        super().__init__(security)
        self._readers = readers
        self._service_accounts = service_accounts
        self.on_refused_report: Callable[[], None] = lambda: None

    async def check(self, method: str, authorization: str) -> None:
        try:
            await self._check(method, authorization)
        except HeliostatError:
            if method == REPORT:
                self.on_refused_report()
            raise

    async def _check(self, method: str, authorization: str) -> None:
        grant = await self._grant_for(authorization)
        if grant.writes and method != REPORT:
            raise PermissionDeniedError(
                f"{grant.caller} may only report; a service account's token reads nothing"
            )
        if grant.writes == frozenset() and method not in READS:
            raise PermissionDeniedError(f"{grant.caller} may only read, and may not make this call")
        current_grant.set(grant)

    def warnings(self) -> list[str]:
        parts = (self._readers, self._service_accounts)
        return [each.problem for each in parts if each and each.problem]

    async def _grant_for(self, authorization: str) -> Grant:
        if carries(authorization, self._security.token):
            return _FULL
        if carries(authorization, self._security.read_token):
            return _READ_ONLY
        scheme, _, token = authorization.partition(" ")
        if scheme == "Bearer":
            if self._readers and (grant := self._readers.grant_for(token)):
                return grant
            if claimed := ServiceAccountToken.parse(token):
                if self._service_accounts is None:
                    raise UnauthenticatedError(
                        "this hub takes no service account tokens; start it with --kubernetes-auth"
                    )
                return await self._service_accounts.grant_for(token, claimed)
        is_default = self._security.is_default
        hint = "; the hub's user gets it with `heliostat token`" if is_default else ""
        raise UnauthenticatedError(
            f"the token is {'wrong' if authorization else 'missing'}: set HELIOSTAT_HUB_TOKEN or "
            f"--hub-token-file, or send the header `authorization: Bearer TOKEN`{hint}"
        )
