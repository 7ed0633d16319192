"""The cookie that keeps a reader signed in.

It holds the reader's token, encrypted: a browser sends the cookies of 127.0.0.1 to every port, and
so to any other program there. The site stores nothing but the key, so a restart signs nobody out.
"""

import base64
import hmac
import secrets
from collections.abc import Sequence

import structlog
from cryptography.fernet import Fernet, InvalidToken
from starlette.requests import Request
from starlette.responses import Response

from heliostat.errors import InvalidInputError
from heliostat.rpc import default_token

log = structlog.get_logger()

LIFETIME_S = 30 * 24 * 3600
# Encrypted, it must fit in the 4,096 bytes that a browser keeps of a cookie.
MAX_TOKEN_CHARS = 2800


def default_key() -> str:
    """Made once for each user, and kept beside the default token."""
    path = default_token.token_path().with_name("cookie-key")
    if key := default_token.stored_secret(path):
        return key
    detail = "readers must sign in again after a restart; give --cookie-key-file"
    log.warning("cannot_write_cookie_key", path=str(path), detail=detail)
    return secrets.token_hex(32)


class SessionCookie:
    def __init__(self, key: str, addresses: Sequence[str]) -> None:
        """A site that has the same key and reads other `addresses` cannot open the cookie."""
        derived = hmac.digest(key.encode(), " ".join(addresses).encode(), "sha256")
        self._cipher = Fernet(base64.urlsafe_b64encode(derived))

    def token(self, request: Request) -> str | None:
        try:
            sealed = request.cookies[_name(request)]
            return self._cipher.decrypt(sealed + "=" * (-len(sealed) % 4), LIFETIME_S).decode()
        except (KeyError, InvalidToken, ValueError):
            return None

    def set(self, request: Request, response: Response, token: str) -> None:
        if len(token) > MAX_TOKEN_CHARS:
            raise InvalidInputError(
                f"a cookie can hold a token of at most {MAX_TOKEN_CHARS:,} characters"
            )
        _write(request, response, self._cipher.encrypt(token.encode()).decode(), LIFETIME_S)

    def clear(self, request: Request, response: Response) -> None:
        _write(request, response, "", 0)


def _name(request: Request) -> str:
    """With the port that the browser sees, since two port-forwards may lead to the same one."""
    port = request.url.port
    return f"heliostat_{port}" if port else "heliostat"


def _write(request: Request, response: Response, value: str, max_age_s: int) -> None:
    # Anyone may claim HTTPS, since that only makes their own cookie stricter.
    claims = (request.headers.get(name, "") for name in ("x-forwarded-proto", "origin"))
    response.set_cookie(
        _name(request),
        value.rstrip("="),
        max_age_s,
        secure=any(each.lower().startswith("https") for each in claims),
        httponly=True,
        samesite="lax",
    )
