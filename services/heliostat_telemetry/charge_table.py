"""The ledger's table of what each job was charged. `CostStore` keeps it in step with the costs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from heliostat.cost.groups import JOB_OF_CLUSTER, OF_OWNERS, SMALLER, GroupBy
from heliostat.cost.owners import Charge, Charges, OwnerAccount
from heliostat.storage import Database
from heliostat_telemetry.ledger_parts import (
    IN_NAMES,
    PARTS,
    Grain,
    Part,
    account_of,
    kept,
    parameters,
    rows_of,
    smaller_name,
    sums_of,
    unit_of,
)

MIGRATION = """
    CREATE TABLE charges (
        step_s INTEGER NOT NULL,
        start_s INTEGER NOT NULL,
        node_type TEXT NOT NULL,
        activity INTEGER NOT NULL,
        estimated INTEGER NOT NULL,
        job TEXT NOT NULL,
        ray_cluster TEXT NOT NULL,
        team TEXT NOT NULL,
        app TEXT NOT NULL,
        host_seconds REAL NOT NULL,
        money REAL NOT NULL,
        sampled_money REAL NOT NULL,
        cpu_seconds REAL NOT NULL,
        gpu_seconds REAL NOT NULL,
        unused_seconds REAL NOT NULL,
        unused_money REAL NOT NULL,
        PRIMARY KEY (step_s, start_s, node_type, activity, estimated, job, ray_cluster, team, app)
    ) WITHOUT ROWID;
    CREATE TABLE cluster (
        id INTEGER PRIMARY KEY CHECK (id = 0), name TEXT NOT NULL, currency TEXT NOT NULL
    )
"""

# As it is from version 3 on.
TABLE = """
    CREATE TABLE charges (
        key INTEGER NOT NULL,
        step_s INTEGER NOT NULL,
        start_s INTEGER NOT NULL,
        node_type TEXT NOT NULL,
        activity INTEGER NOT NULL,
        estimated INTEGER NOT NULL,
        job TEXT NOT NULL,
        ray_cluster TEXT NOT NULL,
        team TEXT NOT NULL,
        app TEXT NOT NULL,
        host_seconds REAL NOT NULL,
        money REAL NOT NULL,
        sampled_money REAL NOT NULL,
        cpu_seconds REAL NOT NULL,
        gpu_seconds REAL NOT NULL,
        unused_seconds REAL NOT NULL,
        unused_money REAL NOT NULL,
        PRIMARY KEY (
            key, start_s, step_s, node_type, activity, estimated, job, ray_cluster, team, app
        )
    ) WITHOUT ROWID
