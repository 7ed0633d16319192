"""Forecasts a UTC month's cost: what was spent so far, and the last week over again.

Each hour that is left is expected to cost what the same hour of the last week did. So a weekend is
forecast from a weekend, and the first of a month from the days before it. Until there is a week of
records, their mean rate is continued.
"""

import calendar
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from heliostat.cost.steps import DAY_S

WEEK_S = 7 * DAY_S


class Term(NamedTuple):
    """The cost from `start_s` to `end_s` is expected to come `times` more times this month."""

    start_s: float
    end_s: float
    times: float


@dataclass(frozen=True, slots=True)
class Month:
    start_s: float
    end_s: float


def month_of(now_s: float) -> Month:
    today = datetime.fromtimestamp(now_s, UTC)
    start_s = datetime(today.year, today.month, 1, tzinfo=UTC).timestamp()
    return Month(start_s, start_s + calendar.monthrange(today.year, today.month)[1] * DAY_S)


def basis_s(now_s: float, first_record_s: float) -> float:
    """The time whose spending is continued. Costs are recorded by the minute."""
    return min(max(now_s - first_record_s, 60), WEEK_S)


def rest_of_month(now_s: float, first_record_s: float) -> list[Term]:
    left_s, length_s = month_of(now_s).end_s - now_s, basis_s(now_s, first_record_s)
    start_s = now_s - length_s
    if length_s < WEEK_S:
        return [Term(start_s, now_s, left_s / length_s)]
    weeks, rest_s = divmod(left_s, WEEK_S)
    terms = Term(start_s, now_s, weeks), Term(start_s, start_s + rest_s, 1)
    return [each for each in terms if each.times and each.end_s > each.start_s]
