"""Costs in SQLite, in steps that grow with their age, and the stretches of time that they cover."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

from heliostat.cost.accounts import Account, Activity, Amount
from heliostat.cost.groups import MAX_GROUPS, GroupBy
from heliostat.cost.meter import STEP_S, Period, in_steps
from heliostat.cost.owners import Charge, Charges, OwnerAccount, add_to
from heliostat.storage import Database
from heliostat_telemetry import charge_table

FILE_NAME = "ledger.sqlite"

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
)

DAY_S = 86_400
# Each step, and for how long it is kept before it is merged into the next or dropped.
TIERS = ((STEP_S, 2 * DAY_S), (3600, 90 * DAY_S), (DAY_S, 3653 * DAY_S))
MAX_ROWS = 2_000_000
MAX_STRETCHES = 100_000

_US = 10**6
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


class CostStore:
    """Not safe for use from two threads at once."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._charges = charge_table.ChargeTable(database)

    def add(self, periods: Iterable[Period]) -> None:
        """Of each period, only the share that falls on time which is not covered yet."""
        with self._database:
            for start_s, end_s, amounts, charges in periods:
                gaps = self._gaps(start_s, end_s)
                for from_s, to_s in (piece for gap in gaps for piece in in_steps(*gap)):
                    step_start_s, share = (
                        from_s // STEP_S * STEP_S,
                        (to_s - from_s) / (end_s - start_s),
                    )
                    self._database.executemany(
                        f"INSERT INTO costs VALUES (?, ?, ?, ?, ?, ?, ?) {_ADD}",
                        [
                            (step_start_s, STEP_S, *account, *Amount().plus(amount, share))
                            for account, amount in amounts.items()
                        ],
                    )
                    self._charges.add(step_start_s, STEP_S, charges, share)
                self._cover(round(start_s * _US), round(end_s * _US))

    def describe_cluster(self, name: str, currency: str) -> None:
        if (name, currency) != self.cluster():
            with self._database:
                self._database.execute("REPLACE INTO cluster VALUES (0, ?, ?)", (name, currency))

    def cluster(self) -> tuple[str, str]:
        """Its name and its currency, as they were last given."""
        return self._database.execute("SELECT name, currency FROM cluster").fetchone() or ("", "")

    def extent(self) -> Stretch | None:
        query = "SELECT min(start_us), max(end_us) FROM covered"
        first_us, last_us = self._database.execute(query).fetchone()
        return None if first_us is None else (first_us / _US, last_us / _US)

    def sums(self, start_s: float, end_s: float, node_type: str = "") -> Sums:
        """A step that the range cuts gives its share of the time that is covered within it."""
        sums = Sums(gaps=self._gaps(start_s, end_s))
        rows = self._database.execute(
            """
            SELECT iif(start_s >= :start AND start_s + step_s <= :end, NULL, start_s) AS cut,
                step_s, node_type, activity, estimated, sum(host_seconds), sum(money)
            FROM costs
            WHERE start_s > :start - :longest AND start_s + step_s > :start AND start_s < :end
                AND :type IN ('', node_type)
            GROUP BY cut, step_s, node_type, activity, estimated
            """,
            {"start": start_s, "end": end_s, "longest": DAY_S, "type": node_type},
        ).fetchall()
        for cut_s, step_s, name, activity, estimated, *amount in rows:
            share = self._share_inside(start_s, end_s, cut_s, step_s)
            sums.prorated_money += amount[1] * share * (share < 1)
            if share:
                account = Account(name, Activity(activity), bool(estimated))
                sums.amounts[account] = sums.amounts.get(account, Amount()).plus(
                    Amount(*amount), share
                )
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
        charges: dict[OwnerAccount, Charge] = {}
        share_inside = functools.cache(functools.partial(self._share_inside, start_s, end_s))
        for cut_s, step_s, key, charge in self._charges.sums(start_s, end_s, node_type, by, most):
            if share := share_inside(cut_s, step_s):
                add_to(charges, key, charge, share)
        return charges

    def _share_inside(self, start_s: float, end_s: float, cut_s: int | None, step_s: int) -> float:
        if cut_s is None:
            return 1.0
        inside_s = self._covered_s(max(cut_s, start_s), min(cut_s + step_s, end_s))
        return inside_s / (self._covered_s(cut_s, cut_s + step_s) or math.inf)

    def compact(self, now_s: float) -> None:
        """Merge old steps into longer ones, and drop the oldest beyond the limits."""
        run = self._database.execute
        with self._database:
            for (step_s, kept_s), (longer_s, _) in pairwise(TIERS):
                before_s = max(now_s - kept_s, self._charges.crowded_before_s(step_s))
                old = {
                    "step": step_s,
                    "longer": longer_s,
                    "before": before_s // longer_s * longer_s,
                }
                run(
                    f"""
                    INSERT INTO costs
                    SELECT start_s / :longer * :longer AS start, :longer, node_type, activity,
                        estimated, sum(host_seconds), sum(money)
                    FROM costs WHERE step_s = :step AND start_s < :before
                    GROUP BY start, node_type, activity, estimated {_ADD}
                    """,
                    old,
                )
                run("DELETE FROM costs WHERE step_s = :step AND start_s < :before", old)
                self._charges.merge(old)
            for step_s, _ in TIERS:
                self._charges.trim(step_s)
            newest = "SELECT {0} FROM {1} ORDER BY {0} DESC LIMIT 1 OFFSET ?"
            ends_s = [
                (now_s - TIERS[-1][1],),
                *run(newest.format("start_s", "costs"), (MAX_ROWS,)),
                *(
                    (us / _US,)
                    for (us,) in run(newest.format("start_us", "covered"), (MAX_STRETCHES,))
                ),
            ]
            self._forget_before(math.ceil(max(ends_s)[0] / DAY_S) * DAY_S)

    def _forget_before(self, time_s: int) -> None:
        """What is dropped becomes a gap, and not a time that cost nothing."""
        run, time_us = self._database.execute, time_s * _US
        run("DELETE FROM costs WHERE start_s < ?", (time_s,))
        self._charges.forget_before(time_s)
        run("DELETE FROM covered WHERE end_us <= ?", (time_us,))
        run("UPDATE covered SET start_us = ? WHERE start_us < ?", (time_us, time_us))

    def _touching(self, start_us: int, end_us: int) -> list[tuple[int, int]]:
        return self._database.execute(
            """
            SELECT start_us, end_us FROM covered
            WHERE start_us <= :end AND end_us >= :start AND start_us >= coalesce(
                (SELECT max(start_us) FROM covered WHERE start_us <= :start), :start
            )
            ORDER BY start_us
            """,
            {"start": start_us, "end": end_us},
        ).fetchall()

    def _cover(self, start_us: int, end_us: int) -> None:
        if start_us < end_us:
            edges = [
                start_us,
                end_us,
                *(us for each in self._touching(start_us, end_us) for us in each),
            ]
            joined = min(edges), max(edges)
            self._database.execute("DELETE FROM covered WHERE start_us BETWEEN ? AND ?", joined)
            self._database.execute("INSERT INTO covered VALUES (?, ?)", joined)

    def _gaps(self, start_s: float, end_s: float) -> list[Stretch]:
        gaps, at_us, end_us = [], round(start_s * _US), round(end_s * _US)
        for from_us, to_us in [*self._touching(at_us, end_us), (end_us, end_us)]:
            if from_us > at_us:
                gaps.append((at_us / _US, from_us / _US))
            at_us = max(at_us, to_us)
        return gaps

    def _covered_s(self, start_s: float, end_s: float) -> float:
        start_us, end_us = round(start_s * _US), round(end_s * _US)
        stretches = self._touching(start_us, end_us)
        return (
            sum(min(to_us, end_us) - max(from_us, start_us) for from_us, to_us in stretches) / _US
        )
