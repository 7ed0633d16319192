"""The calls for events and costs, which a cluster's telemetry service and a hub both answer."""

from datetime import datetime
from typing import Any

from heliostat.api.telemetry.v1 import cost_pb2, telemetry_pb2
from heliostat.api.telemetry.v1.cost_pb2_grpc import CostServiceStub
from heliostat.api.telemetry.v1.telemetry_pb2_grpc import TelemetryServiceStub
from heliostat.client.arguments import moment, sendable_arguments
from heliostat.client.connection import ServiceConnection
from heliostat.errors import InvalidInputError
from heliostat.rpc.paging import MAX_PAGE_SIZE
from heliostat.wire.cost import read_group_by


async def events(
    server: ServiceConnection,
    start: datetime | None,
    end: datetime | None,
    limit: int | None,
    **filters: Any,
) -> list[telemetry_pb2.Event]:
    if limit is not None and limit < 0:
        raise InvalidInputError(f"limit is {limit}; it must not be negative")
    with sendable_arguments():
        request = telemetry_pb2.ListEventsRequest(
            page_size=min(limit or MAX_PAGE_SIZE, MAX_PAGE_SIZE),
            start_time=moment(start, "start"),
            end_time=moment(end, "end"),
            **filters,
        )
    method = TelemetryServiceStub(server.channel).ListEvents
    found: list[telemetry_pb2.Event] = []
    while True:
        page = await server.call(method, request)
        found += page.events
        if not page.next_page_token or (limit is not None and len(found) >= limit):
            return found[:limit]
        request.page_token = page.next_page_token


async def cost(
    server: ServiceConnection, start: datetime | None, end: datetime | None, by: str, **fields: Any
) -> cost_pb2.GetCostResponse:
    with sendable_arguments():
        request = cost_pb2.GetCostRequest(
            start_time=moment(start, "start"),
            end_time=moment(end, "end"),
            group_by=read_group_by(by),
            **fields,
        )
    return await server.call(CostServiceStub(server.channel).GetCost, request)
