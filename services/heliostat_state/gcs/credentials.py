"""The GCS's token and TLS files, from the environment variables that Ray itself reads."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from heliostat.errors import InvalidInputError
from heliostat.rpc.auth import Tls, clean_token, read_token

KUBERNETES_TOKEN_PATH = Path("/var/run/secrets/ray.io/serviceaccount/token")

_TLS_VARIABLES = ("RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT")


@dataclass(frozen=True, slots=True)
class TokenSearch:
    token: str | None = field(repr=False)
    account: str
    """Where the token came from, or where we looked. It never quotes the token."""


def find_token() -> TokenSearch:
    """Never fails: the file may appear later, and the GCS may not want a token at all."""
    try:
        if text := os.environ.get("RAY_AUTH_TOKEN"):
            return TokenSearch(clean_token(text, "RAY_AUTH_TOKEN"), "Heliostat sent RAY_AUTH_TOKEN")
        if named := os.environ.get("RAY_AUTH_TOKEN_PATH"):
            token = read_token(Path(named))
            return TokenSearch(token, f"Heliostat sent the one in {named} (RAY_AUTH_TOKEN_PATH)")
        paths = [KUBERNETES_TOKEN_PATH] if _is_on("RAY_ENABLE_K8S_TOKEN_AUTH") else []
        # Unlike `pathlib`, `os.path` does not raise for a user whose home is missing or closed.
        paths.append(Path(os.path.expanduser("~/.ray/auth_token")))  # noqa: PTH111
        for path in filter(os.path.exists, paths):
            return TokenSearch(read_token(path), f"Heliostat sent the one in {path}")
    except InvalidInputError as error:
        return TokenSearch(None, f"Heliostat sent none: {error}")
    places = ", ".join(["RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", *map(str, paths)])
    return TokenSearch(None, f"Heliostat found none in {places}")


def is_token_mode() -> bool:
    return os.environ.get("RAY_AUTH_MODE", "").lower() == "token"


def find_tls() -> Tls | None:
    if not _is_on("RAY_USE_TLS"):
        return None
    if unset := [name for name in _TLS_VARIABLES if not os.environ.get(name)]:
        raise InvalidInputError(f"RAY_USE_TLS is on, so set {' and '.join(unset)} too")
    return Tls.load(*(Path(os.environ[name]) for name in _TLS_VARIABLES))


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true")
