"""Keeps what the planner has learnt across restarts.

The instances service holds the file, since only it is sure to have a state folder, and since a
standby autoscaler that takes over must find the same one.
"""

import asyncio
from collections.abc import Callable, Mapping
from typing import Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from heliostat.errors import HeliostatError, InvalidInputError
from heliostat.feeds.fleet import FleetFeed
from heliostat.observability.conditions import Conditions
from heliostat.planner.history.node_type import TypeHistory

VERSION = 1
STORE_EVERY_S = 60.0

Types = Mapping[str, TypeHistory]
FileT = TypeVar("FileT", bound=BaseModel)


class _Header(BaseModel):
    version: int


class _File(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    version: Literal[1]
    node_types: dict[str, TypeHistory]


class NewerFileError(InvalidInputError):
    """A later release wrote it, so it is left as it is."""


def write_history(types: Types) -> str:
    return _File(version=1, node_types=dict(types)).model_dump_json()


def read_history(text: str) -> Types:
    return read_versioned(text, _File, VERSION).node_types


def read_versioned(text: str, model: type[FileT], known: int) -> FileT:
    try:
        if (version := _Header.model_validate_json(text).version) > known:
            raise NewerFileError(f"it is at version {version}, and this release reads {known}")
        return model.model_validate_json(text)
    except ValidationError as error:
        raise InvalidInputError(f"it is damaged: {error.errors()[0]['msg']}") from None


class StoredHistory:
    def __init__(self, fleets: FleetFeed) -> None:
        self.conditions = Conditions()
        self._fleets = fleets
        self._stored: Types | None = None
        """None until the file has been read, and for as long as it must not be replaced."""
        self._is_read = False

    async def take_once(self) -> Types:
        """Scaling goes on without the file. It is asked for again until there is an answer."""
        if self._is_read:
            return {}
        try:
            text = await self._fleets.scaling_history()
        except HeliostatError:
            return {}
        self._is_read = True
        try:
            self._stored = await asyncio.to_thread(read_history, text) if text else {}
        except InvalidInputError as error:
            self._stored = None if isinstance(error, NewerFileError) else {}
            self.conditions.report("history", f"the scaling history is begun again, since {error}")
        return self._stored or {}

    async def keep(self, latest: Callable[[], Types], leads: Callable[[], bool]) -> None:
        while True:
            await asyncio.sleep(STORE_EVERY_S)
            if self._stored is None or not leads() or (types := latest()) == self._stored:
                continue
            try:
                text = await asyncio.to_thread(write_history, types)
                await self._fleets.set_scaling_history(text)
            except HeliostatError as error:
                self.conditions.report("history", f"the scaling history is not stored: {error}")
            else:
                self._stored = types
                self.conditions.report("history", None)
