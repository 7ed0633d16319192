"""Trust in a single-sign-on proxy.

A header that names a user proves nothing, since any pod could send it, and a proxy's address
changes. So the proxy proves itself with a shared secret on each request.
"""

import base64
import contextlib
import hmac

from starlette.datastructures import Headers

from heliostat.rpc.caller import MAX_NAME_CHARS

SECRET_HEADER = "x-heliostat-proxy-secret"
_NAME_HEADERS = (
    *("x-forwarded-email", "x-auth-request-email", "x-goog-authenticated-user-email"),
    *("x-forwarded-user", "x-auth-request-user"),
)


def vouched_name(headers: Headers, secret: str) -> str | None:
    """None unless the proxy sent the request. The name is only shown, and may be empty.

    The secret is in our header, or is the password of basic authentication, which is how
    oauth2-proxy sends its `--basic-auth-password`.
    """
    user, password = _basic(headers.get("authorization", ""))
    offered = (headers.get(SECRET_HEADER, "").encode("latin-1"), password)
    if not any(hmac.compare_digest(each, secret.encode()) for each in offered):
        return None
    named = (headers[each].encode("latin-1") for each in _NAME_HEADERS if headers.get(each))
    name = next(named, user).decode(errors="replace")
    return name.removeprefix("accounts.google.com:")[:MAX_NAME_CHARS]


def _basic(authorization: str) -> tuple[bytes, bytes]:
    scheme, _, encoded = authorization.partition(" ")
    with contextlib.suppress(ValueError):
        if scheme.lower() == "basic":
            user, _, password = base64.b64decode(encoded).partition(b":")
            return user, password
    return b"", b""
