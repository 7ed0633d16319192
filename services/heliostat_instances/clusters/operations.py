"""The operations that were asked for, in a file that several processes can share.

Losing it costs the memory of request ids and of progress. The clusters are their backends'.
"""

import asyncio
import contextlib
import fcntl
import json
import sqlite3
import zlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

from heliostat.errors import UnavailableError
from heliostat.storage import Database, open_database
from heliostat_instances.clusters.backend import ClusterChange, OperationKind, Ref

FILE_NAME = "operations.sqlite"
MIGRATIONS = (
    """
    CREATE TABLE operations (
        id TEXT PRIMARY KEY, cluster TEXT NOT NULL, kind INTEGER NOT NULL, digest TEXT NOT NULL,
        request TEXT NOT NULL, changes TEXT NOT NULL, warnings TEXT NOT NULL, start_s REAL NOT NULL,
        deadline_s REAL NOT NULL, handle TEXT, progress TEXT NOT NULL, done INTEGER NOT NULL,
        error_code TEXT NOT NULL, error_message TEXT NOT NULL
    );
    CREATE INDEX operations_by_cluster ON operations (cluster);
    CREATE TABLE requests (
        id TEXT PRIMARY KEY,
        operation TEXT NOT NULL REFERENCES operations ON DELETE CASCADE
    );
    CREATE INDEX requests_by_operation ON requests (operation)
    """,
)
KEEP_S = 30 * 86_400
_LOCK_FILES = 64
_LOCK_POLL_S = 0.05


@dataclass(frozen=True, slots=True)
class Operation:
    id: str
    order: ClusterChange
    digest: str
    """Equal for requests that ask for the same."""
    start_s: float
    deadline_s: float
    handle: str | None = None
    """None until the order is known to have arrived."""
    progress: str = ""
    done: bool = False
    error_code: str = ""
    error_message: str = ""


class Operations:
    """The file is opened at its first use, and a read alone does not make it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._files = contextlib.ExitStack()
        self._database: Database | None = None

    def by_id(self, operation_id: str) -> Operation | None:
        return self._first("id = ?", operation_id)

    def by_request(self, request_id: str) -> Operation | None:
        return self._first("id = (SELECT operation FROM requests WHERE id = ?)", request_id)

    def latest(self, ref: Ref) -> Operation | None:
        return self._first("cluster = ?", json.dumps(ref))

    def unconfirmed(self, digest: str) -> Operation | None:
        return self._first("digest = ? AND handle IS NULL AND NOT done", digest)

    def save(self, operation: Operation, request_id: str = "") -> Operation:
        order = operation.order
        row = (
            *(operation.id, json.dumps(order.ref), order.kind, operation.digest),
            *map(json.dumps, (order.request, order.changes, order.warnings)),
            operation.start_s,
            *(operation.deadline_s, operation.handle, operation.progress, operation.done),
            *(operation.error_code, operation.error_message),
        )
        with self._opened() as database:
            database.execute(
                f"INSERT INTO operations VALUES ({', '.join('?' * len(row))}) ON CONFLICT DO UPDATE"
                " SET (handle, progress, done, error_code, error_message) = (?, ?, ?, ?, ?)",
                (*row, *row[-5:]),
            )
            if request_id:
                database.execute("REPLACE INTO requests VALUES (?, ?)", (request_id, operation.id))
                database.execute(
                    "DELETE FROM operations WHERE start_s < ?", (operation.start_s - KEEP_S,)
                )
        return operation

    def forget(self, operation: Operation) -> None:
        with self._opened() as database:
            database.execute("DELETE FROM operations WHERE id = ?", (operation.id,))

    @contextlib.asynccontextmanager
    async def lock(self, ref: Ref, *, wait: bool = True) -> AsyncIterator[bool]:
        """Yields whether we have the cluster to ourselves. A holder's death releases it."""
        # By name alone, since a project has both an id and a number.
        path = self._path.parent / "locks" / str(zlib.crc32(ref.name.encode()) % _LOCK_FILES)
        with self._opened():
            path.parent.mkdir(exist_ok=True)
            file = path.open("w")
        with file:
            while not (is_ours := _try_lock(file.fileno())) and wait:  # noqa: ASYNC110
                await asyncio.sleep(_LOCK_POLL_S)
            yield is_ours

    def close(self) -> None:
        self._files.close()

    def _first(self, condition: str, value: str) -> Operation | None:
        if self._database is None and not self._path.exists():
            return None
        query = f"SELECT * FROM operations WHERE {condition} ORDER BY rowid DESC LIMIT 1"
        with self._opened() as database:
            row = database.execute(query, (value,)).fetchone()
        if row is None:
            return None
        key, ref, kind, digest, request, changes, warnings, start_s, deadline_s, *outcome = row
        handle, progress, done, code, message = outcome
        order = ClusterChange(
            OperationKind(kind),
            Ref(*json.loads(ref)),
            json.loads(request),
            tuple(json.loads(warnings)),
            changes=json.loads(changes),
        )
        return Operation(
            key, order, digest, start_s, deadline_s, handle, progress, bool(done), code, message
        )

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Database]:
        try:
            if self._database is None:
                opening = open_database(self._path, MIGRATIONS, shared=True)
                self._database = self._files.enter_context(opening)
            with self._database:
                yield self._database
        except (sqlite3.Error, OSError) as error:
            raise UnavailableError(f"cannot use {self._path}: {error}") from error


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
