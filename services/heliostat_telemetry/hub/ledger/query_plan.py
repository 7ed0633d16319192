"""Which rows answer a cost query, in batches that are each quick to read.

A batch must be read before anything more is stored. A unit, which is a cluster or a pool, is never
split between batches.
"""

import json
import math
from array import array
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from heliostat.cost.steps import DAY_S, HOUR_S
from heliostat.cost.stretches import US
from heliostat.storage import Database
from heliostat_telemetry.cost_store import CostStore, Stretch
from heliostat_telemetry.hub.ledger import rollups
from heliostat_telemetry.hub.selection import Selection
from heliostat_telemetry.ledger_parts import Part

BATCH_ROWS = 20_000
_ROWS_PER_ROLLUP = 50
_WITH_LEDGERS = "clusters JOIN ledgers ON ledgers.cluster = clusters.key"
LACKS_NODE_TYPES = "json_type(unnamed, '$.node_type') NOT NULL"
"""True of a step that has node types for which the rollups had no room."""


class Unit(NamedTuple):
    namespace: str
    currencies: set[str]
    """Empty if it has nothing on record in the range."""


class Cluster(NamedTuple):
    key: int
    size: int
    """In rows."""
    money: float
    """No less than it cost in the range."""


class Clusters:
    """A list of them that takes 24 bytes for each, since there can be millions."""

    def __init__(self, rows: Iterable[tuple[int, int, float]]) -> None:
        self._keys, self._sizes, self._money = array("q"), array("q"), array("d")
        for key, size, money in rows:
            self._keys.append(key)
            self._sizes.append(size)
            self._money.append(money)

    def __iter__(self) -> Iterator[Cluster]:
        return map(Cluster, self._keys, self._sizes, self._money)


class Batch(NamedTuple):
    units: dict[int, Unit]
    """By the key of a cluster, or of a pool."""
    parts: list[Part]


def extent(database: Database, selection: Selection) -> Stretch | None:
    test, values = selection.as_sql()
    # A selection by namespace alone is as good a test of pools as of clusters.
    tables = "pools AS clusters"
    if selection.cluster:
        tables = _WITH_LEDGERS
    query = f"SELECT min(first_us), max(last_us) FROM {tables} WHERE {test}"
    first_us, last_us = database.execute(query, values).fetchone()
    return None if first_us is None else (first_us / US, last_us / US)


def rollups_lack_node_types(database: Database, selection: Selection, stretch: Stretch) -> bool:
    test, values = selection.as_sql()
    query = f"""
        SELECT 1 FROM pools AS clusters CROSS JOIN steps INDEXED BY unnamed_steps ON pool = key
        WHERE {test} AND {LACKS_NODE_TYPES} AND start_s > :start - {DAY_S} AND start_s < :end
    """
    times = {"start": stretch[0], "end": stretch[1]}
    return bool(database.execute(query, values | times).fetchone())


def has_days(database: Database, selection: Selection, stretch: Stretch) -> bool:
    """Whether some of the range is on record only by the day."""
    test, values = selection.as_sql()
    tables = "pools AS clusters CROSS JOIN steps ON pool = key"
    if selection.cluster:
        tables = f"{_WITH_LEDGERS} JOIN steps ON ledger = ledgers.key"
    query = f"""
        SELECT 1 FROM {tables} WHERE {test} AND start_s > :start - {DAY_S} AND start_s < :end
            AND start_s % {DAY_S} = 0 AND step_s = {DAY_S}
    """
    return bool(
        database.execute(query, values | {"start": stretch[0], "end": stretch[1]}).fetchone()
    )


def by_pool(
    database: Database, selection: Selection, stretch: Stretch, step_s: int = rollups.BLOCK_S
) -> Iterator[Batch]:
    """Whole days come from the rollups, and the days that the range cuts from each ledger.

    No rollup is used that reaches across a multiple of `step_s`.
    """
    tier = rollups.longest_tier(step_s)
    test, values = selection.as_sql()
    pools = database.execute(
        f"""
        SELECT key, namespace, currency FROM pools AS clusters
        WHERE {test} AND last_us > :start AND first_us < :end
        """,
        values | {"start": stretch[0] * US, "end": stretch[1] * US},
    ).fetchall()
    batch, rows = Batch({}, []), 0
    for pool, namespace, currency in pools:
        query = "SELECT first_us, last_us FROM pools WHERE key = ? AND last_us NOT NULL"
        for first_us, last_us in database.execute(query, (pool,)).fetchall():
            parts, size = _of_pool(database, pool, (first_us / US, last_us / US), stretch, tier)
            batch.parts.extend(parts)
            rows += size
            currencies = {currency} if _has_steps(database, pool, stretch) else set()
            batch.units[pool] = Unit(namespace, currencies)
        if rows > BATCH_ROWS:
            yield batch
            batch, rows = Batch({}, []), 0
    yield batch


def _has_steps(database: Database, pool: int, stretch: Stretch) -> bool:
    query = """
        SELECT 1 FROM steps WHERE pool = :pool AND start_s > :start - :day AND start_s < :end
            AND last_us > :start * :us AND first_us < :end * :us
    """
    values = {"pool": pool, "start": stretch[0], "end": stretch[1], "day": DAY_S, "us": US}
    return bool(database.execute(query, values).fetchone())


