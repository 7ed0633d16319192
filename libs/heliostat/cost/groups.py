"""Turns the ledger's sums into rows by job, team, app, node type, cluster or namespace.

Every row is a part of one of the ledger's accounts, so the rows add up to its total.

Idle cost is shared in three steps. The unused part of a busy worker goes to the work that was on it
at that moment. A node type's idle and starting workers go to those who used that type, in
proportion to their cost and up to a multiple of it. The rest, with the head, is spread over all.
"""

import math
import operator
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

from heliostat.cost.accounts import Activity, Amounts
from heliostat.cost.owners import Charge, Charges

# The most jobs, teams, apps, clusters or namespaces that one report names.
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
    NAMESPACE = 6


# The name under which the ledger adds up those that are too many to name.
SMALLER = {
    GroupBy.JOB: "(smaller jobs)",
    GroupBy.TEAM: "(smaller teams)",
    GroupBy.APP: "(smaller apps)",
    GroupBy.CLUSTER: "(smaller clusters)",
    GroupBy.NAMESPACE: "(smaller namespaces)",
}


class GroupKind(IntEnum):
    """The numbers are those of the API, which describes each."""

    NAMED = 1
    SMALLER = 2
    NONE = 3
    UNATTRIBUTED = 4
    IDLE = 5
    OVERHEAD = 6


UNHELD = (GroupKind.IDLE, GroupKind.OVERHEAD)


class Group(NamedTuple):
    kind: GroupKind
    name: str


class Row(NamedTuple):
    charge: Charge = Charge()
    estimated_money: float = 0.0
    shared_money: float = 0.0
    """The part of the money that is a share of the idle cost and the overhead."""

    @classmethod
    def of(cls, figures: "Figures") -> "Row":
        return cls(Charge(*figures[:_ESTIMATED]), *figures[_ESTIMATED:])


class Breakdown(NamedTuple):
    rows: list[tuple[Group, Row]]
    """The named ones first, from the most expensive down."""
    unattributed_money: float
    """For resources that were held by a job which is not known."""


# A hub splits the costs of tens of thousands of clusters for one report. So the sums come as the
# plain tuples that SQLite returns, and a row is a plain list until the end.
EntrySum = tuple[str, int, int, float, float]
"""The fields of an `Account` and of an `Amount`."""
ChargeSum = tuple[
    str, int, int, str, str, str, str, float, float, float, float, float, float, float
]
"""The fields of an `OwnerAccount` and of a `Charge`."""
Figures = list[float]
"""The first five fields of a `Charge`, then the estimated money and the shared money."""
Rows = dict[Group, Figures]
KeyT = TypeVar("KeyT")

_SECONDS, MONEY, _ESTIMATED, SHARED = 0, 1, 5, 6
OF_OWNERS = (GroupBy.JOB, GroupBy.TEAM, GroupBy.APP)
"""The others are known of every machine, whether or not work holds it."""
_WITHOUT = {
    GroupBy.TEAM: "(no team)",
    GroupBy.APP: "(no Serve app)",
    GroupBy.NODE_TYPE: "(no node type)",
    GroupBy.CLUSTER: "(this cluster)",
    GroupBy.NAMESPACE: "(no namespace)",
}
JOB_OF_CLUSTER = "%s (Ray cluster %s)"
NO_APP = Group(GroupKind.NONE, _WITHOUT[GroupBy.APP])
_IDLE = Group(GroupKind.IDLE, "(idle)")
_OVERHEAD = Group(GroupKind.OVERHEAD, "(head and starting nodes)")
_UNATTRIBUTED = Group(GroupKind.UNATTRIBUTED, "(unattributed)")
_BUSY, _HEAD, _UNUSED = Activity.BUSY.value, Activity.HEAD.value, Activity.IDLE_UNUSED.value
_BY_ACTIVITY = {x.value: _IDLE if x.state == "idle" else _OVERHEAD for x in Activity if x != _BUSY}


def break_down(
    amounts: Amounts,
    charges: Charges,
    by: GroupBy,
    cluster: str = "",
    *,
    share_idle: bool = False,
) -> Breakdown:
    entries: list[Any] = [(*account, *amount) for account, amount in amounts.items()]
    held: list[Any] = [(*key, *charge) for key, charge in charges.items()]
    rows, unattributed = split(entries, held, by, cluster, share_idle=share_idle)
    found = sorted(rows.items(), key=lambda each: (each[0].kind, -each[1][MONEY], each[0].name))
    return Breakdown([(group, Row.of(figures)) for group, figures in found], unattributed)


