"""The config files, read at the start and again when they change."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path

from heliostat.config.document import Document, read_text
from heliostat.config.launcher import Config, parse_config
from heliostat.errors import InvalidInputError

POLL_S = 0.5


class ConfigFiles:
    """Compares content, since a mounted ConfigMap changes by a swap of links, not by a write."""

    def __init__(self, config: Path, policy: Path | None = None) -> None:
        self._paths = [config] if policy is None else [config, policy]
        self._texts = self._read()
        self.initial = self._parse(self._texts)

    async def changes(self) -> AsyncIterator[Config | InvalidInputError]:
        """Yield each new config, or what is wrong with it.

        Content counts once two reads agree on it: a file that is half written can be valid, and
        lack node types.
        """
        handled: list[str] | str = self._texts
        previous = handled
        while True:
            await asyncio.sleep(POLL_S)
            current = await asyncio.to_thread(self._read_or_explain)
            if current == previous and current != handled:
                handled = current
                yield await asyncio.to_thread(self._outcome, current)
            previous = current

    def _read(self) -> list[str]:
        return [read_text(path) for path in self._paths]

    def _read_or_explain(self) -> list[str] | str:
        try:
            return self._read()
        except InvalidInputError as error:
            return str(error)

    def _parse(self, texts: list[str]) -> Config:
        return parse_config(*map(Document.parse, texts, map(str, self._paths)))

    def _outcome(self, content: list[str] | str) -> Config | InvalidInputError:
        if isinstance(content, str):
            return InvalidInputError(content)
        try:
            return self._parse(content)
        except InvalidInputError as error:
            return error
