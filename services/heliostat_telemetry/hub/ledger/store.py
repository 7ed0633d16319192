"""Stores the steps that clusters send. Each takes the place of the last copy, so none counts twice.

The rows are in the tables of a cluster's own ledger, under a key for each pair of a cluster and a
ledger id. Within one cluster, a moment belongs to the first ledger that claimed it.
"""

import json
from collections.abc import Collection, Iterable
from typing import NamedTuple

from heliostat.api.telemetry.v1.cost_pb2 import (
    GetCostRequest,
    GetCostResponse,
    GetCostSeriesRequest,
)
from heliostat.cost.groups import GroupBy
from heliostat.cost.steps import DAY_S, HOUR_S, MAX_ROWS, Step
from heliostat.cost.stretches import US, Stretches, joined, length_us, without
from heliostat.errors import InvalidInputError, LimitExceededError
from heliostat.storage import Database
from heliostat_telemetry import cost_store
from heliostat_telemetry.cost_request import Query, read_query, read_series_query
from heliostat_telemetry.cost_store import CostStore
from heliostat_telemetry.hub.ledger import name_limits, rollups, team_costs
from heliostat_telemetry.hub.ledger.cost_query import CostQuery, team_namespaces
from heliostat_telemetry.hub.ledger.name_limits import NameLimits
from heliostat_telemetry.hub.ledger.query_plan import LACKS_NODE_TYPES
from heliostat_telemetry.hub.ledger.rollups import Copy
from heliostat_telemetry.hub.ledger.series_query import CostSeriesQuery
from heliostat_telemetry.hub.ledger.team_costs import TeamCosts
from heliostat_telemetry.hub.selection import Selection

# `first_us` and `last_us` bound the time that is covered. A ledger's `sent_us` is how far it has
# been sent, and its `pool` is that of its latest step. `size` is a number of rows. A step's `team`,
# `main_user` and `payer` are those of `_Owners`, and `unnamed` is the JSON of `NameLimits.unnamed`.
MIGRATION = f"""
    {cost_store.TABLES};
    CREATE TABLE pools (
        key INTEGER PRIMARY KEY AUTOINCREMENT,
        namespace TEXT NOT NULL,
        currency TEXT NOT NULL,
        first_us INTEGER,
        last_us INTEGER,
        UNIQUE (namespace, currency)
    );
    CREATE TABLE ledgers (
        key INTEGER PRIMARY KEY AUTOINCREMENT,
        cluster INTEGER NOT NULL,
        ledger_id TEXT NOT NULL,
        pool INTEGER,
        sent_us INTEGER NOT NULL DEFAULT 0,
        first_us INTEGER,
        last_us INTEGER,
        money REAL NOT NULL DEFAULT 0,
        size INTEGER NOT NULL,
        UNIQUE (cluster, ledger_id)
    );
    CREATE TABLE steps (
        ledger INTEGER NOT NULL,
        start_s INTEGER NOT NULL,
        step_s INTEGER NOT NULL,
        pool INTEGER NOT NULL,
        first_us INTEGER NOT NULL,
        last_us INTEGER NOT NULL,
        covered_us INTEGER NOT NULL,
        size INTEGER NOT NULL,
        team TEXT NOT NULL,
        main_user TEXT,
        payer TEXT,
        unnamed TEXT,
        PRIMARY KEY (ledger, start_s)
    ) WITHOUT ROWID;
    CREATE INDEX steps_by_pool ON steps (pool, start_s);
    CREATE INDEX hourly_steps ON steps (start_s) WHERE step_s = {HOUR_S};
    CREATE INDEX unnamed_steps ON steps (pool, start_s) WHERE {LACKS_NODE_TYPES};
    {team_costs.MIGRATION};
    {name_limits.MIGRATION}
"""