"""

# For each length of step. There are three.
MAX_ROWS = 100_000

_ACCOUNT = "node_type, activity, estimated"
_KEY = f"key, step_s, start_s, {_ACCOUNT}, job, ray_cluster, team, app"
_PLACES = ", ".join("?" * (3 + len(OwnerAccount._fields) + len(Charge._fields)))
_SUMS = ", ".join(f"sum({name})" for name in Charge._fields)
_ADD = "ON CONFLICT DO UPDATE SET " + ", ".join(f"{x} = {x} + excluded.{x}" for x in Charge._fields)
# Whether a job is known matters to every report, but which job it is matters to only one.
ANY_JOB = "any"
_ANY_JOB = f"iif(job = '', '', '{ANY_JOB}')"
# The job, the Ray cluster, the team and the app. None is for one that the report does not need.
_SELECTED = {
    GroupBy.JOB: ("{name}", "iif({name} = :smaller, '', ray_cluster)", None, None),
    GroupBy.TEAM: (_ANY_JOB, None, "{name}", None),
    GroupBy.APP: (_ANY_JOB, None, None, "{name}"),
    None: ("job", "ray_cluster", "team", "app"),
}


def sum_charges(
    database: Database,
    parts: Sequence[Part],
    node_type: str,
    by: GroupBy | None,
    most: int | None = None,
    grain: Grain | None = None,
) -> Iterator[Any]:
    """In order of unit. Each row has its unit and the fields of a `ChargeSum`.

    Of the accounts' names, only those that `by` needs are right. None needs them all. Beyond the
    `most` most expensive they become one, so that a report needs little memory.
    """
    column = by.name.lower() if by and by in OF_OWNERS else "job"
    names = _names(by, kept(column) if grain else column)
    if grain and by is GroupBy.JOB:
        # A job has the name that it has over the whole range, even in a step that it has alone.
        long = f"printf('{JOB_OF_CLUSTER}', job, ray_cluster)"
        names[:2] = f"iif(ray_cluster != '' AND {long} {IN_NAMES}, {long}, {names[0]})", None
    account, keys = account_of(grain)
    query = f"""
        SELECT {unit_of("charges", grain)}, {account}, {_listed(names)},
            {sums_of(Charge._fields, grain)}
        FROM {rows_of("charges")} GROUP BY 1, {keys}, {", ".join(filter(None, names))}
    """
    if most:
        query = f"""
            , sums (unit, {", ".join(OwnerAccount._fields + Charge._fields)})
            AS MATERIALIZED ({query}), largest AS (
                SELECT {column} FROM sums WHERE {column} NOT IN ('', :smaller)
                GROUP BY 1 ORDER BY sum(money + unused_money) DESC, 1 LIMIT :most
            )
            SELECT unit, {_ACCOUNT}, {_listed(_names(by, kept(column, "IN largest")))}, {_SUMS}
            FROM sums GROUP BY 1, 2, 3, 4, 5, 6, 7, 8
        """
    values = parameters(parts, node_type, grain) | {"most": most, "smaller": smaller_name(by)}
    return database.execute(f"WITH {PARTS} {query}", values)


def _names(by: GroupBy | None, name: str) -> list[str | None]:
    return [x and x.format(name=name) for x in _SELECTED.get(by, (_ANY_JOB, None, None, None))]


def _listed(names: Sequence[str | None]) -> str:
    return ", ".join(each or "''" for each in names)


class ChargeTable:
    """The rows of one key. The caller opens the transactions."""

    def __init__(self, database: Database, key: int) -> None:
        self._database = database
        self._key = key

    def add(self, start_s: float, step_s: int, charges: Charges, share: float) -> None:
        self._database.executemany(
            f"INSERT INTO charges VALUES ({_PLACES}) {_ADD}",
            [
                (self._key, step_s, start_s, *key, *(x if share == 1 else Charge().plus(x, share)))
                for key, x in charges.items()
            ],
        )

    def crowded_before_s(self, step_s: int) -> float:
        """Steps before this time should be merged now, so that newer jobs keep their names."""
        found = self._database.execute(
            """
            SELECT start_s FROM charges WHERE key = ? AND step_s = ?
            ORDER BY 1 DESC LIMIT 1 OFFSET ?
            """,
            (self._key, step_s, MAX_ROWS // 2),
        ).fetchone()
        return float(found[0]) if found else 0.0

    def merge(self, old: Mapping[str, float]) -> None:
        """Merge the steps of the length `step` that start `before` into `longer` ones."""
        self._database.execute(
            f"""
            INSERT INTO charges
            SELECT key, :longer, start_s / :longer * :longer, {_ACCOUNT}, job, ray_cluster, team,
                app, {_SUMS}
            FROM charges WHERE key = :key AND step_s = :step AND start_s < :before
            GROUP BY 3, 4, 5, 6, 7, 8, 9, 10 {_ADD}
            """,
            old,
        )
        self._database.execute(
            "DELETE FROM charges WHERE key = :key AND step_s = :step AND start_s < :before", old
        )

    def trim(self, step_s: int) -> None:
        """The cheapest jobs lose their names, but keep their team and app.

        If that is not enough, the cheapest rows go, and their money then has no owner.
        """
        run = self._database.execute
        if excess := self._excess(step_s):
            # More than is needed, since the rows without names take room too.
            cheapest = {
                "key": self._key,
                "step": step_s,
                "count": excess + MAX_ROWS // 10,
                "smaller": SMALLER[GroupBy.JOB],
            }
            chosen = f"""
                SELECT {{0}} FROM charges
                WHERE key = :key AND step_s = :step AND job NOT IN ('', :smaller)
                ORDER BY money + unused_money, {_KEY} LIMIT :count
            """
            run(
                f"""
                INSERT INTO charges
                SELECT key, step_s, start_s, {_ACCOUNT}, :smaller, '', team, app, {_SUMS}
                FROM ({chosen.format("*")}) WHERE true
                GROUP BY start_s, {_ACCOUNT}, team, app {_ADD}
                """,
                cheapest,
            )
            run(f"DELETE FROM charges WHERE ({_KEY}) IN ({chosen.format(_KEY)})", cheapest)
        if excess := self._excess(step_s):
            chosen = f"""
                SELECT {_KEY} FROM charges WHERE key = ? AND step_s = ?
                ORDER BY money + unused_money LIMIT ?
            """
            run(f"DELETE FROM charges WHERE ({_KEY}) IN ({chosen})", (self._key, step_s, excess))

    def _excess(self, step_s: int) -> int:
        query = "SELECT count(*) FROM charges WHERE key = ? AND step_s = ?"
        (count,) = self._database.execute(query, (self._key, step_s)).fetchone()
        return max(int(count) - MAX_ROWS, 0)
