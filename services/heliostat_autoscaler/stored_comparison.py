"""Keeps shadow mode's comparison across restarts, in a file that the instances service holds.

Only the leader compares. A standby shows what the leader has stored, and goes on from there when it
takes over. A restart is then like any long gap between rounds: nothing is counted twice.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict

from heliostat.errors import HeliostatError, InvalidInputError, UnsupportedError
from heliostat.feeds.fleet import FleetFeed
from heliostat.notify import Alarm
from heliostat.observability.conditions import Conditions
from heliostat.shadow.compare import Comparison, Totals
from heliostat.shadow.costs import Shares
from heliostat.shadow.launches import LaunchPairs
from heliostat.shadow.removals import Intent
from heliostat.shadow.values import ShadowFinding
from heliostat_autoscaler.latest_round import LatestRound
from heliostat_autoscaler.stored_history import NewerFileError, read_versioned

VERSION = 1
STORE_EVERY_S = 10.0
_STANDBY_READS_EVERY_S = 4.0
_LAST_STORE_TIMEOUT_S = 2.0


class _File(BaseModel):
    """A `Comparison` without its latest round."""

    model_config = ConfigDict(allow_inf_nan=False)

    version: Literal[1]
    start_time_s: float | None
    totals: Totals
    differences: tuple[ShadowFinding, ...]
    buying: LaunchPairs
    intents: Mapping[str, Intent]
    shares: Shares


_FIELDS = _File.model_fields.keys() - {"version"}


def write_comparison(comparison: Comparison) -> str:
    fields = {name: getattr(comparison, name) for name in _FIELDS}
    return _File.model_construct(version=1, **fields).model_dump_json()


def read_comparison(text: str) -> Comparison:
    file = read_versioned(text, _File, VERSION)
    return Comparison(**{name: getattr(file, name) for name in _FIELDS})


class StoredComparison:
    def __init__(self, rounds: LatestRound, fleets: FleetFeed, leads: Callable[[], bool]) -> None:
        self.conditions = Conditions()
        self._rounds, self._fleets, self._leads = rounds, fleets, leads
        self._was_read_as_leader = False
        self._read_at = -_STANDBY_READS_EVERY_S
        self._stored: Comparison | None = None
        """None for as long as the file must not be replaced."""
        self._alarm = Alarm()

    @property
    def is_ours(self) -> bool:
        """Whether this process is the one to add to the comparison."""
        return self._was_read_as_leader and self._leads()

    async def catch_up(self) -> None:
        """Put the stored comparison in `rounds`, unless this process has a later one."""
        leads = self._leads()
        self._was_read_as_leader &= leads
        if self.is_ours or (
            not leads and time.monotonic() - self._read_at < _STANDBY_READS_EVERY_S
        ):
            return
        try:
            text = await self._fleets.shadow_comparison()
        except UnsupportedError:
            # An instances service of an earlier release has stored none.
            text = ""
        comparison: Comparison = Comparison()
        try:
            self._stored = comparison = read_comparison(text) if text else comparison
        except InvalidInputError as error:
            self._stored = None if isinstance(error, NewerFileError) else comparison
            cause = f"the shadow totals begin again, since their file cannot be read: {error}"
            self.conditions.report("read", cause)
        self._rounds.comparison = comparison
        self._was_read_as_leader, self._read_at = leads, time.monotonic()

    def store_soon(self) -> None:
        self._alarm.ring()

    async def keep(self) -> None:
        try:
            while True:
                await self._alarm.wait(STORE_EVERY_S)
                await self._store()
        finally:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LAST_STORE_TIMEOUT_S):
                    await self._store()

    async def _store(self) -> None:
        comparison = self._rounds.comparison
        if not self.is_ours or self._stored is None or comparison is self._stored:
            return
        try:
            await self._fleets.set_shadow_comparison(write_comparison(comparison))
        except HeliostatError as error:
            self.conditions.report("write", f"the shadow totals are not stored: {error}")
        else:
            self._stored = comparison
            self.conditions.report("write", None)
