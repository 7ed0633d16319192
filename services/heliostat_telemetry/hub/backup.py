"""A backup is `hub.sqlite` in gzip, whose checksum shows whether a copy is whole.

It is taken without a second copy on the hub's disk, and while reports go on. SQLite appends commits
to its write-ahead log, and changes the file itself only at a checkpoint. So the hub makes one
checkpoint, and puts off the next until the file has been read.
"""

import asyncio
import contextlib
import os
import shutil
import sqlite3
import threading
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import BinaryIO

from heliostat.errors import LimitExceededError, TimedOutError, UnavailableError
from heliostat.storage import Database, check_integrity
from heliostat_telemetry.hub.shared_thread import SharedThread

CHUNK_BYTES = 2**20
READER_TIMEOUT_S = 60.0
_GZIP = 16 + zlib.MAX_WBITS
_CHECKPOINT_PAGES = 1000
_LOG_KEPT_BYTES = 16 * 2**20


class Backups:
    def __init__(self, database: Database, path: Path, disk: SharedThread) -> None:
        self._run = database.execute
        self._path = path
        self._disk = disk
        self._one_at_a_time = asyncio.Lock()
        self._file: BinaryIO | None = None

    def close(self) -> None:
        """Only as the hub ends, since closing a file drops all of the process's locks on it."""
        if self._file is not None:
            self._file.close()

    async def send(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        if self._one_at_a_time.locked():
            raise LimitExceededError("another backup is being taken; try again when it is done")
        async with self._one_at_a_time, self._without_checkpoints():
            self._file = file = self._file or self._path.open("rb")
            changed_ns = os.fstat(file.fileno()).st_mtime_ns
            await self._check()
            packer, offset = zlib.compressobj(1, wbits=_GZIP), 0
            while data := await asyncio.to_thread(os.pread, file.fileno(), CHUNK_BYTES, offset):
                offset += len(data)
                await self._write(write, await asyncio.to_thread(packer.compress, data))
            # A file that was opened on a full disk is opened afresh once there is space.
            if os.fstat(file.fileno()).st_mtime_ns != changed_ns:
                raise UnavailableError("the hub's file changed during the backup; try again")
            await self._write(write, packer.flush())

    @contextlib.asynccontextmanager
    async def _without_checkpoints(self) -> AsyncIterator[None]:
        def begin() -> None:
            self._run("PRAGMA wal_checkpoint(RESTART)").fetchall()
            self._run("PRAGMA wal_autocheckpoint = 0").fetchall()

        def end() -> None:
            self._run(f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_PAGES}").fetchall()
            self._run(f"PRAGMA journal_size_limit = {_LOG_KEPT_BYTES}").fetchall()

        try:
            await self._disk.upkeep(begin)
            yield
        finally:
            await asyncio.shield(self._disk.upkeep(end))

    async def _check(self) -> None:
        """A damaged file must not take the place of last night's good backup."""
        uri = f"{self._path.absolute().as_uri()}?immutable=1"
        given_up = threading.Event()

        def check() -> None:
            with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
                connection.set_progress_handler(given_up.is_set, 100_000)
                check_integrity(connection)

        try:
            await asyncio.to_thread(check)
        except sqlite3.Error as error:
            raise self._disk.failure(error) from error
        finally:
            given_up.set()

    def _log_fills_disk(self) -> bool:
        log = Path(f"{self._path}-wal")
        log_bytes = log.stat().st_size if log.exists() else 0
        return log_bytes > max(shutil.disk_usage(log.parent).free, _LOG_KEPT_BYTES)

    async def _write(self, write: Callable[[bytes], Awaitable[None]], data: bytes) -> None:
        """The log grows for as long as the backup lasts, so a slow reader is not waited for."""
        if self._log_fills_disk():
            raise LimitExceededError(
                "the reports that came in during the backup are filling the hub's disk; "
                "read the backup faster, or give the hub a larger volume"
            )
        try:
            async with asyncio.timeout(READER_TIMEOUT_S):
                await write(data)
        except TimeoutError:
            raise TimedOutError(
                f"the backup was given up, as none of it was read for {READER_TIMEOUT_S:.0f} s"
            ) from None
