"""Costs as messages."""

import heapq
from collections.abc import Iterable
from typing import cast

from heliostat.api.hub.v1 import report_pb2
from heliostat.api.telemetry.v1 import cost_pb2
from heliostat.cost.accounts import Account, Activity, Amount, Amounts
from heliostat.cost.groups import Group, GroupBy, Row
from heliostat.cost.meter import Period
from heliostat.cost.owners import Charge, OwnerAccount, add_to, taken_by
from heliostat.cost.steps import DAY_S, HOUR_S, MAX_PER_HOUR, MAX_STRETCHES, Step
from heliostat.cost.stretches import US, joined
from heliostat.errors import InvalidInputError
from heliostat.wire.times import checked_seconds, timestamp

MAX_PERIOD_S = 3600
MAX_PERIODS = 1000
MAX_ENTRIES = 10_000
MAX_NAME_CHARS = 256
_MAX_AMOUNT = 1e15
# Forgives rounding when charges are added up against their entry.
_SLACK = 1 + 1e-9
_ACTIVITIES = {each.value: each for each in Activity}


def write_range(start_s: float, end_s: float) -> cost_pb2.TimeRange:
    return cost_pb2.TimeRange(start_time=timestamp(start_s), end_time=timestamp(end_s))


def write_entry(account: Account, amount: Amount) -> cost_pb2.CostEntry:
    return cost_pb2.CostEntry(
        node_type=account.node_type[:MAX_NAME_CHARS],
        activity=cast("cost_pb2.Activity.ValueType", account.activity.value),
        node_hours=amount.host_seconds / 3600,
        cost=amount.money,
        estimated=account.estimated,
    )


def read_group_by(name: str) -> "cost_pb2.GroupBy.ValueType":
    """`name` is as for `heliostat cost --by`, or empty."""
    known = {each.name.lower().replace("_", "-"): each.value for each in GroupBy}
    if name and name not in known:
        raise InvalidInputError(f"cannot group costs by {name!r}; choose from: {', '.join(known)}")
    return cast("cost_pb2.GroupBy.ValueType", known.get(name, 0))


def write_group(group: Group, row: Row) -> cost_pb2.CostGroup:
    return cost_pb2.CostGroup(
        name=group.name,
        kind=cast("cost_pb2.GroupKind.ValueType", group.kind.value),
        cost=row.charge.money,
        node_hours=row.charge.host_seconds / 3600,
        cpu_hours=row.charge.cpu_seconds / 3600,
        gpu_hours=row.charge.gpu_seconds / 3600,
        estimated_cost=row.estimated_money,
        sampled_cost=row.charge.sampled_money,
        shared_cost=row.shared_money,
    )


def write_period(period: Period) -> cost_pb2.CostPeriod:
    """If there are too many charges the cheapest are left out, and their money has no owner."""
    charges = heapq.nlargest(
        MAX_ENTRIES, period.charges.items(), key=lambda each: each[1].money + each[1].unused_money
    )
    return cost_pb2.CostPeriod(
        range=write_range(period.start_s, period.end_s),
        entries=[write_entry(*each) for each in period.amounts.items()],
        charges=[_write_charge(*each) for each in charges],
    )


def _write_charge(key: OwnerAccount, charge: Charge) -> cost_pb2.OwnerCharge:
    return cost_pb2.OwnerCharge(
        node_type=key.node_type[:MAX_NAME_CHARS],
        activity=cast("cost_pb2.Activity.ValueType", key.activity.value),
        estimated=key.estimated,
        job=key.job[:MAX_NAME_CHARS],
        ray_cluster=key.ray_cluster,
        team=key.team[:MAX_NAME_CHARS],
        app=key.app[:MAX_NAME_CHARS],
        node_hours=charge.host_seconds / 3600,
        cost=charge.money,
        sampled_cost=charge.sampled_money,
        cpu_hours=charge.cpu_seconds / 3600,
        gpu_hours=charge.gpu_seconds / 3600,
        unused_node_hours=charge.unused_seconds / 3600,
        unused_cost=charge.unused_money,
    )


def read_period(message: cost_pb2.CostPeriod, where: str) -> Period:
    start_s = checked_seconds(message.range.start_time, f"{where}.range.start_time")
    end_s = checked_seconds(message.range.end_time, f"{where}.range.end_time")
    if not 0 <= end_s - start_s <= MAX_PERIOD_S:
        raise InvalidInputError(f"{where}.range must run forwards, for at most an hour")
    if max(len(message.entries), len(message.charges)) > MAX_ENTRIES:
        raise InvalidInputError(f"{where} has more than {MAX_ENTRIES:,} entries or charges")
    amounts = read_entries(message.entries, where)
    return Period(start_s, end_s, amounts, _read_charges(message.charges, amounts, where))


