"""Which events a hub drops. Whoever has the most gives way, so a noisy cluster evicts its own."""

from collections import Counter

from heliostat.storage import Database
from heliostat_telemetry.event_store import Retention

# As many as a cluster's own history holds by default.
MAX_CLUSTER_EVENTS = 200_000
# A cluster with no more than this is not noisy, and its events go in order of age.
QUIET_CLUSTER_EVENTS = 1000
# For one transaction, behind which reports wait.
BATCH = 2000


class EventRetention:
    """Each method is for use inside a transaction."""

    def __init__(self, database: Database, retention: Retention) -> None:
        self._run = database.execute
        self._retention = retention

    def added(self, cluster: int, namespace: str, count: int) -> None:
        (held,) = self._run(
            """
            INSERT INTO event_counts VALUES (?, ?, ?)
            ON CONFLICT DO UPDATE SET events = events + excluded.events RETURNING events
            """,
            (cluster, namespace, count),
        ).fetchone()
        if (excess := held - min(MAX_CLUSTER_EVENTS, self._retention.max_events)) > 0:
            self._drop_oldest("cluster = ?", cluster, min(excess, BATCH))

    def prune(self, now_s: float) -> bool:
        """Drop one batch. Returns whether there may be more to drop."""
        oldest_us = round(max(now_s - self._retention.max_age_s, 0) * 1e6)
        if self._drop_oldest("time_us < ?", oldest_us, BATCH):
            return True
        largest = self._run("SELECT * FROM namespace_events ORDER BY events DESC").fetchall()
        excess = sum(events for _, events in largest) - self._retention.max_events
        if excess <= 0:
            return False
        # A tenth at a time, since another namespace may by then be the largest.
        namespace, most = largest[0][0], min(excess, BATCH, largest[0][1] // 10 + 1)
        cluster, held = self._run(
            "SELECT cluster, events FROM event_counts WHERE namespace = ? "
            "ORDER BY events DESC LIMIT 1",
            (namespace,),
        ).fetchone()
        if held > QUIET_CLUSTER_EVENTS:
            return self._drop_oldest("cluster = ?", cluster, min(most, held - QUIET_CLUSTER_EVENTS))
        return self._drop_oldest("namespace = ?", namespace, most)

    def _drop_oldest(self, test: str, value: int | str, most: int) -> bool:
        dropped = Counter(
            self._run(
                f"""
                DELETE FROM events WHERE serial IN (
                    SELECT serial FROM events WHERE {test} ORDER BY time_us, serial LIMIT ?
                ) RETURNING cluster
                """,
                (value, most),
            )
        )
        for (cluster,), count in dropped.items():
            self._run(
                "UPDATE event_counts SET events = events - ? WHERE cluster = ?", (count, cluster)
            )
            self._run("DELETE FROM event_counts WHERE cluster = ? AND events <= 0", (cluster,))
        return bool(dropped)
