"""What the requests for nodes and for jobs mean, to a cluster and to a hub alike."""

import re

from heliostat.api.autoscaler.v1.listings_pb2 import ListJobsResponse, ListNodesRequest
from heliostat.errors import InvalidInputError
from heliostat.planner.explain.holders import short
from heliostat.rpc.paging import page_size

STATES = ("busy", "idle", "pending", "starting", "leaving", "lost")
MAX_JOBS = 100

_PAGE_TOKEN = re.compile(r"[0-9]{0,9}")


def page_of_nodes(request: ListNodesRequest) -> tuple[int, int]:
    """Checks the request, and returns where its page begins and ends."""
    if request.state not in ("", *STATES):
        raise InvalidInputError(
            f"state is {short(request.state)!r}; it must be one of: {', '.join(STATES)}"
        )
    if not _PAGE_TOKEN.fullmatch(request.page_token):
        raise InvalidInputError("page_token is not one that ListNodes returned")
    first = int(request.page_token or 0)
    return first, first + page_size(request.page_size)


def matching_jobs(everything: ListJobsResponse, query: str) -> ListJobsResponse:
    part = query.strip().casefold()
    jobs = [x for x in everything.jobs if part in x.name.casefold() or part in x.team.casefold()]
    return ListJobsResponse(
        jobs=jobs[:MAX_JOBS],
        omitted=len(jobs[MAX_JOBS:]),
        warnings=everything.warnings,
        unavailable=everything.unavailable,
    )
