"""SQLite files that carry a schema version, and as a rule have one owner at a time.

A state folder may be on NFS. There SQLite's usual WAL mode can corrupt a file, because it keeps an
index in a `-shm` file that its connections share as memory. So our connections do not use it.
One that owns its database holds SQLite's exclusive lock, and then the index is in its own memory.
A database that processes share has a rollback journal, which needs only file locks.
"""

import contextlib
import fcntl
import math
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

import structlog
import tenacity

from heliostat.disk import disk_is_full
from heliostat.errors import HeliostatError, InvalidInputError, RefusedError

log = structlog.get_logger()

_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_WAL_HEADER_BYTES = 32
_CENTRAL_CACHE_KIB = 32 * 2**10
# Times the file's size: a copy of each table, the journal that can undo it, and some to spare.
MIGRATION_ROOM = 2.5
# A quota does not show in a disk's free space. A migration that has met one waits this long.
MIGRATION_RETRY_S = 600.0
# By file, since a caller may open one again and again.
_migration_due_s: dict[Path, float] = {}
# Another process may hold a lock only for a moment, in `is_in_use`.
_flock = tenacity.retry(
    retry=tenacity.retry_if_exception_type(BlockingIOError),
    wait=tenacity.wait_fixed(0.02),
    stop=tenacity.stop_after_attempt(10),
)(fcntl.flock)


class _NoRoomError(sqlite3.OperationalError):
    """For a migration. The file is as it was before that one."""

    def __init__(self, path: Path, needed_bytes: int) -> None:
        super().__init__(
            f"upgrading {path} needs {math.ceil(needed_bytes / 2**20)} MiB of free space; "
            "until its disk has that, the file can only be read"
        )
        self.needed_bytes = needed_bytes


@contextlib.contextmanager
def open_database(
    path: Path, migrations: Sequence[str], *, shared: bool = False, central: bool = False
) -> Iterator["Database"]:
    """Open `path`, bringing it up to date. Its schema version is the number of migrations run.

    Released migrations are never edited; a change of schema adds one. A damaged file is renamed
    and a new one begun, because scaling matters more than history. A `shared` file is ours alone
    only while it is being opened.

    A `central` file holds the only copy of many clusters' records. Its commits wait for the disk.
    It can have gigabytes, so it is not read through for damage when it is opened.
    """
    with contextlib.closing(Database(path, migrations, shared, central)) as database:
        database.open()
        yield database


def is_in_use(path: Path) -> bool:
    """Whether a Heliostat holds the lock of a file, as it does while a database is open."""
    try:
        with path.with_suffix(".lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def open_for_reading(path: Path) -> sqlite3.Connection:
    """What is stored. It is empty if there is no file, and needs no space on the file's disk."""
    if not (path.exists() and path.stat().st_size):
        return sqlite3.connect(":memory:", check_same_thread=False)
    if Path(f"{path}-wal").exists() and is_in_use(path):
        return _copy_in_memory(path)
    if any(Path(f"{path}{suffix}").exists() for suffix in ("-wal", "-journal")):
        # The last commits are in that file, or what is needed to undo half of one.
        return _connect_exclusively(path)
    uri = f"{path.absolute().as_uri()}?immutable=1"
    return sqlite3.connect(uri, uri=True, check_same_thread=False)


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(BlockingIOError),
    stop=tenacity.stop_after_attempt(10),
    reraise=True,
)
def _copy_in_memory(path: Path) -> sqlite3.Connection:
    """The owner of a database lets no other connection in, so its two files are copied."""

    def last_checkpoint() -> tuple[int, bytes]:
        # Commits only append to the log. A checkpoint writes the database, and then a new header.
        with Path(f"{path}-wal").open("rb") as wal:
            return path.stat().st_mtime_ns, wal.read(_WAL_HEADER_BYTES)

    with tempfile.TemporaryDirectory() as folder:
        before, copy = last_checkpoint(), Path(folder) / path.name
        for suffix in ("", "-wal"):
            shutil.copyfile(f"{path}{suffix}", f"{copy}{suffix}")
        if last_checkpoint() != before:
            raise BlockingIOError(f"{path} changed while it was being read")
        in_memory = sqlite3.connect(":memory:", check_same_thread=False)
        with contextlib.closing(_connect_exclusively(copy)) as on_disk:
            on_disk.backup(in_memory)
        return in_memory


def _connect_exclusively(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, check_same_thread=False)
    # SQLite does without the `-shm` file only if this comes before the first read.
    connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    return connection


