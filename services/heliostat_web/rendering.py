"""Turns a template or an asset into a response."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from heliostat_web import assets
from heliostat_web.links import Links
from heliostat_web.templating import TEMPLATES


def render(request: Request, name: str, status_code: int = 200, **context: object) -> Response:
    reader = getattr(request.state, "reader", None)
    usual = {"reader": reader, "links": Links(request), "cluster": None}
    return HTMLResponse(TEMPLATES.get_template(name).render(usual | context), status_code)


def _static(request: Request) -> Response:
    if (name := request.path_params["name"]) not in assets.MEDIA_TYPES:
        raise HTTPException(404)
    headers = {"Cache-Control": "public, max-age=31536000, immutable", "Vary": "Accept-Encoding"}
    content = assets.asset(name).content
    if "gzip" in request.headers.get("accept-encoding", ""):
        content, headers["Content-Encoding"] = assets.compressed(name), "gzip"
    return Response(content, headers=headers, media_type=assets.MEDIA_TYPES[name])


STATIC_ROUTES = [Route("/static/{name}", _static)]
