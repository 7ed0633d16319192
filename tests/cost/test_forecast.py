"""A month's forecast, against what a team with a weekly rhythm then really spends."""

from datetime import UTC, datetime

import pytest

from heliostat.cost.forecast import DAY_S, month_of, rest_of_month


def moment(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def office_hours(start_s, end_s):
    """10 an hour from 9 to 17 on weekdays, and 1 at other times."""
    hours = (datetime.fromtimestamp(x, UTC) for x in range(int(start_s), int(end_s), 3600))
    return sum(10 if each.weekday() < 5 and 9 <= each.hour < 17 else 1 for each in hours)


def still_to_come(cost, now_s, first_s):
    terms = rest_of_month(now_s, first_s)
    return sum(cost(max(start_s, first_s), end_s) * times for start_s, end_s, times in terms)


@pytest.mark.parametrize("month", ["2027-01-01", "2028-02-01", "2026-12-01"])
def test_a_weekly_rhythm_is_forecast_exactly_at_every_hour_of_the_month(month):
    start_s = moment(month)
    end_s = month_of(start_s).end_s
    assert datetime.fromtimestamp(end_s, UTC).strftime("%d %H") == "01 00"
    for now_s in range(int(start_s), int(end_s), 3600):
        assert month_of(now_s).start_s == start_s
        assert still_to_come(office_hours, now_s, 0) == office_hours(now_s, end_s)


def test_a_hub_that_is_days_old_continues_the_rate_of_those_days():
    now_s = moment("2027-01-21")
    expected = still_to_come(lambda a, b: 100 * (b - a) / DAY_S, now_s, now_s - 2.5 * DAY_S)
    assert expected == pytest.approx(1100)


def test_a_new_hubs_first_hour_is_continued():
    now_s = moment("2027-01-21")
    assert still_to_come(lambda a, b: 100 * (b - a) / 3600, now_s, now_s - 3600) == 11 * 24 * 100
