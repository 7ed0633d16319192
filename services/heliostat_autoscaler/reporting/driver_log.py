"""Sends Ray's drivers their "(autoscaler +5s)" lines. A round only leaves a note for it."""

import asyncio
import math
from collections.abc import Callable

from heliostat.api.state.v1 import state_pb2, state_pb2_grpc
from heliostat.errors import HeliostatError
from heliostat.model.plan import Plan
from heliostat.observability.conditions import Conditions
from heliostat.rpc.channel import Peer
from heliostat_autoscaler.latest_round import LatestRound
from heliostat_autoscaler.reporting.driver_messages import Decided, Observed

# While news keeps coming the pause between messages doubles, so a long burst makes few.
FIRST_PAUSE_S = 1.0
MAX_PAUSE_S = 30.0
QUIET_S = 5.0
MAX_LINE_CHARACTERS = 1000


class DriverLines:
    def __init__(
        self,
        rounds: LatestRound,
        state: Peer,
        leads: Callable[[], bool],
        clock: Callable[[], float],
    ) -> None:
        self._rounds = rounds
        self._peer = state
        self._stub = state_pb2_grpc.StateServiceStub(state.channel)
        self._leads = leads
        self._clock = clock
        self._decided, self._observed = Decided(), Observed()
        self._due = asyncio.Event()
        self._conditions = Conditions()

    def applied(self, plan: Plan) -> None:
        self._decided.add(plan)

    def round_ended(self) -> None:
        self._due.set()

    async def run(self) -> None:
        now = asyncio.get_running_loop().time
        pause_s, rested_s = FIRST_PAUSE_S, -math.inf
        while True:
            await self._due.wait()
            self._due.clear()
            if not await self._tell():
                await asyncio.sleep(FIRST_PAUSE_S)
                continue
            goes_on = now() < rested_s + QUIET_S
            pause_s = min(2 * pause_s, MAX_PAUSE_S) if goes_on else FIRST_PAUSE_S
            await asyncio.sleep(pause_s)
            rested_s = now()

    async def _tell(self) -> bool:
        """Returns whether there was news. Lines that fail are dropped, since they may have come."""
        try:
            if not (lines := await self._news()):
                return False
            request = state_pb2.TellDriversRequest(lines=map(_shortened, lines))
            await self._peer.call(self._stub.TellDrivers, request)
        except Exception as error:
            # Whatever goes wrong here, scaling goes on.
            cause = str(error) if isinstance(error, HeliostatError) else repr(error)
            self._conditions.report("drivers", f"Ray's drivers are not told of scaling: {cause}")
        else:
            self._conditions.report("drivers", None)
        return True

    async def _news(self) -> list[str]:
        rounds, lines = self._rounds, self._decided.take()
        view, decision = rounds.view, rounds.decision
        snapshot = rounds.reading.snapshot if rounds.reading else None
        if not (view and self._leads() and view.standing.is_writer) or view.spec.read_only:
            return []
        if decision and snapshot and not snapshot.stale:
            lines += await asyncio.to_thread(
                self._observed.news,
                view.fleet,
                snapshot,
                decision.plan,
                self._clock(),
                view.standing.hold,
            )
        return lines


def _shortened(line: str) -> str:
    return line if len(line) <= MAX_LINE_CHARACTERS else f"{line[: MAX_LINE_CHARACTERS - 3]}..."
