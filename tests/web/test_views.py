"""Search, sort, ranges, local time, the keyboard and the theme, and a reader of one namespace."""

import asyncio
import re
import time
from datetime import datetime
from urllib.parse import parse_qsl, urlsplit
from zoneinfo import ZoneInfo

import pytest
from playwright.async_api import expect

from tests.hub import company
from tests.hub.rig import HOUR_S, READ_TOKEN, hour, report, step
from tests.support.waiting import eventually
from tests.web.browser import watched_page
from tests.web.reading import chart, follow, point_at, press, rows

KOLKATA = "Asia/Kolkata"
OTHERS = company.TRAIN, company.NOTEBOOKS, company.LOST, company.FIRST_ETL


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with company.company_hub(tmp_path_factory.mktemp("hub")) as running:
        yield running


def query(page):
    return dict(parse_qsl(urlsplit(page.url).query, keep_blank_values=True))


async def names(page):
    return [name.split("\n")[0] for name, *_ in await rows(page.get_by_role("table").first)]


def in_kolkata(time_s, form):
    return datetime.fromtimestamp(time_s, ZoneInfo(KOLKATA)).strftime(form)


async def spend(hub, namespace):
    """It costs 5, 6 and 7 in three hours that follow each other. Returns when each begins."""
    first = hour(3)
    starts = [first + number * HOUR_S for number in range(3)]
    steps = [step(start, 5 + number, team="clock") for number, start in enumerate(starts)]
    await company.send(hub, [report("clock", namespace, cost_steps=steps, goodbye=True)])
    return starts


async def test_pasted_url_gives_the_same_search_filter_and_sort(site, page, browser, faults):
    await site.sign_in(page)
    await page.get_by_role("searchbox").fill("research")
    await press(page, "Enter")
    await follow(page, "All")
    assert len(await names(page)) == 3
    async with page.expect_event("load"):
        await page.get_by_role("combobox", name="Team").select_option("science")
    await follow(page, "Cost so far", exact=False)
    assert await names(page) == ["research/sweep-42-m4c8q", "research/notebooks"]
    await follow(page, "Cost so far", exact=False)
    assert query(page) == {"q": "research", "show": "all", "team": "science", "sort": "total"}
    async with watched_page(browser, faults) as other:
        await site.sign_in(other, page.url.removeprefix(site.url))
        assert await names(other) == ["research/notebooks", "research/sweep-42-m4c8q"]
        await expect(other.get_by_role("searchbox")).to_have_value("research")
        await expect(other.get_by_role("combobox", name="Team")).to_have_value("science")


async def test_range_is_chosen_in_local_time_and_means_the_same_elsewhere(
    hub, site, page, browser, faults
):
    since, until, _ = await spend(hub, "typed")
    await site.sign_in(page)
    async with watched_page(browser, faults, timezone_id=KOLKATA) as local:
        await site.sign_in(local, "/costs?namespace=typed")
        await follow(local, "24h")
        assert query(local) == {"namespace": "typed", "since": "24h"}
        await local.get_by_text("Custom").click()
        for label, time_s in (("From", since), ("To", until)):
            await local.get_by_label(label, exact=True).fill(in_kolkata(time_s, "%FT%H:%M"))
        await follow(local, "Show", role="button")
        assert query(local)["since"] == time.strftime("%FT%H:%MZ", time.gmtime(since))
        await page.goto(local.url)
        for each, start in (
            (local, in_kolkata(since, "%H:30")),
            (page, f"{since // 3600 % 24}:00"),
        ):
            await expect(each.locator("time").first).to_contain_text(start)
            ((name, cost, *_),) = await rows(each.get_by_role("region", name="Cost by"))
            assert (name, cost) == ("clock", "5.00")
        await expect(local.get_by_label("To", exact=True)).to_have_value(
            in_kolkata(until, "%FT%H:%M")
        )
        await expect(local.get_by_role("contentinfo")).to_contain_text(re.compile("Asia/[KC]"))


async def test_bars_are_in_local_time_and_a_drag_chooses_a_range(hub, site, browser, faults):
    starts = await spend(hub, "dragged")
    first = time.strftime("%FT%TZ", time.gmtime(starts[0]))
    async with watched_page(browser, faults, timezone_id=KOLKATA) as page:
        await site.sign_in(page, f"/costs?namespace=dragged&since={first}")
        drawn = await chart(page, "Cost by team")
        bars = drawn.locator(".point")
        for number, across in ((0, 0.1), (1, 0.9), (0, 0.9), (2, 0.1), (0, 0.5)):
            await point_at(bars.nth(number), across)
            tooltip = rf"{in_kolkata(starts[number], '%H:30')}:00\s*clock : {5 + number}\.00"
            await expect(drawn).to_contain_text(re.compile(tooltip))
        await page.mouse.down()
        async with page.expect_event("load"):
            await point_at(bars.nth(2))
            await page.mouse.up()
        ends = [datetime.fromisoformat(query(page)[x]).timestamp() for x in ("since", "until")]
        assert ends == pytest.approx([starts[0] + HOUR_S / 2, starts[2] + HOUR_S / 2], abs=120)
        assert query(page)["namespace"] == "dragged"


