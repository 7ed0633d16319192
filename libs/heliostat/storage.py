"""SQLite files that carry a schema version, and as a rule have one owner at a time."""

import contextlib
import fcntl
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import structlog

from heliostat.errors import InvalidInputError, RefusedError

log = structlog.get_logger()

_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


@contextlib.contextmanager
def open_database(
    path: Path, migrations: Sequence[str], *, shared: bool = False
) -> Iterator[sqlite3.Connection]:
    """Open `path`, bringing it up to date. Its schema version is the number of migrations run.

    Released migrations are never edited; a change of schema adds one. A damaged file is renamed
    and a new one begun, because scaling matters more than history. A `shared` file is ours alone
    only while it is being opened.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        lock = path.with_suffix(".lock").open("w")
    except OSError as error:
        raise InvalidInputError(
            f"cannot write to {path.parent}: {error.strerror}; choose another --state-dir"
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if shared else fcntl.LOCK_NB))
        except BlockingIOError:
            raise RefusedError(
                f"another Heliostat is using {path}; stop it, or if it serves another cluster "
                "choose another --state-dir"
            ) from None
        try:
            connection = _connect(path, migrations)
        except sqlite3.Error as error:
            if error.sqlite_errorcode & 0xFF not in _DAMAGED:
                raise InvalidInputError(f"cannot open {path}: {error}") from error
            _set_aside(path, error)
            connection = _connect(path, migrations)
        if shared:
            fcntl.flock(lock, fcntl.LOCK_UN)
        with contextlib.closing(connection):
            yield connection


def _connect(path: Path, migrations: Sequence[str]) -> sqlite3.Connection:
    with contextlib.ExitStack() as on_failure:
        connection = sqlite3.connect(path, check_same_thread=False)
        on_failure.callback(connection.close)
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > len(migrations):
            raise InvalidInputError(
                f"{path} has schema version {version}, and this Heliostat knows up to "
                f"{len(migrations)}; upgrade Heliostat, or move the file away"
            )
        if connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            damage = sqlite3.DatabaseError("it fails SQLite's integrity check")
            damage.sqlite_errorcode = sqlite3.SQLITE_CORRUPT
            raise damage
        # A commit then survives the death of the process without waiting for the disk.
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = NORMAL")
        for number, script in enumerate(migrations[version:], start=version + 1):
            connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")
        on_failure.pop_all()
        return connection


def _set_aside(path: Path, error: sqlite3.Error) -> None:
    kept = f"{path}.damaged-{time.time_ns()}"
    for suffix in ("", "-wal", "-shm"):
        with contextlib.suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{kept}{suffix}")
    log.warning("database_damaged", path=str(path), kept_as=kept, error=str(error))
