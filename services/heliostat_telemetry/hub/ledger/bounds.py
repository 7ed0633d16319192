"""Orders clusters by the most that a row of theirs can cost, so that a query reads few of them.

Each bound is tighter than the last and takes longer to find: all that a cluster has ever cost, what
it cost in the range, and what its most expensive job can have cost. The next is found only for the
clusters that come to the front by the one before.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from heliostat.cost.groups import MOST_IDLE_PER_OWN, GroupBy
from heliostat.storage import Database
from heliostat_telemetry.cost_request import Query
from heliostat_telemetry.cost_store import Stretch
from heliostat_telemetry.hub.ledger.query_plan import Cluster, in_batches, of_clusters
from heliostat_telemetry.ledger_parts import PARTS, in_part, parameters, rows_of

# A cluster with fewer rows is read as quickly as it is bounded.
LEAST_ROWS = 200
_ROUNDING = 1 + 1e-9

Batches = Iterator[list[Cluster]]
"""From the highest `money` down. An empty one only marks the end of a turn on the database."""


def by_largest_row(database: Database, batches: Batches, query: Query, stretch: Stretch) -> Batches:
    def values(clusters: list[Cluster]) -> dict[str, object]:
        parts = of_clusters(database, [each.key for each in clusters], stretch).parts
        return parameters(parts, query.node_type) | {"shared": query.share_idle}

    def in_range(clusters: list[Cluster]) -> dict[int, float]:
        found: defaultdict[int, float] = defaultdict(float)
        for key, money in database.execute(
            f"""
            WITH {PARTS}
            SELECT unit, share * (SELECT total(money) FROM costs WHERE {in_part("costs")})
            FROM parts
            """,
            values(clusters),
        ):
            found[key] += money
        return found

    def of_one_job(clusters: list[Cluster]) -> dict[int, float]:
        whole = {each.key: each.money for each in clusters}
        rows = database.execute(
            f"""
            WITH {PARTS} SELECT unit, max(own * is_known), sum(own * is_known), sum(own) FROM (
                SELECT unit, job != '' AS is_known,
                    sum((money + unused_money * :shared) * share) AS own
                FROM {rows_of("charges")} GROUP BY unit, job
            ) GROUP BY unit
            """,
            values(clusters),
        )
        return {
            key: _with_share(most, known, held, whole[key]) if most and query.share_idle else most
            for key, most, known, held in rows
        }

    batches = _tightened(batches, in_range)
    return _tightened(batches, of_one_job) if query.by is GroupBy.JOB else batches


def _with_share(own: float, known: float, held: float, whole: float) -> float:
    """The most that `groups.split` can give a job. `known` is what all known jobs held."""
    return min(own + max(whole - held, 0), own * (1 + MOST_IDLE_PER_OWN) * whole / known)


def _tightened(batches: Batches, bound: Callable[[list[Cluster]], dict[int, float]]) -> Batches:
    waiting: list[tuple[float, int, int]] = []

    def down_to(least: float) -> Iterator[Cluster]:
        while waiting and -waiting[0][0] >= least:
            money, key, size = heapq.heappop(waiting)
            yield Cluster(key, size, -money)

    for some in batches:
        if some:
            yield from in_batches(down_to(some[0].money))
            found = bound([each for each in some if each.size >= LEAST_ROWS])
            for key, size, money in some:
                most = found.get(key, 0.0) * _ROUNDING if size >= LEAST_ROWS else money
                heapq.heappush(waiting, (-most, key, size))
        yield []
    yield from in_batches(down_to(-math.inf))
