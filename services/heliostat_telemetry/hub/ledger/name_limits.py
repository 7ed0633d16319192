"""How many names a cluster and a namespace may bring into the rollups in 36 days.

Every query for all namespaces reads each rollup, so one sender with endless node types, teams or
apps would slow them all. Beyond its limit, a new name's money goes to a row such as
`(smaller teams)`. A name that is in stays in. The cluster's own rows keep all names.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from heliostat.cost.steps import OTHER, Step
from heliostat.storage import Database
from heliostat_telemetry.hub.ledger import team_costs
from heliostat_telemetry.hub.ledger.rollups import BLOCK_S, Copy

# `cluster` is the one that brought the name.
MIGRATION = """
    CREATE TABLE cost_names (
        block_s INTEGER NOT NULL,
        namespace TEXT NOT NULL,
        kind TEXT NOT NULL,
        name TEXT NOT NULL,
        cluster INTEGER NOT NULL,
        PRIMARY KEY (block_s, namespace, kind, name)
    ) WITHOUT ROWID
"""


class Limit(NamedTuple):
    cluster: int
    namespace: int


# A team counts once for each node type that it uses, and an app for each node type and team.
# A payer is a team in `team_costs`, and counts once.
LIMITS = {
    "pool": Limit(10, 1000),
    "node_type": Limit(200, 2000),
    "team": Limit(1000, 10_000),
    "payer": Limit(1000, 10_000),
    "app": Limit(1000, 10_000),
}
_FIELDS = ("node_type", "team", "app")


class NameLimits:
    def __init__(self, database: Database, namespace: str, cluster: int, time_s: int) -> None:
        self._database = database
        self._scope = time_s // BLOCK_S * BLOCK_S, namespace
        self._cluster = cluster

    def admits_pool(self, currency: str) -> bool:
        return not self._refused("pool", {currency: [currency]})

    def unnamed(self, pool: int, new: Copy, admitted: Copy) -> dict[str, list[str]]:
        """The names of each kind that are refused. Those of `admitted` need no look-up."""
        step, found = new.step, {}
        for field in _FIELDS:
            by_name = defaultdict(list)
            for each in sorted(_uses(step, field) - _uses(admitted.step, field)):
                by_name[each[-1]].append((pool, *each))
            if refused := self._refused(field, by_name):
                step = step.renamed(field, (step.names(field) - refused).__contains__)
                found[field] = sorted(refused)
        payers = sorted(team_costs.teams(new.teams) - team_costs.teams(admitted.teams))
        if refused := self._refused("payer", {each: [(pool, each)] for each in payers}):
            found["payer"] = sorted(refused)
        return found

    def _refused(self, kind: str, uses: Mapping[str, Collection[object]]) -> set[str]:
        run, scope = self._database.execute, (*self._scope, kind)
        where = "FROM cost_names WHERE block_s = ? AND namespace = ? AND kind = ?"
        refused, room = set(), None
        for name, each_use in uses.items():
            texts = (json.dumps(each, ensure_ascii=False) for each in each_use)
            query = f"SELECT 1 {where} AND name = ?"
            if not (new := [x for x in texts if not run(query, (*scope, x)).fetchone()]):
                continue
            if room is None:
                query = f"SELECT total(cluster = ?), count(*) {where}"
                own, all_ = run(query, (self._cluster, *scope)).fetchone()
                room = min(LIMITS[kind].cluster - own, LIMITS[kind].namespace - all_)
            if len(new) > room:
                refused.add(name)
                continue
            room -= len(new)
            self._database.executemany(
                "INSERT INTO cost_names VALUES (?, ?, ?, ?, ?)",
                [(*scope, each, self._cluster) for each in new],
            )
        return refused


def _uses(step: Step, field: str) -> set[tuple[str, ...]]:
    """Each ends with the name."""
    found: set[tuple[str, ...]]
    if field == "node_type":
        found = {(each.node_type,) for each in step.amounts}
    elif field == "team":
        found = {(each.node_type, each.team) for each in step.charges}
    else:
        found = {(each.node_type, each.team, each.app) for each in step.charges}
    return {each for each in found if each[-1] not in ("", OTHER[field])}
