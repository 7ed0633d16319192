"""The file in which the autoscaler service keeps what it has learnt. Only that service reads it."""

from pathlib import Path

import structlog

from heliostat.disk import StateFile

log = structlog.get_logger()

FILE_NAME = "scaling-history.json"


class ScalingHistoryFile:
    def __init__(self, state_dir: Path) -> None:
        self._file = StateFile(state_dir / FILE_NAME)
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
