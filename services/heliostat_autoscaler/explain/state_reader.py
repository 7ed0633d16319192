"""Asks the state service for what an explanation needs. A failure leaves a warning, and None."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

from heliostat.api.state.v1 import drains_pb2, holders_pb2, state_pb2_grpc
from heliostat.errors import HeliostatError, RefusedError
from heliostat.model.holders import MAX_HOLDER_NODES, HolderList
from heliostat.rpc.channel import Peer
from heliostat.wire.holders import read_holder_list

T = TypeVar("T")

# For all calls together, so that the caller gets a partial answer before its own deadline.
TIMEOUT_S = 7.0

NO_GCS = "jobs, actors and tasks cannot be named, because the state service has no GCS to ask"


class StateReader:
    """For one explanation."""

    def __init__(self, state: Peer) -> None:
        self.warnings: list[str] = []
        self.has_no_gcs = False
        self.problem = ""
        """Why holders cannot be listed."""
        self._peer = state
        self._stub = state_pb2_grpc.StateServiceStub(state.channel)
        self._left_s = TIMEOUT_S

    async def holders(
        self, *, node_ids: Sequence[str] = (), name: str = "", left_over: bool = False
    ) -> HolderList | None:
        request = holders_pb2.ListHoldersRequest(
            node_ids=node_ids[:MAX_HOLDER_NODES], name=name, left_over=left_over
        )
        answer = await self._about_work(
            lambda left_s: self._peer.call(self._stub.ListHolders, request, timeout_s=left_s)
        )
        if answer is None:
            return None
        # Up to 10,000 holders, which the control loop should not wait for.
        listed = await asyncio.to_thread(read_holder_list, answer)
        self.warnings += (each for each in listed.warnings if each not in self.warnings)
        return listed

    async def job_totals(self, team_key: str) -> holders_pb2.ListJobTotalsResponse | None:
        request = holders_pb2.ListJobTotalsRequest(team_key=team_key)
        return await self._about_work(
            lambda left_s: self._peer.call(self._stub.ListJobTotals, request, timeout_s=left_s)
        )

    async def drains(self, node_ids: Iterable[str]) -> dict[str, drains_pb2.NodeDrain] | None:
        """By node id."""
        request = drains_pb2.ListDrainsRequest(node_ids=node_ids)
        try:
            answer = await self._timed(
                lambda left_s: self._peer.call(self._stub.ListDrains, request, timeout_s=left_s)
            )
        except HeliostatError as error:
            self.warnings.append(f"Ray's record of drains cannot be read: {error}")
            return None
        return {each.node_id: each for each in answer.drains}

    async def _about_work(self, call: Callable[[float], Awaitable[T]]) -> T | None:
        if self.problem:
            return None
        try:
            return await self._timed(call)
        except RefusedError:
            self.has_no_gcs, self.problem = True, NO_GCS
        except HeliostatError as error:
            self.problem = f"jobs, actors and tasks cannot be read: {error}"
            self.warnings.append(self.problem)
        return None

    async def _timed(self, call: Callable[[float], Awaitable[T]]) -> T:
        clock = asyncio.get_running_loop().time
        began_s = clock()
        try:
            return await call(max(self._left_s, 0.2))
        finally:
            self._left_s -= clock() - began_s
