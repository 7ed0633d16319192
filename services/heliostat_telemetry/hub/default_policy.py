"""The hub's `--policy` file, which it serves to every cluster as their defaults."""

from pathlib import Path

import structlog

from heliostat.config.followed_files import FollowedFiles
from heliostat.config.hub_defaults import check_defaults
from heliostat.errors import InvalidInputError

log = structlog.get_logger()


class DefaultPolicy:
    def __init__(self, path: Path | None, state_dir: Path | None = None) -> None:
        self._path = path
        self.text = ""
        """The last good content. It is empty if the hub has no defaults."""
        self.problem = ""
        """What is wrong with the file as it is now."""
        self._files = FollowedFiles([path] if path else [])
        if path:
            check_defaults(self._files.first_texts[0], str(path))
            self.text = self._files.first_texts[0]

    async def run(self) -> None:
        async for texts in self._files.changes():
            try:
                if isinstance(texts, InvalidInputError):
                    raise texts
                check_defaults(texts[0], str(self._path))
                self.text, self.problem = texts[0], ""
            except InvalidInputError as error:
                self.problem = f"the last good default policy stays in use: {error}"
                log.warning("default_policy_invalid", detail=self.problem)