def _of_pool(
    database: Database, pool: int, life: Stretch, stretch: Stretch, tier: int
) -> tuple[list[Part], int]:
    """The parts, and about how many rows they have."""
    start_s, end_s = stretch
    # An end of the range that cuts off nothing moves out, so that the longest rollups fit.
    if start_s <= life[0]:
        start_s = life[0] // rollups.BLOCK_S * rollups.BLOCK_S
    if end_s >= life[1]:
        end_s = math.ceil(life[1] / rollups.BLOCK_S) * rollups.BLOCK_S
    from_s, to_s = math.ceil(start_s / DAY_S) * DAY_S, int(end_s // DAY_S) * DAY_S
    parts: list[Part] = []
    days = [(start_s // DAY_S * DAY_S, end_s)]
    if tier >= 0:
        parts = rollups.parts_of_days(pool, pool, from_s, to_s, tier)
        cut = {each // DAY_S * DAY_S for each in (start_s, end_s) if each % DAY_S}
        days = [(each, each + DAY_S) for each in cut]
    rows = rollups.count(parts) * _ROWS_PER_ROLLUP
    for each in days:
        for *step, size in database.execute(
            f"""
            SELECT {_STEP}, size FROM steps WHERE pool = ? AND start_s >= ? AND start_s < ?
                AND last_us > ? AND first_us < ?
            """,
            (pool, *each, stretch[0] * US, stretch[1] * US),
        ).fetchall():
            parts += _of_step(database, pool, stretch, *step)
            rows += size
    return _joined(parts), rows


def _joined(parts: list[Part]) -> list[Part]:
    """A ledger's whole hours in a row become one part, which is quicker to read."""
    found: list[Part] = []
    for each in sorted(parts):
        last = found[-1] if found and each.key > 0 and each.share == 1 else None
        if last and (last.key, last.end_s, last.share) == (each.key, each.start_s, 1):
            found[-1] = Part(last.unit, last.key, last.start_s, each.end_s)
        else:
            found.append(each)
    return found


_STEP = "ledger, start_s, step_s, steps.first_us, steps.last_us, covered_us"


def _of_step(database: Database, unit: int, stretch: Stretch, *step: int) -> list[Part]:
    ledger, start_s, step_s, first_us, last_us, covered_us = step
    inside_us = min(last_us, round(stretch[1] * US)) - max(first_us, round(stretch[0] * US))
    share = inside_us / (last_us - first_us)
    if 0 < share < 1 and covered_us < last_us - first_us:
        share = CostStore(database, ledger).share_inside(*stretch, start_s, step_s)
    return [Part(unit, ledger, start_s, start_s + step_s, step_s, share)] if share > 0 else []


def clusters_in(database: Database, selection: Selection, stretch: Stretch) -> Clusters:
    """From the most expensive down."""
    test, values = selection.as_sql()
    found = database.execute(
        f"""
        SELECT clusters.key, sum(size), sum(money)
        FROM {_WITH_LEDGERS}
        WHERE {test} AND last_us > :start AND first_us < :end GROUP BY clusters.key
        ORDER BY 3 DESC
        """,
        values | {"start": stretch[0] * US, "end": stretch[1] * US},
    )
    return Clusters(found)


def in_batches(clusters: Iterable[Cluster], times: int = 1) -> Iterator[list[Cluster]]:
    """A cluster that is larger than a batch comes alone."""
    some: list[Cluster] = []
    rows = 0
    for each in clusters:
        if some and rows + each.size > BATCH_ROWS * times:
            yield some
            some, rows = [], 0
        some.append(each)
        rows += each.size
    if some:
        yield some


def having(
    database: Database, keys: Collection[int], node_type: str, test: str, stretch: Stretch
) -> set[int]:
    """Those clusters that have such a charge, in a step that lies wholly within the range."""
    found = database.execute(
        f"""
        SELECT cluster FROM ledgers
        WHERE cluster IN (SELECT value FROM json_each(:keys)) AND EXISTS (
            SELECT 1 FROM charges WHERE charges.key = ledgers.key AND start_s >= :start
                AND start_s + step_s <= :end AND :type IN ('', node_type) AND {test}
        )
        """,
        {"keys": json.dumps(list(keys)), "start": stretch[0], "end": stretch[1], "type": node_type},
    )
    return {key for (key,) in found}


def of_clusters(database: Database, keys: list[int], stretch: Stretch) -> Batch:
    batch, (start_s, end_s) = Batch({}, []), stretch
    for cluster, namespace, currency, ledger, first_us, last_us in database.execute(
        """
        SELECT cluster, clusters.namespace, currency, ledgers.key,
            ledgers.first_us, ledgers.last_us
        FROM json_each(?) AS wanted CROSS JOIN clusters ON clusters.key = wanted.value
        JOIN ledgers ON cluster = clusters.key JOIN pools ON pools.key = pool
        WHERE ledgers.last_us > ? AND ledgers.first_us < ?
        """,
        (json.dumps(keys), start_s * US, end_s * US),
    ).fetchall():
        batch.units.setdefault(cluster, Unit(namespace, set())).currencies.add(currency)
        from_s = start_s if first_us < start_s * US else 0
        to_s = end_s if last_us > end_s * US else last_us // US + DAY_S
        batch.parts.append(Part(cluster, ledger, from_s, to_s))
        if from_s or to_s == end_s:
            for step in database.execute(
                f"""
                SELECT {_STEP} FROM steps WHERE ledger = :ledger AND start_s IN (
                    :from - :from % {HOUR_S}, :from - :from % {DAY_S},
                    :to - :to % {HOUR_S}, :to - :to % {DAY_S}
                ) AND (start_s < :exact_from OR start_s + step_s > :exact_to)
                """,
                {
                    "ledger": ledger,
                    "from": int(from_s),
                    "to": int(to_s),
                    "exact_from": from_s,
                    "exact_to": to_s,
                },
            ).fetchall():
                batch.parts.extend(_of_step(database, cluster, stretch, *step))
    return batch
