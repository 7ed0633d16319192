"""A whole hour or day of a ledger, as it goes to a hub, and how it is kept small."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from heliostat.cost.accounts import Account, Amount, Amounts
from heliostat.cost.groups import SMALLER, GroupBy
from heliostat.cost.owners import Charge, Charges, OwnerAccount, add_to
from heliostat.cost.stretches import Stretches

HOUR_S = 3600
DAY_S = 86_400
MAX_STRETCHES = 1000
MAX_ROWS = 1000
"""Of a step's entries, and of its charges."""
# Together they take under half of a report.
_MAX_ENTRY_BYTES = 128 * 2**10
_MAX_CHARGE_BYTES = 640 * 2**10
_BYTES_BESIDE_NAMES = 100
# Money, or hours of nodes, CPUs or GPUs, in one hour. Far larger figures would drown the others
# in any sum that they were added to.
MAX_PER_HOUR = 1e9

OTHER = {
    "job": SMALLER[GroupBy.JOB],
    "app": SMALLER[GroupBy.APP],
    "team": SMALLER[GroupBy.TEAM],
    "node_type": "(other node types)",
}
"""For each field, the name of those that have lost their own. Jobs are the first to lose it."""


class Step(NamedTuple):
    start_s: int
    step_s: int
    covered: Stretches
    amounts: Amounts
    charges: Charges

    @property
    def end_s(self) -> int:
        return self.start_s + self.step_s

    @property
    def money(self) -> float:
        return sum(each.money for each in self.amounts.values())

    def is_absurd(self) -> bool:
        amounts, charges = self.amounts.values(), self.charges.values()
        seconds = max(
            sum(each.host_seconds for each in amounts),
            sum(each.cpu_seconds for each in charges),
            sum(each.gpu_seconds for each in charges),
        )
        return max(self.money, seconds / HOUR_S) > MAX_PER_HOUR * self.step_s / HOUR_S

    def plus(self, other: "Step", times: float = 1.0) -> "Step":
        """With the other's sums added. Its times stay as they are."""
        amounts, charges = dict(self.amounts), dict(self.charges)
        for account, amount in other.amounts.items():
            amounts[account] = amounts.get(account, Amount()).plus(amount, times)
        for key, charge in other.charges.items():
            add_to(charges, key, charge, times)
        return self._replace(amounts=amounts, charges=charges)

    def names(self, field: str) -> set[str]:
        keys = self.amounts if field == "node_type" else self.charges
        return {getattr(key, field) for key in keys} - {"", OTHER[field]}

    def renamed(self, field: str, keeps: Callable[[str], bool]) -> "Step":
        """With the names that it does not keep as one."""
        other = {field: OTHER[field]} | ({"ray_cluster": ""} if field == "job" else {})
        lost = {name for name in self.names(field) if not keeps(name)}
        amounts: dict[Account, Amount] = {}
        for account, amount in self.amounts.items():
            is_lost = field == "node_type" and account.node_type in lost
            new = account._replace(node_type=OTHER[field]) if is_lost else account
            amounts[new] = amounts.get(new, Amount()).plus(amount)
        charges: dict[OwnerAccount, Charge] = {}
        for key, charge in self.charges.items():
            named = OwnerAccount(**key._asdict() | other) if getattr(key, field) in lost else key  # type: ignore[arg-type]
            add_to(charges, named, charge)
        return self._replace(amounts=amounts, charges=charges)

    def limited(self, most: int = MAX_ROWS) -> "Step":
        """With all of its money, in `most` entries and charges. The cheapest names go first."""
        step = self._shrunk("node_type", lambda each: _fits(each.amounts, most, _MAX_ENTRY_BYTES))
        for field in OTHER:
            step = step._shrunk(field, lambda each: _fits(each.charges, most, _MAX_CHARGE_BYTES))
        return step

    def _shrunk(self, field: str, fits: Callable[["Step"], bool]) -> "Step":
        if fits(self):
            return self
        money: defaultdict[str, float] = defaultdict(float)
        if field == "node_type":
            for account, amount in self.amounts.items():
                money[account.node_type] += amount.money
        else:
            for key, charge in self.charges.items():
                money[getattr(key, field)] += charge.money + charge.unused_money
        kept = heapq.nlargest(MAX_ROWS, sorted(self.names(field)), key=money.__getitem__)
        step = self.renamed(field, set(kept).__contains__)
        while kept and not fits(step):
            del kept[len(kept) * 4 // 5 :]
            step = step.renamed(field, set(kept).__contains__)
        return step


def _fits(rows: Amounts | Charges, most: int, most_bytes: int) -> bool:
    if len(rows) > most:
        return False
    keys: Iterable[tuple[object, ...]] = rows
    names = "".join([name for key in keys for name in key if isinstance(name, str)])
    return len(names.encode()) + len(rows) * _BYTES_BESIDE_NAMES <= most_bytes
