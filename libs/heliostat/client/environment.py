"""Where a client connects and with what, from the variables that the command line reads."""

import contextlib
import os
from pathlib import Path
from typing import Literal, NamedTuple

from heliostat.errors import InvalidInputError
from heliostat.rpc.address import DEFAULT_ADDRESS, Address
from heliostat.rpc.auth import Security, Tls, clean_token, read_token


class TlsFiles(NamedTuple):
    """PEM files for mutual TLS: our certificate, its key, and the CA that signed the server's."""

    cert: str | os.PathLike[str]
    key: str | os.PathLike[str]
    ca: str | os.PathLike[str]


def target_of(address: str | None, variable: str = "HELIOSTAT_ADDRESS") -> str:
    """An address that is refused is not quoted, since a URL may hold a password."""
    given = os.environ.get(variable, DEFAULT_ADDRESS) if address is None else address
    if "@" not in given:
        with contextlib.suppress(InvalidInputError):
            return str(Address.parse(given))
    raise InvalidInputError("the address must be HOST:PORT, with no scheme, user or password")


def security_of(token: str | None, tls: TlsFiles | Literal[False] | None = None) -> Security:
    """What is None comes from the variables. With neither token nor TLS, the default token."""
    if token is not None:
        token = clean_token(token, "the argument")
    elif path := os.environ.get("HELIOSTAT_TOKEN_FILE"):
        token = read_token(Path(path))
    elif text := os.environ.get("HELIOSTAT_TOKEN"):
        token = clean_token(text, "HELIOSTAT_TOKEN")
    files = _tls_variables() if tls is None else tls
    if files:
        return Security(token, Tls.load(*map(Path, files)))
    return Security(token, is_default=token is None)


def _tls_variables() -> TlsFiles | None:
    names = [f"HELIOSTAT_TLS_{part}" for part in ("CERT", "KEY", "CA")]
    paths = [os.environ[name] for name in names if os.environ.get(name)]
    if 0 < len(paths) < len(names):
        raise InvalidInputError(f"mutual TLS needs all of {', '.join(names)}")
    return TlsFiles(*paths) if paths else None