def split(
    entries: Iterable[EntrySum],
    charges: list[ChargeSum],
    by: GroupBy,
    whole: str = "",
    *,
    share_idle: bool = False,
    across_types: bool = True,
) -> tuple[Rows, float]:
    """The rows, and the money for resources that an unknown job held.

    `whole` names the cluster or namespace. Without `across_types`, the head and the idle cost that
    a node type's own users do not pay keep their rows.
    """
    of_owners, by_node_type = by in OF_OWNERS, by is GroupBy.NODE_TYPE
    names = _job_names(charges) if by is GroupBy.JOB else None
    column = 5 if by is GroupBy.TEAM else 6
    everything = _UNATTRIBUTED if of_owners else named(whole, by, is_known=True)
    # A node type's idle workers are first the cost of those who used that type. What is left of
    # them, and the head, is shared among all.
    by_type: dict[str | None, Rows] = {}
    rest: Rows = {}
    is_stepwise = share_idle and of_owners
    taken: dict[tuple[str, int, int], tuple[float, float]] = {}
    unattributed = 0.0
    for each in charges:
        node_type, activity, estimated, job = each[:4]
        seconds, money, sampled, cpu, gpu, more_s, more = each[7:]
        had = taken.get(account := (node_type, activity, estimated), (0.0, 0.0))
        taken[account] = had[0] + seconds, had[1] + money
        if share_idle:
            had = taken.get(account := (node_type, _UNUSED, estimated), (0.0, 0.0))
            taken[account] = had[0] + more_s, had[1] + more
            seconds, money = seconds + more_s, money + more
        if of_owners:
            name = names[job, each[4]] if names else str(each[column])
            group = named(name, by, is_known=bool(job))
        else:
            group = named(node_type, by, is_known=True) if by_node_type else everything
        rows = by_type.setdefault(node_type, {}) if is_stepwise else rest
        add(rows, group, [seconds, money, sampled, cpu, gpu, money * estimated, more * share_idle])
        if not job:
            unattributed += money
    for node_type, activity, estimated, all_s, all_money in entries:
        seconds, money = all_s, all_money
        if part := taken.get((node_type, activity, estimated)):
            seconds, money = max(all_s - part[0], 0.0), max(all_money - part[1], 0.0)
        if seconds <= all_s * _ROUNDING and money <= all_money * _ROUNDING:
            continue
        unheld, shared = _BY_ACTIVITY.get(activity), 0.0
        if unheld and (of_owners or not share_idle):
            group = unheld
        else:
            group = named(node_type, by, is_known=True) if by_node_type else everything
            shared = money if unheld else 0.0
        if not unheld:
            unattributed += money
        rows = by_type.setdefault(node_type, {}) if is_stepwise and activity != _HEAD else rest
        add(rows, group, [seconds, money, 0.0, 0.0, 0.0, money * estimated, shared])
    if is_stepwise:
        for rows in by_type.values():
            share(rows, weights([rows]), MOST_IDLE_PER_OWN)
            for group, figures in rows.items():
                add(rest, group, figures)
        if across_types:
            share(rest, weights([rest]))
    return rest, unattributed


def add(rows: dict[KeyT, Figures], key: KeyT, figures: Figures) -> None:
    """`rows` may keep the list that it is given."""
    had = rows.get(key)
    rows[key] = list(map(operator.add, had, figures)) if had else figures


def _job_names(charges: list[ChargeSum]) -> dict[tuple[str, str], str]:
    """An id that several Ray clusters have used comes with its cluster's."""
    jobs = {each[3:5] for each in charges}
    uses: dict[str, int] = {}
    for job, _ in jobs:
        uses[job] = uses.get(job, 0) + 1
    return {
        (job, of): JOB_OF_CLUSTER % (job, of) if job and of and uses[job] > 1 else job
        for job, of in jobs
    }


def named(name: str, by: GroupBy, *, is_known: bool) -> Group:
    if name:
        return Group(GroupKind.SMALLER if name == SMALLER.get(by) else GroupKind.NAMED, name)
    return Group(GroupKind.NONE, _WITHOUT[by]) if is_known else _UNATTRIBUTED


def weights(all_rows: Iterable[Rows]) -> dict[Group, float]:
    """The cost of each known owner."""
    found: dict[Group, float] = {}
    for rows in all_rows:
        for group, figures in rows.items():
            if group.kind < GroupKind.UNATTRIBUTED and figures[MONEY]:
                found[group] = found.get(group, 0.0) + figures[MONEY]
    return found


def share(rows: Rows, owners: dict[Group, float], most_per_own: float = math.inf) -> None:
    """Spread what nobody held over the owners, each up to a multiple of its weight."""
    unheld = [group for group in (_IDLE, _OVERHEAD) if group in rows]
    if not (unheld and (whole := sum(owners.values()))):
        return
    seconds = money = estimated = 0.0
    for group in unheld:
        seconds += rows[group][_SECONDS]
        money += rows[group][MONEY]
        estimated += rows[group][_ESTIMATED]
    spread = min(1.0, most_per_own * whole / money) if money else 1.0
    for group, weight in owners.items():
        part = spread * weight / whole
        paid = money * part
        add(rows, group, [seconds * part, paid, 0.0, 0.0, 0.0, estimated * part, paid])
    for group in unheld:
        left = rows.pop(group)
        if spread < 1:
            rows[group] = [each * (1 - spread) for each in left]
