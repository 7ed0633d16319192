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
from collections.abc import Iterable, Iterator
from pathlib import Path

import tenacity

from heliostat.disk import NO_SPACE
from heliostat.errors import UnavailableError

LOCK_TIMEOUT_S = 10.0
KEPT_REMOVALS = 1000

# By path, the content for which the disk had no space. Only this process sees it until it has.
_unwritten: dict[Path, bytes] = {}


class LockFile:
    """The file's content. It is valid only while the lock is held."""

    def __init__(self, path: Path, fd: int) -> None:
        self._path = path
        self.fd = fd
        if path in _unwritten:
            self._write(_unwritten[path])
        try:
            content = _unwritten.get(path) or os.pread(fd, os.fstat(fd).st_size, 0)
            generation, *removed = json.loads(content)
        except (ValueError, TypeError, IsADirectoryError):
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
        self._write(json.dumps([self.generation, *self.removed]).encode())

    def _write(self, content: bytes) -> None:
        _unwritten[self._path] = content
        with contextlib.suppress(OSError):
            if os.pwrite(self.fd, content, 0) == len(content):
                os.ftruncate(self.fd, len(content))
                del _unwritten[self._path]

    def delete(self) -> None:
        _unwritten.pop(self._path, None)
        self._path.unlink(missing_ok=True)


def lock_path(cluster_key: str) -> Path:
    # TMPDIR comes second, as it may differ between two shells of one user.
    folder = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    return Path(folder, f"heliostat-{os.getuid()}-{cluster_key}.lock")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[LockFile]:
    if (fd := _lock(path)) is None:
        raise UnavailableError(
            f"another process has held {path} for {LOCK_TIMEOUT_S:g} s; "
            "look for a suspended Heliostat on this cluster"
        )
    try:
        yield LockFile(path, fd)
    finally:
        # Closing would not be enough, because new keepers hold copies for a moment.
        fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)


def _open(path: Path) -> int:
    try:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        if error.errno not in NO_SPACE:
            raise
        # No other provider can make the file either, so all of them lock its folder.
        return os.open(path.parent, os.O_RDONLY)
    if os.fstat(fd).st_uid != os.geteuid():
        os.close(fd)
        raise UnavailableError(f"{path} belongs to another user; have it deleted")
    return fd


@tenacity.retry(
    retry=tenacity.retry_if_result(lambda fd: fd is None),
    wait=tenacity.wait_fixed(0.002),
    stop=tenacity.stop_after_delay(LOCK_TIMEOUT_S),
    retry_error_callback=lambda _: None,
)
def _lock(path: Path) -> int | None:
    with contextlib.ExitStack() as on_failure:
        fd = _open(path)
        on_failure.callback(os.close, fd)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        if os.fstat(fd).st_nlink == 0:
            # Its last holder deleted it, so others are locking a new file by now.
            return None
        on_failure.pop_all()
        return fd
