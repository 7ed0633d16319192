"""Answers `GetCost` on a hub, a batch of clusters at a time and in bounded memory.

The total and the rows come from the same reading of each batch. So they agree, whatever is stored
between two batches.
"""

import heapq
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from heliostat.api.telemetry.v1.cluster_info_pb2 import ClusterInfo
from heliostat.api.telemetry.v1.cost_pb2 import GetCostResponse
from heliostat.cost import groups
from heliostat.cost.accounts import Account, Activity, Amount
from heliostat.cost.groups import (
    MAX_GROUPS,
    MONEY,
    SMALLER,
    Figures,
    Group,
    GroupBy,
    GroupKind,
    Row,
)
from heliostat.cost.steps import OTHER
from heliostat.cost.stretches import US, joined, without
from heliostat.storage import Database
from heliostat.wire.cost import MAX_ENTRIES, write_group
from heliostat_telemetry.charge_table import sum_charges
from heliostat_telemetry.cost_servicer import Query, range_of, write_sums
from heliostat_telemetry.cost_store import END_OF_TIME_S, CostStore, Stretch, Sums, sum_costs
from heliostat_telemetry.hub.cluster_table import INFO_COLUMNS, info_of
from heliostat_telemetry.hub.ledger import group_names, query_plan
from heliostat_telemetry.hub.ledger.query_plan import Batch
from heliostat_telemetry.hub.selection import Selection

# A named row, its namespace and its cluster's key. The last two are empty if it can span several.
_Owner = tuple[str, str, int]
_OF_ONE_CLUSTER = (GroupBy.JOB, GroupBy.CLUSTER)


class CostQuery:
    """Call `read_more` until it returns False, and then `answer`."""

    def __init__(
        self, database: Database, query: Query, selection: Selection, *, uses_rollups: bool = True
    ) -> None:
        self._database = database
        self._query = query
        self._selection = selection
        self.reads_each_cluster = (
            not uses_rollups
            or bool(selection.cluster)
            or query.by in _OF_ONE_CLUSTER
            or (query.by is GroupBy.APP and query.share_idle)
        )
        self._stretch: Stretch | None = None
        self._reading = self._read()
        self._entries: dict[tuple[str, int, int], list[float]] = {}
        self._named: dict[_Owner, Figures] = {}
        self._others: dict[Group, Figures] = {}
        self._unattributed = self._prorated = 0.0
        self._currencies: set[str] = set()

    def read_more(self) -> bool:
        return next(self._reading, False)

    def answer(self) -> GetCostResponse:
        if not self._stretch:
            return GetCostResponse()
        self._fold_entries()
        amounts = {
            Account(node_type, Activity(activity), bool(estimated)): Amount(*amount)
            for (node_type, activity, estimated), amount in self._entries.items()
        }
        sums = Sums(amounts, self._prorated, self._gaps(self._stretch))
        currency = next(iter(self._currencies)) if len(self._currencies) == 1 else ""
        answer = write_sums(self._stretch, sums, currency)
        if len(self._currencies) > 1:
            answer.warnings.append(
                "these clusters may not all count in one currency: some use Heliostat's own rates "
                "in US dollars, and others the prices or rates of their policy; the sums add them "
                "up as they are"
            )
        if self._query.by:
            self._write_groups(answer, self._query.by)
        return answer

    def _read(self) -> Iterator[bool]:
        database, query, selection = self._database, self._query, self._selection
        self._stretch = range_of(query, query_plan.extent(database, selection))
        if not self._stretch:
            return
        plan = query_plan.by_cluster if self.reads_each_cluster else query_plan.by_pool
        for batch in plan(database, selection, self._stretch):
            self._add(batch)
            yield True

    def _add(self, batch: Batch) -> None:
        by, sums = self._query.by, self._entries
        for key, entries, charges, prorated in _read_units(self._database, batch, self._query):
            unit = batch.units[key]
            self._prorated += prorated
            self._currencies |= unit.currencies
            for each in entries:
                amount = sums.setdefault(each[:3], [0.0, 0.0])
                amount[0] += each[3]
                amount[1] += each[4]
            if not by:
                continue
            rows, unattributed = groups.split(
                entries,
                charges,
                by,
                unit.namespace if by is GroupBy.NAMESPACE else "a cluster",
                share_idle=self._query.share_idle,
                fallback=unit.team if by is GroupBy.TEAM else "",
            )
            self._unattributed += unattributed
            cluster = key if by in _OF_ONE_CLUSTER else 0
            namespace = unit.namespace if cluster or by is GroupBy.APP else ""
            for group, figures in rows.items():
                if group.kind is GroupKind.NAMED:
                    groups.add(self._named, (group.name, namespace, cluster), figures)
                else:
                    groups.add(self._others, group, figures)
        if len(self._named) > 2 * MAX_GROUPS:
            self._fold_named(MAX_GROUPS)
        if len(sums) > 4 * MAX_ENTRIES:
            self._fold_entries()

    def _fold_named(self, most: int) -> None:
        """Only the most expensive keep their rows, in order."""
        by, named = self._query.by, self._named
        kept = heapq.nsmallest(most, named, key=lambda each: (-named[each][MONEY], each))
        self._named = {each: named.pop(each) for each in kept}
        if named and by:
            smaller = Group(GroupKind.SMALLER, SMALLER.get(by, OTHER["node_type"]))
            groups.add(self._others, smaller, list(map(sum, zip(*named.values(), strict=True))))

    def _fold_entries(self) -> None:
        entries = self._entries
        cheapest = sorted(entries, key=lambda each: entries[each][1], reverse=True)[MAX_ENTRIES:]
        for each in cheapest:
            groups.add(entries, (OTHER["node_type"], *each[1:]), entries.pop(each))

    def _gaps(self, stretch: Stretch) -> list[Stretch]:
        """Those of one cluster within its life. Among many, some cluster is always missing."""
        if not self._selection.cluster:
            return []
        test, values = self._selection.as_sql()
        found = self._database.execute(
            f"""
            SELECT cluster, min(first_us), max(last_us), json_group_array(ledgers.key)
            FROM clusters JOIN ledgers ON cluster = clusters.key WHERE {test}
            GROUP BY cluster HAVING max(last_us) > :start AND min(first_us) < :end LIMIT 2
            """,
            values | {"start": stretch[0] * US, "end": stretch[1] * US},
        ).fetchall()
        if len(found) != 1:
            return []
        ((_, first_us, last_us, ledgers),) = found
        life = max(first_us, round(stretch[0] * US)), min(last_us, round(stretch[1] * US))
        stores = (CostStore(self._database, key) for key in json.loads(ledgers))
        covered = joined(each for store in stores for each in store.covered(*stretch))
        return [(from_us / US, to_us / US) for from_us, to_us in without([life], covered)]

    def _write_groups(self, answer: GetCostResponse, by: GroupBy) -> None:
        self._fold_named(self._query.most if by in SMALLER else MAX_GROUPS)
        clusters = self._infos({cluster for *_, cluster in self._named if cluster})
        others = sorted(self._others.items())
        spellings = [[group.name] for group, _ in others] + [
            group_names.spellings(
                by, clusters[key].name if by is GroupBy.CLUSTER else name, of, clusters.get(key)
            )
            for name, of, key in self._named
        ]
        names = group_names.distinct(spellings)[len(others) :]
        for name, ((*_, key), figures) in zip(names, self._named.items(), strict=True):
            row = write_group(Group(GroupKind.NAMED, name), Row.of(figures))
            if key:
                row.cluster.CopyFrom(clusters[key])
            answer.groups.append(row)
        answer.groups.extend(write_group(group, Row.of(figures)) for group, figures in others)
        answer.unattributed_cost = self._unattributed
        answer.sampled_cost = math.fsum(each.sampled_cost for each in answer.groups)

    def _infos(self, keys: set[int]) -> dict[int, ClusterInfo]:
        rows = self._database.execute(
            f"""
            SELECT key, {INFO_COLUMNS} FROM clusters WHERE key IN (SELECT value FROM json_each(?))
            """,
            (json.dumps(list(keys)),),
        )
        return {key: info_of(*columns) for key, *columns in rows}


