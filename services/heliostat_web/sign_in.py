"""Who a request comes from, and how a reader signs in and out.

The site keeps no list of tokens. The server that it reads judges each one, on every request.
"""

import contextlib
import hmac
import secrets
from dataclasses import replace
from urllib.parse import quote, urlencode

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from heliostat.api.clusters.v1 import clusters_pb2
from heliostat.api.clusters.v1.clusters_pb2_grpc import ClusterServiceStub
from heliostat.api.hub.v1 import hub_pb2
from heliostat.api.hub.v1.hub_pb2_grpc import HubServiceStub
from heliostat.errors import (
    HeliostatError,
    InvalidInputError,
    NotFoundError,
    PermissionDeniedError,
    UnauthenticatedError,
    UnavailableError,
    UnsupportedError,
)
from heliostat.rpc.auth import clean_token
from heliostat_web import proxy
from heliostat_web.cookie import SessionCookie
from heliostat_web.pages import error_page
from heliostat_web.reader import Reader
from heliostat_web.rendering import render
from heliostat_web.upstream import Upstream

SIGN_IN, SIGN_OUT = "/sign-in", "/sign-out"
REFRESH_HEADER = "x-heliostat-refresh"

_CHALLENGE = {"www-authenticate": "Bearer"}
# A URL names a problem and never holds its text, or a link could put any words on the form.
_PROBLEMS = {
    "token": "The server does not accept the token that you signed in with. Enter a current one.",
    "link": "This link works only until `heliostat ui` stops. Open its new link, or enter a token.",
}