class Database:
    """A connection that can be opened on a full disk. `with database:` is a transaction.

    SQLite needs space even to open a file. Until there is some, reads give what was stored and
    writes fail, as they do when the disk fills later. Each transaction looks for space again.
    The same holds for a file whose disk has too little room to migrate it.
    A transaction that begins inside another is a part of it.
    """

    def __init__(self, path: Path, migrations: Sequence[str], shared: bool, central: bool) -> None:
        self._path = path
        self._central = central
        self._depth = 0
        self._migrations = migrations
        self._shared = shared
        self._files = contextlib.ExitStack()
        self._connection: sqlite3.Connection
        self._read_only_cause: str | None = None
        self._needed_bytes = 0

    def open(self) -> None:
        try:
            self._open_for_writing()
        except _NoRoomError as error:
            self._wait_for_room(error)
        except (OSError, sqlite3.Error) as error:
            if disk_is_full(self._path.parent):
                self._open_read_only(f"the disk that holds {self._path.parent} is full")
                log.warning("disk_full", path=str(self._path), detail="writes wait for space")
            elif isinstance(error, OSError):
                raise InvalidInputError(
                    f"cannot write to {self._path.parent}: {error.strerror}; "
                    "choose another --state-dir"
                ) from error
            else:
                raise InvalidInputError(f"cannot open {self._path}: {error}") from error

    def close(self) -> None:
        self._files.close()

    def execute(self, statement: str, values: Any = ()) -> sqlite3.Cursor:
        return self._connection.execute(statement, values)

    def executemany(self, statement: str, rows: Iterable[Any]) -> sqlite3.Cursor:
        return self._connection.executemany(statement, rows)

    def __enter__(self) -> None:
        if self._read_only_cause and not self._depth and self._may_have_space():
            try:
                self._open_for_writing()
                log.info("disk_has_space", path=str(self._path))
            except _NoRoomError as error:
                self._wait_for_room(error)
            except (OSError, sqlite3.Error, HeliostatError) as error:
                self._open_read_only(str(error))
        self._depth += 1

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._depth -= 1
        if self._depth:
            return
        self._connection.__exit__(kind, error, traceback)
        if self._read_only_cause and isinstance(error, sqlite3.OperationalError):
            raise sqlite3.OperationalError(self._read_only_cause) from error

    def _may_have_space(self) -> bool:
        if self._needed_bytes and not _may_migrate(self._path, self._needed_bytes):
            return False
        return not disk_is_full(self._path.parent)

    def _wait_for_room(self, error: _NoRoomError) -> None:
        self._needed_bytes = error.needed_bytes
        self._open_read_only(str(error))
        log.warning("no_room_to_upgrade", detail=str(error))

    def _open_for_writing(self) -> None:
        path = self._path
        self.close()
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with contextlib.ExitStack() as files:
            files.enter_context(_locked(self._path, wait=self._shared))
            try:
                connection = _connect(path, self._migrations, self._shared, self._central)
            except sqlite3.Error as error:
                if not is_damage(error):
                    raise
                _set_aside(path, error)
                connection = _connect(path, self._migrations, self._shared, self._central)
            if not self._shared:
                self._files = files.pop_all()
        self._files.callback(connection.close)
        self._connection, self._read_only_cause = connection, None

    def _open_read_only(self, cause: str) -> None:
        stored = sqlite3.connect(":memory:", check_same_thread=False)
        # A damaged file reads as empty, and is set aside once there is space.
        with contextlib.suppress(sqlite3.Error, OSError), contextlib.ExitStack() as on_failure:
            on_disk = on_failure.enter_context(contextlib.closing(open_for_reading(self._path)))
            version = _checked_version(on_disk, self._path, self._migrations)
            if not self._central:
                check_integrity(on_disk)
            # The file itself cannot be migrated, and must not be kept from those who share it.
            if version < len(self._migrations) or self._shared:
                on_disk.backup(stored)
            else:
                on_failure.pop_all()
                stored.close()
                stored = on_disk
        _migrate(stored, self._migrations)
        stored.execute("PRAGMA query_only = ON")
        if not self._shared:
            # The lock's file may be one of those that cannot be made.
            with contextlib.suppress(OSError, RefusedError):
                self._files.enter_context(_locked(self._path, wait=self._shared))
        self._files.callback(stored.close)
        self._connection, self._read_only_cause = stored, cause


@contextlib.contextmanager
def _locked(path: Path, *, wait: bool) -> Iterator[None]:
    with path.with_suffix(".lock").open("w") as lock:
        try:
            _flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except tenacity.RetryError:
            raise RefusedError(
                f"another Heliostat is using {path}; stop it, or choose another --state-dir"
            ) from None
        yield


