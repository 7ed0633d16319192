"""The hub's `--policy` file, which it serves to every cluster as their defaults."""

import asyncio
from pathlib import Path

import structlog

from heliostat.config.followed_files import FollowedFiles
from heliostat.config.hub_defaults import check_defaults
from heliostat.config.parsing.document import read_text
from heliostat.disk import StateFile
from heliostat.errors import InvalidInputError

log = structlog.get_logger()

GOOD_COPY = "last-good-default-policy.yaml"


class DefaultPolicy:
    """A fault in the file never takes the clusters' defaults away. Only an explicit `{}` does."""

    def __init__(self, path: Path | None, state_dir: Path | None = None) -> None:
        """Raises if the file is bad, and `state_dir` holds no good copy from an earlier run."""
        self._path = path
        self._copy = StateFile(state_dir / GOOD_COPY) if state_dir else None
        self.text = ""
        """The last good content. It is empty if the hub was given no file."""
        self.problem = ""
        """What is wrong with the file as it is now."""
        if path is None:
            return
        try:
            self.text = self._checked([read_text(path)])
        except InvalidInputError as error:
            self.text = self._good_copy(error)
            self._refuse(error)

    async def run(self) -> None:
        self._keep()
        if self._path is None:
            await asyncio.Event().wait()
            return
        files = FollowedFiles([self._path], known=[] if self.problem else [self.text])
        async for texts in files.changes():
            try:
                self.text = await asyncio.to_thread(self._checked, texts)
            except InvalidInputError as error:
                self._refuse(error)
            else:
                self.problem = ""
                self._keep()
                log.info("default_policy_reloaded")

    def _checked(self, texts: list[str] | InvalidInputError) -> str:
        if isinstance(texts, InvalidInputError):
            raise texts
        check_defaults(texts[0], str(self._path))
        return texts[0]

    def _good_copy(self, fault: InvalidInputError) -> str:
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
        self.problem = f"the last good default policy stays in use: {cause}"
        log.warning("default_policy_invalid", detail=cause)
