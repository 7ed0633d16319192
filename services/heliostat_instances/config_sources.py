"""Where the config comes from, and how changes to it arrive."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from heliostat.config.diagnostics import Config
from heliostat.config.followed_files import FollowedFiles
from heliostat.config.loading import parse_config, policy_variable
from heliostat.config.parsing.document import Document
from heliostat.errors import InvalidInputError
from heliostat_instances.providers.ray_plugin.launcher import read_launcher

Deliver = Callable[[Config | InvalidInputError], None]


class ConfigSource(Protocol):
    @property
    def initial(self) -> Config: ...

    async def follow(self, deliver: Deliver) -> None:
        """Deliver each new config, or what is wrong with it, until cancelled."""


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
