"""Meters the cluster, and sends what it has metered to the ledger. Scaling never waits for that."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable

from heliostat.api.telemetry.v1 import cost_pb2, cost_pb2_grpc
from heliostat.cost.accounts import Amounts, Machines, amounts_of, paid_machines
from heliostat.cost.meter import MAX_SILENCE_S, STEP_S, Meter, Period
from heliostat.cost.owners import within
from heliostat.errors import HeliostatError, InvalidInputError
from heliostat.model.cluster_view import ClusterView
from heliostat.model.plan import Plan
from heliostat.model.prices import rates_of
from heliostat.model.spec import ClusterSpec
from heliostat.observability.conditions import Conditions
from heliostat.rpc.channel import Peer
from heliostat.wire.cost import MAX_NAME_CHARS, write_period
from heliostat_autoscaler.latest_round import Decision, LatestRound
from heliostat_autoscaler.reporting.job_charges import JobCharges

READ_EVERY_S = 0.5
# A reading goes through every host, so a large cluster is read less often.
HOSTS_A_SECOND = 2000
SLOWEST_S = 5.0
SEND_EVERY_S = 10.0
# While the ledger is away there are two periods to a step. Beyond a day the oldest become a gap.
MAX_UNSENT = 2 * 86_400 // STEP_S
# Beyond this many, the oldest charges go, and their money has no owner.
MAX_UNSENT_CHARGES = 100_000
BATCH = 100
BATCH_CHARGES = 2000
LAST_CALL_S = 1.0


class CostReporter:
    """A standby meters too. The ledger counts no moment twice, so a failover leaves no gap."""

    def __init__(
        self, rounds: LatestRound, state: Peer, telemetry: Peer, clock: Callable[[], float]
    ) -> None:
        self.meter = Meter()
        self.conditions = Conditions()
        self.each_second: Amounts | None = None
        self._rounds = rounds
        self._peer = telemetry
        self._stub = cost_pb2_grpc.CostServiceStub(telemetry.channel)
        self._clock = clock
        self._jobs = JobCharges(state, self.conditions)
        self._machines: list[Machines] = []
        self._priced: Decision | None = None
        self._unsent: deque[Period] = deque()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._keep_sending())
                group.create_task(self._follow_jobs())
                while True:
                    await self._read()
                    await self._pause()
        except asyncio.CancelledError:
            self.meter.read(self._clock(), None)
            with contextlib.suppress(HeliostatError, TimeoutError):
                await asyncio.wait_for(self._send(), LAST_CALL_S)
            raise

    async def _pause(self) -> None:
        hosts = len(self._rounds.view.fleet.instances) if self._rounds.view else 0
        await asyncio.sleep(min(max(READ_EVERY_S, hosts / HOSTS_A_SECOND), SLOWEST_S))

    async def _follow_jobs(self) -> None:
        while True:
            # While the cluster cannot be read nothing is metered, and `status` says why.
            if self.each_second is not None and (view := self._rounds.cluster):
                await self._jobs.update(view, self._machines)
            await self._pause()

    async def _read(self) -> None:
        rounds = self._rounds
        view, decision = rounds.cluster, rounds.decision
        snapshot = rounds.reading.snapshot if rounds.reading else None
        is_current = rounds.problem is None and rounds.since_good_s(self._clock()) < MAX_SILENCE_S
        if not (is_current and view and snapshot and decision):
            self.each_second = self._priced = None
        elif decision is not self._priced:
            self._priced = decision
            self._machines, self.each_second = await asyncio.to_thread(_price, view, decision.plan)
        charges = within(self._jobs.each_second, self.each_second or {})
        self.meter.read(self._clock(), self.each_second, charges)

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
        self._bound_unsent()
        while batch := self._next_batch():
            request = cost_pb2.RecordCostRequest(periods=map(write_period, batch))
            if view := self._rounds.view:
                request.cluster_name = view.spec.name[:MAX_NAME_CHARS]
                request.currency = _currency(view.spec)
            # One that is refused would be refused for ever, and shows as a gap.
            with contextlib.suppress(InvalidInputError):
                await self._peer.call(self._stub.RecordCost, request)
            for _ in batch:
                self._unsent.popleft()

    def _bound_unsent(self) -> None:
        unsent, room = self._unsent, MAX_UNSENT_CHARGES
        while len(unsent) > MAX_UNSENT:
            unsent.popleft()
        for index in reversed(range(len(unsent))):
            room -= len(unsent[index].charges)
            if room < 0:
                unsent[index] = unsent[index]._replace(charges={})

    def _next_batch(self) -> list[Period]:
        batch: list[Period] = []
        charges = 0
        for period in self._unsent:
            charges += len(period.charges)
            if len(batch) == BATCH or (batch and charges > BATCH_CHARGES):
                break
            batch.append(period)
        return batch


def _price(view: ClusterView, plan: Plan) -> tuple[list[Machines], Amounts]:
    machines = list(paid_machines(view, plan))
    return [each for each in machines if each.split], amounts_of(machines)


def _currency(spec: ClusterSpec) -> str:
    """The rate card is in US dollars. A policy does not name the currency of its own prices."""
    is_estimated = all(map(spec.is_estimated, spec.node_types))
    return "USD" if rates_of(spec).is_the_card and is_estimated else ""
