"""Costs in SQLite, in steps that grow with their age, and the stretches of time that they cover."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import structlog

from heliostat.api.hub.v1.report_pb2 import CostStep
from heliostat.cost import steps
from heliostat.cost.accounts import Account, Activity, Amount, Amounts
from heliostat.cost.groups import MAX_GROUPS, OF_OWNERS, GroupBy
from heliostat.cost.meter import STEP_S, Period, in_steps
from heliostat.cost.owners import Charge, Charges, OwnerAccount, add_to, within
from heliostat.cost.steps import DAY_S, HOUR_S, Step
from heliostat.cost.stretches import US, Stretches, length_us, without
from heliostat.storage import Database
from heliostat.wire.cost import write_step
from heliostat_telemetry import charge_table
from heliostat_telemetry.hub_sender import tables as sender_tables
from heliostat_telemetry.ledger_parts import (
    PARTS,
    Grain,
    Part,
    account_of,
    parameters,
    rows_of,
    sums_of,
    unit_of,
)

log = structlog.get_logger()

FILE_NAME = "ledger.sqlite"

# As they are from version 3 on. A hub has the same ones, with a key for each cluster's ledger.
TABLES = f"""
    CREATE TABLE costs (
        key INTEGER NOT NULL,
        start_s INTEGER NOT NULL,
        step_s INTEGER NOT NULL,
        node_type TEXT NOT NULL,
        activity INTEGER NOT NULL,
        estimated INTEGER NOT NULL,
        host_seconds REAL NOT NULL,
        money REAL NOT NULL,
        PRIMARY KEY (key, start_s, step_s, node_type, activity, estimated)
    ) WITHOUT ROWID;
    CREATE TABLE covered (
        key INTEGER NOT NULL,
        start_us INTEGER NOT NULL,
        end_us INTEGER NOT NULL,
        PRIMARY KEY (key, start_us)
    ) WITHOUT ROWID;
    {charge_table.TABLE}
"""

MIGRATIONS = (
    """
    CREATE TABLE costs (
        start_s INTEGER NOT NULL,
        step_s INTEGER NOT NULL,
        node_type TEXT NOT NULL,
        activity INTEGER NOT NULL,
        estimated INTEGER NOT NULL,
        host_seconds REAL NOT NULL,
        money REAL NOT NULL,
        PRIMARY KEY (start_s, step_s, node_type, activity, estimated)
    ) WITHOUT ROWID;
    CREATE TABLE covered (start_us INTEGER PRIMARY KEY, end_us INTEGER NOT NULL)
    """,
    charge_table.MIGRATION,
    f"""
    ALTER TABLE costs RENAME TO old_costs;
    ALTER TABLE covered RENAME TO old_covered;
    ALTER TABLE charges RENAME TO old_charges;
    {TABLES};
    INSERT INTO costs SELECT 0, * FROM old_costs;
    DROP TABLE old_costs;
    INSERT INTO covered SELECT 0, * FROM old_covered;
    DROP TABLE old_covered;
    INSERT INTO charges SELECT 0, * FROM old_charges;
    DROP TABLE old_charges;
    CREATE TABLE ledger (id TEXT NOT NULL);
    INSERT INTO ledger VALUES (lower(hex(randomblob(16))));
    {sender_tables.MIGRATION}
    """,
)

# Each step, and for how long it is kept before it is merged into the next or dropped.
TIERS = ((STEP_S, 2 * DAY_S), (HOUR_S, 90 * DAY_S), (DAY_S, 3653 * DAY_S))
MAX_ROWS = 2_000_000
MAX_STRETCHES = 100_000

END_OF_TIME_S = 2**40
_WITHIN = "key = ? AND start_s >= ? AND start_s < ?"
_ADD = """
    ON CONFLICT DO UPDATE
    SET host_seconds = host_seconds + excluded.host_seconds, money = money + excluded.money
