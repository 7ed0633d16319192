"""Whether a command asks a hub or the cluster's own Heliostat.

`--hub`, `--all-clusters`, `--cluster`, `--namespace`, `--ended` and `--by namespace` always ask the
hub. With HELIOSTAT_HUB, so do the reports on the past, such as `cost`, except in a cluster's pod,
where that variable says where to report. The choice never depends on what is running.
"""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from grpc_health.v1 import health_pb2, health_pb2_grpc

from heliostat.api.hub.v1 import hub_pb2
from heliostat.errors import (
    HeliostatError,
    InvalidInputError,
    PermissionDeniedError,
    UnauthenticatedError,
    UnavailableError,
    UnsupportedError,
)
from heliostat.rpc import local_hub_ca
from heliostat.rpc.address import address_of
from heliostat.rpc.auth import Security
from heliostat.rpc.channel import Peer
from heliostat.rpc.connection_problems import Mismatch
from heliostat.rpc.hub_connection import DEFAULT_HUB_ADDRESS, HubConnection
from heliostat_cli.discovery import is_in_a_clusters_pod
from heliostat_cli.hub_options import HUB_VARIABLE
from heliostat_cli.options import ClientOptions
from heliostat_cli.query_options import QueryOptions, Scope, ServerOptions, not_for_a_hub

AnswerT = TypeVar("AnswerT")

_HUB_SERVICE = hub_pb2.DESCRIPTOR.services_by_name["HubService"].full_name
_HOW_TO_ASK = "with --all-clusters, `status`, `why`, `cost` and `savings` ask the hub instead"
_HOW_TO_NAME = f"give --hub HOST:PORT or set {HUB_VARIABLE}"


@dataclass(frozen=True)
class Hub:
    connection: HubConnection
    scope: Scope
    is_guess: bool = False
    """Nothing named a hub, so this is the default address."""

    @property
    def address(self) -> str:
        return self.connection.address

    def ask(self, query: Callable[[Peer], Awaitable[AnswerT]]) -> AnswerT:
        async def connected() -> AnswerT:
            async with self.connection.peer() as peer:
                return await query(peer)

        try:
            return asyncio.run(connected())
        except UnavailableError as error:
            if self.is_guess:
                raise UnavailableError(f"{error}; for another hub, {_HOW_TO_NAME}") from None
            raise


def chosen_hub(
    client: QueryOptions, flag: str = "", service: str = "autoscaler", *, is_live: bool = False
) -> Hub | None:
    """None for the cluster's own `service`. `flag` is one of the command's that needs a hub.

    HELIOSTAT_HUB alone never answers a question that `is_live`, or a dead Heliostat would pass a
    health check.
    """
    scope = client.scope()
    flag = flag or "--all-clusters" * client.all_clusters
    flag = flag or "--cluster" * bool(scope.cluster) or "--namespace" * bool(scope.namespace)
    if named := named_hub(client, is_needed=bool(flag), is_default=not is_live):
        return Hub(named, scope)
    if client.address is not None:
        return _at_address(client, client.address, flag, service)
    if flag:
        return Hub(_connection(client, DEFAULT_HUB_ADDRESS, ""), scope, is_guess=True)
    return None


def named_hub(
    client: ServerOptions, *, is_needed: bool = False, is_default: bool
) -> HubConnection | None:
    """That of `--hub`. HELIOSTAT_HUB counts if a hub `is_needed`, or `is_default` for a command."""
    has_address_flag = _is_typed(client.address, "HELIOSTAT_ADDRESS")
    variable = os.environ.get(HUB_VARIABLE)
    if client.hub is not None:
        if has_address_flag:
            raise InvalidInputError("--hub and --address both name the server; give one of them")
        return _connection(client, client.hub, "--hub")
    is_default = is_default and client.address is None and not is_in_a_clusters_pod()
    if variable and not has_address_flag and (is_needed or is_default):
        return _connection(client, variable, HUB_VARIABLE)
    return None


def possible_hub(client: ServerOptions) -> HubConnection | None:
    """Where a hub may be that nothing named as one: at `--address`, or else on this machine."""
    if client.address is not None:
        return _connection(client, client.address, "--address")
    return None if is_in_a_clusters_pod() else _connection(client, DEFAULT_HUB_ADDRESS, "")


