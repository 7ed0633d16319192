"""The lock that a cluster's providers share, and the little that the process table cannot hold.

Its place depends only on the user and the cluster, since two Heliostats may well have different
state folders. Deleting it is harmless: a change under way is refused as stale.
"""

import contextlib
import fcntl
import json
import os
import secrets
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from heliostat.errors import UnavailableError

LOCK_TIMEOUT_S = 10.0
KEPT_REMOVALS = 1000


class Ledger:
    """The file's content. It is valid only while the lock is held."""

    def __init__(self, path: Path, fd: int) -> None:
        self._path = path
        self.fd = fd
        try:
            generation, *removed = json.loads(os.pread(fd, os.fstat(fd).st_size, 0))
        except (ValueError, TypeError):
            generation, removed = "", []
        self.generation = str(generation)
        """New for every change, so that a revision never comes round again."""
        self.removed = dict.fromkeys(map(str, removed))
        """The instances most recently asked to go, oldest first."""
        if not self.generation:
            self.record_change(())

    def record_change(self, removed: Iterable[str]) -> None:
        self.generation = secrets.token_hex(8)
        self.removed = dict.fromkeys([*list(self.removed)[-KEPT_REMOVALS:], *removed])
        content = json.dumps([self.generation, *self.removed]).encode()
        os.pwrite(self.fd, content, 0)
        os.ftruncate(self.fd, len(content))

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)


def ledger_path(cluster_key: str) -> Path:
    # TMPDIR comes second, as it may differ between two shells of one user.
    folder = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    return Path(folder, f"heliostat-{os.getuid()}-{cluster_key}.lock")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[Ledger]:
    deadline = time.monotonic() + LOCK_TIMEOUT_S
    while (fd := _try_lock(path)) is None:
        if time.monotonic() > deadline:
            raise UnavailableError(
                f"another process has held {path} for {LOCK_TIMEOUT_S:g} s; "
                "look for a suspended Heliostat on this cluster"
            )
        time.sleep(0.002)
    try:
        yield Ledger(path, fd)
    finally:
        # Closing would not be enough, because new keepers hold copies for a moment.
        fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)


def _try_lock(path: Path) -> int | None:
    with contextlib.ExitStack() as on_failure:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        on_failure.callback(os.close, fd)
        if os.fstat(fd).st_uid != os.geteuid():
            raise UnavailableError(f"{path} belongs to another user; have it deleted")
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        if os.fstat(fd).st_nlink == 0:
            # Its last holder deleted it, so others are locking a new file by now.
            return None
        on_failure.pop_all()
        return fd