class SignIn:
    def __init__(self, upstream: Upstream, cookie: SessionCookie, proxy_secret: str | None) -> None:
        self._upstream = upstream
        self._cookie = cookie
        self._proxy_secret = proxy_secret
        self._link_secret = secrets.token_urlsafe(24)

    @property
    def link_path(self) -> str:
        """It signs in with the site's own token. It holds no token, and ends with the process."""
        return f"{SIGN_IN}?link={self._link_secret}"

    def routes(self) -> list[Route]:
        return [
            Route(SIGN_IN, self._show_form),
            Route(SIGN_IN, self._submit_form, methods=["POST"]),
            Route(SIGN_OUT, self._sign_out, methods=["POST"]),
        ]

    def required_for(self, pages: ASGIApp) -> ASGIApp:
        async def with_reader(scope: Scope, receive: Receive, send: Send) -> None:
            request = Request(scope)
            request.state.reader = await self._reader(request)
            await pages(scope, receive, send)

        return with_reader

    async def on_unauthenticated(self, request: Request, error: Exception) -> Response:
        if self._vouched_name(request) is not None:
            problem = f"the server refuses the token that `heliostat ui` was started with: {error}"
            return error_page(request, UnavailableError(problem))
        if _bearer(request) is not None or REFRESH_HEADER in request.headers:
            return PlainTextResponse("The token is missing or wrong.\n", 401, _CHALLENGE)
        path, query = quote(request.scope["path"]), request.scope["query_string"].decode("latin-1")
        asked = {"next": f"{path}?{query}" if query else path}
        if self._cookie.token(request):
            asked["problem"] = "token"
        return RedirectResponse(f"{SIGN_IN}?{urlencode(asked)}", 303)

    async def _reader(self, request: Request) -> Reader:
        if (name := self._vouched_name(request)) is not None:
            found = await self._upstream.find()
            return Reader(found.peer, found.is_hub, self._upstream.own_token(), name)
        bearer = _bearer(request)
        token = self._cookie.token(request) if bearer is None else bearer
        return await self._checked(token or "", can_sign_out=bearer is None)

    async def _checked(self, text: str, *, can_sign_out: bool) -> Reader:
        try:
            token = clean_token(text, "the request")
        except InvalidInputError as error:
            raise UnauthenticatedError(str(error)) from None
        found = await self._upstream.find()
        reader = Reader(found.peer, found.is_hub, token, can_sign_out=can_sign_out)
        await _check_token(reader)
        return reader

    def _vouched_name(self, request: Request) -> str | None:
        secret = self._proxy_secret
        return proxy.vouched_name(request.headers, secret) if secret else None

    async def _show_form(self, request: Request) -> Response:
        asked = request.query_params
        destination = _on_this_site(asked.get("next", ""))
        if "link" in asked:
            return await self._follow_link(request, asked["link"])
        if self._vouched_name(request) is not None:
            return RedirectResponse(destination, 303)
        problem = _PROBLEMS.get(asked.get("problem", ""))
        return render(request, "sign_in.html", next=destination, problem=problem)

    async def _follow_link(self, request: Request, secret: str) -> Response:
        """Always a redirect, which takes the secret out of the address bar."""
        if not hmac.compare_digest(secret.encode(), self._link_secret.encode()):
            is_signed_in = self._cookie.token(request)
            return RedirectResponse("/" if is_signed_in else f"{SIGN_IN}?problem=link", 303)
        response = RedirectResponse("/", 303)
        # The token may depend on whether the server is a hub. The next page says if it is down.
        with contextlib.suppress(HeliostatError):
            await self._upstream.find()
        with contextlib.suppress(InvalidInputError):
            if token := self._upstream.own_token():
                self._cookie.set(request, response, token)
        return response

    async def _submit_form(self, request: Request) -> Response:
        async with request.form(max_files=0, max_fields=8) as form:
            token, asked = str(form.get("token", "")).strip(), str(form.get("next", ""))
        destination = _on_this_site(asked)
        response = RedirectResponse(destination, 303)
        try:
            reader = await self._checked(token, can_sign_out=True)
            # A hub also knows tokens that may only report.
            if reader.is_hub:
                method = HubServiceStub(reader.peer.channel).ListHubClusters
                await reader.call(method, hub_pb2.ListHubClustersRequest(page_size=1))
            self._cookie.set(request, response, token)
        except UnauthenticatedError:
            status, problem = 401, "The server does not accept this token."
        except (PermissionDeniedError, InvalidInputError) as error:
            status, problem = 403, f"This token cannot sign in: {error}."
        except HeliostatError as error:
            status, problem = 503, f"The token cannot be checked now: {error}."
        else:
            return response
        return render(request, "sign_in.html", status, next=destination, problem=problem)

    async def _sign_out(self, request: Request) -> Response:
        response = RedirectResponse(SIGN_IN, 303)
        self._cookie.clear(request, response)
        return response


async def _check_token(reader: Reader) -> None:
    """Raises unless the server knows the token.

    A page's calls would not tell, since beside an open GCS anyone may make them.
    """
    await _call_needing_a_token(reader)
    # Only a server with mutual TLS can be without a token, and it would then take any.
    if (tls := reader.peer.security.tls) and tls.is_mutual:
        with contextlib.suppress(UnauthenticatedError):
            await _call_needing_a_token(replace(reader, token=None))
            raise PermissionDeniedError(
                "the server has mutual TLS and no token, so readers cannot be checked; give it a "
                "token, or put `heliostat ui` behind a proxy with --proxy-secret-file"
            )


async def _call_needing_a_token(reader: Reader) -> None:
    """A server checks the token before it finds the request empty, or that it lacks the method."""
    method = ClusterServiceStub(reader.peer.channel).GetOperation
    with contextlib.suppress(InvalidInputError, NotFoundError, UnsupportedError):
        await reader.call(method, clusters_pb2.GetOperationRequest())


def _bearer(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else None


def _on_this_site(path: str) -> str:
    """To a browser `//host` is another site. It reads `\\` as `/`, and drops tabs and newlines."""
    is_local = path.startswith("/") and path[1:2] not in ("/", "\\") and path.isprintable()
    return path if is_local else "/"