HOURS_KEPT_S = 2 * DAY_S
DAYS_KEPT_S = 1096 * DAY_S
MAX_AHEAD_S = HOUR_S
# A step without work is paid for by work this near to it, as when a cluster boots for a job.
NEAR_WORK_S = HOUR_S
NEAR_RAYJOB_WORK_S = DAY_S
# A query reads all of a cluster's rows in one go. Beyond half of this, its new steps name few jobs.
MAX_CLUSTER_ROWS = 600_000
CROWDED_STEP_ROWS = 100
# A query that cuts a day reads all of its rows. A cluster's other ledgers may have this many.
MAX_OTHERS_DAY_ROWS = 50_000
# What it costs to read a ledger or a step, beside its rows.
_OVERHEAD_ROWS = 50
_ROWS_PER_COMPACTION = 20_000
# The id of a cluster's ledger that is only added to. It has what the others once sent and have
# lost, and what they send once they are too many.
_ADDED = ""
_WIDEN = """
    first_us = min(coalesce(first_us, :first), :first),
    last_us = max(coalesce(last_us, :last), :last)
"""
_CUT = """
    first_us = iif(last_us > :before, max(first_us, :before), NULL),
    last_us = iif(last_us > :before, last_us, NULL)
"""


class _Sender(NamedTuple):
    cluster: int
    namespace: str
    ledger: int
    pool: int
    most_rows: int
    team: str = ""
    near_s: int = NEAR_WORK_S


class _Owners(NamedTuple):
    team: str
    """The cluster's, when the step was first stored."""
    main_user: str | None
    payer: str | None
    """Who got the idle cost, if nobody used the cluster."""


class _Removed(NamedTuple):
    step: Step
    teams: TeamCosts
    owners: _Owners | None
    """Those of its last part."""
    size: int
    is_admitted: bool
    """Its pool has room for all of its names."""


