"""The flags that say how to reach a hub. Servers and the commands that ask a hub share them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from heliostat_cli.options import SecurityOptions

if TYPE_CHECKING:
    from heliostat.rpc.hub_connection import HubConnection

HUB_VARIABLE = "HELIOSTAT_HUB"


@dataclass(frozen=True)
class HubOptions:
    """Each command declares `--hub` itself, since it means something else to a server.

    The files are not checked here, since an unreadable one must not keep a server from starting.
    """

    hub_token_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            readable=False,
            envvar="HELIOSTAT_HUB_TOKEN_FILE",
            help="Holds the hub's token. HELIOSTAT_HUB_TOKEN can give it directly.",
        ),
    ] = None
    hub_ca: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            readable=False,
            envvar="HELIOSTAT_HUB_CA_FILE",
            help="The CA of the hub's certificate. HELIOSTAT_HUB_CA can give its PEM directly.",
        ),
    ] = None
    hub_plaintext: Annotated[
        bool,
        typer.Option(
            "--hub-plaintext",
            help="The hub runs without TLS. HELIOSTAT_HUB_PLAINTEXT=1 says so too.",
        ),
    ] = False

    def hub_connection(
        self, address: str, client: SecurityOptions | None = None
    ) -> "HubConnection":
        """A command that asks a hub passes its own flags as `client`, to fall back on.

        A server never does: its token controls its cluster, and a hub must not learn it.
        """
        from heliostat.rpc.hub_connection import (
            TOKEN_VARIABLE,
            HubConnection,
            is_plaintext_by_variable,
        )

        plaintext = self.hub_plaintext or is_plaintext_by_variable()
        token_file, variable, ca_file = self.hub_token_file, TOKEN_VARIABLE, self.hub_ca
        if client and not (token_file or os.environ.get(variable)):
            token_file, variable = client.token_file, "HELIOSTAT_TOKEN"
        # With a certificate beside it, the CA is that of a cluster's own services.
        if client and not (ca_file or client.tls_cert or plaintext):
            ca_file = client.tls_ca
        return HubConnection(address, token_file, ca_file, plaintext, variable)
