"""The files that are kept for the autoscaler service. Only that service reads what they hold."""

from pathlib import Path

import structlog

from heliostat.disk import StateFile

log = structlog.get_logger()

SCALING_HISTORY = "scaling-history.json"
SHADOW_COMPARISON = "shadow-comparison.json"


class AutoscalerFile:
    def __init__(self, path: Path) -> None:
        self._file = StateFile(path)
        self.text = ""
        try:
            self.text = self._file.path.read_text("utf-8", errors="replace")
        except FileNotFoundError:
            pass
        except OSError as error:
            log.warning("file_not_read", path=str(self._file.path), error=error.strerror)

    def store(self, text: str) -> None:
        self.text = text
        self._file.store(text.encode() or None)
