"""The options that several commands share."""

import os
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from heliostat.errors import InvalidInputError
from heliostat.rpc.address import Address

if TYPE_CHECKING:
    from heliostat.rpc.security import Security

# `run` and `serve autoscaler` share a port, so that clients find either without being told.
DEFAULT_ADDRESS = "127.0.0.1:7460"


class Output(StrEnum):
    TEXT = "text"
    JSON = "json"


OutputOption = Annotated[Output, typer.Option("--output", "-o", help="The form of the report.")]
ServerAddress = Annotated[
    str,
    typer.Option(
        "--address",
        metavar="HOST:PORT",
        envvar="HELIOSTAT_ADDRESS",
        help="Where `heliostat run` or the autoscaler service listens.",
    ),
]
ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config",
        "--autoscaling-config",
        metavar="FILE",
        help="A Ray cluster-launcher file, read again when it changes. Without one, only observe.",
    ),
]
PolicyFile = Annotated[
    Path | None,
    typer.Option("--policy", metavar="FILE", help="A policy, in place of `provider.heliostat`."),
]
TokenFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        envvar="HELIOSTAT_TOKEN_FILE",
        help="Holds the token that every call must carry. HELIOSTAT_TOKEN can give it directly.",
    ),
]
TlsCert = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", envvar="HELIOSTAT_TLS_CERT", help="Our certificate, for mutual TLS."
    ),
]
TlsKey = Annotated[
    Path | None, typer.Option(metavar="FILE", envvar="HELIOSTAT_TLS_KEY", help="Its private key.")
]
TlsCa = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", envvar="HELIOSTAT_TLS_CA", help="The CA that signs the other side's."
    ),
]


def address_of(text: str, flag: str) -> Address:
    try:
        return Address.parse(text)
    except InvalidInputError as error:
        raise InvalidInputError(f"{flag}: {error}") from None


def security_of(
    token_file: Path | None, cert: Path | None, key: Path | None, ca: Path | None
) -> "Security":
    from heliostat.rpc.security import Security, Tls, clean_token, read_token

    token = None
    if token_file is not None:
        token = read_token(token_file)
    elif (given := os.environ.get("HELIOSTAT_TOKEN")) is not None:
        token = clean_token(given, "HELIOSTAT_TOKEN")
    if cert and key and ca:
        return Security(token, Tls.load(cert, key, ca))
    if cert or key or ca:
        raise InvalidInputError("mutual TLS needs all of --tls-cert, --tls-key and --tls-ca")
    return Security(token)
