"""Keeps asking the state service for the right to be the cluster's one writer."""

import asyncio
import contextlib
import os
import socket
import uuid
from collections.abc import Callable

from heliostat.api.state.v1 import state_pb2, state_pb2_grpc
from heliostat.errors import HeliostatError
from heliostat.rpc.channel import Peer
from heliostat.wire.times import seconds
from heliostat_instances.fleet_store import FleetStore
from heliostat_instances.journal import Journal

RENEW_S = 2.0
RETRY_S = 0.25
TIMEOUT_S = 3.0
RELEASE_TIMEOUT_S = 1.0


class LeaseRenewer:
    def __init__(
        self, store: FleetStore, journal: Journal, state: Peer, clock: Callable[[], float]
    ) -> None:
        self._store = store
        self._peer = state
        self._stub = state_pb2_grpc.StateServiceStub(state.channel)
        self._clock = clock
        run_id = uuid.uuid4().hex
        self._request = state_pb2.ClaimClusterRequest(
            claimant_id=run_id,
            description=f"process {os.getpid()} on {socket.gethostname()[:200]}",
            # We hold the journal's lock, so the runs that it names have ended.
            predecessor_ids=journal.begin_run(run_id),
        )

    async def renew(self) -> float:
        """Ask once, and return how long to wait before asking again."""
        write_guard = self._store.write_guard
        if not write_guard.needs_claim:
            return RENEW_S
        asked_s = self._clock()
        try:
            answer = await self._peer.call(
                self._stub.ClaimCluster, self._request, timeout_s=TIMEOUT_S
            )
        except HeliostatError as error:
            write_guard.unanswered(str(error))
            return RETRY_S
        self._request.saw_holder = answer.rival == state_pb2.RIVAL_HELIOSTAT
        self._store.report("monitor", answer.warning or None)
        if not answer.HasField("hold"):
            write_guard.refused(answer.detail)
            return RENEW_S / 2
        write_guard.granted(asked_s, seconds(answer.hold))
        return RENEW_S - min(max(self._clock() - asked_s, 0), RENEW_S)

    async def run(self, wait_s: float) -> None:
        while True:
            await asyncio.sleep(wait_s)
            wait_s = await self.renew()

    async def release(self) -> None:
        """Spare a successor the wait. Nothing may be written after this."""
        write_guard = self._store.write_guard
        if write_guard.needs_claim and write_guard.standing().exclusion is None:
            self._request.release = True
            with contextlib.suppress(HeliostatError):
                await self._peer.call(
                    self._stub.ClaimCluster, self._request, timeout_s=RELEASE_TIMEOUT_S
                )