"""

Stretch = tuple[float, float]


@dataclass(slots=True)
class Sums:
    amounts: dict[Account, Amount] = field(default_factory=dict)
    prorated_money: float = 0.0
    gaps: list[Stretch] = field(default_factory=list)


def sum_costs(
    database: Database, parts: Sequence[Part], node_type: str, grain: Grain | None = None
) -> Iterator[Any]:
    """In order of unit. Each row has its unit, the fields of an `EntrySum` and prorated money."""
    account, keys = account_of(grain)
    return database.execute(
        f"""
        WITH {PARTS}
        SELECT {unit_of("costs", grain)}, {account},
            {sums_of([*Amount._fields, "(share < 1) * money"], grain)}
        FROM {rows_of("costs")} GROUP BY 1, {keys}
        """,
        parameters(parts, node_type, grain),
    )


class CostStore:
    """The rows of one key, which is 0 for a cluster's own ledger. Not safe for two threads."""

    def __init__(self, database: Database, key: int = 0) -> None:
        self.database = database
        self.key = key
        self._charges = charge_table.ChargeTable(database, key)

    def add(self, periods: Iterable[Period]) -> None:
        """Of each period, only the share that falls on time which is not covered yet."""
        with self.database:
            for start_s, end_s, amounts, charges in periods:
                gaps = self._gaps(start_s, end_s)
                for from_s, to_s in (piece for gap in gaps for piece in in_steps(*gap)):
                    share = (to_s - from_s) / (end_s - start_s)
                    is_late = bool(self.covered(to_s, END_OF_TIME_S, most=1))
                    sender_tables.note_added(self.database, from_s, is_late=is_late)
                    self.add_to_step(from_s // STEP_S * STEP_S, STEP_S, amounts, charges, share)
                self.cover(round(start_s * US), round(end_s * US))

    def add_to_step(
        self, start_s: float, step_s: int, amounts: Amounts, charges: Charges, share: float = 1.0
    ) -> None:
        """The caller opens the transaction."""
        self.database.executemany(
            f"INSERT INTO costs VALUES (?, ?, ?, ?, ?, ?, ?, ?) {_ADD}",
            [
                (self.key, start_s, step_s, *account, host_seconds * share, money * share)
                for account, (host_seconds, money) in amounts.items()
            ],
        )
        self._charges.add(start_s, step_s, charges, share)

    def ledger_id(self) -> str:
        """Random, and the same for as long as the file lasts."""
        return str(self.database.execute("SELECT id FROM ledger").fetchone()[0])

    def describe_cluster(self, name: str, currency: str) -> None:
        if (name, currency) != self.cluster():
            with self.database:
                self.database.execute("REPLACE INTO cluster VALUES (0, ?, ?)", (name, currency))

    def cluster(self) -> tuple[str, str]:
        """Its name and its currency, as they were last given."""
        return self.database.execute("SELECT name, currency FROM cluster").fetchone() or ("", "")

    def extent(self) -> Stretch | None:
        query = "SELECT min(start_us), max(end_us) FROM covered WHERE key = ?"
        first_us, last_us = self.database.execute(query, (self.key,)).fetchone()
        return None if first_us is None else (first_us / US, last_us / US)

    def sums(self, start_s: float, end_s: float, node_type: str = "") -> Sums:
        """A step that the range cuts gives its share of the time that is covered within it."""
        sums = Sums(gaps=self._gaps(start_s, end_s))
        rows = sum_costs(self.database, self.parts(start_s, end_s), node_type)
        for _, name, activity, estimated, host_seconds, money, prorated in rows:
            account = Account(name, Activity(activity), bool(estimated))
            sums.amounts[account] = Amount(host_seconds, money)
            sums.prorated_money += prorated
        return sums

    def charges(
        self,
        start_s: float,
        end_s: float,
        node_type: str = "",
        by: GroupBy | None = None,
        most: int = MAX_GROUPS,
    ) -> Charges:
        """Who held the parts of `sums` that were held. `by` is all that the caller tells apart."""
        parts, limit = self.parts(start_s, end_s), most if by in OF_OWNERS else None
        return _charges(charge_table.sum_charges(self.database, parts, node_type, by, limit))

    def longest_step_s(self, parts: Sequence[Part]) -> int:
        query = f"WITH {PARTS} SELECT max(costs.step_s) FROM {rows_of('costs')}"
        return self.database.execute(query, parameters(parts, "")).fetchone()[0] or STEP_S

    def parts(self, start_s: float, end_s: float) -> list[Part]:
        cut = {
            (edge_s // step_s * step_s, step_s)
            for step_s, _ in TIERS
            for edge_s in (start_s, end_s)
            if edge_s % step_s
        }
        return [Part(0, self.key, start_s, end_s)] + [
            Part(0, self.key, at_s, at_s + step_s, step_s, share)
            for at_s, step_s in sorted(cut)
            if (share := self.share_inside(start_s, end_s, at_s, step_s))
        ]

    def share_inside(self, start_s: float, end_s: float, cut_s: float, step_s: int) -> float:
        """Of the time that is covered in the step from `cut_s`, the part that is in the range."""
        inside_us = length_us(self.covered(max(cut_s, start_s), min(cut_s + step_s, end_s)))
        return inside_us and inside_us / length_us(self.covered(cut_s, cut_s + step_s))

    def steps(
        self,
        after_s: float | None,
        hourly_from_s: float,
        start_s: float | None = None,
        end_s: float | None = None,
    ) -> Iterator[CostStep]:
        """For a hub, oldest first: each whole hour that covers some time later than `after_s`.

        A whole day takes their place before `hourly_from_s`, and where this ledger has merged
        them. Nothing from before `start_s` or after `end_s` is in them.
        """
        start_s, end_s = start_s or 0.0, min(END_OF_TIME_S, math.inf if end_s is None else end_s)
        from_s = max(after_s or 0.0, start_s)
        while first := self.covered(from_s, end_s, most=1):
            first_s = first[0][0] // US
            day_s = first_s // DAY_S * DAY_S
            step_s = DAY_S if day_s < hourly_from_s or self.has_step(day_s, DAY_S) else HOUR_S
            at_s = first_s // step_s * step_s
            from_s = at_s + step_s
            inside = max(at_s, start_s), min(from_s, end_s)
            covered = list(self.covered(*inside))
            # Only the last are joined, so that a later copy of the step covers all that this does.
            if rest := covered[steps.MAX_STRETCHES - 1 :]:
                covered[steps.MAX_STRETCHES - 1 :] = [(rest[0][0], rest[-1][1])]
            step = Step(at_s, step_s, covered, self.sums(*inside).amounts, self.charges(*inside))
            if step.is_absurd():
                # A hub would refuse it, and with it all that follows.
                log.warning("cost_step_not_sent", start_s=at_s, cost=step.money, detail="too large")
                continue
            step = step.limited()
            yield write_step(step._replace(charges=within(step.charges, step.amounts)))

    def has_step(self, start_s: int, step_s: int) -> bool:
        query = "SELECT 1 FROM costs WHERE key = ? AND start_s = ? AND step_s = ?"
        return bool(self.database.execute(query, (self.key, start_s, step_s)).fetchone())

    def step(self, start_s: int, step_s: int) -> Step:
        """All that lies within a step, added up."""
        run, values = self.database.execute, (self.key, start_s, start_s + step_s)
        amounts: dict[Account, Amount] = {}
        for row in run(f"SELECT * FROM costs WHERE {_WITHIN}", values):
            account = Account(row[3], Activity(row[4]), bool(row[5]))
            amounts[account] = amounts.get(account, Amount()).plus(Amount(*row[6:]))
        charges = _charges(row[2:] for row in run(f"SELECT * FROM charges WHERE {_WITHIN}", values))
        return Step(start_s, step_s, self.covered(start_s, start_s + step_s), amounts, charges)

    def delete(self, start_s: int, end_s: int) -> None:
        """The time stays covered. The caller opens the transaction."""
        for table in ("costs", "charges"):
            query = f"DELETE FROM {table} WHERE {_WITHIN}"
            self.database.execute(query, (self.key, start_s, end_s))

    def compact(self, now_s: float) -> None:
        """Merge old steps into longer ones, and drop the oldest beyond the limits."""
        run = self.database.execute
        with self.database:
            for (step_s, kept_s), (longer_s, _) in pairwise(TIERS):
                before_s = max(now_s - kept_s, self._charges.crowded_before_s(step_s))
                old = {
                    "key": self.key,
                    "step": step_s,
                    "longer": longer_s,
                    "before": before_s // longer_s * longer_s,
                }
                run(
                    f"""
                    INSERT INTO costs
                    SELECT key, start_s / :longer * :longer AS start, :longer, node_type, activity,
                        estimated, sum(host_seconds), sum(money)
                    FROM costs WHERE key = :key AND step_s = :step AND start_s < :before
                    GROUP BY start, node_type, activity, estimated {_ADD}
                    """,
                    old,
                )
                run(
                    "DELETE FROM costs WHERE key = :key AND step_s = :step AND start_s < :before",
                    old,
                )
                self._charges.merge(old)
            for step_s, _ in TIERS:
                self._charges.trim(step_s)
            newest = "SELECT {0} FROM {1} WHERE key = ? ORDER BY {0} DESC LIMIT 1 OFFSET ?"
            ends_s = [
                (now_s - TIERS[-1][1],),
                *run(newest.format("start_s", "costs"), (self.key, MAX_ROWS)),
                *(
                    (us / US,)
                    for (us,) in run(
                        newest.format("start_us", "covered"), (self.key, MAX_STRETCHES)
                    )
                ),
            ]
            self.forget_before(math.ceil(max(ends_s)[0] / DAY_S) * DAY_S)

    def forget_before(self, time_s: int) -> None:
        """What is dropped becomes a gap, and not a time that cost nothing."""
        self.delete(0, time_s)
        self.uncover(0, time_s * US)

    def _touching(self, start_us: int, end_us: int, most: int = -1) -> list[tuple[int, int]]:
        return self.database.execute(
            """
            SELECT start_us, end_us FROM covered
            WHERE key = :key AND start_us <= :end AND end_us >= :start AND start_us >= coalesce(
                (SELECT max(start_us) FROM covered WHERE key = :key AND start_us <= :start), :start
            )
            ORDER BY start_us LIMIT :most
            """,
            {"key": self.key, "start": start_us, "end": end_us, "most": most},
        ).fetchall()

    def cover(self, start_us: int, end_us: int) -> None:
        if start_us < end_us:
            touching = self._touching(start_us, end_us)
            edges = [start_us, end_us, *(us for each in touching for us in each)]
            self._replace_covered(touching, [(min(edges), max(edges))])

    def uncover(self, start_us: int, end_us: int) -> None:
        touching = self._touching(start_us, end_us)
        self._replace_covered(touching, without(touching, [(start_us, end_us)]))

    def _replace_covered(self, old: Stretches, new: Stretches) -> None:
        run = self.database.executemany
        run("DELETE FROM covered WHERE key = ? AND start_us = ?", [(self.key, x) for x, _ in old])
        run("INSERT INTO covered VALUES (?, ?, ?)", [(self.key, *each) for each in new])

    def covered(self, start_s: float, end_s: float, most: int | None = None) -> Stretches:
        start_us, end_us = round(start_s * US), round(end_s * US)
        # The first may only touch the range.
        touching = self._touching(start_us, end_us, most + 1 if most else -1)
        cut = ((max(from_us, start_us), min(to_us, end_us)) for from_us, to_us in touching)
        return [each for each in cut if each[0] < each[1]][:most]

    def _gaps(self, start_s: float, end_s: float) -> list[Stretch]:
        gaps = without([(round(start_s * US), round(end_s * US))], self.covered(start_s, end_s))
        return [(from_us / US, to_us / US) for from_us, to_us in gaps]


def _charges(rows: Iterable[Any]) -> Charges:
    """From rows that have any one field, and then those of a `ChargeSum`."""
    charges: dict[OwnerAccount, Charge] = {}
    for _, node_type, activity, estimated, *rest in rows:
        key = OwnerAccount(node_type, Activity(activity), bool(estimated), *rest[:4])
        add_to(charges, key, Charge(*rest[4:]))
    return charges
