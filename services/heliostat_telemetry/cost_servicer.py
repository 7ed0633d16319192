"""The RPCs of the cost ledger."""

import heapq
import math

from heliostat.api.telemetry.v1 import cost_pb2, cost_pb2_grpc
from heliostat.cost.groups import MAX_GROUPS, GroupBy, break_down
from heliostat.errors import InvalidInputError
from heliostat.wire.cost import (
    MAX_NAME_CHARS,
    MAX_PERIODS,
    read_period,
    write_entry,
    write_group,
    write_range,
)
from heliostat.wire.times import checked_seconds, duration
from heliostat_telemetry.cost_store import CostStore
from heliostat_telemetry.database_thread import DatabaseThread

MAX_GAPS = 100


class CostServicer(cost_pb2_grpc.CostServiceServicer):
    def __init__(self, ledger: CostStore, disk: DatabaseThread) -> None:
        self._ledger = ledger
        self._disk = disk

    async def compact(self, now_s: float) -> None:
        await self._disk.run(lambda: self._ledger.compact(now_s))

    async def RecordCost(
        self, request: cost_pb2.RecordCostRequest, context: object
    ) -> cost_pb2.RecordCostResponse:
        if len(request.periods) > MAX_PERIODS:
            raise InvalidInputError(f"one call can record at most {MAX_PERIODS:,} periods")
        periods = [read_period(each, f"periods[{n}]") for n, each in enumerate(request.periods)]
        if max(len(request.cluster_name), len(request.currency)) > MAX_NAME_CHARS:
            raise InvalidInputError(
                f"cluster_name and currency can have at most {MAX_NAME_CHARS} characters"
            )

        def store() -> None:
            if request.cluster_name:
                self._ledger.describe_cluster(request.cluster_name, request.currency)
            self._ledger.add(periods)

        await self._disk.run(store)
        return cost_pb2.RecordCostResponse()

    async def GetCost(
        self, request: cost_pb2.GetCostRequest, context: object
    ) -> cost_pb2.GetCostResponse:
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
        return await self._disk.run(lambda: self._answer(start_s, end_s, request))

    def _answer(
        self, start_s: float | None, end_s: float | None, request: cost_pb2.GetCostRequest
    ) -> cost_pb2.GetCostResponse:
        first_s, last_s = self._ledger.extent() or (None, None)
        start_s, end_s = first_s if start_s is None else start_s, last_s if end_s is None else end_s
        if start_s is None or end_s is None or end_s <= start_s:
            return cost_pb2.GetCostResponse()
        sums = self._ledger.sums(start_s, end_s, request.node_type)
        entries = [write_entry(*each) for each in sorted(sums.amounts.items())]
        longest = heapq.nlargest(MAX_GAPS, sums.gaps, key=lambda gap: gap[1] - gap[0])
        cluster, currency = self._ledger.cluster()
        answer = cost_pb2.GetCostResponse(
            range=write_range(start_s, end_s),
            entries=entries,
            node_hours=math.fsum(each.node_hours for each in entries),
            cost=math.fsum(each.cost for each in entries),
            estimated_cost=math.fsum(each.cost for each in entries if each.estimated),
            prorated_cost=sums.prorated_money,
            unrecorded=duration(math.fsum(to_s - from_s for from_s, to_s in sums.gaps)),
            gaps=[write_range(*gap) for gap in sorted(longest)],
            currency=currency if all(each.estimated for each in entries) else "",
        )
        if request.group_by:
            by, most = GroupBy(request.group_by), request.max_groups or MAX_GROUPS
            charges = self._ledger.charges(start_s, end_s, request.node_type, by, most)
            rows, answer.unattributed_cost = break_down(
                sums.amounts, charges, by, cluster, share_idle=request.share_idle
            )
            answer.groups.extend(write_group(*each) for each in rows)
            answer.sampled_cost = math.fsum(each.sampled_cost for each in answer.groups)
        return answer
