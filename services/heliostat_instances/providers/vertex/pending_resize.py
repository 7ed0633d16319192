"""The one resize that may be under way, kept in a file so that a restart goes on following it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import structlog

from heliostat.disk import StateFile
from heliostat_instances.providers.state_file import UnreadableError, read_kept

log = structlog.get_logger()

FILE_NAME = "vertex-resize.json"
VERSION = 1


@dataclass(frozen=True, slots=True)
class Resize:
    cluster: str
    counts: dict[str, int]
    """The replica count that each pool is to have."""
    operation: str = ""
    """Empty until Vertex AI has answered."""
    failure: str = ""
    """Once it has failed, `counts` holds the pools whose launches are yet to be taken back."""
    released: list[str] = field(default_factory=list)


class ResizeFile:
    """Losing it is safe: a cluster that is not RUNNING takes no change, and counts are absolute."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._file = StateFile(self._path)

    def load(self, cluster: str) -> Resize | None:
        try:
            resize = read_kept(self._path, Resize, VERSION)
        except UnreadableError as error:
            log.warning("resize_not_read", path=str(self._path), error=str(error))
            return None
        return resize if resize and resize.cluster == cluster else None

    def store(self, resize: Resize | None) -> None:
        if resize is None:
            self._file.store(None)
        else:
            self._file.store(json.dumps({"version": VERSION, **asdict(resize)}).encode())
