"""Where the config comes from, and how changes to it arrive."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Protocol

from heliostat.config.diagnostics import Config
from heliostat.config.loading import parse_config, policy_variable
from heliostat.config.parsing.document import Document, read_text
from heliostat.errors import InvalidInputError
from heliostat_instances.providers.ray_plugin.launcher import read_launcher

POLL_S = 0.5

Deliver = Callable[[Config | InvalidInputError], None]


class ConfigSource(Protocol):
    @property
    def initial(self) -> Config: ...

    async def follow(self, deliver: Deliver) -> None:
        """Deliver each new config, or what is wrong with it, until cancelled."""


class FollowedFiles:
    """Compares content, since a mounted ConfigMap changes by a swap of links, not by a write."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self.first_texts = [read_text(path) for path in paths]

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


class ConfigFiles:
    def __init__(self, config: Path, policy: Path | None = None) -> None:
        # A shell leaves the `~` of `--autoscaling-config=~/ray_bootstrap_config.yaml` as it is.
        self._paths = [path.expanduser() for path in (config, policy) if path is not None]
        self._files = FollowedFiles(self._paths)
        self.initial = self._parse(self._files.first_texts)

    async def follow(self, deliver: Deliver) -> None:
        async for texts in self._files.changes():
            if isinstance(texts, InvalidInputError):
                deliver(texts)
                continue
            try:
                deliver(await asyncio.to_thread(self._parse, texts))
            except InvalidInputError as error:
                deliver(error)

    def _parse(self, texts: list[str]) -> Config:
        config, *policy = zip(texts, map(str, self._paths), strict=True)
        given = Document.parse(*policy[0]) if policy else None
        return parse_config(*config, given, read_launcher=read_launcher, variable=policy_variable())