async def test_keyboard_alone_finds_a_job(site, page):
    async def tab_to(target):
        for _ in range(60):
            await page.keyboard.press("Tab")
            if await target.evaluate("it => it === document.activeElement"):
                assert await target.evaluate("it => getComputedStyle(it).outlineStyle") != "none"
                return
        pytest.fail(f"Tab never reaches {target}")

    await page.goto(site.url)
    await expect(page.get_by_label("Token")).to_be_focused()
    await page.keyboard.type(READ_TOKEN)
    await press(page, "Enter")
    await page.keyboard.type("/rayjob")
    await expect(page.get_by_role("searchbox")).to_have_value("rayjob")
    await page.keyboard.press("ControlOrMeta+a")
    await page.keyboard.type("r")
    await press(page, "Enter")
    await page.keyboard.type("j" * ((await names(page)).index("search/" + company.CHAT.name) + 1))
    await page.keyboard.type("kj")
    await press(page, "Enter")
    await expect(page.get_by_role("heading", level=1)).to_have_text(company.CHAT.name)
    await tab_to(page.get_by_text("Custom"))
    await page.keyboard.press("Enter")
    await tab_to(page.get_by_label("From"))
    await page.keyboard.press("Escape")
    await expect(page.get_by_label("From")).to_be_hidden()
    await expect(page.get_by_text("Custom")).to_be_focused()
    await tab_to(page.get_by_role("link", name="tune"))
    await press(page, "Enter")
    await expect(page.get_by_role("main")).to_contain_text("tune has been waiting for")


async def test_theme_follows_the_system_until_the_reader_switches_it(site, page):
    async def is_dark():
        """The page's text and the chart's, which are light in the dark."""
        tick = (await chart(page, "Cost by team")).locator(".ytick text").first
        colour = await page.evaluate("getComputedStyle(document.body).color")
        return int(re.search(r"\d+", colour)[0]) > 128, await tick.evaluate("x => x.style.fill")

    async def becomes(expected):
        async def holds():
            return await is_dark() == expected

        await eventually(holds, f"the look {expected}")

    await page.emulate_media(color_scheme="dark")
    await site.sign_in(page, "/costs")
    dark = await is_dark()
    await page.emulate_media(color_scheme="light")
    await page.reload()
    light = await is_dark()
    assert (dark[0], light[0], dark[1] == light[1]) == (True, False, False)
    switch = page.get_by_role("button", name="Switch between light and dark")
    await switch.click()
    await becomes(dark)
    await follow(page, "24h")
    assert await is_dark() == dark
    await switch.click()
    await becomes(light)
    await page.emulate_media(color_scheme="dark")
    await becomes(dark)


def leaks(text):
    """What tells of another namespace: its names, its teams and its uids."""
    secrets = {x for it in OTHERS for x in (it.namespace, it.name, it.team, it.uid)} - {"etl"}
    return {each for each in (*secrets, "a100", "[red]", "retired") if each in text}


async def test_reader_of_one_namespace_finds_nothing_of_another(site, page):
    async def read(path):
        answer = await page.request.get(site.url + path)
        return answer.status, await answer.text()

    views = ["/?show=all", "/savings?show=all", "/models?show=all"]
    groupings = "team", "job", "app", "cluster", "namespace", "node-type"
    views += [f"/costs{end}?by={by}&since=30d" for by in groupings for end in ("", ".csv")]
    own = f"cluster={company.CHAT.uid}"
    subjects = "/node?id=cpu-1&", "/job?name=tune&", f"/decision?id={'d' * 32}&"
    starts = "/cluster?", "/nodes?", *subjects, "/costs?", "/costs.csv?", "/savings?", "/models?"
    await site.sign_in(page)
    for path in views[:7]:
        assert leaks((await read(path))[1]), f"the read-only token sees more on {path}"
    await follow(page, "Sign out", role="button")

    await site.sign_in(page, "/?show=all", company.READER)
    assert await names(page) == [f"search/{company.CHAT.name}"]
    await expect(page.get_by_role("option")).to_have_text(["All teams", "search"])
    await expect(page.get_by_role("link", name="Cost an hour")).to_contain_text("48.00")
    await follow(page, "Costs")
    drawn = await (await chart(page, "Cost by team")).evaluate("plot => plot.data")
    assert sum(sum(each["y"]) for each in drawn) == pytest.approx(48)
    await expect(page.get_by_role("region", name="Budgets").get_by_role("rowheader")).to_have_count(
        1
    )
    for path in (*views, "/?q=llama&show=all", *(each + own for each in starts)):
        status, text = await read(path)
        assert (status, leaks(text)) == (200, set()), path

    # The answer is the same as for what does not exist, and so does not tell that it does.
    train, no_uid = company.TRAIN, "00000000-0000-0000-0000-000000000000"
    for key, real, made_up in (
        ("namespace=search&cluster", train.uid, no_uid),
        ("cluster", train.name, "no-such-cluster"),
        (f"cluster={no_uid}&namespace", train.namespace, "no-such-namespace"),
        ("namespace", train.namespace, "no-such-namespace"),
    ):
        for start in ("/?", *starts):
            asked = (read(f"{start}{key}={each}") for each in (real, made_up))
            (status, text), (usual_status, usual) = await asyncio.gather(*asked)
            same = [re.sub("<time.*?</time>", "", x) for x in (text.replace(real, made_up), usual)]
            assert (status, same[0], leaks(same[0])) == (usual_status, same[1], set()), (start, key)