def _connect(
    path: Path, migrations: Sequence[str], shared: bool, central: bool
) -> sqlite3.Connection:
    with contextlib.ExitStack() as on_failure:
        if shared:
            connection = sqlite3.connect(path, check_same_thread=False)
        else:
            connection = _connect_exclusively(path)
        on_failure.callback(connection.close)
        version = _checked_version(connection, path, migrations)
        if not central:
            check_integrity(connection)
        connection.execute("PRAGMA foreign_keys = ON")
        # A large sort would otherwise need a temporary folder, and a pod may have none to write to.
        connection.execute("PRAGMA temp_store = MEMORY")
        if 0 < version < len(migrations):
            _upgrade(connection, path, migrations)
        if shared:
            _use_rollback_journal(connection)
        else:
            connection.execute("PRAGMA journal_mode = WAL")
            # With NORMAL a commit survives the death of the process without waiting for the disk.
            connection.execute(f"PRAGMA synchronous = {'FULL' if central else 'NORMAL'}")
        if central:
            connection.execute(f"PRAGMA cache_size = -{_CENTRAL_CACHE_KIB}")
        _migrate(connection, migrations)
        on_failure.pop_all()
        return connection


def _upgrade(connection: sqlite3.Connection, path: Path, migrations: Sequence[str]) -> None:
    """Migrate a file that has content, without taking the space that its neighbours need.

    It uses a rollback journal, with which a migration either fits or is undone. In WAL mode it
    could commit and then not fit into the file, and the log would keep all the free space.
    """
    (size,) = connection.execute(
        "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    ).fetchone()
    needed_bytes = round(size * MIGRATION_ROOM)
    if not _may_migrate(path, needed_bytes):
        raise _NoRoomError(path, needed_bytes)
    _use_rollback_journal(connection)
    try:
        _migrate(connection, migrations)
    except sqlite3.OperationalError as error:
        # SQLite reports a quota as an I/O error.
        if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            raise
        _migration_due_s[path] = time.monotonic() + MIGRATION_RETRY_S
        with contextlib.suppress(sqlite3.Error):
            connection.rollback()
            # After a failed write, it is the next read that restores the file.
            connection.execute("PRAGMA user_version")
        log.warning("upgrade_undone", path=str(path), error=str(error))
        raise _NoRoomError(path, needed_bytes) from error


def _may_migrate(path: Path, needed_bytes: int) -> bool:
    if time.monotonic() < _migration_due_s.get(path, -math.inf):
        return False
    with contextlib.suppress(OSError):
        disk = shutil.disk_usage(path.parent)
        # Some file systems give no figures.
        return disk.free >= needed_bytes or not disk.total
    return True


def _use_rollback_journal(connection: sqlite3.Connection) -> None:
    """A file of the first release is in WAL mode, and stays so while that release has it open."""
    try:
        connection.execute("PRAGMA journal_mode = DELETE")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
            raise


def _checked_version(connection: sqlite3.Connection, path: Path, migrations: Sequence[str]) -> int:
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > len(migrations):
        raise InvalidInputError(
            f"{path} has schema version {version}, and this Heliostat knows up to "
            f"{len(migrations)}; upgrade Heliostat, or move the file away"
        )
    return int(version)


def is_damage(error: BaseException | None) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGED


def check_integrity(connection: sqlite3.Connection) -> None:
    """Reads the whole file."""
    if connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
        damage = sqlite3.DatabaseError("it fails SQLite's integrity check")
        damage.sqlite_errorcode = sqlite3.SQLITE_CORRUPT
        raise damage


def _migrate(connection: sqlite3.Connection, migrations: Sequence[str]) -> None:
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    for number, script in enumerate(migrations[version:], start=version + 1):
        connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")


def _set_aside(path: Path, error: sqlite3.Error) -> None:
    kept = f"{path}.damaged-{time.time_ns()}"
    _rename(path, kept)
    log.warning("database_damaged", path=str(path), kept_as=kept, error=str(error))


def _rename(path: Path, to: str) -> None:
    for suffix in ("", "-wal", "-shm", "-journal"):
        with contextlib.suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{to}{suffix}")


def replace_database(path: Path, new: Path, kept: Path) -> None:
    """Put `new` in the place of a database that is not open. If it is cut short, call it again."""
    with _locked(path, wait=False):
        _rename(path, str(kept))
        new.rename(path)
