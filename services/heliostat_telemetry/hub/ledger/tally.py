"""Adds up the batches of one cost query, in bounded memory."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from heliostat.cost import groups
from heliostat.cost.groups import MAX_GROUPS, MONEY, SMALLER, Figures, Group, GroupBy, GroupKind
from heliostat.cost.steps import OTHER
from heliostat.storage import Database
from heliostat.wire.cost import MAX_ENTRIES
from heliostat_telemetry.charge_table import sum_charges
from heliostat_telemetry.cost_request import Query
from heliostat_telemetry.cost_store import sum_costs
from heliostat_telemetry.hub.ledger import team_costs
from heliostat_telemetry.hub.ledger.query_plan import Batch

OF_ONE_CLUSTER = (GroupBy.JOB, GroupBy.CLUSTER)
"""Their rows never span clusters."""
A_CLUSTER = "a cluster"
"""The name of each cluster's row, until the end."""
# Less than this part of a total is what rounding leaves behind.
_ROUNDING = 1e-11


class Tally:
    def __init__(self, database: Database, query: Query) -> None:
        self._database = database
        self._query = query
        self.entries: dict[tuple[str, int, int], list[float]] = {}
        self.named: dict[tuple[str, str, int], Figures] = {}
        """By name, namespace and cluster. The last two are empty if a row can span several."""
        self.others: dict[Group, Figures] = {}
        self.unattributed = self.prorated = 0.0
        self.currencies: set[str] = set()
        self.least_named = 0.0
        """A row that costs less than this will not be named."""

    def add(self, batch: Batch) -> None:
        by, sums = self._query.by, self.entries
        entries: defaultdict[int, list[Any]] = defaultdict(list)
        for row in sum_costs(self._database, batch.parts, self._query.node_type):
            entries[row[0]].append(row[1:6])
            amount = sums.setdefault(row[1:4], [0.0, 0.0])
            amount[0] += row[4]
            amount[1] += row[5]
            self.prorated += row[6]
        for key in entries:
            self.currencies |= batch.units[key].currencies
        for key, rows, unattributed in _split(self._database, batch, self._query, entries):
            unit = batch.units[key]
            self.unattributed += unattributed
            cluster = key if by in OF_ONE_CLUSTER else 0
            namespace = unit.namespace if cluster or by is GroupBy.APP else ""
            for group, figures in rows.items():
                if group.kind is GroupKind.NAMED:
                    groups.add(self.named, (group.name, namespace, cluster), figures)
                else:
                    groups.add(self.others, group, figures)
        # A row that spans clusters may yet grow.
        most = self._query.most if by in OF_ONE_CLUSTER else MAX_GROUPS
        if len(self.named) > most * (1.1 if by in OF_ONE_CLUSTER else 2):
            self.keep_named(most)
        if len(sums) > 4 * MAX_ENTRIES:
            self.keep_entries()

    def keep_named(self, most: int) -> None:
        """Only the most expensive keep their rows, in order."""
        by, named = self._query.by, self.named
        kept = heapq.nsmallest(most, named, key=lambda each: (-named[each][MONEY], each))
        self.named = {each: named.pop(each) for each in kept}
        if named and by:
            self.least_named = self.named[kept[-1]][MONEY]
            smaller = Group(GroupKind.SMALLER, SMALLER.get(by, OTHER["node_type"]))
            groups.add(self.others, smaller, _total(named.values()))

    def keep_entries(self) -> None:
        """Only the most expensive keep their node type."""
        entries = self.entries
        cheapest = sorted(entries, key=lambda each: entries[each][1], reverse=True)[MAX_ENTRIES:]
        for each in cheapest:
            groups.add(entries, (OTHER["node_type"], *each[1:]), entries.pop(each))

    def complete(self, whole: "Tally", rest: Group) -> bool:
        """Take the totals from the rollups' tally, and give `rest` what was not read here.

        Returns False, and changes nothing, if they have meanwhile fallen below what was read.
        """
        # A pool shares idle cost that one of its clusters alone would leave without an owner.
        own = (*groups.UNHELD, GroupKind.SMALLER) if self._query.share_idle else ()
        others = {x: row for x, row in self.others.items() if x.kind in own and x != rest} | {
            x: row for x, row in whole.others.items() if x.kind not in own and x.kind > rest.kind
        }
        total = _total([*whole.named.values(), *whole.others.values()])
        known = _total([*self.named.values(), *others.values()])
        left = [all_ - part for all_, part in zip(total, known, strict=True)]
        if left[MONEY] < -total[MONEY] * _ROUNDING:
            return False
        left[groups.SHARED] += _unheld_money(whole.others) - _unheld_money(others)
        if any(each > all_ * _ROUNDING for each, all_ in zip(left, total, strict=True)):
            others[rest] = [max(each, 0.0) for each in left]
        self.others, self.entries, self.currencies = others, whole.entries, whole.currencies
        self.unattributed, self.prorated = whole.unattributed, whole.prorated
        return True


def _total(rows: Iterable[Figures]) -> Figures:
    return list(map(sum, zip([0.0] * (groups.SHARED + 1), *rows, strict=True)))


def _unheld_money(rows: dict[Group, Figures]) -> float:
    return sum(figures[MONEY] for group, figures in rows.items() if group.kind in groups.UNHELD)


def _split(
    database: Database, batch: Batch, query: Query, entries: dict[int, list[groups.EntrySum]]
) -> Iterator[tuple[int, groups.Rows, float]]:
    """Each unit's key, its rows, and the money for resources that an unknown job held."""
    by = query.by
    if by is GroupBy.TEAM and query.share_idle:
        yield from team_costs.sums(database, batch.parts, query.node_type)
    elif by:
        charges: defaultdict[int, list[Any]] = defaultdict(list)
        # One cluster alone can have more jobs than fit in memory.
        most = MAX_GROUPS if len(batch.units) == 1 and by is GroupBy.JOB else None
        for row in sum_charges(database, batch.parts, query.node_type, by, most):
            charges[row[0]].append(row[1:])
        for key, own in entries.items():
            whole = batch.units[key].namespace if by is GroupBy.NAMESPACE else A_CLUSTER
            yield key, *groups.split(own, charges[key], by, whole, share_idle=query.share_idle)
