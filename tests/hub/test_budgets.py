"""Monthly budgets, on a hub whose clock stands in the middle of a known month."""

import time
from datetime import UTC, datetime

import pytest

from heliostat.errors import InvalidInputError
from heliostat.rpc.auth import Security
from heliostat.wire.times import seconds
from heliostat_server.hub_server import HubSecurity
from heliostat_telemetry.hub.budgets_file import MAX_BUDGETS, read_budgets
from tests.hub.rig import DAY_S, HOUR_S, TOKEN, report, running_hub, status, step
from tests.support.waiting import eventually


def day(number, month=3):
    """March 2027 begins on a Monday."""
    return int(datetime(2027, month, number, tzinfo=UTC).timestamp())


@pytest.fixture
def set_clock(monkeypatch):
    real, skew_s = time.time, [0.0]
    monkeypatch.setattr(time, "time", lambda: real() + skew_s[0])
    return lambda now_s: skew_s.__setitem__(0, now_s - real())


@pytest.fixture
def budgets(tmp_path):
    path = tmp_path / "budgets.yaml"
    path.write_text("monthly:\n  vision: 2000\n  speech: 100\n")
    return path


async def spend(hub, namespace, start_s, busy, idle=0.0, team=None):
    steps = [step(start_s, busy, idle, team=team or namespace)]
    await hub.report(report("train", namespace, status=status(), cost_steps=steps))


async def figures(hub):
    listed = (await hub.budgets()).budgets
    return {each.team: pytest.approx((each.budget, each.spent, each.forecast)) for each in listed}


async def test_forecast_repeats_weekdays_and_weekends_across_the_turn_of_the_month(
    tmp_path, budgets, set_clock
):
    set_clock(day(22, month=2))
    async with running_hub(tmp_path / "hub", budgets=budgets) as hub:

        async def work_a_week(monday_s):
            for start_s in range(monday_s + 10 * HOUR_S, monday_s + 5 * DAY_S, DAY_S):
                set_clock(start_s + HOUR_S)
                await spend(hub, "vision", start_s, 80, idle=20)

        await hub.report(report(status=status()))
        await work_a_week(day(22, month=2))
        set_clock(day(1) + 60)
        assert await figures(hub) == {"vision": (2000, 0, 2300), "speech": (100, 0, 0)}
        for monday in (1, 8, 15, 22):
            await work_a_week(day(monday))
        for saturday_and_monday in (27, 29):
            set_clock(day(saturday_and_monday))
            assert (await figures(hub))["vision"] == (2000, 2000, 2300)
        answer = await hub.budgets()
    assert seconds(answer.month_start_time) == day(1)
    assert seconds(answer.month_end_time) == day(1, month=4)
    assert seconds(answer.forecast_basis) == 7 * DAY_S


async def test_a_large_hub_answers_from_its_last_refresh_but_never_for_last_month(
    tmp_path, budgets, set_clock, monkeypatch
):
    monkeypatch.setattr("heliostat_telemetry.hub.budgets.MAX_CLUSTERS_FOR_FRESH_ANSWERS", 0)
    monkeypatch.setattr("heliostat_telemetry.hub.budgets.REFRESH_S", HOUR_S)

    async def spent():
        return {each.team: each.spent for each in (await hub.budgets()).budgets}["vision"]

    set_clock(day(31) + 20 * HOUR_S)
    async with running_hub(tmp_path / "hub", budgets=budgets) as hub:
        assert await spent() == 0
        await spend(hub, "vision", day(30), 10)
        assert await spent() == 10
        await spend(hub, "vision", day(31), 5)
        assert await spent() == 10
        set_clock(day(31) + 23 * HOUR_S)
        assert await spent() == 15
        set_clock(day(1, month=4))
        assert await spent() == 0


async def test_a_new_hub_forecasts_from_its_own_days_and_lists_the_worst_first(
    tmp_path, budgets, set_clock
):
    set_clock(day(20))
    async with running_hub(tmp_path / "hub", budgets=budgets) as hub:
        await spend(hub, "speech", day(3), 7)
        set_clock(day(22))
        await spend(hub, "speech", day(21), 20)
        await spend(hub, "vision", day(21), 50)
        answer = await hub.budgets()
    assert [(each.team, each.spent) for each in answer.budgets] == [("speech", 27), ("vision", 50)]
    assert [each.forecast for each in answer.budgets] == pytest.approx([127, 300], rel=1e-3)
    assert seconds(answer.forecast_basis) == pytest.approx(2 * DAY_S, abs=60)