@contextlib.contextmanager
def refusing_a_hub(client: ClientOptions) -> Iterator[None]:
    """Around a call that only a cluster's own Heliostat answers, to say why a hub does not."""
    try:
        yield
    except UnavailableError as error:
        if client.address is not None and _is_local_hub(client.address, error):
            raise UnsupportedError(not_for_a_hub(f"{client.address} is a hub")) from None
        if client.address is None and not is_in_a_clusters_pod() and _knows_a_hub():
            raise UnavailableError(f"{error}; {_HOW_TO_ASK}") from None
        raise
    except (UnsupportedError, PermissionDeniedError, UnauthenticatedError, InvalidInputError):
        is_hub = False
        with contextlib.suppress(HeliostatError):
            is_hub = client.address is not None and _is_hub(client, client.address, "the server")
        if is_hub:
            raise UnsupportedError(not_for_a_hub(f"{client.address} is a hub")) from None
        raise


def _knows_a_hub() -> bool:
    local = address_of(DEFAULT_HUB_ADDRESS, "")
    return bool(os.environ.get(HUB_VARIABLE) or local_hub_ca.find(local))


def _at_address(client: QueryOptions, address: str, flag: str, service: str) -> Hub | None:
    """As for any server, the connection has TLS only if the flags of `--address` ask for it."""
    try:
        is_hub = _is_hub(client, address, "the hub" if flag else f"the {service} service")
    except UnavailableError as error:
        if not (flag or _is_local_hub(address, error)):
            raise
        # A hub has TLS by default, and its CA may be found without --tls-ca.
        return Hub(_connection(client, address, "--address"), client.scope())
    if is_hub:
        usual = _connection(client, address, "--address")
        as_probed = replace(usual, ca_file=client.tls_ca, plaintext=client.tls_ca is None)
        return Hub(as_probed, client.scope())
    if flag:
        raise UnsupportedError(f"{flag} asks a hub, and {address} is not one; {_HOW_TO_NAME}")
    return None


def _is_local_hub(address: str, error: UnavailableError) -> bool:
    """Whether a call without TLS failed since it reached a hub of this user on this machine."""
    wants_tls = Mismatch.WANTS_TLS.value in str(error)
    return wants_tls and bool(local_hub_ca.find(address_of(address, "--address")))


def _is_hub(client: ClientOptions, address: str, name: str) -> bool:
    """The health service knows which services a server has, and needs no token."""

    async def check() -> None:
        target = str(address_of(address, "--address"))
        async with Peer(name, target, Security(tls=client.security().tls)) as peer:
            request = health_pb2.HealthCheckRequest(service=_HUB_SERVICE)
            method = health_pb2_grpc.HealthStub(peer.channel).Check  # type: ignore[attr-defined]
            await peer.call_idempotent(method, request)

    try:
        asyncio.run(check())
    except (UnavailableError, InvalidInputError):
        raise
    except HeliostatError:
        return False
    return True


def _connection(client: ServerOptions, address: str, source: str) -> HubConnection:
    """HELIOSTAT_TOKEN may control a cluster, so a hub elsewhere gets it only if a flag names it."""
    target = address_of(address, source)
    # A flag wins over a variable, and among flags the hub's own does.
    has_hub_token = _is_typed(client.hub_token_file, "HELIOSTAT_HUB_TOKEN_FILE")
    if _is_typed(client.token_file, "HELIOSTAT_TOKEN_FILE") and not has_hub_token:
        client = replace(client, hub_token_file=client.token_file)
    has_hub_tls = _is_typed(client.hub_ca, "HELIOSTAT_HUB_CA_FILE") or client.hub_plaintext
    if _is_typed(client.tls_ca, "HELIOSTAT_TLS_CA") and not has_hub_tls:
        client = replace(client, hub_ca=client.tls_ca)
    is_named = source == "--address" or (source == "--hub" and not is_in_a_clusters_pod())
    is_ours = is_named or target.is_loopback
    return client.hub_connection(str(target), client if is_ours else None)


def _is_typed(value: object, variable: str) -> bool:
    """Whether a flag gave the value, and not the variable that stands in for the flag."""
    inherited = os.environ.get(variable)
    return value is not None and (not inherited or str(value) != os.path.normpath(inherited))
