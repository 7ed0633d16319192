"""The ledger counts each moment once, marks what it does not know, and stays small."""

import random
import sqlite3

import pytest

from heliostat.cost.accounts import Account, Activity, Amount
from heliostat.cost.meter import Meter, Period
from heliostat_telemetry import cost_store as storage
from heliostat_telemetry.cost_store import DAY_S

BUSY = Account("gpu", Activity.BUSY, False)
DAY_0 = 20_000 * DAY_S


def period(start_s, end_s):
    """One host, at 1 a second."""
    length_s = end_s - start_s
    return Period(DAY_0 + start_s, DAY_0 + end_s, {BUSY: Amount(length_s, length_s)})


def summed(ledger, start_s, end_s):
    sums = ledger.sums(DAY_0 + start_s, DAY_0 + end_s)
    gaps = [(from_s - DAY_0, to_s - DAY_0) for from_s, to_s in sums.gaps]
    return pytest.approx(sums.amounts.get(BUSY, Amount()).money), gaps


def rows(database: sqlite3.Connection):
    return database.execute("SELECT count(*) FROM costs").fetchone()[0]


def test_retries_and_a_second_sender_count_each_moment_once(ledger):
    ledger.add([period(0, 10), period(0, 10), period(50, 130)])
    ledger.add([period(5, 70)])
    assert summed(ledger, 0, 130) == (130, [])


def test_time_that_is_not_on_record_is_a_gap_and_a_free_cluster_is_not(ledger):
    ledger.add([period(10, 20), Period(DAY_0 + 20, DAY_0 + 30, {}), period(200, 210)])
    assert summed(ledger, 0, 300) == (20, [(0, 10), (30, 200), (210, 300)])


def test_range_that_cuts_a_step_gets_its_share_of_the_covered_time(ledger):
    ledger.add([period(0, 20)])
    assert summed(ledger, 5, 40) == (15, [(20, 40)])
    assert summed(ledger, 30, 60) == (0, [(30, 60)])
    assert ledger.sums(DAY_0 + 5, DAY_0 + 40).prorated_money == pytest.approx(15)
    assert ledger.sums(DAY_0, DAY_0 + 40).prorated_money == 0


@pytest.mark.parametrize("seed", range(5))
def test_any_range_costs_its_covered_time_before_and_after_old_steps_are_merged(ledger, seed):
    chance, covered = random.Random(seed), set()
    for _ in range(60):
        start_s = chance.randrange(3 * DAY_S)
        end_s = start_s + chance.randrange(1, 3600)
        ledger.add([period(start_s, end_s)])
        covered.update(range(start_s, end_s))
    for age_days in (0, 4, 92):
        ledger.compact(DAY_0 + age_days * DAY_S)
        start_s, end_s = sorted(chance.sample(range(3 * DAY_S), 2))
        money, gaps = summed(ledger, start_s, end_s)
        assert money == sum(start_s <= each < end_s for each in covered)
        assert money == end_s - start_s - sum(to_s - from_s for from_s, to_s in gaps)


def test_storage_shrinks_with_age_and_what_is_dropped_becomes_a_gap(ledger, database):
    ledger.add([period(3600 * hour, 3600 * (hour + 1)) for hour in range(48)])
    counts = []
    for age_days in (0, 5, 95):
        ledger.compact(DAY_0 + age_days * DAY_S)
        counts.append(rows(database))
        assert summed(ledger, 0, 2 * DAY_S) == (2 * DAY_S, [])
    assert counts == [48 * 60, 48, 2]
    ledger.compact(DAY_0 + 3654 * DAY_S)
    assert summed(ledger, 0, 2 * DAY_S) == (DAY_S, [(0, DAY_S)])


def test_too_many_rows_cost_the_oldest_days(ledger, database, monkeypatch):
    monkeypatch.setattr(storage, "MAX_ROWS", 70)
    ledger.add([period(0, 3600), period(DAY_S, DAY_S + 3600)])
    ledger.compact(DAY_0 + DAY_S)
    assert (rows(database), summed(ledger, 0, 3600)) == (60, (0, [(0, 3600)]))


def test_meter_counts_nothing_for_a_silence_or_while_the_cost_is_unknown():
    meter, second = Meter(), {BUSY: Amount(1, 2)}
    for time_s, rate in ((50, second), (55, second), (70, None), (80, second), (500, second)):
        meter.read(time_s, rate)
    assert [(each.start_s, each.end_s) for each in meter.take()] == [(50, 60), (60, 70)]
    assert (meter.totals, meter.unmetered_s) == ({BUSY: (20, 40)}, 430)
