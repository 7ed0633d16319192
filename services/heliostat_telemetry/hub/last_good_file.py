"""A file that the hub follows. Its last good content stays in use, also after a restart."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

import structlog

from heliostat.config.followed_files import FollowedFiles
from heliostat.config.parsing.document import read_text
from heliostat.disk import StateFile
from heliostat.errors import InvalidInputError

log = structlog.get_logger()

ContentT = TypeVar("ContentT")


class LastGoodFile(Generic[ContentT]):
    def __init__(
        self,
        what: str,
        path: Path | None,
        copy: Path | None,
        read: Callable[[str, str], ContentT],
    ) -> None:
        """Raises if the file is bad, and `copy` is not a good one from an earlier run.

        `read` takes the text and the file's name, and raises `InvalidInputError`.
        """
        self._what, self._path, self._read = what, path, read
        self._copy = StateFile(copy) if copy else None
        self.text = ""
        """The last good text. It is empty if the hub was given no file."""
        self.content: ContentT | None = None
        """What `read` made of it."""
        self.problem = ""
        """What is wrong with the file as it is now."""
        if path is None:
            return
        try:
            self.text, self.content = self._checked([read_text(path)])
        except InvalidInputError as error:
            self.text, self.content = self._good_copy(error)
            self._refuse(error)

    async def run(self, on_change: Callable[[], None] = lambda: None) -> None:
        self._keep()
        if self._path is None:
            await asyncio.Event().wait()
            return
        files = FollowedFiles([self._path], known=[] if self.problem else [self.text])
        async for texts in files.changes():
            try:
                self.text, self.content = await asyncio.to_thread(self._checked, texts)
            except InvalidInputError as error:
                self._refuse(error)
            else:
                self.problem = ""
                self._keep()
                log.info("file_reloaded", file=self._what)
                on_change()

    def _checked(self, texts: list[str] | InvalidInputError) -> tuple[str, ContentT]:
        if isinstance(texts, InvalidInputError):
            raise texts
        return texts[0], self._read(texts[0], str(self._path))

    def _good_copy(self, fault: InvalidInputError) -> tuple[str, ContentT]:
        if self._copy is None:
            raise fault
        try:
            return self._checked([read_text(self._copy.path)])
        except InvalidInputError:
            raise fault from None

    def _keep(self) -> None:
        if self._copy is not None:
            self._copy.store(self.text.encode() or None)

    def _refuse(self, error: InvalidInputError) -> None:
        # An escape in a key can make half a character, which protobuf would refuse.
        cause = str(error).encode(errors="backslashreplace").decode()
        self.problem = f"the last good {self._what} stays in use: {cause}"
        log.warning("file_invalid", file=self._what, detail=cause)
