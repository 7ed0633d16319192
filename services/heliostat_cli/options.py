"""The options that several commands share."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from heliostat.errors import InvalidInputError
from heliostat.rpc.address import DEFAULT_ADDRESS
from heliostat_cli.discovery import refuse_in_idle_sidecar

if TYPE_CHECKING:
    from heliostat.rpc.auth import Security


class Output(StrEnum):
    TEXT = "text"
    JSON = "json"


OutputOption = Annotated[Output, typer.Option("--output", "-o", help="The form of the report.")]
ServerAddress = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="HOST:PORT",
        envvar="HELIOSTAT_ADDRESS",
        help="Where `heliostat run`, or the service that is asked, listens. In Heliostat's own "
        f"pods it is known.  [default: {DEFAULT_ADDRESS}]",
    ),
]
ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config",
        "--autoscaling-config",
        metavar="FILE",
        help="A Ray cluster-launcher file, read again when it changes, or a RayCluster's manifest.",
    ),
]
PolicyFile = Annotated[
    Path | None,
    typer.Option("--policy", metavar="FILE", help="A policy, in place of the config's own."),
]
ClusterName = Annotated[
    str | None,
    typer.Option(
        "--name",
        metavar="[NAMESPACE/][KIND/]NAME",
        help="The cluster to read, if the manifest holds several.",
    ),
]
TokenFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        envvar="HELIOSTAT_TOKEN_FILE",
        help="Holds the token; HELIOSTAT_TOKEN can give it directly. By default a server makes "
        "one, which the same user's clients find.",
    ),
]
ReadTokenFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        envvar="HELIOSTAT_READ_TOKEN_FILE",
        help="Holds a token that may only read. HELIOSTAT_READ_TOKEN can give it directly.",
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
        metavar="FILE",
        envvar="HELIOSTAT_TLS_CA",
        help="The CA that signs the other side's certificate. A hub's client needs only this.",
    ),
]


def read_argument(path: Path, max_bytes: int | None = None) -> tuple[str, str]:
    """The text of a file, or for `-` that of standard input, and its name for messages."""
    from heliostat.config.parsing.document import MAX_CONFIG_BYTES, read_text
    from heliostat.files import check_size, text_of

    max_bytes = max_bytes or MAX_CONFIG_BYTES
    if str(path) != "-":
        return read_text(path, max_bytes), str(path)
    raw, source = sys.stdin.buffer.read(max_bytes + 1), "standard input"
    check_size(len(raw), source, max_bytes)
    return text_of(raw, source), source


def given_token(file: Path | None, variable: str, *, to_serve: bool = False) -> str | None:
    """To a client, an empty variable is none. To a server it is a secret that failed to arrive."""
    from heliostat.rpc.auth import clean_token, read_token

    if file is not None:
        return read_token(file)
    if (text := os.environ.get(variable)) or (to_serve and text is not None):
        return clean_token(text, variable)
    return None


@dataclass(frozen=True)
class SecurityOptions:
    token_file: TokenFile = None
    tls_cert: TlsCert = None
    tls_key: TlsKey = None
    tls_ca: TlsCa = None

    def security(self, *, to_serve: bool = False) -> "Security":
        from heliostat.rpc.auth import Security, Tls

        token = given_token(self.token_file, "HELIOSTAT_TOKEN", to_serve=to_serve)
        if self.tls_cert and self.tls_key and self.tls_ca:
            return Security(token, Tls.load(self.tls_cert, self.tls_key, self.tls_ca))
        if self.tls_cert or self.tls_key or (self.tls_ca and to_serve):
            raise InvalidInputError("mutual TLS needs all of --tls-cert, --tls-key and --tls-ca")
        tls = Tls.load(None, None, self.tls_ca) if self.tls_ca else None
        return Security(token, tls, is_default=token is None)


@dataclass(frozen=True)
class ClientOptions(SecurityOptions):
    address: ServerAddress = None

    def __post_init__(self) -> None:
        if self.address is None:
            refuse_in_idle_sidecar()


def gathered(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each field of the dataclass that is its first parameter."""
    group, *own = inspect.signature(command).parameters.values()
    shared = inspect.signature(group.annotation).parameters
    parameters = [*own, *shared.values()]

    @functools.wraps(command)
    def gathering(**given: Any) -> None:
        command(group.annotation(**{name: given.pop(name) for name in shared}), **given)

    gathering.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gathering.__annotations__ = {each.name: each.annotation for each in parameters}
    return gathering
