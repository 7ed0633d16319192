"""Tokens and mutual TLS, the same for a server and for its clients."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import grpc

from heliostat.errors import InvalidInputError
from heliostat.files import read_bytes, text_of

MAX_SECRET_BYTES = 2**20
# gRPC begins to refuse calls whose headers come to 8 KiB.
MAX_TOKEN_CHARS = 7000


@dataclass(frozen=True, slots=True)
class Tls:
    """One key pair, presented both as a server and as a client, and the CA that both must have."""

    certificate: bytes
    key: bytes = field(repr=False)
    ca: bytes

    @classmethod
    def load(cls, certificate: Path, key: Path, ca: Path) -> Self:
        loaded = cls(
            _read_pem(certificate, "TLS certificate"),
            _read_pem(key, "TLS key"),
            _read_pem(ca, "TLS CA certificate"),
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

    def server_credentials(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials(
            [(self.key, self.certificate)], self.ca, require_client_auth=True
        )

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.ca, self.key, self.certificate)


@dataclass(frozen=True, slots=True)
class Security:
    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None

    @property
    def authorization(self) -> str | None:
        """The value of the `authorization` header."""
        return None if self.token is None else f"Bearer {self.token}"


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
