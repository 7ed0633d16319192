"""The launches that have been sent and are not yet listed, kept for whoever comes after a crash."""

import contextlib
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import structlog

from heliostat.files import replace_file
from heliostat_instances.providers.state_file import UnreadableError, read_kept

log = structlog.get_logger()

FILE_NAME = "launches.json"
VERSION = 1
# The next launch replaces a damaged file, and that is when the warning matters.
DAMAGE_SHOWN_S = 3600.0


class PendingLaunch(msgspec.Struct):
    node_type: str
    count: int
    seen: list[str] = []
    """The machines that have been listed for it."""


class Content(msgspec.Struct):
    version: int = VERSION
    revision: str = ""
    launches: dict[str, PendingLaunch] = {}


class PendingLaunches:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._unwritten: Content | None = None
        self._write_problem = ""
        self._damage, self._damage_shown_until = "", 0.0

    def problems(self) -> list[str]:
        damage = self._damage if time.monotonic() < self._damage_shown_until else ""
        return [each for each in (damage, self._write_problem) if each]

    @contextlib.contextmanager
    def editing(self) -> Iterator[Content]:
        """Nothing may be awaited inside. A full disk does not stop scaling."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                lock = stack.enter_context(self._path.with_suffix(".lock").open("w"))
                fcntl.flock(lock, fcntl.LOCK_EX)
            content = self._unwritten or self._read()
            before = msgspec.json.encode(content)
            yield content
            if (after := msgspec.json.encode(content)) != before or self._unwritten:
                self._write(content, after)

    def _read(self) -> Content:
        try:
            return read_kept(self._path, Content, VERSION) or Content()
        except UnreadableError as error:
            damage = f"{error}, so a launch that was under way at the last stop could buy twice"
            if damage != self._damage:
                log.warning("launches_not_read", detail=damage)
            self._damage, self._damage_shown_until = damage, time.monotonic() + DAMAGE_SHOWN_S
            return Content()

    def _write(self, content: Content, encoded: bytes) -> None:
        try:
            replace_file(self._path, encoded)
            self._unwritten, self._write_problem = None, ""
        except OSError as error:
            self._unwritten = content
            self._write_problem = (
                f"cannot write {self._path} ({error.strerror}), so a crash in the middle of a "
                "launch could buy twice"
            )