def write_step(step: Step) -> report_pb2.CostStep:
    return report_pb2.CostStep(
        range=write_range(step.start_s, step.end_s),
        covered=[write_range(start_us / US, end_us / US) for start_us, end_us in step.covered],
        entries=[write_entry(*each) for each in step.amounts.items()],
        charges=[_write_charge(*each) for each in step.charges.items()],
    )


def read_step(message: report_pb2.CostStep, where: str) -> Step:
    start_us, end_us = _read_stretch(message.range, f"{where}.range")
    if end_us - start_us not in (HOUR_S * US, DAY_S * US) or start_us % (end_us - start_us):
        raise InvalidInputError(f"{where}.range must be a whole UTC hour or a whole UTC day")
    if not 0 < len(message.covered) <= MAX_STRETCHES:
        raise InvalidInputError(f"{where}.covered must have from 1 to {MAX_STRETCHES:,} ranges")
    if max(len(message.entries), len(message.charges)) > MAX_ENTRIES:
        raise InvalidInputError(f"{where} has more than {MAX_ENTRIES:,} entries or charges")
    covered = [_read_stretch(x, f"{where}.covered[{n}]") for n, x in enumerate(message.covered)]
    edges = [start_us, *(us for each in covered for us in each), end_us]
    if edges != sorted(edges) or any(from_us == to_us for from_us, to_us in covered):
        raise InvalidInputError(
            f"{where}.covered must run forwards within its range, in order and without overlaps"
        )
    amounts = read_entries(message.entries, where)
    charges = _read_charges(message.charges, amounts, where)
    step = Step(start_us // US, (end_us - start_us) // US, joined(covered), amounts, charges)
    if step.is_absurd():
        raise InvalidInputError(
            f"{where} has more than {MAX_PER_HOUR:g} an hour in money, or in hours of nodes, CPUs "
            "or GPUs; check the policy's prices"
        )
    return step


def _read_stretch(message: cost_pb2.TimeRange, where: str) -> tuple[int, int]:
    return (
        round(checked_seconds(message.start_time, f"{where}.start_time") * US),
        round(checked_seconds(message.end_time, f"{where}.end_time") * US),
    )


def read_entries(entries: Iterable[cost_pb2.CostEntry], where: str) -> dict[Account, Amount]:
    amounts: dict[Account, Amount] = {}
    for index, entry in enumerate(entries):
        at = f"{where}.entries[{index}]"
        if entry.activity not in _ACTIVITIES:
            raise InvalidInputError(f"{at}.activity is required, and must be a known one")
        if len(entry.node_type) > MAX_NAME_CHARS:
            raise InvalidInputError(f"{at}.node_type has more than {MAX_NAME_CHARS} characters")
        if not all(0 <= each <= _MAX_AMOUNT for each in (entry.node_hours, entry.cost)):
            raise InvalidInputError(f"{at}: node_hours and cost must be from 0 to {_MAX_AMOUNT:g}")
        account = Account(entry.node_type, _ACTIVITIES[entry.activity], entry.estimated)
        amount = Amount(entry.node_hours * 3600, entry.cost)
        amounts[account] = amounts.get(account, Amount()).plus(amount)
    return amounts


def _read_charges(
    messages: Iterable[cost_pb2.OwnerCharge], amounts: Amounts, where: str
) -> dict[OwnerAccount, Charge]:
    charges: dict[OwnerAccount, Charge] = {}
    for index, each in enumerate(messages):
        at, activity = f"{where}.charges[{index}]", _ACTIVITIES.get(each.activity)
        if activity is None or activity not in (Activity.BUSY, Activity.HEAD):
            raise InvalidInputError(f"{at}.activity must be ACTIVITY_BUSY or ACTIVITY_HEAD")
        names = each.job, each.ray_cluster, each.team, each.app
        if max(map(len, (each.node_type, *names))) > MAX_NAME_CHARS:
            raise InvalidInputError(f"{at} has a name of more than {MAX_NAME_CHARS} characters")
        charge = Charge(
            each.node_hours * 3600,
            each.cost,
            min(each.sampled_cost, each.cost),
            each.cpu_hours * 3600,
            each.gpu_hours * 3600,
            each.unused_node_hours * 3600,
            each.unused_cost,
        )
        if not all(0 <= amount <= _MAX_AMOUNT for amount in charge):
            raise InvalidInputError(f"{at}: seconds and costs must be from 0 to {_MAX_AMOUNT:g}")
        add_to(charges, OwnerAccount(each.node_type, activity, each.estimated, *names), charge)
    for account, taken in taken_by(charges).items():
        pairs = zip(taken, amounts.get(account, Amount()), strict=True)
        if any(part > whole * _SLACK for part, whole in pairs):
            raise InvalidInputError(
                f"{where}: the charges for {account.node_type!r} add up to more than their entry"
            )
    return charges
