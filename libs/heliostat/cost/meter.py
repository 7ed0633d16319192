"""Adds up what the cluster costs between one round and the next."""

from collections.abc import Iterator
from types import MappingProxyType
from typing import NamedTuple

from heliostat.cost.accounts import Account, Amount, Amounts
from heliostat.cost.owners import Charges, add_to

# Each period lies within one such step of the clock, which is the ledger's finest.
STEP_S = 60
# Rounds come at least every 5 s. What happened in a much longer silence is not known.
MAX_SILENCE_S = 30.0

_NO_CHARGES: Charges = MappingProxyType({})


class Period(NamedTuple):
    start_s: float
    end_s: float
    amounts: Amounts
    charges: Charges = _NO_CHARGES
    """Who held the parts of `amounts` that were held."""


def in_steps(start_s: float, end_s: float) -> Iterator[tuple[float, float]]:
    """A stretch of time, cut wherever a step of the clock ends."""
    while start_s < end_s:
        until_s = min(end_s, (start_s // STEP_S + 1) * STEP_S)
        yield start_s, until_s
        start_s = until_s


class Meter:
    def __init__(self) -> None:
        self.totals: dict[Account, Amount] = {}
        """Since it was made."""
        self.unmetered_s = 0.0
        self._each_second: Amounts | None = None
        self._charges = _NO_CHARGES
        self._read_s: float | None = None
        self._periods: list[Period] = []

    def read(
        self, now_s: float, each_second: Amounts | None, charges: Charges = _NO_CHARGES
    ) -> None:
        """From now on the cluster costs this. None means that it is not known."""
        since_s, last, last_charges = self._read_s, self._each_second, self._charges
        self._read_s, self._each_second, self._charges = now_s, each_second, charges
        if since_s is None or now_s <= since_s:
            return
        if last is None or now_s - since_s > MAX_SILENCE_S:
            self.unmetered_s += now_s - since_s
            return
        for start_s, end_s in in_steps(since_s, now_s):
            self._add(start_s, end_s, last, last_charges)

    def take(self) -> list[Period]:
        """What has been metered since the last call."""
        taken, self._periods = self._periods, []
        return taken

    def _add(self, start_s: float, end_s: float, each_second: Amounts, charged: Charges) -> None:
        length_s, amounts, charges = end_s - start_s, {}, {}
        if self._periods and self._periods[-1].end_s == start_s and start_s % STEP_S:
            earlier = self._periods.pop()
            start_s, amounts, charges = (
                earlier.start_s,
                dict(earlier.amounts),
                dict(earlier.charges),
            )
        for account, second in each_second.items():
            amounts[account] = amounts.get(account, Amount()).plus(second, length_s)
            self.totals[account] = self.totals.get(account, Amount()).plus(second, length_s)
        for key, charge in charged.items():
            add_to(charges, key, charge, length_s)
        self._periods.append(Period(start_s, end_s, amounts, charges))
