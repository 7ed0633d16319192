"""Tokens and mutual TLS, the same for a server and for its clients."""

import contextlib
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import grpc

from heliostat.errors import InvalidInputError
from heliostat.files import read_bytes, text_of
from heliostat.rpc.address import Address
from heliostat.rpc.default_token import find_token

MAX_SECRET_BYTES = 2**20
# gRPC begins to refuse calls whose headers come to 8 KiB.
MAX_TOKEN_CHARS = 7000


@dataclass(frozen=True, slots=True)
class Tls:
    """One key pair, presented both as a server and as a client, and the CA that both must have."""

    certificate: bytes
    key: bytes = field(repr=False)
    ca: bytes
    files: tuple[Path, Path, Path]

    @classmethod
    def load(cls, certificate: Path, key: Path, ca: Path) -> Self:
        loaded = cls(
            _read_pem(certificate, "TLS certificate"),
            _read_pem(key, "TLS key"),
            _read_pem(ca, "TLS CA certificate"),
            (certificate, key, ca),
        )
        # gRPC would report a bad file only as a failure to bind or to connect.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(certificate, key, password="")
        except ssl.SSLError as error:
            raise InvalidInputError(
                f"{certificate} and {key} are not a PEM certificate and its unencrypted key"
            ) from error
        try:
            context.load_verify_locations(ca)
        except ssl.SSLError as error:
            raise InvalidInputError(f"{ca} is not a PEM certificate") from error
        return loaded

    def renewed(self) -> Self:
        """What the files hold now, or these if a renewal has replaced only some of them so far."""
        with contextlib.suppress(InvalidInputError, OSError):
            return self.load(*self.files)
        return self

    def server_credentials(self) -> grpc.ServerCredentials:
        """Each new connection gets the certificate that the files then hold."""
        served = self

        def configuration() -> grpc.ServerCertificateConfiguration:
            pair = served.key, served.certificate
            return grpc.ssl_server_certificate_configuration([pair], served.ca)

        def if_renewed() -> grpc.ServerCertificateConfiguration | None:
            nonlocal served
            before, served = served, served.renewed()
            return None if served == before else configuration()

        return grpc.dynamic_ssl_server_credentials(configuration(), if_renewed, True)  # type: ignore[arg-type]

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.ca, self.key, self.certificate)


@dataclass(frozen=True, slots=True)
class Security:
    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None
    read_token: str | None = field(default=None, repr=False)
    """A server lets a caller with this token read, and change nothing."""
    is_default: bool = False
    """No token was given, so the user's default token applies."""

    def authorization(self, address: str) -> str | None:
        """The `authorization` header for a server. The default token stays on this machine."""
        token = self.token
        if self.is_default:
            # A client looks each time, since the server that makes it may start later.
            token = (token or find_token()) if Address.parse(address).is_loopback else None
        return None if token is None else f"Bearer {token}"


def _read_pem(path: Path, what: str) -> bytes:
    return read_bytes(path, MAX_SECRET_BYTES, what)


def clean_token(text: str, source: str) -> str:
    """Strip a token and check that it can travel in a header. The error never quotes it."""
    token = text.strip()
    if not token:
        raise InvalidInputError(f"the token in {source} is empty")
    if not (token.isascii() and token.isprintable()):
        raise InvalidInputError(f"the token in {source} must be one line of printable ASCII")
    if len(token) > MAX_TOKEN_CHARS:
        raise InvalidInputError(
            f"the token in {source} is longer than the limit of {MAX_TOKEN_CHARS:,} characters"
        )
    return token


def read_token(path: Path) -> str:
    return clean_token(
        text_of(read_bytes(path, MAX_SECRET_BYTES, "token file"), str(path)), str(path)
    )
