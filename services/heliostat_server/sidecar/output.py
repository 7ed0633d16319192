"""Log lines go where the stock sidecar's do: the container's output, and Ray's log folder.

Writing in that folder needs Ray's user id. The image's is 1000, as in Ray's own images.
"""

import contextlib
import json
import sys
import threading
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

from heliostat.observability.ray_logs import RayLog

_MAX_LINE_BYTES = 2**20


class SidecarOutput:
    def __init__(self, logs_folder: Path) -> None:
        self._monitor_log = RayLog(logs_folder / "monitor.log")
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


def _fields(line: str) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}
