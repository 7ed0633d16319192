"""The launches that have been sent and are not yet listed, kept for whoever comes after a crash."""

import contextlib
import fcntl
import json
from collections.abc import Iterator
from pathlib import Path

import msgspec

from heliostat.errors import InvalidInputError
from heliostat.files import replace_file

FILE_NAME = "launches.json"
VERSION = 1


class Entry(msgspec.Struct):
    node_type: str
    count: int
    seen: list[str] = []
    """The machines that have been listed for it."""


class Content(msgspec.Struct):
    version: int = VERSION
    revision: str = ""
    launches: dict[str, Entry] = {}


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._unwritten: Content | None = None
        self.problem = ""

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
            stored = json.loads(self._path.read_bytes())
            if stored["version"] > VERSION:
                raise InvalidInputError(
                    f"{self._path} has version {stored['version']}, and this Heliostat knows up "
                    f"to {VERSION}; upgrade Heliostat, or move the file away"
                )
            return msgspec.convert(stored, Content)
        except (OSError, ValueError, TypeError, KeyError, msgspec.ValidationError):
            return Content()

    def _write(self, content: Content, encoded: bytes) -> None:
        try:
            replace_file(self._path, encoded)
            self._unwritten, self.problem = None, ""
        except OSError as error:
            self._unwritten = content
            self.problem = (
                f"cannot write {self._path} ({error.strerror}), so a crash in the middle of a "
                "launch could buy twice"
            )
