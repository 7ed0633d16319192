"""Gathers what the savings advisers need, and runs them when someone asks."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from heliostat.api.autoscaler.v1 import savings_pb2
from heliostat.api.telemetry.v1 import cost_pb2, cost_pb2_grpc
from heliostat.errors import HeliostatError, UnavailableError
from heliostat.feeds.holders import list_holders
from heliostat.model.holders import Holder
from heliostat.model.reason import Code
from heliostat.planner.explain.holders import elapsed
from heliostat.rpc.channel import Peer
from heliostat.savings.advise import advise
from heliostat.savings.inputs import SavingsInputs
from heliostat.savings.lasting_use import LastingUse, note_use
from heliostat.savings.ledger import LEAST_RECORDED_S, LOOK_BACK_S, Hour, Ledger
from heliostat.savings.left_over import beside_other_work
from heliostat.wire.cost import read_entries
from heliostat.wire.savings import write_savings
from heliostat.wire.times import seconds, timestamp
from heliostat_autoscaler.latest_round import LatestRound

LOOK_EVERY_S = 60.0
# One reply has at most 10,000 holders, so a large cluster is asked about in parts.
NODES_PER_CALL = 500
MAX_NODES_ASKED = 10_000
READING_TIMEOUT_S = 10.0
_HOUR_S = 3600


class SavingsFinder:
    def __init__(
        self, rounds: LatestRound, state: Peer, telemetry: Peer, clock: Callable[[], float]
    ) -> None:
        self._rounds = rounds
        self._state, self._telemetry = state, telemetry
        self._clock = clock
        self.use: LastingUse = {}
        self._finding: asyncio.Future[savings_pb2.ListSavingsResponse] | None = None

    async def run(self) -> None:
        """All that is done while nobody asks: a look at the nodes once a minute."""
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            if self._rounds.cluster is None or self._rounds.problem:
                self.use = {}
            else:
                nodes = self._rounds.cluster.snapshot.nodes
                self.use = await asyncio.to_thread(note_use, self.use, nodes, self._clock())

    async def find(self) -> savings_pb2.ListSavingsResponse:
        """Callers who ask at the same time share one answer, which spares the processor."""
        if self._finding is None or self._finding.done():
            self._finding = asyncio.ensure_future(self._find())
            # The error is for the callers, and they may all have given up.
            self._finding.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(self._finding)

    async def _find(self) -> savings_pb2.ListSavingsResponse:
        rounds, now_s = self._rounds, self._clock()
        view, fleet, reading, decision = (
            rounds.cluster,
            rounds.view,
            rounds.reading,
            rounds.decision,
        )
        if not (view and fleet and reading and decision) or rounds.problem:
            raise UnavailableError(f"savings cannot be worked out now: {rounds.problem}")
        inputs = SavingsInputs(
            view,
            decision.plan,
            now_s,
            await asyncio.to_thread(note_use, self.use, view.snapshot.nodes, now_s),
            history=decision.history,
            moves=decision.moves,
            standing=fleet.standing,
            ray_version=reading.header.ray_version,
            gcs_address=reading.header.gcs_address,
        )
        warnings: list[str] = []
        try:
            async with asyncio.timeout(READING_TIMEOUT_S):
                inputs = await self._with_holders(inputs, warnings)
        except (HeliostatError, TimeoutError) as error:
            warnings.append(_not_checked("left-over actors and placement groups", error))
        try:
            async with asyncio.timeout(READING_TIMEOUT_S):
                inputs = replace(inputs, ledger=await self._ledger(now_s))
        except (HeliostatError, TimeoutError) as error:
            warnings.append(_not_checked("minimums, spare capacity and idle timeouts", error))
        else:
            warnings += await asyncio.to_thread(_too_early, inputs)
        savings = await asyncio.to_thread(advise, inputs)
        warnings += await asyncio.to_thread(beside_other_work, inputs, savings)
        answer = await asyncio.to_thread(write_savings, savings)
        answer.cluster_name = view.spec.name
        answer.warnings.extend(dict.fromkeys(warnings))
        return answer

    async def _with_holders(self, inputs: SavingsInputs, warnings: list[str]) -> SavingsInputs:
        left = await list_holders(self._state, left_over=True)
        warnings += left.warnings
        if left.omitted:
            warnings.append(f"there are too many left-overs, so {left.omitted:,} were not checked")
        node_ids = await asyncio.to_thread(_nodes_to_ask_about, inputs, left.holders)
        holders: defaultdict[str, list[Holder]] = defaultdict(list)
        parts = [node_ids[n : n + NODES_PER_CALL] for n in range(0, len(node_ids), NODES_PER_CALL)]
        while parts:
            found = await list_holders(self._state, node_ids=(part := parts.pop()))
            if found.omitted and part[1:]:
                parts += [part[::2], part[1::2]]
            for each in () if found.omitted else found.holders:
                holders[each.node_id].append(each)
        return replace(inputs, left_over=left.holders, holders=holders)

    async def _ledger(self, now_s: float) -> Ledger:
        whole = await self._cost(now_s - LOOK_BACK_S, now_s)
        if whole.recorded_s < LEAST_RECORDED_S:
            return Ledger()
        starts_s = range(math.ceil((now_s - LOOK_BACK_S) / _HOUR_S) * _HOUR_S, int(now_s), _HOUR_S)
        hours = [await self._cost(each, min(each + _HOUR_S, now_s)) for each in starts_s]
        return Ledger([each for each in hours if each.recorded_s >= 1])

    async def _cost(self, start_s: float, end_s: float) -> Hour:
        request = cost_pb2.GetCostRequest(start_time=timestamp(start_s), end_time=timestamp(end_s))
        method = cost_pb2_grpc.CostServiceStub(self._telemetry.channel).GetCost
        answer = await self._telemetry.call(method, request)
        recorded_s = end_s - start_s - seconds(answer.unrecorded)
        return Hour(recorded_s, read_entries(answer.entries, "the ledger"))


def _nodes_to_ask_about(inputs: SavingsInputs, left_over: Sequence[Holder]) -> list[str]:
    lasting = (x.node.id for x in inputs.busy_workers if x.node and inputs.has_lasted(x))
    ids = dict.fromkeys([*(each.node_id for each in left_over if each.node_id), *lasting])
    return list(ids)[:MAX_NODES_ASKED]


def _too_early(inputs: SavingsInputs) -> list[str]:
    """Said only where nodes are being paid for that a longer record might show to be unused."""
    reserved = (x for (_, code), x in inputs.idle_for.items() if code in (Code.MINIMUM, Code.SPARE))
    if inputs.ledger.is_long_enough or not any(any(map(inputs.has_lasted, x)) for x in reserved):
        return []
    least = elapsed(LEAST_RECORDED_S)
    return [f"minimums and spare capacity are checked once the cost ledger has {least}"]


def _not_checked(what: str, error: Exception) -> str:
    cause = str(error) or f"there was no answer within {READING_TIMEOUT_S:.0f} s"
    return f"{what} were not checked: {cause}"