async def test_a_limited_reader_sees_only_teams_that_spend_nowhere_else(
    tmp_path, budgets, set_clock
):
    set_clock(day(20))
    budgets.write_text("monthly: {vision: 1, shared: 1, speech: 1, dormant: 1, secret: 1, lab: 1}")
    readers, token = tmp_path / "readers.yaml", "the-vision-teams-own-token"
    readers.write_text(f"readers: [{{name: v, token: {token}, namespaces: [vision, lab]}}]")
    security = HubSecurity(Security(TOKEN), plaintext=True, readers_file=readers)
    async with running_hub(tmp_path / "hub", security, budgets=budgets) as hub:
        await spend(hub, "vision", day(27, month=2), 1, team="dormant")
        await spend(hub, "vision", day(18), 1)
        await spend(hub, "vision", day(19), 1, team="shared")
        await spend(hub, "speech", day(18), 1)
        await spend(hub, "speech", day(19), 1, team="shared")
        async with hub.as_caller(token) as reader:
            assert (await figures(reader)).keys() == {"vision", "dormant", "lab"}
            assert not (await reader.clusters()).warnings
        assert len(await figures(hub)) == 6


async def test_the_file_is_followed_and_its_last_good_copy_outlasts_a_restart(tmp_path, budgets):
    async def until_warned(hub, text):
        async def warned():
            return [each for each in (await hub.clusters()).warnings if text in each]

        return await eventually(warned, text)

    async with running_hub(tmp_path / "hub", budgets=budgets) as hub:
        await spend(hub, "vision", (time.time() // HOUR_S - 1) * HOUR_S, 1)
        budgets.write_text("monthly: {vison: 50}")
        assert await until_warned(hub, "vison") == [
            "the team 'vison' has a budget, and has never spent anything (did you mean 'vision'?)"
        ]
        budgets.write_text("monthly:\n  vision: $60")
        await until_warned(hub, f"stays in use: {budgets}, line 2: monthly.vision: must be")
        assert await figures(hub) == {"vison": (50, 0, 0)}
    async with running_hub(tmp_path / "hub", budgets=budgets) as hub:
        await until_warned(hub, "the last good budgets file stays in use")
        assert await figures(hub) == {"vison": (50, 0, 0)}
        budgets.write_text("monthly: {vision: 60}")

        async def is_fixed():
            return not [x for x in (await hub.clusters()).warnings if "budget" in x]

        await eventually(is_fixed, "the warnings to end")
        assert (await figures(hub)).keys() == {"vision"}


async def test_a_hub_with_no_good_copy_does_not_start_with_a_bad_file(tmp_path, budgets):
    budgets.write_text("vision: 100")
    with pytest.raises(InvalidInputError, match="go under the key `monthly`"):
        async with running_hub(tmp_path / "hub", budgets=budgets):
            pass


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{}", {}),
        ("monthly:", {}),
        ('{"monthly": {"ml": "99.50", "équipe 2": 1e4}}', {"ml": 99.5, "équipe 2": 10_000}),
        ("monthly: {ml: 12_000}", {"ml": 12_000}),
        # As Helm writes a large number.
        ("monthly: {ml: 1.234567e+06}", {"ml": 1_234_567}),
    ],
)
def test_reads_budgets(text, expected):
    assert read_budgets(text, "budgets.yaml") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *(
            (f"monthly:\n  ml: {amount}", "line 2: monthly.ml: must be an amount such as 12000")
            for amount in ("12,000", "12.000", "012000", "12k", "$5", "12:00", ".inf", "yes", "")
        ),
        ("monthly: {ml: 0}", "monthly.ml: must be greater than 0"),
        ("monthly: {ml: -5}", "monthly.ml: must be greater than 0"),
        ("monthly: {ml: 1e999}", "monthly.ml: must be a finite number"),
        ("monthly: {ml: 1, ml: 2}", "the key 'ml' is given twice"),
        ("monthly: {2024: 1}", "put it in quotes"),
        ("monthly: [ml]", "monthly: must be a mapping"),
        ("monthly: {}\nweekly: {}", "line 2: weekly: unknown key"),
        ("", "the file is empty"),
        ("- ml", "must be a mapping"),
        (f"monthly: { {f't{n}': 1 for n in range(MAX_BUDGETS + 1)} }", "the limit is 1,000"),
    ],
    ids=lambda text: text[:24],
)
def test_refuses_a_budget_that_could_be_misread(text, message):
    with pytest.raises(InvalidInputError, match=message):
        read_budgets(text, "budgets.yaml")
