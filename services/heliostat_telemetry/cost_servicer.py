"""The RPCs of the cost ledger."""

import heapq
import math

from heliostat.api.telemetry.v1 import cost_pb2, cost_pb2_grpc
from heliostat.cost.groups import break_down
from heliostat.cost.series import Axis
from heliostat.errors import InvalidInputError
from heliostat.wire.cost import (
    MAX_NAME_CHARS,
    MAX_PERIODS,
    read_period,
    write_entry,
    write_group,
    write_range,
)
from heliostat.wire.times import duration
from heliostat_telemetry.cost_request import Query, SeriesQuery, read_query, read_series_query
from heliostat_telemetry.cost_series import Chart
from heliostat_telemetry.cost_store import CostStore, Stretch, Sums
from heliostat_telemetry.database_thread import DatabaseThread

MAX_GAPS = 100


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
        _check_not_for_a_hub(request)
        return await self._disk.run(lambda: self._answer(query))

    async def GetCostSeries(
        self, request: cost_pb2.GetCostSeriesRequest, context: object
    ) -> cost_pb2.GetCostSeriesResponse:
        asked = read_series_query(request)
        _check_not_for_a_hub(request.query)
        return await self._disk.run(lambda: self._series(asked))

    def _series(self, asked: SeriesQuery) -> cost_pb2.GetCostSeriesResponse:
        ledger = self._ledger
        if not (stretch := range_of(asked.query, ledger.extent())):
            return cost_pb2.GetCostSeriesResponse()
        table, parts = self._answer(asked.query), ledger.parts(*stretch)
        keys = [(x.name, "", 0) for x in table.groups if x.kind == cost_pb2.GROUP_KIND_NAMED]
        axis = Axis.of(*stretch, asked.most_steps, ledger.longest_step_s(parts))
        chart = Chart(ledger.database, asked, table, keys, axis)
        chart.add(chart.split(parts, ledger.cluster()[0]))
        return chart.answer()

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


def _check_not_for_a_hub(request: cost_pb2.GetCostRequest) -> None:
    if request.namespace or request.cluster or request.group_by == cost_pb2.GROUP_BY_NAMESPACE:
        raise InvalidInputError(
            "only a hub can select a namespace or a cluster, or group by namespace; "
            "this is one cluster's own ledger"
        )
