"""How much of the hub's disk each cluster and each namespace has taken, and may take.

A report is charged for what it makes the file grow by, whatever the rows are. The limits are
multiples of the space that is still free, so they suit a volume of any size, and there is always
room left for the others.
"""

import contextlib
import shutil
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from heliostat.api.telemetry.v1.cluster_info_pb2 import ClusterInfo
from heliostat.errors import LimitExceededError
from heliostat.storage import Database
from heliostat_telemetry.hub.report_store import IS_REPORTING

# So one cluster can take a fifth of an empty volume, and one namespace four fifths.
CLUSTER_TIMES_FREE = 0.25
NAMESPACE_TIMES_FREE = 4.0
MAX_NAMESPACE_REPORTING = 5000
MAX_NAMESPACE_NEW_A_DAY = 10_000
LOW_SPACE_SHARE = 0.25
_FULL_BYTES = 2**18


class DiskShares:
    """Not safe for use from two threads at once."""

    def __init__(self, database: Database, folder: Path) -> None:
        self._database = database
        self._run = database.execute
        self._folder = folder

    @contextlib.contextmanager
    def charging(self, cluster: ClusterInfo, key: int | None, *, adds: bool) -> Iterator[None]:
        """A transaction, whose growth goes to that cluster. `key` is None for a new cluster.

        A report that `adds` rows is refused before the work is done. One that only replaces the
        last status is refused only if it needs more room, so the cluster can still be seen.
        """
        namespace = cluster.namespace
        if key is None:
            self._check_new_cluster(namespace, time.time())
        if checked := adds or key is None:
            self._check_room(cluster, key)
        with self._database:
            before = self._used_bytes()
            yield
            if not (growth := self._used_bytes() - before):
                return
            if growth > 0 and not checked:
                self._check_room(cluster, key)
            add = "ON CONFLICT DO UPDATE SET bytes = max(bytes + excluded.bytes, 0)"
            self._run(
                "INSERT INTO cluster_bytes SELECT key, ? FROM clusters "
                f"WHERE namespace = ? AND uid = ? {add}",
                (growth, namespace, cluster.uid),
            )
            self._run(f"INSERT INTO namespace_bytes VALUES (?, ?) {add}", (namespace, growth))

    def has_room(self, cluster: ClusterInfo, key: int | None, spare_bytes: int = 0) -> bool:
        try:
            self._check_room(cluster, key, spare_bytes)
        except (LimitExceededError, sqlite3.OperationalError):
            return False
        return True

    def _check_new_cluster(self, namespace: str, now_s: float) -> None:
        reporting, new = self._run(
            f"""
            SELECT total(clusters), (
                SELECT count(*) FROM reports INDEXED BY reports_by_first
                WHERE first_s > ?2 AND namespace = ?1
            ) FROM condition_counts WHERE namespace = ?1 AND {IS_REPORTING}
            """,
            (namespace, now_s - 86_400),
        ).fetchone()
        if reporting >= MAX_NAMESPACE_REPORTING or new >= MAX_NAMESPACE_NEW_A_DAY:
            raise LimitExceededError(
                f"the namespace {namespace!r} has reached its limit of {MAX_NAMESPACE_REPORTING:,} "
                f"clusters at once, or of {MAX_NAMESPACE_NEW_A_DAY:,} new ones a day"
            )

    def _check_room(self, cluster: ClusterInfo, cluster_key: int | None, spare: int = 0) -> None:
        free, namespace = self._free_bytes() - spare, cluster.namespace
        if free < _FULL_BYTES:
            raise sqlite3.OperationalError("the disk is full")
        for who, table, key, times in (
            (f"the cluster {cluster.name!r}", "cluster", cluster_key, CLUSTER_TIMES_FREE),
            (f"the namespace {namespace!r}", "namespace", namespace, NAMESPACE_TIMES_FREE),
        ):
            query = f"SELECT total(bytes) FROM {table}_bytes WHERE {table} = ?"
            (taken,) = self._run(query, (key,)).fetchone()
            if taken > free * times:
                raise LimitExceededError(
                    f"{who} has taken its share of the hub's disk: {taken / 2**20:,.1f} MiB, with "
                    f"{free / 2**20:,.1f} MiB free; give the hub a larger volume"
                )

    def settle(self) -> None:
        """Give back what pruning has freed, to each in proportion."""
        with self._database:
            (charged,) = self._run("SELECT total(bytes) FROM namespace_bytes").fetchone()
            self._run(
                f"""
                DELETE FROM cluster_bytes WHERE bytes < {2**20} AND (
                    SELECT NOT {IS_REPORTING} FROM reports WHERE cluster = cluster_bytes.cluster
                )
                """
            )
            if charged > (used := self._used_bytes()):
                for table in ("cluster_bytes", "namespace_bytes"):
                    self._run(f"UPDATE {table} SET bytes = bytes * ?", (used / charged,))

    def warnings(self) -> list[str]:
        free, used = self._free_bytes(), self._used_bytes()
        if free >= max((free + used) * LOW_SPACE_SHARE, _FULL_BYTES):
            return []
        return [
            f"the disk that holds {self._folder} has only {free / 2**20:,.0f} MiB free beside the "
            f"hub's {used / 2**20:,.0f} MiB; give the hub a larger volume"
        ]

    def _used_bytes(self) -> int:
        return (self._pragma("page_count") - self._pragma("freelist_count")) * self._page_bytes()

    def _free_bytes(self) -> int:
        inside = self._pragma("freelist_count") * self._page_bytes()
        return shutil.disk_usage(self._folder).free + inside

    def _page_bytes(self) -> int:
        return self._pragma("page_size")

    def _pragma(self, name: str) -> int:
        return int(self._run(f"PRAGMA {name}").fetchone()[0])
