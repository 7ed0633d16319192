"""Going on while the disk is full, and catching up when it no longer is.

Meanwhile the journal and the providers' files are kept in memory, and events and costs wait there.
Reports to the model registry and operations on clusters are refused. Log lines go to standard
error. The output of set-up commands and local nodes is dropped, as are the samples for `--record`.
"""

import asyncio
import contextlib
import errno
import os
import tempfile
from pathlib import Path

import structlog

from heliostat.files import replace_file

log = structlog.get_logger()

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
RETRY_S = 5.0
# More than SQLite needs to make any of our databases.
_PROBE_BYTES = 256 * 2**10
_PROBE_FILES = 4


class StateFile:
    """A small file without which scaling can go on. A failed write is retried until it works."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._retry: asyncio.TimerHandle | None = None

    def store(self, content: bytes | None) -> None:
        """None deletes the file."""
        earlier, self._retry = self._retry, None
        if earlier is not None:
            earlier.cancel()
        try:
            if content is None:
                self.path.unlink(missing_ok=True)
            else:
                self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                replace_file(self.path, content)
        except OSError as error:
            if earlier is None:
                log.warning("file_not_written", path=str(self.path), error=error.strerror)
            self._retry = asyncio.get_running_loop().call_later(RETRY_S, self.store, content)


def disk_is_full(folder: Path) -> bool:
    """Found by writing, since quotas and reserved blocks do not show in a count of free space."""
    try:
        existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        with contextlib.ExitStack() as probes:
            for _ in range(_PROBE_FILES):
                probe = probes.enter_context(tempfile.TemporaryFile(dir=existing))
                # Random, since some file systems compress.
                probe.write(os.urandom(_PROBE_BYTES // _PROBE_FILES))
                probe.flush()
    except OSError as error:
        return error.errno in NO_SPACE
    return False
