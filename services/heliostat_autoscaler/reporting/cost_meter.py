"""Meters the cluster, and sends what it has metered to the ledger. Scaling never waits for that."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from itertools import islice

from heliostat.api.telemetry.v1 import cost_pb2, cost_pb2_grpc
from heliostat.cost.accounts import Amounts, each_second
from heliostat.cost.meter import MAX_SILENCE_S, STEP_S, Meter, Period
from heliostat.errors import HeliostatError, InvalidInputError
from heliostat.observability.conditions import Conditions
from heliostat.rpc.channel import Peer
from heliostat.wire.cost import write_period
from heliostat_autoscaler.latest_round import Decision, LatestRound

READ_EVERY_S = 0.5
# A reading goes through every host, so a large cluster is read less often.
HOSTS_A_SECOND = 2000
SLOWEST_S = 5.0
SEND_EVERY_S = 10.0
# While the ledger is away there are two periods to a step. Beyond a day the oldest become a gap.
MAX_UNSENT = 2 * 86_400 // STEP_S
BATCH = 100
LAST_CALL_S = 1.0


class CostReporter:
    """A standby meters too. The ledger counts no moment twice, so a failover leaves no gap."""

    def __init__(self, rounds: LatestRound, telemetry: Peer, clock: Callable[[], float]) -> None:
        self.meter = Meter()
        self.conditions = Conditions()
        self.each_second: Amounts | None = None
        self._rounds = rounds
        self._peer = telemetry
        self._stub = cost_pb2_grpc.CostServiceStub(telemetry.channel)
        self._clock = clock
        self._priced: Decision | None = None
        self._unsent: deque[Period] = deque()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._keep_sending())
                while True:
                    await self._read()
                    hosts = len(self._rounds.view.fleet.instances) if self._rounds.view else 0
                    await asyncio.sleep(min(max(READ_EVERY_S, hosts / HOSTS_A_SECOND), SLOWEST_S))
        except asyncio.CancelledError:
            self.meter.read(self._clock(), None)
            with contextlib.suppress(HeliostatError, TimeoutError):
                await asyncio.wait_for(self._send(), LAST_CALL_S)
            raise

    async def _read(self) -> None:
        rounds = self._rounds
        view, decision = rounds.cluster, rounds.decision
        snapshot = rounds.reading.snapshot if rounds.reading else None
        is_current = rounds.problem is None and rounds.since_good_s(self._clock()) < MAX_SILENCE_S
        if not (is_current and view and snapshot and decision):
            self.each_second = self._priced = None
        elif decision is not self._priced:
            self._priced = decision
            self.each_second = await asyncio.to_thread(each_second, view, decision.plan)
        self.meter.read(self._clock(), self.each_second)

    async def _keep_sending(self) -> None:
        while True:
            await asyncio.sleep(STEP_S if self._unsent else SEND_EVERY_S)
            try:
                await self._send()
                self.conditions.report("ledger", None)
            except HeliostatError as error:
                self.conditions.report("ledger", f"costs are not being stored: {error}")

    async def _send(self) -> None:
        self._unsent += self.meter.take()
        while len(self._unsent) > MAX_UNSENT:
            self._unsent.popleft()
        while batch := list(islice(self._unsent, BATCH)):
            request = cost_pb2.RecordCostRequest(periods=map(write_period, batch))
            # One that is refused would be refused for ever, and shows as a gap.
            with contextlib.suppress(InvalidInputError):
                await self._peer.call(self._stub.RecordCost, request)
            for _ in batch:
                self._unsent.popleft()
