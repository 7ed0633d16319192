"""Files in Ray's own log folder, where Ray's tools look for what its autoscaler writes."""

import contextlib
import logging
import logging.handlers
import os
from pathlib import Path


def ray_folder() -> Path:
    """Where Ray keeps its sessions by default. In a head pod it is a volume that sidecars share."""
    return Path(os.environ.get("RAY_TMPDIR") or "/tmp", "ray")


class RayLog:
    """A file that is written whenever it can be. Nothing depends on its lines."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: _QuietFile | None = None

    def append(self, line: str) -> None:
        with contextlib.suppress(OSError):
            # Ray makes the folder, behind a link that it moves at each start. Never make it here.
            path = str(self._path.parent.resolve(strict=True) / self._path.name)
            if self._file is None or self._file.baseFilename != path:
                old, self._file = self._file, _QuietFile(path)
                if old is not None:
                    old.close()
            self._file.emit(logging.makeLogRecord({"msg": line}))


class _QuietFile(logging.handlers.RotatingFileHandler):
    def __init__(self, path: str) -> None:
        super().__init__(
            path,
            maxBytes=_count("RAY_ROTATION_MAX_BYTES", 512 * 2**20),
            backupCount=_count("RAY_ROTATION_BACKUP_COUNT", 5),
            encoding="utf-8",
        )

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk must not add a traceback to every line."""


def _count(variable: str, default: int) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default