class HubLedger:
    """Not safe for use from two threads at once."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._run = database.execute

    def store(
        self, cluster_key: int, ledger_id: str, steps: Iterable[Step], currency: str, now_s: float
    ) -> None:
        """The caller opens the transaction. `cost_end_s` then says how far the steps were taken."""
        if ledger_id == _ADDED:
            raise InvalidInputError("ledger_id is required")
        query = "SELECT namespace, team, owner_kind FROM clusters WHERE key = ?"
        namespace, team, owner_kind = self._run(query, (cluster_key,)).fetchone()
        near_s = NEAR_RAYJOB_WORK_S if owner_kind == "RayJob" else NEAR_WORK_S
        ledger = self._ledger(cluster_key, ledger_id)
        pool = self._pool(cluster_key, namespace, currency, now_s)
        for step in steps:
            last_us = step.covered[-1][1]
            if (ahead_s := last_us / US - now_s) > MAX_AHEAD_S:
                raise InvalidInputError(
                    f"the costs reach {ahead_s / HOUR_S:,.1f} hours into the future; "
                    "check the clocks of the cluster and of the hub"
                )
            if (size := self._size(cluster_key)) > MAX_CLUSTER_ROWS:
                raise LimitExceededError(
                    f"this cluster's costs are at the limit of {MAX_CLUSTER_ROWS:,} rows"
                )
            sender = _Sender(cluster_key, namespace, ledger, pool, _most_rows(size), team, near_s)
            if step.start_s >= _kept_from_s(now_s) and not self._take(sender, step, now_s):
                break
            query = "UPDATE ledgers SET sent_us = max(sent_us, ?) WHERE key = ?"
            self._run(query, (last_us, ledger))

    def cost_end_s(self, cluster_key: int, ledger_id: str) -> float | None:
        query = "SELECT sent_us FROM ledgers WHERE cluster = ? AND ledger_id = ? AND sent_us"
        found = self._run(query, (cluster_key, ledger_id)).fetchone()
        return found[0] / US if found else None

    def hourly_from_s(self, now_s: float) -> int:
        return int(now_s - HOURS_KEPT_S) // DAY_S * DAY_S

    def query(self, request: GetCostRequest, selection: Selection) -> CostQuery:
        """It touches the database only in its own methods."""
        return CostQuery(self._database, _for_a_hub(read_query(request)), selection)

    def series(self, request: GetCostSeriesRequest, selection: Selection) -> CostSeriesQuery:
        """It touches the database only in its own methods."""
        asked = read_series_query(request)
        asked = asked._replace(query=_for_a_hub(asked.query))
        return CostSeriesQuery(self._database, asked, selection)

    def answer(self, request: GetCostRequest, selection: Selection) -> GetCostResponse:
        """In one go. For a report by cluster or by job, `query` lets other work in between."""
        query = self.query(request, selection)
        while query.read_more():
            pass
        return query.answer()

    def totals(self, cluster_keys: Collection[int]) -> dict[int, float]:
        """All that each has cost."""
        found = self._run(
            """
            SELECT cluster, max(sum(money), 0) FROM ledgers
            WHERE cluster IN (SELECT value FROM json_each(?)) GROUP BY cluster
            """,
            (json.dumps(list(cluster_keys)),),
        )
        return dict.fromkeys(cluster_keys, 0.0) | dict(found)

    def team_namespaces(self, start_s: float) -> dict[str, set[str]]:
        """Where each team has spent since the start of that UTC day, with shared idle cost."""
        return team_namespaces(self._database, start_s // DAY_S * DAY_S)

    def compact(self, now_s: float) -> bool:
        """Merge some old hours into days, or drop old days. Returns whether there may be more."""
        with self._database:
            return self._merge_hours(self.hourly_from_s(now_s)) or self._forget(_kept_from_s(now_s))

    def _ledger(self, cluster: int, ledger_id: str) -> int:
        query = "SELECT key FROM ledgers WHERE cluster = ? AND ledger_id = ?"
        found = self._run(query, (cluster, ledger_id)).fetchall()
        query = "INSERT INTO ledgers (cluster, ledger_id, size) VALUES (?, ?, ?) RETURNING key"
        found = found or self._run(query, (cluster, ledger_id, _OVERHEAD_ROWS)).fetchall()
        return int(found[0][0])

    def _pool(self, cluster: int, namespace: str, currency: str, now_s: float) -> int:
        query = "SELECT key FROM pools WHERE namespace = ? AND currency = ?"
        found = self._run(query, (namespace, currency)).fetchall()
        limits = NameLimits(self._database, namespace, cluster, int(now_s))
        if not found and not limits.admits_pool(currency):
            currency = ""
            found = self._run(query, (namespace, currency)).fetchall()
        query = "INSERT INTO pools (namespace, currency) VALUES (?, ?) RETURNING key"
        return int((found or self._run(query, (namespace, currency)).fetchall())[0][0])

    def _size(self, cluster: int) -> int:
        query = "SELECT sum(size) FROM ledgers WHERE cluster = ?"
        return int(self._run(query, (cluster,)).fetchone()[0])

    def _take(self, sender: _Sender, sent: Step, now_s: float) -> bool:
        """False if the sender must send that time again, by the day."""
        mine = CostStore(self._database, sender.ledger).covered(sent.start_s, sent.end_s)
        claimed = without(sent.covered, self._covered_by_others(sender, sent))
        fresh, lacking = without(claimed, mine), without(mine, sent.covered)
        if not claimed or (lacking and not fresh):
            return True
        if self._is_day_crowded(sender, sent.start_s // DAY_S * DAY_S):
            if fresh:
                self._add(self._adder(sender), _share(sent, fresh))
            return True
        if sent.step_s == HOUR_S and self._has_day(sender.ledger, sent.start_s):
            # The hour's last copy can no longer be told from the rest of its day.
            if fresh and mine and sent.start_s < self.hourly_from_s(now_s):
                return False
            if fresh:
                self._add(sender, _share(sent, fresh))
            return True
        if lacking:
            self._keep_rolled_back(sender, sent, lacking)
        self._replace(
            sender, self._remove(sender, sent.start_s, sent.step_s), _share(sent, claimed)
        )
        return True

    def _adder(self, sender: _Sender) -> _Sender:
        return sender._replace(ledger=self._ledger(sender.cluster, _ADDED))

    def _is_day_crowded(self, sender: _Sender, day_s: int) -> bool:
        (size,) = self._run(
            f"""
            SELECT total(steps.size + {_OVERHEAD_ROWS}) FROM ledgers JOIN steps ON ledger = key
            WHERE cluster = ? AND key != ? AND start_s BETWEEN ? AND ?
            """,
            (sender.cluster, sender.ledger, day_s, day_s + DAY_S - 1),
        ).fetchone()
        return bool(size > MAX_OTHERS_DAY_ROWS)

    def _covered_by_others(self, sender: _Sender, step: Step) -> Stretches:
        others = self._run(
            """
            SELECT key FROM ledgers
            WHERE cluster = ? AND key != ? AND last_us > ? AND first_us < ?
            """,
            (sender.cluster, sender.ledger, step.covered[0][0], step.covered[-1][1]),
        ).fetchall()
        stores = (CostStore(self._database, key) for (key,) in others)
        return joined(each for store in stores for each in store.covered(step.start_s, step.end_s))

    def _keep_rolled_back(self, sender: _Sender, sent: Step, lacking: Stretches) -> None:
        """Move the share of the time that a ledger has lost to a key that no step replaces."""
        adder = self._adder(sender)
        store = CostStore(self._database, sender.ledger)
        for start_s, step_s, pool, team in self._run(
            """
            SELECT start_s, step_s, pool, team FROM steps
            WHERE ledger = ? AND start_s BETWEEN ? AND ?
            """,
            (sender.ledger, sent.start_s, sent.end_s - 1),
        ).fetchall():
            if lost := without(store.covered(start_s, start_s + step_s), sent.covered):
                kept = _share(store.step(start_s, step_s), lost)
                self._add(adder._replace(pool=pool, team=team), kept)
        for each in lacking:
            store.uncover(*each)

    def _has_day(self, ledger: int, time_s: int) -> bool:
        query = "SELECT 1 FROM steps WHERE ledger = ? AND start_s = ? AND step_s = ?"
        return bool(self._run(query, (ledger, time_s // DAY_S * DAY_S, DAY_S)).fetchone())

    def _add(self, sender: _Sender, more: Step) -> None:
        step_s = DAY_S if self._has_day(sender.ledger, more.start_s) else more.step_s
        old = self._remove(sender, more.start_s // step_s * step_s, step_s)
        new = old.step.plus(more)._replace(covered=joined([*old.step.covered, *more.covered]))
        self._replace(sender, old, new)

    def _remove(self, sender: _Sender, start_s: int, step_s: int) -> _Removed:
        """Delete a ledger's rows within a step. They are then in the rollups of `sender.pool`."""
        store = CostStore(self._database, sender.ledger)
        found = self._run(
            """
            DELETE FROM steps WHERE ledger = ? AND start_s BETWEEN ? AND ?
            RETURNING start_s, step_s, pool, unnamed, size, team, main_user, payer
            """,
            (sender.ledger, start_s, start_s + step_s - 1),
        ).fetchall()
        is_admitted = True
        for at_s, length_s, pool, unnamed, *_ in found:
            if pool != sender.pool or unnamed:
                step, is_admitted = store.step(at_s, length_s), False
                teams = team_costs.read(self._database, sender.ledger, at_s, at_s + length_s)
                was = Copy.of(step, teams, json.loads(unnamed or "{}"))
                now = Copy.of(step, teams, {})
                rollups.replace(self._database, pool, was, was.emptied())
                rollups.replace(self._database, sender.pool, now.emptied(), now)
        step = store.step(start_s, step_s)
        teams = team_costs.read(self._database, sender.ledger, start_s, step.end_s)
        store.delete(start_s, step.end_s)
        team_costs.delete(self._database, sender.ledger, start_s, step.end_s)
        owners = _Owners(*max(found)[5:]) if found else None
        return _Removed(step, teams, owners, sum(each[4] for each in found), is_admitted)

    def _replace(self, sender: _Sender, old: _Removed, new: Step) -> None:
        """Share the new step's idle cost, and again that of unused steps that its work is near."""
        new, payer = new.limited(sender.most_rows), None
        team = old.owners.team if old.owners else sender.team
        first_us, last_us = new.covered[0][0], new.covered[-1][1]
        if (user := team_costs.main_user(new)) is None:
            payer = self._payer(sender, first_us, last_us, team)
        self._write(
            sender, old, new, team_costs.of_step(new, payer, team), _Owners(team, user, payer)
        )
        if user == (old.owners and old.owners.main_user):
            return
        for start_s, step_s, pool, was, *unused in self._run(
            """
            SELECT start_s, step_s, pool, payer, first_us, last_us, team FROM steps
            WHERE ledger = ? AND start_s BETWEEN ? AND ? AND main_user IS NULL
            """,
            (sender.ledger, new.start_s - 2 * DAY_S, new.end_s + DAY_S),
        ).fetchall():
            is_near = max(first_us - unused[0], unused[1] - last_us) <= sender.near_s * US
            if is_near and self._payer(sender, *unused) != was:
                of_pool = sender._replace(pool=pool)
                again = self._remove(of_pool, start_s, step_s)
                self._replace(of_pool, again, again.step)

    def _payer(self, sender: _Sender, first_us: int, last_us: int, team: str) -> str | None:
        """For a step without work: the main user of the nearest work, else the cluster's team."""
        found = self._run(
            f"""
            SELECT main_user, max(first_us - :first, :last - last_us) AS distance FROM steps
            WHERE ledger = :ledger AND main_user NOT NULL AND distance <= :near * {US}
                AND start_s BETWEEN :first / {US} - :near - {DAY_S} AND :last / {US} + :near
            ORDER BY distance, start_s LIMIT 1
            """,
            {"ledger": sender.ledger, "first": first_us, "last": last_us, "near": sender.near_s},
        ).fetchone()
        return str(found[0]) if found else team or None

    def _write(
        self, sender: _Sender, old: _Removed, new: Step, teams: TeamCosts, owners: _Owners
    ) -> None:
        limits = NameLimits(self._database, sender.namespace, sender.cluster, new.start_s)
        was = Copy.of(old.step, old.teams, {})
        admitted = was if old.is_admitted else was.emptied()
        unnamed = limits.unnamed(sender.pool, Copy(new, teams), admitted)
        store = CostStore(self._database, sender.ledger)
        store.add_to_step(new.start_s, new.step_s, new.amounts, new.charges)
        team_costs.add(self._database, sender.ledger, new.start_s, new.step_s, teams)
        for each in without(new.covered, old.step.covered):
            store.cover(*each)
        rollups.replace(self._database, sender.pool, was, Copy.of(new, teams, unnamed))
        # A query reads either the charges or the teams.
        size = len(new.amounts) + max(len(new.charges), len(teams)) + len(new.covered)
        values = {
            "ledger": sender.ledger,
            "start": new.start_s,
            "step": new.step_s,
            "pool": sender.pool,
            "first": new.covered[0][0],
            "last": new.covered[-1][1],
            "covered": length_us(new.covered),
            "size": size,
            **owners._asdict(),
            "unnamed": json.dumps(unnamed) if unnamed else None,
        }
        self._run(f"INSERT INTO steps VALUES (:{', :'.join(values)})", values)
        self._run(f"UPDATE pools SET {_WIDEN} WHERE key = :pool", values)
        self._run(
            f"""
            UPDATE ledgers SET pool = iif(last_us > :last, pool, :pool), {_WIDEN},
                money = money + :money, size = size + :size
            WHERE key = :ledger
            """,
            values | {"money": new.money - old.step.money, "size": size - old.size},
        )

    def _merge_hours(self, before_s: int) -> bool:
        rows = 0
        while rows < _ROWS_PER_COMPACTION:
            query = f"SELECT ledger, start_s FROM steps WHERE step_s = {HOUR_S} AND start_s < ?"
            if not (found := self._run(f"{query} LIMIT 1", (before_s,)).fetchone()):
                return False
            ledger, day_s = found[0], found[1] // DAY_S * DAY_S
            cluster, namespace, pool, team, payer = self._run(
                """
                SELECT cluster, namespace, steps.pool, team, payer FROM steps
                JOIN ledgers ON ledgers.key = ledger JOIN pools ON pools.key = steps.pool
                WHERE ledger = ? AND start_s < ? ORDER BY start_s DESC LIMIT 1
                """,
                (ledger, day_s + DAY_S),
            ).fetchone()
            sender = _Sender(cluster, namespace, ledger, pool, _most_rows(self._size(cluster)))
            old = self._remove(sender, day_s, DAY_S)
            day = old.step.limited(sender.most_rows)
            teams = team_costs.with_node_types(old.teams, day.names("node_type"))
            owners = _Owners(team, team_costs.main_user(day), payer)
            self._write(sender, old, day, teams, owners)
            rows += old.size + _OVERHEAD_ROWS
        return True

    def _forget(self, before_s: int) -> bool:
        run, before_us, rows = self._run, before_s * US, 0
        for (pool,) in run("SELECT key FROM pools WHERE first_us < ?", (before_us,)).fetchall():
            query = "SELECT ledger FROM steps WHERE pool = ? AND start_s < ? LIMIT 1"
            while found := run(query, (pool, before_s)).fetchone():
                if rows > _ROWS_PER_COMPACTION:
                    return True
                rows += self._forget_of_ledger(found[0], before_s) + _OVERHEAD_ROWS
            rollups.forget_before(self._database, pool, before_s)
            values = {"pool": pool, "before": before_us}
            run(f"UPDATE pools SET {_CUT} WHERE key = :pool", values)
        run("DELETE FROM ledgers WHERE last_us IS NULL AND sent_us <= ?", (before_us,))
        run("DELETE FROM cost_names WHERE block_s < ?", (before_s,))
        return False

    def _forget_of_ledger(self, ledger: int, before_s: int) -> int:
        CostStore(self._database, ledger).forget_before(before_s)
        team_costs.delete(self._database, ledger, 0, before_s)
        query = "DELETE FROM steps WHERE ledger = ? AND start_s < ? RETURNING size"
        size = sum(each for (each,) in self._run(query, (ledger, before_s)))
        values = {"ledger": ledger, "before": before_s * US, "size": size}
        self._run(f"UPDATE ledgers SET size = size - :size, {_CUT} WHERE key = :ledger", values)
        return int(size)


def _for_a_hub(query: Query) -> Query:
    """Every machine is in one cluster, so a cluster's row is the total of its own ledger."""
    is_whole = query.by in (GroupBy.CLUSTER, GroupBy.NAMESPACE)
    return query._replace(share_idle=query.share_idle or is_whole)


def _share(step: Step, stretches: Stretches) -> Step:
    """The part of a step that falls on some of the time that it covers."""
    if stretches == step.covered:
        return step
    share = length_us(stretches) / length_us(step.covered)
    return Step(step.start_s, step.step_s, stretches, {}, {}).plus(step, share)


def _most_rows(cluster_size: int) -> int:
    return CROWDED_STEP_ROWS if cluster_size > MAX_CLUSTER_ROWS // 2 else MAX_ROWS


def _kept_from_s(now_s: float) -> int:
    return int(now_s - DAYS_KEPT_S) // rollups.BLOCK_S * rollups.BLOCK_S
