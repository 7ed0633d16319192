"""Answers `GetCost` on a hub, a batch of clusters at a time and in bounded memory.

The rows add up to the total, whatever is stored between two batches. A query that needs each
cluster's own rows reads only the clusters that can change a named row. The rollups give the rest.
"""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Generator, Iterator
from functools import partial

from heliostat.api.telemetry.v1.cluster_info_pb2 import ClusterInfo
from heliostat.api.telemetry.v1.cost_pb2 import GetCostResponse
from heliostat.cost import groups
from heliostat.cost.accounts import Account, Activity, Amount
from heliostat.cost.groups import (
    MAX_GROUPS,
    SMALLER,
    Group,
    GroupBy,
    GroupKind,
    Row,
)
from heliostat.cost.steps import DAY_S
from heliostat.cost.stretches import US, joined, without
from heliostat.storage import Database
from heliostat.wire.cost import write_group
from heliostat_telemetry.cost_request import Query
from heliostat_telemetry.cost_servicer import range_of, write_sums
from heliostat_telemetry.cost_store import END_OF_TIME_S, CostStore, Stretch, Sums
from heliostat_telemetry.hub.cluster_table import INFO_COLUMNS, info_of
from heliostat_telemetry.hub.ledger import bounds, group_names, query_plan, team_costs
from heliostat_telemetry.hub.ledger.tally import OF_ONE_CLUSTER, Tally
from heliostat_telemetry.hub.selection import Selection


class CostQuery:
    """Call `read_more` until it returns False, and then `answer`."""

    def __init__(
        self, database: Database, query: Query, selection: Selection, *, uses_rollups: bool = True
    ) -> None:
        self._database = database
        self._query = query
        self._selection = selection
        # The rollups of what each team pays have no node types.
        is_beyond_rollups = query.node_type and query.by is GroupBy.TEAM and query.share_idle
        self.uses_rollups = uses_rollups and not selection.cluster and not is_beyond_rollups
        self._is_about_node_types = bool(query.node_type) or query.by is GroupBy.NODE_TYPE
        self._needs_clusters = query.by in OF_ONE_CLUSTER or (
            query.by is GroupBy.APP and query.share_idle
        )
        self.may_read_each_cluster = (
            not self.uses_rollups or self._needs_clusters or self._is_about_node_types
        )
        self.stretch: Stretch | None = None
        self._reading = self._read()
        self._tally = Tally(database, query)

    def read_more(self) -> bool:
        return next(self._reading, False)

    def answer(self) -> GetCostResponse:
        if not self.stretch:
            return GetCostResponse()
        self._tally.keep_entries()
        amounts = {
            Account(node_type, Activity(activity), bool(estimated)): Amount(*amount)
            for (node_type, activity, estimated), amount in self._tally.entries.items()
        }
        sums = Sums(amounts, self._tally.prorated, self._gaps(self.stretch))
        currency = next(iter(self._tally.currencies)) if len(self._tally.currencies) == 1 else ""
        answer = write_sums(self.stretch, sums, currency)
        if len(self._tally.currencies) > 1:
            answer.warnings.append(
                "these clusters may not all count in one currency: some use Heliostat's own rates "
                "in US dollars, and others the prices or rates of their policy; the sums add them "
                "up as they are"
            )
        if self._query.by:
            self._write_groups(answer, self._query.by)
        return answer

    def named_keys(self) -> list[tuple[str, str, int]]:
        """Of the named rows of the answer, once that has been given."""
        return list(self._tally.named)

    def _read(self) -> Iterator[bool]:
        database, query, selection = self._database, self._query, self._selection
        self.stretch = range_of(query, query_plan.extent(database, selection))
        if not self.stretch:
            return
        if self.uses_rollups and self._is_about_node_types:
            lacks = query_plan.rollups_lack_node_types(database, selection, self.stretch)
            self.uses_rollups = not lacks
        if self._needs_clusters or not self.uses_rollups:
            yield from self._read_clusters(self.stretch)
        else:
            yield from self._read_pools(self._tally, self.stretch)

    def _read_pools(self, tally: Tally, stretch: Stretch) -> Iterator[bool]:
        for batch in query_plan.by_pool(self._database, self._selection, stretch):
            tally.add(batch)
            yield True

    def _read_clusters(self, stretch: Stretch) -> Iterator[bool]:
        database, by, tally = self._database, self._query.by, self._tally
        clusters = query_plan.clusters_in(database, self._selection, stretch)
        needed = yield from self._needed(clusters, stretch)
        others = query_plan.in_batches(each for each in clusters if each.key not in needed)
        may_stop = self.uses_rollups
        if may_stop and by in OF_ONE_CLUSTER:
            others = bounds.by_largest_row(database, others, self._query, stretch)
        first = query_plan.in_batches(each for each in clusters if each.key in needed)
        for number, some in enumerate(itertools.chain(first if needed else (), others)):
            if not some:
                yield True
                continue
            has_no_row = by is GroupBy.APP or some[0].money < tally.least_named
            if by and may_stop and number and has_no_row and some[0].key not in needed:
                yield from self._read_pools(whole := Tally(database, self._query), stretch)
                rest = groups.NO_APP if by is GroupBy.APP else Group(GroupKind.SMALLER, SMALLER[by])
                if tally.complete(whole, rest):
                    return
                may_stop = False
            tally.add(query_plan.of_clusters(database, [each.key for each in some], stretch))
            yield True

    def _needed(
        self, clusters: query_plan.Clusters, stretch: Stretch
    ) -> Generator[bool, None, set[int]]:
        """Those that must be read however cheap: with an app, or perhaps with no known job."""
        query, needed = self._query, set[int]()
        if self.uses_rollups and query.share_idle and query.by in groups.OF_OWNERS:
            for some in query_plan.in_batches(clusters, times=10):
                keys = {each.key for each in some}
                having = partial(query_plan.having, self._database, keys, query.node_type)
                needed |= keys - having("job != '' AND charges.money > 0", stretch)
                if query.by is GroupBy.APP:
                    needed |= having("app != ''", (stretch[0] - DAY_S, stretch[1] + DAY_S))
                yield True
        return needed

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
        self._tally.keep_named(self._query.most if by in SMALLER else MAX_GROUPS)
        clusters = self._infos({cluster for *_, cluster in self._tally.named if cluster})
        others = sorted(self._tally.others.items())
        spellings = [[group.name] for group, _ in others] + [
            group_names.spellings(
                by, clusters[key].name if by is GroupBy.CLUSTER else name, of, clusters.get(key)
            )
            for name, of, key in self._tally.named
        ]
        names = group_names.distinct(spellings)[len(others) :]
        for name, ((own_name, _, key), figures) in zip(
            names, self._tally.named.items(), strict=True
        ):
            row = write_group(Group(GroupKind.NAMED, name), Row.of(figures))
            if key:
                row.cluster.CopyFrom(clusters[key])
            if by is GroupBy.JOB:
                row.job = own_name
            answer.groups.append(row)
        answer.groups.extend(write_group(group, Row.of(figures)) for group, figures in others)
        answer.unattributed_cost = self._tally.unattributed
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
    for batch in query_plan.by_pool(database, Selection(), (start_s, END_OF_TIME_S)):
        for key, rows, _ in team_costs.sums(database, batch.parts, ""):
            for kind, team in rows:
                if kind is GroupKind.NAMED:
                    found[team].add(batch.units[key].namespace)
    return dict(found)