def team_namespaces(database: Database, start_s: float) -> dict[str, set[str]]:
    found = defaultdict(set)
    query = Query(start_s, END_OF_TIME_S, "", GroupBy.TEAM, share_idle=True, most=MAX_GROUPS)
    for batch in query_plan.by_pool(database, Selection(), (start_s, END_OF_TIME_S)):
        for key, entries, charges, _ in _read_units(database, batch, query):
            namespace, team, _ = batch.units[key]
            rows, _ = groups.split(entries, charges, GroupBy.TEAM, share_idle=True, fallback=team)
            for group in rows:
                if group.kind is GroupKind.NAMED:
                    found[group.name].add(namespace)
    return dict(found)


def _read_units(
    database: Database, batch: Batch, query: Query
) -> Iterator[tuple[int, list[groups.EntrySum], list[groups.ChargeSum], float]]:
    """Each unit's key, entries and charges, and how much of its money is prorated."""
    entries: defaultdict[int, list[Any]] = defaultdict(list)
    prorated: defaultdict[int, float] = defaultdict(float)
    for row in sum_costs(database, batch.parts, query.node_type):
        entries[row[0]].append(row[1:6])
        prorated[row[0]] += row[6]
    charges: defaultdict[int, list[Any]] = defaultdict(list)
    if query.by:
        # One cluster alone can have more jobs than fit in memory.
        most = MAX_GROUPS if len(batch.units) == 1 and query.by is GroupBy.JOB else None
        for row in sum_charges(database, batch.parts, query.node_type, query.by, most):
            charges[row[0]].append(row[1:])
    for key, own in entries.items():
        yield key, own, charges[key], prorated[key]
