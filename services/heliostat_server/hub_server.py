"""The hub's gRPC server: its TLS, who may call it, and limits that suit thousands of senders."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import structlog

from heliostat.errors import InvalidInputError
from heliostat.rpc import local_hub_ca
from heliostat.rpc.address import Address
from heliostat.rpc.auth import Security
from heliostat.rpc.server import Server, Service
from heliostat_telemetry.hub.access import HubAccess
from heliostat_telemetry.hub.own_certificate import OwnCertificate, host_names
from heliostat_telemetry.hub.readers import Readers
from heliostat_telemetry.hub.report_checks import MAX_REPORT_BYTES
from heliostat_telemetry.hub.service_accounts import ServiceAccounts

log = structlog.get_logger()

MAX_HUB_CONNECTIONS = 10_000
# The time between a cluster's reports is added to it, so that each keeps its connection.
HUB_IDLE_TIMEOUT_S = 300


@dataclass(frozen=True, slots=True)
class HubSecurity:
    security: Security
    """The full and read-only tokens. Without `tls`, the hub makes its own certificate."""
    plaintext: bool = False
    tls_hosts: Sequence[str] = ()
    """More names for that certificate."""
    readers_file: Path | None = None
    kubernetes_auth: bool = False


class HubServer(Server):
    def __init__(
        self,
        listen: Address,
        settings: HubSecurity,
        state_dir: Path,
        *,
        health_listen: Address | None = None,
        report_interval_s: float = 0.0,
    ) -> None:
        security = settings.security
        if not listen.is_loopback and (security.is_default or not security.token):
            raise InvalidInputError(
                f"listening on {listen} needs a token (HELIOSTAT_TOKEN or --token-file); "
                "the default token is for loopback only"
            )
        self._readers = self._certificate = None
        if settings.readers_file:
            own_tokens = [each for each in (security.token, security.read_token) if each]
            self._readers = Readers(settings.readers_file, own_tokens)
        if security.tls is None and not settings.plaintext:
            hosts = host_names(listen.host, settings.tls_hosts)
            self._certificate = OwnCertificate(state_dir / "tls", hosts)
            security = replace(security, tls=self._certificate.tls)
        self.ca_file = self._certificate.ca_file if self._certificate else None
        accounts = None
        if settings.kubernetes_auth:
            accounts = _service_accounts(state_dir, report_interval_s)
        self.hub_access = HubAccess(security, self._readers, accounts)
        super().__init__(
            listen,
            security,
            health_listen=health_listen,
            access=self.hub_access,
            max_connections=MAX_HUB_CONNECTIONS,
            max_request_bytes=MAX_REPORT_BYTES,
            idle_timeout_s=HUB_IDLE_TIMEOUT_S + round(report_interval_s),
        )
        if accounts:
            self._cleanup.push_async_callback(accounts.close)
        self._publish_ca()
        log.info(
            "hub_security",
            tls=security.tls is not None,
            ca_file=self.ca_file and str(self.ca_file),
            kubernetes_auth=settings.kubernetes_auth,
        )

    def warnings(self) -> list[str]:
        problem = self._certificate and self._certificate.problem
        return [*self.hub_access.warnings(), *([problem] if problem else [])]

    async def serve(self, services: Sequence[Service], stop: asyncio.Event) -> None:
        own = [_Background(each.run) for each in (self._readers, self._certificate) if each]
        await super().serve([*own, *services], stop)

    def _publish_ca(self) -> None:
        if self.ca_file is None:
            local_hub_ca.withdraw(self.address.port)
            return
        try:
            local_hub_ca.publish(self.address.port, self.ca_file.read_bytes())
        except OSError as error:
            detail = f"clients on this machine need --hub-ca {self.ca_file}"
            log.warning("cannot_publish_ca", cause=str(error), detail=detail)


@dataclass(frozen=True)
class _Background(Service):
    work: Callable[[], Awaitable[None]]

    async def run(self) -> None:
        await self.work()


def _service_accounts(state_dir: Path, report_interval_s: float) -> ServiceAccounts:
    from heliostat.kubernetes.client import connect
    from heliostat_telemetry.hub.token_review import TokenReviewer

    try:
        client = connect()
    except InvalidInputError as error:
        raise InvalidInputError(f"--kubernetes-auth: {error}") from error
    return ServiceAccounts(TokenReviewer(client), state_dir, report_interval_s)
