"""Turns an answer of `GetCost` into one of `GetCostSeries`, for a cluster and for a hub.

The answer gives the series and their sums. The ledger is then read once more, by step of time and
with only the names that have a series told apart.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from heliostat.api.telemetry.v1 import cost_pb2
from heliostat.cost import groups
from heliostat.cost.groups import MONEY, OF_OWNERS, GroupBy, GroupKind, Rows
from heliostat.cost.series import Axis, Line, lay_out
from heliostat.storage import Database
from heliostat.wire.cost import write_range
from heliostat_telemetry.charge_table import sum_charges
from heliostat_telemetry.cost_request import SeriesQuery
from heliostat_telemetry.cost_store import sum_costs
from heliostat_telemetry.ledger_parts import Grain, Part, smaller_name

RowKey = tuple[str, str, int]
"""A name as the ledger has it. On a hub, also the namespace and the cluster that the row is of."""


class Chart:
    def __init__(
        self,
        database: Database,
        asked: SeriesQuery,
        table: cost_pb2.GetCostResponse,
        keys: Sequence[RowKey],
        axis: Axis,
    ) -> None:
        """`keys` are those of the table's named rows."""
        self._database, self._asked, self._table, self._axis = database, asked, table, axis
        self.keys = keys[: asked.most]
        self.grain = Grain(axis, asked.by, [name for name, _, _ in self.keys])
        self._costs: defaultdict[RowKey | GroupKind, list[float]] = defaultdict(
            lambda: [0.0] * axis.length
        )

    def split(self, parts: Sequence[Part], whole: str = "") -> Iterator[tuple[int, Rows]]:
        """The rows of each step. `whole` names the cluster or namespace."""
        query, by = self._asked.query, self._asked.by
        sums: defaultdict[int, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
        for row in sum_costs(self._database, parts, query.node_type, self.grain):
            sums[row[0]][0].append(row[1:6])
        # Sharing among owners is left to `lay_out`. Any other sharing needs no charges.
        share_idle = query.share_idle and by not in OF_OWNERS
        if not share_idle:
            for row in sum_charges(self._database, parts, query.node_type, by, grain=self.grain):
                sums[row[0]][1].append(row[1:])
        for step, (entries, charges) in sums.items():
            yield step, groups.split(entries, charges, by, whole, share_idle=share_idle)[0]

    def add(self, steps: Iterable[tuple[int, Rows]], namespace: str | None = "") -> None:
        """`namespace` is that of the apps. None stands for those in which no app has a series."""
        for step, rows in steps:
            for (kind, name), figures in rows.items():
                key: RowKey | GroupKind = kind
                if kind is GroupKind.NAMED:
                    mine = (each for each in self.keys if each == (name, namespace, 0))
                    key = next(mine, GroupKind.SMALLER)
                self._costs[key][step] += figures[MONEY]

    def take_out(self, steps: Iterable[tuple[int, Rows]], namespace: str, cluster: int) -> None:
        """The named rows of one cluster, which `add` has counted among the smaller ones."""
        for step, rows in steps:
            for (kind, name), figures in rows.items():
                if kind is GroupKind.NAMED and (key := (name, namespace, cluster)) in self.keys:
                    self._costs[key][step] += figures[MONEY]
                    smaller = self._costs[GroupKind.SMALLER]
                    smaller[step] = max(smaller[step] - figures[MONEY], 0.0)

    def answer(self) -> cost_pb2.GetCostSeriesResponse:
        rows = _folded(self._table.groups, len(self.keys), self._asked.by)
        keys: list[RowKey | GroupKind] = [*self.keys]
        keys += (GroupKind(each.kind) for each in rows[len(keys) :])
        lines = [
            Line(row.cost, self._costs[key], key in groups.UNHELD)
            for row, key in zip(rows, keys, strict=True)
        ]
        idle = [sum(x) for x in zip(*(self._costs[kind] for kind in groups.UNHELD), strict=True)]
        return cost_pb2.GetCostSeriesResponse(
            steps=[write_range(*each) for each in self._axis.steps()],
            series=[
                cost_pb2.CostSeries(group=row, costs=costs)
                for row, costs in zip(rows, lay_out(lines, idle), strict=True)
            ],
            table=self._table if self._asked.has_table else None,
        )


def _folded(rows: Sequence[cost_pb2.CostGroup], most: int, by: GroupBy) -> list[cost_pb2.CostGroup]:
    """With the named ones after the first `most` among the smaller ones."""
    small = [each for each in rows[most:] if each.kind <= cost_pb2.GROUP_KIND_SMALLER]
    smaller = cost_pb2.CostGroup(name=smaller_name(by), kind=cost_pb2.GROUP_KIND_SMALLER)
    for field in smaller.DESCRIPTOR.fields:
        if field.type == field.TYPE_DOUBLE:
            setattr(smaller, field.name, sum(getattr(each, field.name) for each in small))
    return [*rows[:most], *([smaller] if small else []), *rows[most + len(small) :]]
