"""One cluster's nodes, with those that waste most first."""

from starlette.requests import Request
from starlette.responses import Response

from heliostat.words import status as words
from heliostat_web.parameters import ROWS_ON_A_PAGE, choice
from heliostat_web.queries import Queries
from heliostat_web.rendering import render


async def page(request: Request) -> Response:
    queries, given = Queries(request), request.query_params
    text, node_type = given.get("q", "").strip(), given.get("type", "")
    state = choice(request, "state", words.NODE_STATES)
    reported = await queries.choose_cluster()
    status = reported.status if reported else await queries.status()
    listing = await queries.nodes(
        page_size=ROWS_ON_A_PAGE,
        page_token=given.get("page", ""),
        node_type=node_type,
        state=state,
        query=text,
    )
    return render(
        request,
        "nodes.html",
        words=words,
        cluster=queries.cluster,
        report_time=queries.report_time,
        as_of=queries.as_of,
        unreported=queries.unreported_nodes,
        listing=listing,
        node_types=sorted({node_type, *(each.name for each in status.node_types)} - {""}),
        text=text,
        node_type=node_type,
        state=state,
    )
