"""The connection to the hub, and the pace of the calls over it."""

import random

from heliostat.api.hub.v1 import hub_pb2_grpc
from heliostat.api.hub.v1.report_pb2 import ReportRequest, ReportResponse
from heliostat.errors import InvalidInputError, RefusedError
from heliostat.rpc.channel import Peer
from heliostat.rpc.hub_connection import HubConnection
from heliostat.wire.times import seconds

# Until the hub has named one.
DEFAULT_INTERVAL_S = 30.0
SHORTEST_INTERVAL_S, LONGEST_INTERVAL_S = 1.0, 3600.0
CATCH_UP_PAUSE_S = 1.0
FIRST_RETRY_S = 2.0


class HubLink:
    def __init__(self, connection: HubConnection) -> None:
        self.interval_s = DEFAULT_INTERVAL_S
        self._connection = connection
        self._peer: Peer | None = None

    async def report(self, request: ReportRequest) -> ReportResponse:
        """It raises `InvalidInputError` only if the hub finds fault with the report."""
        if self._peer is None:
            try:
                self._peer = self._connection.peer()
            except InvalidInputError as error:
                raise RefusedError(str(error)) from error
        method = hub_pb2_grpc.HubServiceStub(self._peer.channel).Report
        answer = await self._peer.call(method, request)
        if wanted_s := seconds(answer.report_interval):
            self.interval_s = min(max(wanted_s, SHORTEST_INTERVAL_S), LONGEST_INTERVAL_S)
        return answer

    async def aclose(self) -> None:
        if self._peer is not None:
            await self._peer.channel.close()

    def pause_s(self, *, has_more: bool = False, failures: int = 0) -> float:
        """In an outage it grows to the usual interval, so a hub that returns gets its usual load.

        A longer pause would make the hub take the cluster for silent.
        """
        if failures:
            longest_s = min(FIRST_RETRY_S * 2 ** min(failures - 1, 20), self.interval_s)
            return longest_s * random.uniform(0.5, 1.5)
        if has_more:
            return CATCH_UP_PAUSE_S * random.uniform(0.5, 1.5)
        return self.interval_s * random.uniform(0.9, 1.1)
