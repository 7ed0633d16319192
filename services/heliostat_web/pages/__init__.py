"""One module for each page. Each asks the API, and hands the answers to its template."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from heliostat_web.pages import cluster, clusters, costs, explanation, models, nodes, savings
from heliostat_web.pages.error import error_page

__all__ = ["ROUTES", "error_page"]


async def _home(request: Request) -> Response:
    return await (clusters.page if request.state.reader.is_hub else cluster.page)(request)


ROUTES = [
    Route("/", _home),
    Route("/cluster", cluster.page),
    Route("/nodes", nodes.page),
    Route("/node", explanation.page),
    Route("/job", explanation.page),
    Route("/decision", explanation.page),
    Route("/costs", costs.page),
    Route("/costs.csv", costs.as_csv),
    Route("/savings", savings.page),
    Route("/models", models.page),
]
