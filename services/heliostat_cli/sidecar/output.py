"""Log lines go where the stock sidecar's do: the container's output, and Ray's log folder."""

import contextlib
import json
import logging
import logging.handlers
import os
import socket
import sys
import threading
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

_MAX_LINE_BYTES = 2**20
# The log events that go to Ray's event log too, with the field that holds the sentence.
_RAY_EVENTS = {"plan_applied": "summary", "demand_unmet": "detail"}


class Output:
    def __init__(self, logs_folder: Path) -> None:
        self._monitor_log = _RayLog(logs_folder / "monitor.log")
        self._event_log = _RayLog(logs_folder / "events" / "event_AUTOSCALER.log")
        self._lock = threading.Lock()

    def log(self, level: str, event: str, **fields: object) -> None:
        """A line of the supervisor's own, in the form of Heliostat's."""
        now = datetime.now(UTC).isoformat().replace("+00:00", "Z")
        self._write(json.dumps(fields | {"event": event, "level": level, "timestamp": now}))

    def relay(self, stream: IO[bytes]) -> None:
        """Pass a child's lines on until it closes the stream."""
        with stream:
            while line := stream.readline(_MAX_LINE_BYTES):
                self._write(line.decode(errors="replace").removesuffix("\n"))

    def _write(self, line: str) -> None:
        fields = _fields(line)
        # Log collectors take whatever is on standard error to be an error.
        stream = sys.stdout if fields.get("level") in ("debug", "info") else sys.stderr
        with self._lock:
            with contextlib.suppress(OSError, UnicodeError):
                print(line, file=stream, flush=True)
            self._monitor_log.append(line)
            if (key := _RAY_EVENTS.get(str(fields.get("event")))) and key in fields:
                self._event_log.append(_ray_event(str(fields[key])))


class _RayLog:
    """A file that is written whenever it can be. The container's output has every line anyway."""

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


def _fields(line: str) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _ray_event(message: str) -> str:
    event = {
        "event_id": os.urandom(18).hex(),
        "source_type": "AUTOSCALER",
        "source_hostname": socket.gethostname(),
        "source_pid": os.getpid(),
        # Drivers do not print this level. They get their lines through the GCS.
        "severity": "DEBUG",
        "label": "",
        "message": message,
        "timestamp": str(int(time.time())),
        "custom_fields": {},
    }
    return json.dumps(event)


def _count(variable: str, default: int) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default
