"""Checks what a caller asks of a cost ledger."""

from typing import NamedTuple

from heliostat.api.telemetry.v1 import cost_pb2
from heliostat.cost.groups import MAX_GROUPS, GroupBy
from heliostat.errors import InvalidInputError
from heliostat.wire.times import checked_seconds

USUAL_SERIES, MAX_SERIES = 6, 20
USUAL_STEPS, MAX_STEPS = 60, 400


class Query(NamedTuple):
    start_s: float | None
    end_s: float | None
    node_type: str
    by: GroupBy | None
    share_idle: bool
    most: int


class SeriesQuery(NamedTuple):
    query: Query
    by: GroupBy
    most: int
    most_steps: int
    has_table: bool


def read_query(request: cost_pb2.GetCostRequest) -> Query:
    start_s = end_s = None
    if request.HasField("start_time"):
        start_s = checked_seconds(request.start_time, "start_time")
    if request.HasField("end_time"):
        end_s = checked_seconds(request.end_time, "end_time")
    if start_s is not None and end_s is not None and end_s <= start_s:
        raise InvalidInputError("end_time must be after start_time")
    if request.group_by not in cost_pb2.GroupBy.values():
        raise InvalidInputError("group_by must be a known value")
    if request.share_idle and not request.group_by:
        raise InvalidInputError("share_idle needs group_by")
    if not 0 <= request.max_groups <= MAX_GROUPS:
        raise InvalidInputError(f"max_groups must be from 0 to {MAX_GROUPS:,}")
    by, most = GroupBy(request.group_by) if request.group_by else None, request.max_groups
    return Query(start_s, end_s, request.node_type, by, request.share_idle, most or MAX_GROUPS)


def read_series_query(request: cost_pb2.GetCostSeriesRequest) -> SeriesQuery:
    if not 0 <= request.query.max_groups <= MAX_SERIES:
        raise InvalidInputError(f"max_groups must be from 0 to {MAX_SERIES} for a series")
    if not 0 <= request.table_groups <= MAX_GROUPS:
        raise InvalidInputError(f"table_groups must be from 0 to {MAX_GROUPS:,}")
    if request.max_steps < 0:
        raise InvalidInputError("max_steps must not be negative")
    query, most = read_query(request.query), request.query.max_groups or USUAL_SERIES
    if not query.by:
        raise InvalidInputError("a series needs group_by")
    return SeriesQuery(
        query._replace(most=request.table_groups or most),
        query.by,
        most,
        min(request.max_steps or USUAL_STEPS, MAX_STEPS),
        has_table=bool(request.table_groups),
    )
