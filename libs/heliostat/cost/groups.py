"""Turns the ledger's sums into rows by job, team, app, node type or cluster.

Every row is a part of one of the ledger's accounts, so the rows add up to its total.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from heliostat.cost.accounts import Activity, Amount, Amounts
from heliostat.cost.owners import Charge, Charges, OwnerAccount, taken_by

# The most jobs, teams or apps that one report names.
MAX_GROUPS = 20_000
# A job that ran for seconds on a node type is not the cause of a month of its idle workers.
MOST_IDLE_PER_OWN = 10.0
# Less than this part of an account is what rounding leaves behind.
_ROUNDING = 1e-9


class GroupBy(IntEnum):
    """The numbers are those of the API."""

    JOB = 1
    TEAM = 2
    APP = 3
    NODE_TYPE = 4
    CLUSTER = 5


# The name under which the ledger adds up those that are too many to name.
SMALLER = {
    GroupBy.JOB: "(smaller jobs)",
    GroupBy.TEAM: "(smaller teams)",
    GroupBy.APP: "(smaller apps)",
}


class GroupKind(IntEnum):
    """The numbers are those of the API, which describes each."""

    NAMED = 1
    SMALLER = 2
    NONE = 3
    UNATTRIBUTED = 4
    IDLE = 5
    OVERHEAD = 6


class Group(NamedTuple):
    kind: GroupKind
    name: str


class Row(NamedTuple):
    charge: Charge = Charge()
    estimated_money: float = 0.0
    shared_money: float = 0.0
    """The part of the money that is a share of the idle cost and the overhead."""

    def plus(self, other: "Row") -> "Row":
        return Row(
            self.charge.plus(other.charge),
            self.estimated_money + other.estimated_money,
            self.shared_money + other.shared_money,
        )

    def times(self, factor: float) -> "Row":
        charge = Charge().plus(self.charge, factor)
        return Row(charge, self.estimated_money * factor, self.shared_money * factor)


class Breakdown(NamedTuple):
    rows: list[tuple[Group, Row]]
    """The named ones first, from the most expensive down."""
    unattributed_money: float
    """For resources that were held by a job which is not known."""


# These are known of every machine, whether or not work holds it.
_OF_MACHINES = (GroupBy.NODE_TYPE, GroupBy.CLUSTER)
_FIELDS = {each: each.name.lower() for each in GroupBy}
_WITHOUT = {
    GroupBy.TEAM: "(no team)",
    GroupBy.APP: "(no Serve app)",
    GroupBy.NODE_TYPE: "(no node type)",
    GroupBy.CLUSTER: "(this cluster)",
}
_IDLE = Group(GroupKind.IDLE, "(idle)")
_OVERHEAD = Group(GroupKind.OVERHEAD, "(head and starting nodes)")
_UNATTRIBUTED = Group(GroupKind.UNATTRIBUTED, "(unattributed)")


def break_down(
    amounts: Amounts,
    charges: Charges,
    by: GroupBy,
    cluster: str = "",
    *,
    share_idle: bool = False,
) -> Breakdown:
    clusters = Counter(job for job, _ in {(x.job, x.ray_cluster) for x in charges})
    # A node type's idle workers are first the cost of those who used that type. What is left of
    # them, and the head, is shared among all.
    by_type: defaultdict[str | None, dict[Group, Row]] = defaultdict(dict)
    unattributed = 0.0
    for account, row, unheld in _parts(amounts, charges, with_unused=share_idle):
        group = _group(account, by, cluster, is_reused=clusters[account.job] > 1)
        if unheld and share_idle and by in _OF_MACHINES:
            row = row._replace(shared_money=row.charge.money)
        elif unheld:
            group = unheld
        rows = by_type[None if unheld and account.activity is Activity.HEAD else account.node_type]
        _add(rows, group, row._replace(estimated_money=row.charge.money * account.estimated))
        unattributed += row.charge.money * (not unheld and not account.job)
    total: dict[Group, Row] = {}
    for rows in by_type.values():
        for group, row in (_shared(rows, MOST_IDLE_PER_OWN) if share_idle else rows).items():
            _add(total, group, row)
    found = (_shared(total, math.inf) if share_idle else total).items()
    in_order = sorted(found, key=lambda each: (each[0].kind, -each[1].charge.money, each[0].name))
    return Breakdown(in_order, unattributed)


def _add(rows: dict[Group, Row], group: Group, row: Row) -> None:
    rows[group] = rows[group].plus(row) if group in rows else row


def _parts(
    amounts: Amounts, charges: Charges, *, with_unused: bool
) -> Iterator[tuple[OwnerAccount, Row, Group | None]]:
    """The charges, and then the rest of each account, with its row if no work held it."""
    for key, charge in charges.items():
        unused = Charge(charge.unused_seconds, charge.unused_money) if with_unused else Charge()
        yield key, Row(charge.plus(unused), shared_money=unused.money), None
    charged = taken_by(charges)
    for account, (host_seconds, money) in amounts.items():
        is_taken = with_unused or account.activity is not Activity.IDLE_UNUSED
        taken = charged.get(account, Amount()) if is_taken else Amount()
        rest = Charge(max(host_seconds - taken.host_seconds, 0), max(money - taken.money, 0))
        if rest.host_seconds > host_seconds * _ROUNDING or rest.money > money * _ROUNDING:
            is_idle, is_busy = account.activity.state == "idle", account.activity is Activity.BUSY
            unheld = None if is_busy else _IDLE if is_idle else _OVERHEAD
            yield OwnerAccount(*account), Row(rest), unheld


def _group(account: OwnerAccount, by: GroupBy, cluster: str, *, is_reused: bool) -> Group:
    name = cluster if by is GroupBy.CLUSTER else getattr(account, _FIELDS[by])
    if name == SMALLER.get(by):
        return Group(GroupKind.SMALLER, name)
    if by is GroupBy.JOB and is_reused and account.ray_cluster:
        name = f"{name} (Ray cluster {account.ray_cluster})"
    if name:
        return Group(GroupKind.NAMED, name)
    is_known = account.job or by in _OF_MACHINES
    return Group(GroupKind.NONE, _WITHOUT[by]) if is_known else _UNATTRIBUTED


def _shared(rows: dict[Group, Row], most_per_own: float) -> dict[Group, Row]:
    """With what nobody held spread over the known owners, each up to a multiple of its own cost."""
    unheld = {group: rows[group] for group in (_IDLE, _OVERHEAD) if group in rows}
    owners = [group for group in rows if group not in (*unheld, _UNATTRIBUTED)]
    if not (whole := sum(rows[group].charge.money for group in owners)):
        return rows
    pool = functools.reduce(Row.plus, unheld.values(), Row())
    spread = min(1.0, most_per_own * whole / pool.charge.money) if pool.charge.money else 1.0
    shared = {group: row for group, row in rows.items() if group not in unheld}
    for group in owners:
        more = pool.times(spread * rows[group].charge.money / whole)
        shared[group] = shared[group].plus(more._replace(shared_money=more.charge.money))
    return shared | {group: row.times(1 - spread) for group, row in unheld.items() if spread < 1}
