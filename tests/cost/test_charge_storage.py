"""The ledger keeps what each job was charged, in bounded space."""

import shutil

import pytest

from heliostat.cost.accounts import Account, Activity, Amount
from heliostat.cost.groups import GroupBy, GroupKind, break_down
from heliostat.cost.meter import Meter, Period
from heliostat.cost.owners import Charge, OwnerAccount
from heliostat.storage import open_database
from heliostat_telemetry import charge_table
from heliostat_telemetry.cost_store import DAY_S, MIGRATIONS, CostStore
from tests.stored.formats import FILES

BUSY = Account("gpu", Activity.BUSY, False)
DAY_0 = 20_000 * DAY_S


def period(start_s, end_s, jobs):
    """`jobs` maps each pair of a job and a team to its cost."""
    charges = {OwnerAccount(*BUSY, job, team=team): Charge(1, x) for (job, team), x in jobs.items()}
    amounts = {BUSY: Amount(len(jobs), sum(jobs.values()))}
    return Period(DAY_0 + start_s, DAY_0 + end_s, amounts, charges)


def report(ledger, by=GroupBy.JOB, start_s=0, end_s=1000 * DAY_S, **limit):
    stretch = DAY_0 + start_s, DAY_0 + end_s
    rows = break_down(
        ledger.sums(*stretch).amounts, ledger.charges(*stretch, by=by, **limit), by
    ).rows
    return {group.name: row.charge.money for group, row in rows}


def rows(database):
    return database.execute("SELECT count(*) FROM charges").fetchone()[0]


def test_retry_and_a_standby_charge_each_moment_once(ledger):
    ledger.add([period(0, 10, {("a", ""): 10})] * 2)
    ledger.add([period(5, 25, {("a", ""): 10, ("b", ""): 10})])
    assert report(ledger) == pytest.approx({"a": 17.5, "b": 7.5})


def test_charges_follow_the_costs_into_longer_steps_and_are_prorated_with_them(ledger, database):
    ledger.add(
        [period(3600 * n, 3600 * (n + 1), {("a", "x"): 3, ("b", "y"): 1}) for n in range(48)]
    )
    counts = []
    for age_days in (0, 5, 95):
        ledger.compact(DAY_0 + age_days * DAY_S)
        counts.append(rows(database))
        assert report(ledger, GroupBy.TEAM, 900, 8100) == pytest.approx({"x": 6, "y": 2})
    assert counts == [2 * 48 * 60, 2 * 48, 2 * 2]
    ledger.compact(DAY_0 + 4000 * DAY_S)
    assert rows(database) == 0


def test_report_names_the_most_expensive_and_adds_up_the_others(ledger):
    jobs = {("a", "x"): 1, ("b", "y"): 8, ("c", "z"): 2, ("d", ""): 4, ("", ""): 16}
    ledger.add([period(0, 60, jobs)])
    assert report(ledger, most=2) == {"b": 8, "d": 4, "(smaller jobs)": 3, "(unattributed)": 16}
    assert report(ledger, GroupBy.TEAM, most=1) == {
        "y": 8,
        "(smaller teams)": 3,
        "(no team)": 4,
        "(unattributed)": 16,
    }


def test_many_short_jobs_take_bounded_room_and_teams_and_large_jobs_stay_exact(
    ledger, database, monkeypatch
):
    monkeypatch.setattr(charge_table, "MAX_ROWS", 300)
    for hour in range(100):
        now_s = 3600 * hour
        short = {(f"short-{hour}-{n}", "xy"[n % 2]): 0.01 for n in range(100)}
        ledger.add([period(now_s, now_s + 60, short | {("train", "z"): 50})])
        ledger.compact(DAY_0 + now_s + 60)
        assert rows(database) <= 3 * 300
    assert report(ledger, GroupBy.TEAM) == pytest.approx({"x": 50, "y": 50, "z": 5000})
    jobs = report(ledger)
    assert (jobs["train"], sum(jobs.values())) == pytest.approx((5000, 5100))
    assert jobs["(smaller jobs)"] > 90
    assert {f"short-99-{n}" for n in range(100)} <= jobs.keys()


def test_team_for_each_job_cannot_fill_the_disk_and_the_total_stays(ledger, database, monkeypatch):
    monkeypatch.setattr(charge_table, "MAX_ROWS", 100)
    ledger.add([period(0, 60, {(f"job-{n}", f"team-{n}"): 1 for n in range(250)})])
    ledger.compact(DAY_0 + 60)
    assert rows(database) == 100
    assert report(ledger, GroupBy.TEAM)["(unattributed)"] == pytest.approx(150)


def test_released_ledger_keeps_its_total_and_its_busy_time_has_no_owner(tmp_path):
    shutil.copyfile(FILES / "v1-ledger.sqlite", path := tmp_path / "ledger.sqlite")
    with open_database(path, MIGRATIONS) as database:
        ledger = CostStore(database)
        amounts, charges = ledger.sums(*ledger.extent()).amounts, ledger.charges(*ledger.extent())
    found, unattributed = break_down(amounts, charges, GroupBy.JOB)
    assert {group.kind: row.charge.money for group, row in found} == pytest.approx(
        {GroupKind.UNATTRIBUTED: 0.5, GroupKind.IDLE: 8, GroupKind.OVERHEAD: 0.375}
    )
    assert unattributed == pytest.approx(0.5)


def test_meter_charges_each_job_for_the_time_that_it_was_seen():
    meter, (a, b) = Meter(), (OwnerAccount(*BUSY, job) for job in "ab")
    for time_s, owner in ((40, a), (45, a), (50, b), (70, b)):
        meter.read(time_s, {BUSY: Amount(1, 2)}, {owner: Charge(1, 2)})
    assert [{k.job: x.money for k, x in each.charges.items()} for each in meter.take()] == [
        {"a": 20, "b": 20},
        {"b": 20},
    ]
