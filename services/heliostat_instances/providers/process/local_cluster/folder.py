"""A cluster's folder. It appears and disappears by a rename, so it is never seen half made."""

import contextlib
import fcntl
import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from heliostat.errors import AlreadyExistsError
from heliostat.storage import is_in_use
from heliostat_instances.providers.process import children, head
from heliostat_instances.providers.process.local_cluster import record
from heliostat_instances.providers.process.local_cluster.record import DamagedRecordError, Record


class ClusterFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        self.config = path / "cluster.yaml"
        self.token = path / "token"
        self.logs = path / "logs"
        self.state = path / "state"
        self.ray_link = path / "ray"
        """Ray's sockets need a short path, so its files are in the system's temporary folder."""
        self._record = path / "record.json"
        self._deleting = path / "deleting"
        self._unborn = path.with_name(f".new-{path.name}")
        self._remains = path.with_name(f".gone-{path.name}")

    def exists(self) -> bool:
        """A folder that is somebody else's is no cluster, and so is never deleted."""
        if self.path.is_symlink() or not self.path.is_dir():
            return False
        return self._record.exists() or self._lock() is not None

    def check_free(self) -> None:
        if self.exists():
            raise AlreadyExistsError(
                f"a local cluster named {self.name!r} exists; delete it, or choose another name"
            )
        if os.path.lexists(self.path):
            raise AlreadyExistsError(f"{self.path} exists and is no cluster; choose another name")

    @contextlib.contextmanager
    def creating(self, config: str, first: Record) -> Iterator[int]:
        """Make the folder, and yield its lock for the supervisor to inherit."""
        self.check_free()
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _remove(self._unborn)
        transaction = ClusterFolder(self._unborn)
        transaction.path.mkdir(mode=0o700)
        try:
            transaction.logs.mkdir()
            transaction.write_config(config)
            transaction.write_record(first)
            _replace(transaction.token, secrets.token_hex(32).encode())
            cluster_id = secrets.token_hex(16)
            transaction.ray_link.symlink_to(head.temp_folder(self._mark_of(cluster_id)[:8]))
            with (transaction.path / f"supervisor-{cluster_id}.lock").open("wb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                transaction.path.rename(self.path)
                yield lock.fileno()
        finally:
            _remove(self._unborn)

    def mark(self) -> str:
        """What the cluster's processes carry, or nothing if the lock file is gone.

        It comes from that file's name, which outlasts any damage to what the files hold.
        """
        lock = self._lock()
        return self._mark_of(lock.stem.removeprefix("supervisor-")) if lock else ""

    def is_supervised(self) -> bool:
        """The system frees the lock when its holder ends, so a reused process id cannot mislead."""
        return (path := self._lock()) is not None and is_in_use(path)

    def read_record(self) -> Record:
        try:
            return record.decode(self._record.read_bytes(), str(self._record))
        except OSError as error:
            raise DamagedRecordError(
                f"cannot read {self._record}: {error.strerror}; delete the cluster"
            ) from error

    def write_record(self, latest: Record) -> None:
        _replace(self._record, record.encode(latest))

    def write_config(self, text: str) -> None:
        _replace(self.config, text.encode())

    def ray_environment(self, gcs_address: str) -> dict[str, str]:
        """What a process needs to join the cluster's Ray."""
        return children.OFFLINE_SWITCHES | {
            "RAY_ADDRESS": gcs_address,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self.token),
        }

    def is_being_deleted(self) -> bool:
        return self._deleting.exists()

    def begin_deletion(self) -> None:
        # A full disk must not keep a cluster alive.
        with contextlib.suppress(OSError):
            self._deleting.touch()

    def remove(self) -> None:
        """Its processes must have ended. Ray's folder goes first, while it can still be found."""
        if self.ray_link.is_symlink() and (mark := self.mark()):
            target = self.ray_link.readlink()
            if target.name == head.temp_folder(mark[:8]).name:
                _remove(target)
        self.remove_remains()
        with contextlib.suppress(FileNotFoundError):
            self.path.rename(self._remains)
        self.remove_remains()

    def remove_remains(self) -> None:
        """Finish a removal that was interrupted."""
        _remove(self._remains)

    def _lock(self) -> Path | None:
        with contextlib.suppress(FileNotFoundError):
            return next(self.path.glob("supervisor-*.lock"), None)
        return None

    def _mark_of(self, cluster_id: str) -> str:
        # With the name in it, deleting a copy of the folder leaves the original running.
        return hashlib.sha256(f"{cluster_id}/{self.name}".encode()).hexdigest()[:32]


def _replace(path: Path, content: bytes) -> None:
    """Readers see the old content or the new. Only the owner can read it."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)


def _remove(folder: Path) -> None:
    # Another process may be removing it too.
    while folder.exists():
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)
