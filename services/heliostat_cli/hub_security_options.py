"""The flags of `heliostat hub` that say who may call it, and with which certificate it serves."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from heliostat.errors import InvalidInputError
from heliostat_cli.options import ReadTokenFile, TlsKey, TokenFile, given_token

if TYPE_CHECKING:
    from heliostat_server.hub_server import HubSecurity


@dataclass(frozen=True)
class HubSecurityOptions:
    token_file: TokenFile = None
    read_token_file: ReadTokenFile = None
    readers: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            envvar="HELIOSTAT_READERS",
            help="Named tokens that may each read some namespaces. Read again when it changes.",
        ),
    ] = None
    kubernetes_auth: Annotated[
        bool | None,
        typer.Option(
            "--kubernetes-auth/--no-kubernetes-auth",
            envvar="HELIOSTAT_KUBERNETES_AUTH",
            help="Let a service account report for its own namespace. On in a pod.",
        ),
    ] = None
    tls_cert: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            envvar="HELIOSTAT_TLS_CERT",
            help="The hub's certificate. By default the hub makes one, and a CA, in --state-dir.",
        ),
    ] = None
    tls_key: TlsKey = None
    tls_host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            envvar="HELIOSTAT_TLS_HOST",
            help="Another name or IP for the certificate that the hub makes. It can be repeated.",
        ),
    ] = None
    plaintext: Annotated[
        bool,
        typer.Option(
            "--plaintext",
            envvar="HELIOSTAT_PLAINTEXT",
            help="Serve without TLS, as behind a service mesh. Tokens then travel unencrypted.",
        ),
    ] = False

    def hub_security(self) -> "HubSecurity":
        """Makes the default token if none is given. Call it once logging is set up."""
        import structlog

        from heliostat.kubernetes import service_account
        from heliostat.rpc.auth import Security, Tls
        from heliostat_cli.server_tokens import with_server_tokens
        from heliostat_server.hub_server import HubSecurity

        self._check_tls_flags()
        tls = Tls.load(self.tls_cert, self.tls_key, None) if self.tls_cert else None
        token = given_token(self.token_file, "HELIOSTAT_TOKEN", to_serve=True)
        security, token_from = with_server_tokens(
            Security(token, tls, is_default=token is None), self.token_file, self.read_token_file
        )
        structlog.get_logger().info("hub_token", token_from=token_from)
        chosen = self.kubernetes_auth
        return HubSecurity(
            security,
            plaintext=self.plaintext,
            tls_hosts=self.tls_host or (),
            readers_file=self.readers,
            kubernetes_auth=service_account.is_mounted() if chosen is None else chosen,
        )

    def _check_tls_flags(self) -> None:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise InvalidInputError("give both --tls-cert and --tls-key, or neither")
        if self.plaintext and (self.tls_cert or self.tls_host):
            raise InvalidInputError("--plaintext cannot go with --tls-cert or --tls-host")
        if self.tls_cert and self.tls_host:
            raise InvalidInputError(
                "--tls-host is for the certificate that the hub makes, so it cannot go with "
                "--tls-cert"
            )
