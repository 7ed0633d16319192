"""Answers `GetCostSeries` on a hub, in batches as `GetCost` does."""

from collections import defaultdict
from collections.abc import Iterator

from heliostat.api.telemetry.v1.cost_pb2 import GetCostSeriesResponse
from heliostat.cost.groups import SMALLER, GroupBy
from heliostat.cost.series import Axis
from heliostat.cost.steps import DAY_S, HOUR_S
from heliostat.storage import Database
from heliostat_telemetry.cost_request import SeriesQuery
from heliostat_telemetry.cost_series import Chart
from heliostat_telemetry.cost_store import Stretch
from heliostat_telemetry.hub.ledger import query_plan, rollups, team_costs
from heliostat_telemetry.hub.ledger.cost_query import CostQuery
from heliostat_telemetry.hub.ledger.tally import A_CLUSTER
from heliostat_telemetry.hub.selection import Selection


class CostSeriesQuery:
    """Call `read_more` until it returns False, and then `answer`."""

    def __init__(self, database: Database, asked: SeriesQuery, selection: Selection) -> None:
        self._database = database
        self._asked = asked
        self._selection = selection
        self._sums = CostQuery(database, asked.query, selection)
        self.may_read_each_cluster = self._sums.may_read_each_cluster
        self._chart: Chart | None = None
        self._reading = self._read()

    def read_more(self) -> bool:
        return next(self._reading, False)

    def answer(self) -> GetCostSeriesResponse:
        return self._chart.answer() if self._chart else GetCostSeriesResponse()

    def _read(self) -> Iterator[bool]:
        database, asked = self._database, self._asked
        while self._sums.read_more():
            yield True
        if not (stretch := self._sums.stretch):
            return
        axis = Axis.of(*stretch, asked.most_steps, HOUR_S)
        if axis.step_s < DAY_S and query_plan.has_days(database, self._selection, stretch):
            axis = Axis.of(*stretch, asked.most_steps, DAY_S)
        elif axis.step_s > DAY_S:
            # Steps of two days would be read from as many rollups as steps of one.
            axis = Axis.of(*stretch, asked.most_steps, rollups.STEPS_S[1])
        table = self._sums.answer()
        self._chart = chart = Chart(database, asked, table, self._sums.named_keys(), axis)
        yield True
        for batch in self._batches(stretch, axis.step_s):
            self._add(chart, batch)
            yield True
        for namespace, cluster in sorted({key[1:] for key in chart.keys if key[2]}):
            parts = query_plan.of_clusters(database, [cluster], stretch).parts
            chart.take_out(chart.split(parts, A_CLUSTER), namespace, cluster)
            yield True

    def _batches(self, stretch: Stretch, step_s: int) -> Iterator[query_plan.Batch]:
        database, selection = self._database, self._selection
        if self._sums.uses_rollups:
            yield from query_plan.by_pool(database, selection, stretch, step_s)
            return
        for some in query_plan.in_batches(query_plan.clusters_in(database, selection, stretch)):
            yield query_plan.of_clusters(database, [each.key for each in some], stretch)

    def _add(self, chart: Chart, batch: query_plan.Batch) -> None:
        query, by = self._asked.query, self._asked.by
        if by is GroupBy.TEAM and query.share_idle:
            sums = team_costs.sums(self._database, batch.parts, query.node_type, chart.grain)
            chart.add((step, rows) for step, rows, _ in sums)
            return
        # Only the namespaces that matter to a series are read apart.
        apart = {namespace for _, namespace, _ in chart.keys if by is GroupBy.APP}
        if by is GroupBy.NAMESPACE:
            apart = {"", *chart.grain.names}
        parts = defaultdict(list)
        for part in batch.parts:
            namespace = batch.units[part.unit].namespace
            parts[namespace if namespace in apart else None].append(part)
        for name, some in parts.items():
            if by is GroupBy.NAMESPACE:
                chart.add(chart.split(some, SMALLER[by] if name is None else name))
            elif by is GroupBy.APP:
                chart.add(chart.split(some), name)
            else:
                chart.add(chart.split(some, A_CLUSTER))
