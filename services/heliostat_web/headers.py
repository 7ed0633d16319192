"""Around every request: the checks of its host, method and origin, and the security headers."""

from collections.abc import Collection

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from heliostat.errors import InvalidInputError
from heliostat.rpc.address import Address
from heliostat_web.assets import PLOTLY_STYLE
from heliostat_web.sign_in import SIGN_IN, SIGN_OUT

HEALTH = "/healthz"

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    f"style-src 'self' {PLOTLY_STYLE}",
    "img-src 'self' data:",
    "connect-src 'self'",
    "form-action 'self'",
    "frame-ancestors 'none'",
    "base-uri 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    # With `no-referrer`, a browser would hide the origin of our own forms from us too.
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}


class Guard:
    def __init__(self, app: ASGIApp, hosts: Collection[str]) -> None:
        self._app = app
        self._hosts = {each.lower().strip("[]").removesuffix(".") for each in hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if not scope["path"].startswith("/static/"):
                    headers["cache-control"] = "no-store"
            await send(message)

        await (self._refusal(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> Response | None:
        path = request.scope["path"]
        # A load balancer's probe names any host.
        if path != HEALTH and (problem := self._host_problem(request)):
            return PlainTextResponse(f"{problem}\n", 400)
        if request.method in ("GET", "HEAD"):
            return None
        if request.method != "POST" or path not in (SIGN_IN, SIGN_OUT):
            return PlainTextResponse("This site is read-only.\n", 405, {"allow": "GET, HEAD"})
        if _is_cross_site(request):
            return PlainTextResponse("This form was sent from another site.\n", 403)
        return None

    def _host_problem(self, request: Request) -> str | None:
        """Otherwise another site could point its own name at this address, and read ours."""
        given = request.headers.get("host", "").lower()
        has_port = ":" in given.rpartition("]")[2]
        try:
            address = Address.parse(given if has_port else f"{given}:80")
        except InvalidInputError:
            return "The Host header is not HOST or HOST:PORT."
        host, reached = address.host.removesuffix("."), request.scope["server"][0]
        if address.is_loopback or host == reached or host in self._hosts:
            return None
        return (
            f"This site does not answer to the name {host}. If it should, start `heliostat ui` "
            f"with --allow-host {host}"
        )


def _is_cross_site(request: Request) -> bool:
    """Another port of this host is another site. What sends neither header is not a browser."""
    if relation := request.headers.get("sec-fetch-site"):
        return relation not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers["host"]
