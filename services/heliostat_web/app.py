"""The site as an ASGI application: the pages, behind sign-in and the checks of each request."""

from collections.abc import Collection

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route, Router
from starlette.types import ASGIApp

from heliostat.errors import HeliostatError, NotFoundError, UnauthenticatedError
from heliostat_web.headers import HEALTH, Guard
from heliostat_web.pages import ROUTES, error_page
from heliostat_web.rendering import STATIC_ROUTES
from heliostat_web.sign_in import SignIn

MAX_BODY_BYTES = 32 * 2**10


def build_app(sign_in: SignIn, hosts: Collection[str]) -> ASGIApp:
    pages = sign_in.required_for(Router(ROUTES, redirect_slashes=False))
    app = Starlette(
        routes=[Route(HEALTH, _health), *sign_in.routes(), *STATIC_ROUTES, Mount("", pages)],
        # Higher levels take several times as long, for a few per cent.
        middleware=[Middleware(GZipMiddleware, compresslevel=4)],
        exception_handlers={
            UnauthenticatedError: sign_in.on_unauthenticated,
            HeliostatError: _on_error,
            404: _on_no_page,
        },
        max_body_size=MAX_BODY_BYTES,
    )
    return Guard(app, hosts)


async def _health(request: Request) -> Response:
    """It does not depend on the server, since the site must stay up to say that that is down."""
    return PlainTextResponse("ok\n")


async def _on_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HeliostatError)
    return error_page(request, error)


async def _on_no_page(request: Request, error: Exception) -> Response:
    return error_page(request, NotFoundError("there is no page at this address"))
