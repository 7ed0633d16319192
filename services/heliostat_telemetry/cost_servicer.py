"""The RPCs of the cost ledger."""

import heapq
import math
from typing import NamedTuple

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
from heliostat_telemetry.cost_store import CostStore, Stretch, Sums
from heliostat_telemetry.database_thread import DatabaseThread

MAX_GAPS = 100


class Query(NamedTuple):
    start_s: float | None
    end_s: float | None
    node_type: str
    by: GroupBy | None
    share_idle: bool
    most: int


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


def range_of(query: Query, extent: Stretch | None) -> Stretch | None:
    """An end that the query leaves open is that of the record."""
    first_s, last_s = extent or (None, None)
    start_s = first_s if query.start_s is None else query.start_s
    end_s = last_s if query.end_s is None else query.end_s
    return None if start_s is None or end_s is None or end_s <= start_s else (start_s, end_s)


def write_sums(stretch: Stretch, sums: Sums, currency: str) -> cost_pb2.GetCostResponse:
    entries = [write_entry(*each) for each in sorted(sums.amounts.items())]
    longest = heapq.nlargest(MAX_GAPS, sums.gaps, key=lambda gap: gap[1] - gap[0])
    return cost_pb2.GetCostResponse(
        range=write_range(*stretch),
        entries=entries,
        node_hours=math.fsum(each.node_hours for each in entries),
        cost=math.fsum(each.cost for each in entries),
        estimated_cost=math.fsum(each.cost for each in entries if each.estimated),
        prorated_cost=sums.prorated_money,
        unrecorded=duration(math.fsum(to_s - from_s for from_s, to_s in sums.gaps)),
        gaps=[write_range(*gap) for gap in sorted(longest)],
        currency=currency if all(each.estimated for each in entries) else "",
    )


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
        query = read_query(request)
        if request.namespace or request.cluster or query.by is GroupBy.NAMESPACE:
            raise InvalidInputError(
                "only a hub can select a namespace or a cluster, or group by namespace; "
                "this is one cluster's own ledger"
            )
        return await self._disk.run(lambda: self._answer(query))

    def _answer(self, query: Query) -> cost_pb2.GetCostResponse:
        if not (stretch := range_of(query, self._ledger.extent())):
            return cost_pb2.GetCostResponse()
        sums = self._ledger.sums(*stretch, query.node_type)
        cluster, currency = self._ledger.cluster()
        answer = write_sums(stretch, sums, currency)
        if query.by:
            charges = self._ledger.charges(*stretch, query.node_type, query.by, query.most)
            rows, answer.unattributed_cost = break_down(
                sums.amounts, charges, query.by, cluster, share_idle=query.share_idle
            )
            answer.groups.extend(write_group(*each) for each in rows)
            answer.sampled_cost = math.fsum(each.sampled_cost for each in answer.groups)
        return answer
