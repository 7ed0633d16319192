"""The flags that say how to reach a hub. Servers and the commands that ask a hub share them."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from heliostat.rpc.hub_connection import HubConnection

HUB_VARIABLE = "HELIOSTAT_HUB"


@dataclass(frozen=True)
class HubOptions:
    """Each command declares `--hub` itself, since it means something else to a server."""

    hub_token_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            envvar="HELIOSTAT_HUB_TOKEN_FILE",
            help="Holds the hub's token. HELIOSTAT_HUB_TOKEN can give it directly.",
        ),
    ] = None
    hub_ca: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            envvar="HELIOSTAT_HUB_CA_FILE",
            help="The CA of the hub's certificate. HELIOSTAT_HUB_CA can give its PEM directly.",
        ),
    ] = None
    hub_plaintext: Annotated[
        bool,
        typer.Option(
            "--hub-plaintext", envvar="HELIOSTAT_HUB_PLAINTEXT", help="The hub runs without TLS."
        ),
    ] = False

    def hub_connection(self, address: str) -> "HubConnection":
        from heliostat.rpc.hub_connection import HubConnection

        return HubConnection(address, self.hub_token_file, self.hub_ca, self.hub_plaintext)
