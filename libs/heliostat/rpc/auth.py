"""Tokens and TLS, the same for a server and for its clients."""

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
    """Our key pair, and the CA that signs the other side's certificate.

    Mutual TLS has both. A server without a CA asks its clients for no certificate. A client
    without one trusts the system's roots.
    """

    certificate: bytes | None = None
    key: bytes | None = field(default=None, repr=False)
    ca: bytes | None = None
    files: tuple[Path | None, Path | None, Path | None] | None = None

    @classmethod
    def load(cls, certificate: Path | None, key: Path | None, ca: Path | None) -> Self:
        loaded = cls(
            _read_pem(certificate, "TLS certificate"),
            _read_pem(key, "TLS key"),
            _read_pem(ca, "TLS CA certificate"),
            (certificate, key, ca),
        )
        # gRPC would report a bad file only as a failure to bind or to connect.
        if certificate is not None:
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, "")
            except ssl.SSLError as error:
                raise InvalidInputError(
                    f"{certificate} and {key} are not a PEM certificate and its unencrypted key"
                ) from error
        if loaded.ca is not None:
            check_ca(loaded.ca, str(ca))
        return loaded

    @property
    def is_mutual(self) -> bool:
        return self.certificate is not None and self.ca is not None

    def renewed(self) -> Self:
        """What the files hold now, or these if a renewal has replaced only some of them so far."""
        with contextlib.suppress(InvalidInputError, OSError):
            return self.load(*self.files) if self.files else self
        return self

    def server_credentials(self) -> grpc.ServerCredentials:
        """Each new connection gets the certificate that the files then hold."""
        served = self

        def configuration() -> grpc.ServerCertificateConfiguration:
            pair = served.key, served.certificate
            return grpc.ssl_server_certificate_configuration([pair], served.ca)  # type: ignore[list-item]

        def if_renewed() -> grpc.ServerCertificateConfiguration | None:
            nonlocal served
            before, served = served, served.renewed()
            return None if served == before else configuration()

        return grpc.dynamic_ssl_server_credentials(configuration(), if_renewed, self.is_mutual)  # type: ignore[arg-type]

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.ca or _system_roots(), self.key, self.certificate)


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


def _read_pem(path: Path | None, what: str) -> bytes | None:
    return None if path is None else read_bytes(path, MAX_SECRET_BYTES, what)


def _system_roots() -> bytes | None:
    """gRPC's own list, which applies if there is no such file, lacks a company's CA."""
    path = ssl.get_default_verify_paths().cafile
    with contextlib.suppress(OSError):
        return Path(path).read_bytes() if path else None
    return None


def check_ca(pem: bytes, source: str) -> None:
    try:
        # A bundle may have comments in any encoding between its certificates.
        text = pem.decode("ascii", errors="ignore")
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (ssl.SSLError, ValueError) as error:
        raise InvalidInputError(f"{source} is not a PEM certificate") from error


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
