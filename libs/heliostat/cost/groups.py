"""Turns the ledger's sums into rows by job, team, app, node type or cluster.

Every row is a part of one of the ledger's accounts, so the rows add up to its total.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from heliostat.cost.accounts import Account, Activity, Amounts
from heliostat.cost.owners import Charge, Charges, OwnerAccount

# The most jobs, teams or apps that one report names.
MAX_GROUPS = 20_000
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
    # Idle GPUs are the cost of those who use GPUs, and not of a job that needs only CPUs. So each
    # node type's idle cost is shared first. What is left, and the head, is shared among all.
    by_type: defaultdict[str | None, dict[Group, Row]] = defaultdict(dict)
    unattributed = 0.0
    for account, charge, unheld in _parts(amounts, charges):
        group = _group(account, by, cluster, is_reused=clusters[account.job] > 1)
        row = Row(charge, charge.money * account.estimated)
        if unheld and share_idle and by in _OF_MACHINES:
            row = row._replace(shared_money=charge.money)
        elif unheld:
            group = unheld
        rows = by_type[None if unheld and account.activity is Activity.HEAD else account.node_type]
        _add(rows, group, row)
        unattributed += charge.money * (not unheld and not account.job)
    total: dict[Group, Row] = {}
    for rows in by_type.values():
        for group, row in (_shared(rows) if share_idle else rows).items():
            _add(total, group, row)
    found = (_shared(total) if share_idle else total).items()
    in_order = sorted(found, key=lambda each: (each[0].kind, -each[1].charge.money, each[0].name))
    return Breakdown(in_order, unattributed)


def _add(rows: dict[Group, Row], group: Group, row: Row) -> None:
    rows[group] = rows[group].plus(row) if group in rows else row


def _parts(
    amounts: Amounts, charges: Charges
) -> Iterator[tuple[OwnerAccount, Charge, Group | None]]:
    """The charges, and then the rest of each account, with its row if no work held it."""
    charged: defaultdict[Account, Charge] = defaultdict(Charge)
    for key, charge in charges.items():
        charged[key.account] = charged[key.account].plus(charge)
        yield key, charge, None
    for account, (host_seconds, money) in amounts.items():
        taken = charged[account]
        rest = Charge(max(host_seconds - taken.host_seconds, 0), max(money - taken.money, 0))
        if rest.host_seconds > host_seconds * _ROUNDING or rest.money > money * _ROUNDING:
            is_idle, is_busy = account.activity.state == "idle", account.activity is Activity.BUSY
            yield OwnerAccount(*account), rest, None if is_busy else _IDLE if is_idle else _OVERHEAD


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


def _shared(rows: dict[Group, Row]) -> dict[Group, Row]:
    """With what nobody held spread over the other rows, unless there are none."""
    held = {group: row for group, row in rows.items() if group not in (_IDLE, _OVERHEAD)}
    if not (whole := sum(row.charge.money for row in held.values())):
        return rows
    unheld = rows.get(_IDLE, Row()).plus(rows.get(_OVERHEAD, Row()))
    for group, row in held.items():
        share = row.charge.money / whole
        more = Charge().plus(unheld.charge, share)
        held[group] = row.plus(Row(more, unheld.estimated_money * share, more.money))
    return held
