"""A restore has two steps: a backup is checked and staged, and the hub's next start swaps it in."""

import contextlib
import gzip
import io
import shutil
import sqlite3
import time
import zlib
from pathlib import Path
from typing import IO, NamedTuple

import structlog

from heliostat.errors import InvalidInputError, RefusedError
from heliostat.files import whole_file
from heliostat.storage import check_integrity, replace_database
from heliostat_telemetry.hub.schema import APPLICATION_ID, FILE_NAME, MIGRATIONS

log = structlog.get_logger()

STAGED_NAME = f"{FILE_NAME}.restore"
_GZIP_MAGIC = b"\x1f\x8b"
_SQLITE_MAGIC = b"SQLite format 3\0"


class Contents(NamedTuple):
    clusters: int
    last_report_s: float | None


def stage(backup: io.BufferedReader, name: str, folder: Path) -> Contents:
    """It also takes a backup that has been unpacked. `name` is for messages."""
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with whole_file(folder / STAGED_NAME) as staged:
            _unpack(backup, name, staged)
            return _checked(Path(staged.name), name)
    except OSError as error:
        raise RefusedError(f"cannot stage the backup in {folder}: {error.strerror}") from error


def swap_in(folder: Path) -> None:
    """If a backup is staged. Call it before the database is opened."""
    staged = folder / STAGED_NAME
    try:
        # A restore that was killed leaves one, as large as the database.
        for partial in folder.glob(f".{STAGED_NAME}.*.partial"):
            partial.unlink()
        if not staged.exists():
            return
        # From the staged file, so that a swap that was cut short goes on under the same name.
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(staged.stat().st_mtime))
        kept = folder / f"{FILE_NAME}.replaced-{stamp}-{staged.stat().st_ino}"
        replace_database(folder / FILE_NAME, staged, kept)
    except OSError as error:
        raise InvalidInputError(f"cannot swap in {staged}: {error.strerror}") from error
    log.info("backup_restored", replaced_file=str(kept) if kept.exists() else None)


def _unpack(backup: io.BufferedReader, name: str, staged: IO[bytes]) -> None:
    source = gzip.GzipFile(fileobj=backup) if backup.peek(1)[:1] == _GZIP_MAGIC[:1] else backup
    try:
        start = source.read(len(_SQLITE_MAGIC))
        if start != _SQLITE_MAGIC:
            raise InvalidInputError(f"{name} is {'not a backup of a hub' if start else 'empty'}")
        staged.write(start)
        shutil.copyfileobj(source, staged)
        staged.flush()
    except EOFError:
        raise InvalidInputError(f"{name} is truncated: it ends before the backup does") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InvalidInputError(f"{name} is damaged: {error}") from None


def _checked(path: Path, name: str) -> Contents:
    with path.open("rb") as file:
        header = file.read(32)
    page_bytes, pages = int.from_bytes(header[16:18]), int.from_bytes(header[28:32])
    if path.stat().st_size < max(page_bytes * pages, 512):
        raise InvalidInputError(f"{name} is truncated: it ends before the backup does")
    uri = f"{path.absolute().as_uri()}?immutable=1"
    try:
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
            run = database.execute
            if run("PRAGMA application_id").fetchone() != (APPLICATION_ID,):
                raise InvalidInputError(f"{name} is an SQLite file, but not a hub's")
            (version,) = run("PRAGMA user_version").fetchone()
            if not 0 < version <= len(MIGRATIONS):
                raise InvalidInputError(
                    f"{name} has schema version {version}, and this Heliostat knows up to "
                    f"{len(MIGRATIONS)}; restore it with a newer Heliostat"
                )
            check_integrity(database)
            return Contents(*run("SELECT count(*), max(last_s) FROM reports").fetchone())
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise InvalidInputError(f"{name} is damaged: {error}") from None
