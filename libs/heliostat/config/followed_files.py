"""Files that are read again whenever they change."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from heliostat.config.parsing.document import read_text
from heliostat.errors import InvalidInputError

POLL_S = 0.5


class FollowedFiles:
    """Compares content, since a mounted ConfigMap changes by a swap of links, not by a write."""

    def __init__(self, paths: Sequence[Path], known: list[str] | None = None) -> None:
        """Unless the caller has `known` texts to compare them with, the files are read at once."""
        self._paths = paths
        self.first_texts = [read_text(path) for path in paths] if known is None else known

    async def changes(self) -> AsyncIterator[list[str] | InvalidInputError]:
        """Content counts once two reads agree on it.

        A file that is half written can be valid, and lack node types.
        """
        handled: list[str] | str = self.first_texts
        previous = handled
        while True:
            await asyncio.sleep(POLL_S)
            current = await asyncio.to_thread(self._read_or_explain)
            if current == previous and current != handled:
                handled = current
                yield InvalidInputError(current) if isinstance(current, str) else current
            previous = current

    def _read_or_explain(self) -> list[str] | str:
        try:
            return [read_text(path) for path in self._paths]
        except InvalidInputError as error:
            return str(error)
