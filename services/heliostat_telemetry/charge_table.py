"""The ledger's table of what each job was charged. `CostStore` keeps it in step with the costs."""

from collections.abc import Iterator, Mapping

from heliostat.cost.accounts import Activity
from heliostat.cost.groups import SMALLER, GroupBy
from heliostat.cost.owners import Charge, Charges, OwnerAccount
from heliostat.storage import Database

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

# For each length of step. There are three.
MAX_ROWS = 100_000

_ACCOUNT = "node_type, activity, estimated"
_KEY = f"step_s, start_s, {_ACCOUNT}, job, ray_cluster, team, app"
_PLACES = ", ".join("?" for _ in ("step_s", "start_s", *OwnerAccount._fields, *Charge._fields))
_SUMS = ", ".join(f"sum({name})" for name in Charge._fields)
_ADD = "ON CONFLICT DO UPDATE SET " + ", ".join(f"{x} = {x} + excluded.{x}" for x in Charge._fields)
# Whether a job is known matters to every report, but which job it is matters to only one.
_ANY_JOB = "iif(job = '', '', 'any'), ''"
_SELECTED = {
    GroupBy.JOB: "{name}, iif({name} = :smaller, '', ray_cluster), '', ''",
    GroupBy.TEAM: f"{_ANY_JOB}, {{name}}, ''",
    GroupBy.APP: f"{_ANY_JOB}, '', {{name}}",
    GroupBy.NODE_TYPE: f"{_ANY_JOB}, '', ''",
    GroupBy.CLUSTER: f"{_ANY_JOB}, '', ''",
    None: "job, ray_cluster, team, app",
}
_IN_RANGE = "start_s + step_s > :start AND start_s < :end AND :type IN ('', node_type)"


class ChargeTable:
    """The caller opens the transactions."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, start_s: float, step_s: int, charges: Charges, share: float) -> None:
        self._database.executemany(
            f"INSERT INTO charges VALUES ({_PLACES}) {_ADD}",
            [(step_s, start_s, *key, *Charge().plus(x, share)) for key, x in charges.items()],
        )

    def sums(
        self, start_s: float, end_s: float, node_type: str, by: GroupBy | None, most: int
    ) -> Iterator[tuple[int | None, int, OwnerAccount, Charge]]:
        """Each comes with its step's start, if the range cuts that step, and the step's length.

        Of the accounts' names, only those that `by` needs are right. None needs them all. Beyond
        the `most` most expensive they become one, so that a report needs little memory.
        """
        column = by.name.lower() if by and by in SMALLER else "job"
        name = f"iif({column} = '' OR {column} IN largest, {column}, :smaller)"
        rows = self._database.execute(
            f"""
            WITH largest AS (
                SELECT {column} FROM charges WHERE {_IN_RANGE} AND {column} NOT IN ('', :smaller)
                GROUP BY 1 ORDER BY sum(money + unused_money) DESC, 1 LIMIT :most
            )
            SELECT iif(start_s >= :start AND start_s + step_s <= :end, NULL, start_s), step_s,
                {_ACCOUNT}, {_SELECTED[by].format(name=name)}, {_SUMS}
            FROM charges WHERE {_IN_RANGE} GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9
            """,
            {
                "start": start_s,
                "end": end_s,
                "type": node_type,
                "most": most,
                "smaller": SMALLER.get(by, "") if by else "",
            },
        )
        for cut_s, step_s, of_type, activity, estimated, *rest in rows:
            key = OwnerAccount(of_type, Activity(activity), bool(estimated), *rest[:4])
            yield cut_s, step_s, key, Charge(*rest[4:])

    def crowded_before_s(self, step_s: int) -> float:
        """Steps before this time should be merged now, so that newer jobs keep their names."""
        query = "SELECT start_s FROM charges WHERE step_s = ? ORDER BY 1 DESC LIMIT 1 OFFSET ?"
        found = self._database.execute(query, (step_s, MAX_ROWS // 2)).fetchone()
        return float(found[0]) if found else 0.0

    def merge(self, old: Mapping[str, float]) -> None:
        """Merge the steps of the length `step` that start `before` into `longer` ones."""
        self._database.execute(
            f"""
            INSERT INTO charges
            SELECT :longer, start_s / :longer * :longer, {_ACCOUNT}, job, ray_cluster, team, app,
                {_SUMS}
            FROM charges WHERE step_s = :step AND start_s < :before
            GROUP BY 2, 3, 4, 5, 6, 7, 8, 9 {_ADD}
            """,
            old,
        )
        self._database.execute(
            "DELETE FROM charges WHERE step_s = :step AND start_s < :before", old
        )

    def trim(self, step_s: int) -> None:
        """The cheapest jobs lose their names, but keep their team and app.

        If that is not enough, the cheapest rows go, and their money then has no owner.
        """
        run = self._database.execute
        if excess := self._excess(step_s):
            # More than is needed, since the rows without names take room too.
            cheapest = {
                "step": step_s,
                "count": excess + MAX_ROWS // 10,
                "smaller": SMALLER[GroupBy.JOB],
            }
            chosen = f"""
                SELECT {{0}} FROM charges WHERE step_s = :step AND job NOT IN ('', :smaller)
                ORDER BY money + unused_money, {_KEY} LIMIT :count
            """
            run(
                f"""
                INSERT INTO charges
                SELECT step_s, start_s, {_ACCOUNT}, :smaller, '', team, app, {_SUMS}
                FROM ({chosen.format("*")}) WHERE true
                GROUP BY start_s, {_ACCOUNT}, team, app {_ADD}
                """,
                cheapest,
            )
            run(f"DELETE FROM charges WHERE ({_KEY}) IN ({chosen.format(_KEY)})", cheapest)
        if excess := self._excess(step_s):
            chosen = f"""
                SELECT {_KEY} FROM charges WHERE step_s = ? ORDER BY money + unused_money LIMIT ?
            """
            run(f"DELETE FROM charges WHERE ({_KEY}) IN ({chosen})", (step_s, excess))

    def forget_before(self, time_s: int) -> None:
        self._database.execute("DELETE FROM charges WHERE start_s < ?", (time_s,))

    def _excess(self, step_s: int) -> int:
        query = "SELECT count(*) FROM charges WHERE step_s = ?"
        return max(int(self._database.execute(query, (step_s,)).fetchone()[0]) - MAX_ROWS, 0)
