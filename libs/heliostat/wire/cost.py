"""Costs as messages."""

from typing import cast

from heliostat.api.telemetry.v1 import cost_pb2
from heliostat.cost.accounts import Account, Activity, Amount
from heliostat.cost.meter import Period
from heliostat.errors import InvalidInputError
from heliostat.wire.times import checked_seconds, timestamp

MAX_PERIOD_S = 3600
MAX_PERIODS = 1000
MAX_ENTRIES = 10_000
MAX_NAME_CHARS = 256
_MAX_AMOUNT = 1e15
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


def write_period(period: Period) -> cost_pb2.CostPeriod:
    return cost_pb2.CostPeriod(
        range=write_range(period.start_s, period.end_s),
        entries=[write_entry(*each) for each in period.amounts.items()],
    )


def read_period(message: cost_pb2.CostPeriod, where: str) -> Period:
    start_s = checked_seconds(message.range.start_time, f"{where}.range.start_time")
    end_s = checked_seconds(message.range.end_time, f"{where}.range.end_time")
    if not 0 <= end_s - start_s <= MAX_PERIOD_S:
        raise InvalidInputError(f"{where}.range must run forwards, for at most an hour")
    if len(message.entries) > MAX_ENTRIES:
        raise InvalidInputError(f"{where} has more than {MAX_ENTRIES:,} entries")
    amounts: dict[Account, Amount] = {}
    for index, entry in enumerate(message.entries):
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
    return Period(start_s, end_s, amounts)
